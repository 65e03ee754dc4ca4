"""A call in operations that PyTorch can trace: the registered ops, their gradient, and copies into place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from normgen.adapters.torch import higher_order, private
from normgen.adapters.torch.autograd import with_modes
from normgen.adapters.torch.derived import Bound
from normgen.adapters.torch.symbols import any_unknown, for_pytorch
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH, check_tensors, empty, view_of
from normgen.adapters.torch.torch_ops import (
    LIBRARY,
    encode_settings,
    encode_view,
    job_of,
    parameters_of,
    pass_of,
    read_and_written,
    returned_names,
)
from normgen.binding.jobs import BUNDLE
from normgen.binding.signature import Arguments, Options
from normgen.errors import CallError
from normgen.ir.dtypes import FLOATS, DType
from normgen.ir.program import Role
from normgen.runtime.backward import Backward
from normgen.runtime.definition import definition_of


def call(bound: Bound, tensors: Sequence[Any]) -> list[Tensor]:
    """The outputs. `tensors` are the inputs and any of `out=`."""
    bound, tensors = _with_symbols_as_tensors(bound, tensors)
    definition, arguments = bound.definition, forward_arguments(bound, tensors)
    op, given = definition.op, definition.signature.by_name(tensors)
    states = {name: given[name] for name in op.updates if name in given}
    if _writes_in_place(bound, given):
        results = _InPlace.apply(arguments, *given.values())
        return [given.get(output.name, result) for output, result in zip(op.outputs, results, strict=True)]
    results = pass_of(definition, "forward")(*arguments)
    with torch.no_grad():
        for state, new in zip(states.values(), results[len(op.outputs) :], strict=False):
            _copy(state, new)
    return [
        _copy(given[output.name], result) if output.name in given else result
        for output, result in zip(op.outputs, results, strict=False)
    ]


def forward_arguments(bound: Bound, tensors: Sequence[Any]) -> tuple[Any, ...]:
    signature, given = bound.definition.signature, bound.definition.signature.by_name(tensors)
    options = with_modes(signature, Arguments(list(tensors), list(bound.parameters), bound.options)).options
    saves_all = any_unknown([*bound.parameters, *(size for of in given.values() for size in of.shape)])
    settings = encode_settings(signature.op, bound.parameters, options._replace(saves_all=saves_all))
    return bound.definition.handle, list(given.values()), " ".join(given), *settings


def _with_symbols_as_tensors(bound: Bound, tensors: Sequence[Any]) -> tuple[Bound, Sequence[Any]]:
    """A real number stays a variable of a graph only as an operand of a tensor's arithmetic."""
    op = bound.definition.op
    numbers = dict(zip(bound.definition.signature.parameters, bound.parameters, strict=True))
    if not (symbols := tuple(name for name, number in numbers.items() if isinstance(number, torch.SymFloat))):
        return bound, tensors
    one = torch.ones((), dtype=torch.float64, device=next(of.device for of in tensors if of is not None))
    scalars = [one * numbers.pop(name) for name in symbols]
    derived = replace(bound.derived("parameters_as_inputs", symbols), parameters=list(numbers.values()))
    return derived, [*tensors[: len(op.inputs)], *scalars, *tensors[len(op.inputs) :]]


def _writes_in_place(bound: Bound, given: dict[str, Tensor]) -> bool:
    """Only a compiler traces the gradient of `update`: other tracers need that of `forward`."""
    definition, written = bound.definition, read_and_written(bound.definition, given)[1].values()
    if not written or definition.sharding is not None or any(of.requires_grad for of in written):
        return False
    trains = (
        definition.op.outputs and torch.is_grad_enabled() and any(of.requires_grad for of in given.values())
    )
    return any(map(private.is_functional, written)) or (bool(definition.puts) and not trains)


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        handle, _, names, *settings = arguments
        definition, given = definition_of(handle), dict(zip(names.split(), tensors, strict=True))
        job = job_of(definition, {name: view_of(of) for name, of in given.items()}, settings, in_place=True)
        states = {state.name for state in job.program.stored(Role.STATE)}
        fresh = {
            n: empty(job.views[n], tensors) for n in job.program.stores if n not in states and n not in given
        }
        read, written = read_and_written(definition, given | fresh)
        _prepare_write([*read.values()], [*written.values()])
        torch.ops.normgen.update(
            handle, [*read.values()], [*written.values()], " ".join(read | written), *settings
        )
        outputs = {output.name: written[output.name] for output in definition.op.outputs}
        if job.recipe.wrt:
            _record(ctx, Backward(definition, job), settings, given, fresh, outputs)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_input_gradients(ctx, cotangents)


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


