"""Chooses the way for a call that is not on plain tensors, or that something watches."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from normgen.adapters.torch import aten, exported, private, registered, transforms
from normgen.adapters.torch.derived import Bound
from normgen.adapters.torch.distributed import on_named_group
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH, check_tensors, is_transformed
from normgen.binding.overlap import known_as
from normgen.binding.signature import Arguments
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import Kind
from normgen.ir.program import Role
from normgen.runtime import plugins
from normgen.runtime.definition import Definition, definition_of


def call_by_handle(handle: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A call as Dynamo's graph has it. Here `sharded=` has the name of a process group."""
    definition = definition_of(handle)
    for axis, group in (keywords.get("sharded") or {}).items():
        definition = on_named_group(definition, axis, group)
    return call(definition, inputs, keywords)


def call(called: Definition, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    definition = called.for_call(inputs, keywords, describe_tensor)
    signature, (arrays, parameters, options) = definition.signature, _bind(definition, inputs, keywords)
    given = signature.by_name(arrays)
    named = {known_as(name, Role.DECLARED, name not in signature.inputs): of for name, of in given.items()}
    check_tensors(signature.op.name, named)
    results = _route(called, Bound(definition, parameters, options), arrays)
    return results[0] if len(results) == 1 else tuple(results) or None


def describe_tensor(op: str, name: str, tensor: Any) -> tuple[View, Hashable, int]:
    """Sizes that are symbols stay so, and the graph guards the conditions on them."""
    check_tensors(op, {f"`{name}`": tensor})
    view = View(DTYPE_OF_TORCH[tensor.dtype], tuple(tensor.shape), tensor.stride())
    return view, id(private.base_of(tensor)), tensor.storage_offset() * tensor.element_size()


def _route(called: Definition, bound: Bound, tensors: list[Any]) -> Sequence[torch.Tensor]:
    distributed, onnx = sys.modules.get("torch.distributed.tensor"), sys.modules.get("torch.onnx")
    if private.transforms_are_active() or any(map(is_transformed, tensors)):
        return transforms.call(bound, _inputs_alone(bound, tensors, "under a transform or with a tangent"))
    if distributed and any(isinstance(tensor, distributed.DTensor) for tensor in tensors):
        return plugins.torch.dtensor.call(bound, _inputs_alone(bound, tensors, "with a DTensor"))
    if onnx and onnx.is_in_onnx_export():
        return aten.call(bound, tensors)
    if exported.is_wanted(bound):  # a traced op goes on checking its calls in the exported program
        return exported.call(replace(bound, definition=called.with_signature_of(bound.definition)), tensors)
    return registered.call(bound, tensors)


def _inputs_alone(bound: Bound, tensors: list[Any], where: str) -> list[Any]:
    op = bound.definition.op
    if any(tensor is not None for tensor in tensors[len(op.inputs) :]):
        raise CallError(f"{op.name}: `out=` does not work {where}; use the result")
    return tensors[: len(op.inputs)]


def _bind(definition: Definition, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    """A parameter may stay a symbol unless it is checked or compiled in. Then its value is guarded."""
    signature, parameters = definition.signature, definition.op.parameters
    checked = signature.sizing | signature.in_probabilities
    # A real one is then read from memory, which a `build` line does not cover.
    kinds = (Kind.INT, Kind.REAL) if definition.cubins.jit else (Kind.INT,)
    free = {p.name: p.kind for p in parameters if p.kind in kinds and p.name not in checked}
    free |= {p.name: p.kind for p in parameters if p.declares_axis and p.default is None}
    symbols: dict[str, Any] = {
        name: value
        for name, value in keywords.items()
        if name in free and isinstance(value, torch.SymFloat if free[name] is Kind.REAL else torch.SymInt)
    }
    fixed = {name: _fixed(0 if name in symbols else value) for name, value in keywords.items()}
    arguments = signature.bind(inputs, fixed)
    numbers = [
        symbols.get(p.name, number) for p, number in zip(parameters, arguments.parameters, strict=True)
    ]
    return arguments._replace(parameters=numbers)


def _fixed(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value
