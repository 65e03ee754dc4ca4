"""normgen and the peers behind one interface: calls that are ready to be checked or captured."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import normgen
from benchmarks.harness import gpu
from benchmarks.peers.libraries import PEERS
from benchmarks.rows.row import FORWARD, Row
from normgen.pipeline import Knobs
from normgen.runtime import inspection

NORMGEN, COPY = "normgen", "copy"

Call = Callable[[], Sequence[Any]]  # returns the outputs, or the gradients in the order of the inputs


@dataclass(frozen=True)
class Entry:
    """One contestant in one cell of the table."""

    row: Row
    direction: str
    contestant: str
    knobs: str | None = None  # as JSON, for a candidate schedule of normgen


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def make_call(entry: Entry, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Call:
    """For a backward pass, this runs the forward pass and takes its own copy of the cotangents."""
    if entry.contestant == NORMGEN:
        return _normgen_call(entry, inputs, cotangents)
    function = _peer(entry.contestant, entry.row)
    if entry.direction == FORWARD:
        return lambda: as_tuple(function(*inputs))
    outputs = as_tuple(function(*inputs))[: len(cotangents)]
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    seeds = _laid_out_like(outputs, cotangents)
    return lambda: torch.autograd.grad(outputs, sources, seeds, retain_graph=True)


def candidate_knobs(entry: Entry, inputs: Sequence[Tensor]) -> list[Knobs]:
    row = entry.row
    op = row.operator
    arrays = [gpu.as_cupy(tensor) for tensor in inputs]
    if not row.trains:
        return inspection.call_pass(op, *arrays, **row.keywords).candidates
    forward, backward = inspection.vjp_passes(op, *arrays, wrt=row.wrt, **row.keywords)
    return (forward if entry.direction == FORWARD else backward).candidates


def _normgen_call(entry: Entry, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Call:
    row = entry.row
    op = _operator(row, entry.direction, entry.knobs)
    arrays = [gpu.as_cupy(tensor) for tensor in inputs]
    if not row.trains:
        return lambda: as_tuple(op(*arrays, **row.keywords))
    # As under autograd, and for the peers, equal gradients are one array.
    wrt = [name for name in row.wrt if name not in row.shared_gradients]
    pullback: Any = None  # held, so that no two sets save their statistics in the same memory

    def forward() -> tuple[Any, ...]:
        nonlocal pullback
        outputs, pullback = op.vjp(*arrays, wrt=wrt, **row.keywords)
        return as_tuple(outputs)

    if entry.direction == FORWARD:
        return forward
    seeds = [gpu.as_cupy(seed) for seed in _laid_out_like(forward()[: len(cotangents)], cotangents)]

    def backward() -> list[Any]:
        gradients = pullback(*seeds)
        return [gradients[name if name in wrt else wrt[0]] for name in row.wrt]

    return backward


def _laid_out_like(outputs: Sequence[Any], cotangents: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(outputs, cotangents, strict=True)
    return [torch.empty_like(gpu.as_torch(output)).copy_(cotangent) for output, cotangent in pairs]


@functools.cache
def _operator(row: Row, direction: str, knobs: str | None) -> normgen.Operator:
    op = row.operator
    if knobs is None:
        return op
    if direction == FORWARD:
        return inspection.with_knobs(op, forward=json.loads(knobs))
    return inspection.with_knobs(op, backward=json.loads(knobs))


@functools.cache
def _peer(name: str, row: Row) -> Callable[..., Any]:
    return PEERS[name].load(row)
