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
    if entry.contestant != NORMGEN:
        function = _peer(entry.contestant, entry.row)
    else:
        op = _operator(entry.row, entry.direction, entry.knobs)
        function = functools.partial(op, **entry.row.keywords)
        inputs = inputs if entry.row.trains else list(map(gpu.as_cupy, inputs))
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
