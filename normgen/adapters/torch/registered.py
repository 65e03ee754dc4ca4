"""A call in operations that PyTorch can trace: the registered ops, their gradient, and copies into place."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from normgen.adapters.torch import private
from normgen.adapters.torch.autograd import has_work, with_modes
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH, empty, view_of
from normgen.adapters.torch.torch_ops import (
    LIBRARY,
    encode_settings,
    encode_view,
    job_of,
    parameters_of,
    returned_names,
)
from normgen.binding.jobs import BUNDLE
from normgen.binding.overlap import known_as
from normgen.binding.signature import Options
from normgen.errors import CallError
from normgen.ir.dtypes import DTYPE_NAMES, FLOATS, DType, Kind
from normgen.ir.program import Role
from normgen.runtime.backward import Backward
from normgen.runtime.definition import definition_of


def call(handle: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What `Operator.__call__` does, in operations that PyTorch can trace."""
    op, arguments = definition_of(handle).op, forward_arguments(handle, inputs, keywords)
    given = dict(zip(arguments[2].split(), arguments[1], strict=True))
    states = {name: given[name] for name in op.updates if name in given}
    reals, integers, wrt, *modes = arguments[3:]
    has_gradients = (wrt and op.outputs) or any(tensor.requires_grad for tensor in states.values())
    if definition_of(handle).puts and not has_gradients:
        results = _in_place(handle, given, states, (reals, integers, "", *modes))
    else:
        results = list(torch.ops.normgen.forward(*arguments))
        with torch.no_grad():
            for state, new in zip(states.values(), results[len(op.outputs) :], strict=False):
                _copy(state, new)
    for place, output in enumerate(op.outputs):
        if output.name in given:
            results[place] = _copy(given[output.name], results[place])
    if not op.outputs:
        return None
    return results[0] if len(op.outputs) == 1 else tuple(results[: len(op.outputs)])


def _in_place(
    handle: str, given: dict[str, Any], states: dict[str, Any], settings: Sequence[Any]
) -> list[Any]:
    """The outputs."""
    definition = definition_of(handle)
    job = job_of(definition, {name: view_of(tensor) for name, tensor in given.items()}, settings)
    outputs = {
        output.name: empty(job.views[output.name], [*given.values()]) for output in definition.op.outputs
    }
    written = states | outputs
    read = {name: tensor for name, tensor in given.items() if name not in written}
    _prepare_write([*read.values()], [*written.values()])
    with torch.no_grad():
        torch.ops.normgen.update(
            handle, [*read.values()], [*written.values()], " ".join(read | written), *settings
        )
    return list(outputs.values())


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if DTYPE_OF_TORCH[target.dtype] not in (DType.F4E2M1, DType.F8E8M0):
        return target.copy_(source)
    _prepare_write([source], [target])
    torch.ops.normgen.copy_bytes(target, source)
    return target


