"""A call in operations that PyTorch can trace: the registered ops, their gradient, and copies into place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from normgen.errors import CallError
from normgen.interop.backward import Backward, needed_gradients, refuse_second_derivative
from normgen.interop.eager import always_deterministic, check_switch
from normgen.interop.tensors import check_traceable, empty, parse_out_dtype, view_of
from normgen.interop.torch_ops import (
    LIBRARY,
    encode_view,
    job_of,
    join_parameters,
    returned_names,
    split_parameters,
    views_of,
)
from normgen.ir.dtypes import FLOATS, Kind
from normgen.ir.op import Op
from normgen.runtime.handles import pin
from normgen.runtime.overlap import role


def call(
    handle: str,
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    out: Any,
    out_dtype: Any,
    deterministic: bool,
) -> Any:
    """What `Operator.__call__` does, in operations that PyTorch can trace."""
    op = pin(handle)._op
    arguments = forward_arguments(handle, inputs, keywords, out, out_dtype, deterministic)
    given = dict(zip(arguments[2].split(), arguments[1], strict=True))
    results = list(torch.ops.normgen.forward(*arguments))
    states = [given[each.name] for each in op.inputs if each.name in op.updates and each.name in given]
    with torch.no_grad():
        for state, new in zip(states, results[len(op.outputs) :], strict=False):
            state.copy_(new)
    for place, output in enumerate(op.outputs):
        if output.name in given:
            results[place] = given[output.name].copy_(results[place])
    return results[0] if len(op.outputs) == 1 else tuple(results[: len(op.outputs)])


def forward_arguments(
    handle: str,
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    out: Any,
    out_dtype: Any,
    deterministic: bool,
) -> tuple[Any, ...]:
    operator = pin(handle)
    op, signature = operator._op, operator._signature
    # A seed may stay a symbol. A real or the size of an axis is fixed, so the graph holds for that value.
    free = {p.name for p in op.parameters if p.kind is not Kind.REAL and p.name not in op.axes}
    symbols = {name: of for name, of in keywords.items() if name in free and isinstance(of, torch.SymInt)}
    fixed = {name: _fixed(0 if name in symbols else value) for name, value in keywords.items()}
    tensors, numbers = signature.arrange(inputs, fixed)
    parameters = [symbols.get(p.name, number) for p, number in zip(op.parameters, numbers, strict=True)]
    if out is not None:
        tensors += signature.outs(out)
    _check_tensors(op, tensors)
    check_switch(op.name, deterministic)
    wrt, dtype = needed_gradients(op, tensors), parse_out_dtype(op.name, out_dtype)
    strict = deterministic or always_deterministic()
    given = {name: tensor for name, tensor in zip(_names(op), tensors, strict=False) if tensor is not None}
    settings = *split_parameters(op, parameters), " ".join(wrt), dtype.value if dtype else "", strict
    return handle, list(given.values()), " ".join(given), *settings


def gradients(handle: str, backward: Backward, tensors: list[Any], parameters: Sequence[Any]) -> Any:
    """As `Backward.run`, through the dispatcher."""
    op, job = backward.op, backward.forward
    for tensor in tensors:
        if tensor is not None:
            check_traceable(op.name, "a gradient", tensor)
    tensors = [tensor if tensor is None else _materialized(tensor) for tensor in tensors]
    layouts = [number for declared in op.inputs for number in encode_view(job.views.get(declared.name))]
    # Without `out=`, all outputs that declare no dtype have the same one.
    out_dtype = next((job.views[o.name].dtype.value for o in op.outputs if o.dtype is None), "")
    settings = *split_parameters(op, parameters), " ".join(backward.wrt), out_dtype, job.deterministic
    twins = backward.twins(tensors[len(backward.kept) :])
    wanted = list(dict.fromkeys(twins.values()))
    results = torch.ops.normgen.backward(handle, tensors, layouts, " ".join(wanted), *settings)
    return [results[wanted.index(twin)] for twin in twins.values()]


def _materialized(tensor: torch.Tensor) -> torch.Tensor:
    """The dispatcher does this for the lazy zeros and negations of autograd, but not in an optional list."""
    if tensor._is_zerotensor():
        return empty(view_of(tensor).compact(), tensor.device).zero_()
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _fixed(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value


def _check_tensors(op: Op, tensors: Sequence[Any]) -> None:
    roles = [role(i.name, written=False) for i in op.inputs] + [
        role(o.name, written=True) for o in op.outputs
    ]
    for declared, tensor in zip(op.inputs, tensors, strict=False):
        if tensor is None and declared.default is None:
            raise CallError(f"{op.name}: the input `{declared.name}` is required")
    given = [(what, tensor) for what, tensor in zip(roles, tensors, strict=False) if tensor is not None]
    for what, tensor in given:
        check_traceable(op.name, what, tensor)
        if tensor.device != given[0][1].device:
            raise CallError(
                f"{op.name}: {what} is on {tensor.device}, but {given[0][0]} is on {given[0][1].device}; "
                "move one of them"
            )


def _names(op: Op) -> list[str]:
    return [each.name for each in op.inputs] + [each.name for each in op.outputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    handle, tensors, names, *settings = inputs
    operator = pin(handle)
    op, given = operator._op, dict(zip(names.split(), tensors, strict=True))
    needed = {name for name, of in given.items() if of.requires_grad and view_of(of).dtype in FLOATS}
    if not needed <= set(settings[2].split()):
        raise CallError(
            f"{op.name}: this graph was traced without some gradient that is needed now; "
            "trace it again, or run it under `torch.no_grad()`"
        )
    if not needed:
        ctx.mark_non_differentiable(*output)
        return
    job = job_of(operator, views_of(tensors, names), *settings)
    backward, returned = (
        Backward(operator._plans, job),
        dict(zip(returned_names(op, job), output, strict=True)),
    )
    ctx.record = handle, backward, join_parameters(op, *settings[:2]), list(given), list(returned)
    ctx.save_for_backward(*((given | returned)[name] for name in backward.kept))
    ctx.mark_non_differentiable(*(of for name, of in returned.items() if name not in backward.differentiable))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_gradients: list[Any]) -> tuple[Any, ...]:
    handle, backward, parameters, given, returned = ctx.record
    refuse_second_derivative(backward.op)
    cotangents = [output_gradients[returned.index(name)] for name in backward.differentiable]
    results = {}
    if any(cotangent is not None for cotangent in cotangents):
        found = gradients(handle, backward, [*ctx.saved_tensors, *cotangents], parameters)
        results = dict(zip(backward.wrt, found, strict=True))
    # PyTorch takes an empty list of numbers for a list of tensors, and wants one back.
    blanks: list[Any] = [[] if isinstance(each, list) else None for each in ctx.needs_input_grad[2:]]
    return None, [results.get(name) for name in given], *blanks


torch.library.register_autograd("normgen::forward", _differentiate, setup_context=_save, lib=LIBRARY)