def gradients(backward: Backward, tensors: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
    """As `Backward.run`, through the dispatcher."""
    op, job = backward.op, backward.forward
    for tensor in tensors:
        if tensor is not None:
            check_tensors(op.name, {"a gradient": tensor})
    if job.bundle:
        backward, tensors = _unbundled(backward, tensors)
    tensors = [tensor if tensor is None else _materialized(tensor) for tensor in tensors]
    layouts = [number for declared in op.inputs for number in encode_view(job.views.get(declared.name))]
    # Without `out=`, all outputs that declare no dtype have the same one.
    out_dtype = next((job.views[output.name].dtype for output in op.outputs if output.dtype is None), None)
    options = Options(backward.wrt, out_dtype, job.deterministic, saves_all=not job.recipe.recomputes)
    settings = encode_settings(op, parameters, options)
    cotangents = tensors[len(backward.kept) :]
    twins = backward.job(backward.with_gradients(cotangents)).recipe.unstored
    found = dict(zip(backward.outputs, cotangents, strict=True))
    if wanted := [name for name in backward.wrt if name not in twins]:
        run, handle = pass_of(backward.definition, "backward"), backward.definition.handle
        found |= zip(wanted, run(handle, tensors, layouts, " ".join(wanted), *settings), strict=True)
    for name, twin in twins.items():
        is_alike = job.shapes[name] == job.shapes[twin]
        found[name] = found[twin] if is_alike else found[twin].reshape(for_pytorch(job.views[name].shape))
    return [found[name] for name in backward.wrt]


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    handle, tensors, names, *settings = inputs
    definition, given = definition_of(handle), dict(zip(names.split(), tensors, strict=True))
    op, views = definition.op, {name: view_of(tensor) for name, tensor in given.items()}
    needed = {name for name, tensor in given.items() if tensor.requires_grad and views[name].dtype in FLOATS}
    if not needed <= set(settings[2].split()):
        ctx.untraced = op.name  # only a backward pass is refused, as `linearize` runs such graphs forward
        return
    if not needed:
        ctx.mark_non_differentiable(*output)
        return
    job = job_of(definition, views, settings)
    returned = dict(zip(returned_names(op, job), output, strict=True))
    _record(ctx, Backward(definition, job), settings, given, returned, returned)


def _record(
    ctx: Any,
    backward: Backward,
    settings: Sequence[Any],
    given: dict[str, Tensor],
    made: dict[str, Tensor],
    returned: dict[str, Tensor],
) -> None:
    ctx.record = backward, parameters_of(backward.op, settings), list(given)
    tensors = given | made
    held = [tensors[name] for name in higher_order.holder_names(backward)]
    ctx.save_for_backward(
        *(tensors[name] for name in backward.kept), *(held and higher_order.holder(backward, held))
    )
    ctx.mark_non_differentiable(*(of for name, of in returned.items() if name not in backward.differentiable))
    ctx.set_materialize_grads(False)


def _input_gradients(ctx: Any, output_gradients: Sequence[Any]) -> list[Any]:
    backward, parameters, given = ctx.record
    cotangents, saved = output_gradients[: len(backward.outputs)], ctx.saved_tensors
    if not backward.with_gradients(cotangents):
        return [None] * len(given)
    if higher_order.is_needed(cotangents):
        found = higher_order.gradients(backward, saved, cotangents, parameters)
    else:
        found = gradients(backward, [*saved[: len(backward.kept)], *cotangents], parameters)
    return list(map(dict(zip(backward.wrt, found, strict=True)).get, given))


def _differentiate(ctx: Any, output_gradients: list[Any]) -> tuple[Any, ...]:
    if name := getattr(ctx, "untraced", None):
        raise CallError(
            f"{name}: this graph was traced without some gradient that is needed now; trace it again"
        )
    # PyTorch takes an empty list of numbers for a list of tensors, and wants one back.
    blanks: list[Any] = [[] if isinstance(each, list) else None for each in ctx.needs_input_grad[2:]]
    return None, _input_gradients(ctx, output_gradients), *blanks


for _name in ("forward", "sharded_forward"):
    torch.library.register_autograd(f"normgen::{_name}", _differentiate, setup_context=_save, lib=LIBRARY)