def _prepare_write(read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
    for tensor in written:
        private.pin_offset(tensor)
    if any(
        tensor.dtype is torch.float8_e8m0fnu and private.is_functional(tensor) for tensor in read + written
    ):
        private.let_inductor_write_e8m0()


def forward_arguments(handle: str, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    signature = definition_of(handle).signature
    op, checked = signature.op, signature.sizing | signature.in_probabilities
    # A seed or a count of segments may stay a symbol. Others are fixed, so the graph holds for that value.
    free = {p.name for p in op.parameters if p.kind is not Kind.REAL and p.name not in checked}
    free |= {p.name for p in op.parameters if p.declares_axis and p.default is None}
    symbols = {name: of for name, of in keywords.items() if name in free and isinstance(of, torch.SymInt)}
    fixed = {name: _fixed(0 if name in symbols else value) for name, value in keywords.items()}
    arguments = signature.bind(inputs, fixed)
    given = signature.by_name(arguments.arrays)
    named = {known_as(name, Role.DECLARED, name not in signature.inputs): of for name, of in given.items()}
    _check_tensors(op.name, named)
    parameters = [symbols.get(p.name, number) for p, number in zip(op.parameters, arguments[1], strict=True)]
    settings = encode_settings(op, parameters, with_modes(signature, arguments).options)
    return handle, list(given.values()), " ".join(given), *settings


def gradients(backward: Backward, tensors: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
    """As `Backward.run`, through the dispatcher."""
    op, job = backward.op, backward.forward
    for tensor in tensors:
        if tensor is not None:
            _check_tensors(op.name, {"a gradient": tensor})
    if job.bundle:
        backward, tensors = _unbundled(backward, tensors)
    tensors = [tensor if tensor is None else _materialized(tensor) for tensor in tensors]
    layouts = [number for declared in op.inputs for number in encode_view(job.views.get(declared.name))]
    # Without `out=`, all outputs that declare no dtype have the same one.
    out_dtype = next((job.views[output.name].dtype for output in op.outputs if output.dtype is None), None)
    settings = encode_settings(op, parameters, Options(backward.wrt, out_dtype, job.deterministic))
    twins = dict(backward.job(backward.with_gradients(tensors[len(backward.kept) :])).recipe.shared)
    wanted = [name for name in backward.wrt if name not in twins]
    handle = backward.definition.handle
    results = torch.ops.normgen.backward(handle, tensors, layouts, " ".join(wanted), *settings)
    return [results[wanted.index(twins.get(name, name))] for name in backward.wrt]


def _unbundled(backward: Backward, tensors: Sequence[Any]) -> tuple[Backward, list[Any]]:
    job, kept = backward.forward, dict(zip(backward.kept, tensors, strict=False))
    for name, start in job.bundle.items() if BUNDLE in kept else ():
        view = job.views[name]
        kept[name] = kept[BUNDLE][start // view.dtype.size :].as_strided(view.shape, view.strides)
    apart = Backward(backward.definition, replace(job, bundle={}))
    return apart, [*(kept[name] for name in apart.kept), *tensors[len(backward.kept) :]]


def _materialized(tensor: torch.Tensor) -> torch.Tensor:
    """The dispatcher does this for the lazy zeros and negations of autograd, but not in an optional list."""
    if private.is_lazy_zero(tensor):
        return empty(view_of(tensor).compact(), [tensor]).zero_()
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _fixed(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _check_tensors(op: str, tensors: Mapping[str, Any]) -> None:
    """Refuses what even PyTorch's dispatcher cannot turn into a plain tensor, or would get wrong."""
    distributed = sys.modules.get("torch.distributed.tensor")
    for what, tensor in tensors.items():
        first, beside = next(iter(tensors.items()))
        if not isinstance(tensor, torch.Tensor):
            fault = f"is a {type(tensor).__name__}, among PyTorch tensors; convert it with `torch.as_tensor`"
        elif distributed is not None and isinstance(tensor, distributed.DTensor):
            fault = (
                "is a DTensor; pass its `to_local()`, with `sharded=` if an axis that the op reduces is split"
            )
        elif tensor.layout is not torch.strided or tensor.is_nested:
            fault = "is sparse or nested; pass a dense tensor"
        elif tensor.device.type not in ("cpu", "cuda", "meta"):
            fault = f"is on {tensor.device}; move it to the CPU or a CUDA device"
        elif tensor.dtype not in DTYPE_OF_TORCH:
            fault = f"has the dtype {tensor.dtype}; convert it to one of {DTYPE_NAMES}"
        elif private.is_transformed(tensor):
            fault = "is under a `torch.func` transform, which normgen does not support; use `torch.autograd`"
        elif forward_ad.unpack_dual(tensor).tangent is not None:
            fault = "has a tangent, but normgen has no forward-mode derivatives; use backward mode"
        elif tensor.device != beside.device:
            fault = f"is on {tensor.device}, but {first} is on {beside.device}; move one of them"
        else:
            continue
        raise CallError(f"{op}: {what} {fault}")


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    handle, tensors, names, *settings = inputs
    definition, given = definition_of(handle), dict(zip(names.split(), tensors, strict=True))
    op, views = definition.op, {name: view_of(tensor) for name, tensor in given.items()}
    needed = {name for name, tensor in given.items() if tensor.requires_grad and views[name].dtype in FLOATS}
    if not needed <= set(settings[2].split()):
        raise CallError(
            f"{op.name}: this graph was traced without some gradient that is needed now; "
            "trace it again, or run it under `torch.no_grad()`"
        )
    if not needed:
        ctx.mark_non_differentiable(*output)
        return
    backward = Backward(definition, job_of(definition, views, settings))
    returned = dict(zip(returned_names(op, backward.forward), output, strict=True))
    ctx.record = backward, parameters_of(op, settings), list(given)
    ctx.save_for_backward(*((given | returned)[name] for name in backward.kept))
    ctx.mark_non_differentiable(*(of for name, of in returned.items() if name not in backward.differentiable))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_gradients: list[Any]) -> tuple[Any, ...]:
    backward, parameters, given = ctx.record
    cotangents, results = output_gradients[: len(backward.outputs)], {}
    if has_work(backward, cotangents):
        found = gradients(backward, [*ctx.saved_tensors, *cotangents], parameters)
        results = dict(zip(backward.wrt, found, strict=True))
    # PyTorch takes an empty list of numbers for a list of tensors, and wants one back.
    blanks: list[Any] = [[] if isinstance(each, list) else None for each in ctx.needs_input_grad[2:]]
    return None, [results.get(name) for name in given], *blanks


torch.library.register_autograd("normgen::forward", _differentiate, setup_context=_save, lib=LIBRARY)
