"""`torch.ops.normgen.forward` and `.backward`, which stand for every op in PyTorch's graphs.

Both are functional, as `register_autograd` demands: `forward` returns the outputs, then new state and saved
statistics, and `call` copies what is to be written in place.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from normgen.errors import CallError
from normgen.interop.backward import Backward, needed_gradients, refuse_second_derivative
from normgen.interop.eager import always_deterministic, check_switch
from normgen.interop.tensors import check_traceable, empty, parse_out_dtype, view_of
from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.op import Op
from normgen.runtime.arguments import Examiner, identify
from normgen.runtime.handles import pin
from normgen.runtime.jobs import Job, forward_job
from normgen.runtime.make_call import make_call
from normgen.runtime.memo import remember
from normgen.runtime.operator import Operator
from normgen.runtime.overlap import role
from normgen.runtime.view import View

_DTYPES = list(DType)
_ABSENT = -1

# `names` are those of `tensors`, and `wrt` of the inputs that need gradients, with spaces between. A tensor
# with an output's name is one of `out=`, and only says how that result lies.
_SETTINGS = "float[] reals, SymInt[] integers, str wrt, str out_dtype, bool deterministic"
_library = torch.library.Library("normgen", "DEF")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"forward(str op, Tensor[] tensors, str names, {_SETTINGS}) -> Tensor[]", tags=_TAGS)
# Backward is not given inputs that it does not read, so `layouts` describes them all.
_library.define(f"backward(str op, Tensor?[] tensors, SymInt[] layouts, {_SETTINGS}) -> Tensor[]", tags=_TAGS)

_checked: dict[Hashable, Any] = {}  # a `_Forward` or a `Backward`, by all that it depends on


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
    settings = *_split(op, parameters), " ".join(wrt), dtype.value if dtype else "", strict
    return handle, list(given.values()), " ".join(given), *settings


def gradients(handle: str, backward: Backward, tensors: list[Any], parameters: Sequence[Any]) -> Any:
    """As `Backward.run`, through the dispatcher."""
    op, job = backward.op, backward.forward
    for tensor in tensors:
        if tensor is not None:
            check_traceable(op.name, "a gradient", tensor)
    tensors = [tensor if tensor is None else _materialized(tensor) for tensor in tensors]
    layouts = [number for declared in op.inputs for number in _encode(job.views.get(declared.name))]
    # Without `out=`, all outputs that declare no dtype have the same one.
    out_dtype = next((job.views[o.name].dtype.value for o in op.outputs if o.dtype is None), "")
    settings = *_split(op, parameters), " ".join(backward.wrt), out_dtype, job.deterministic
    return torch.ops.normgen.backward(handle, tensors, layouts, *settings)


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


def _split(op: Op, parameters: Sequence[Any]) -> tuple[list[float], list[int]]:
    pairs = list(zip(op.parameters, parameters, strict=True))
    reals = [float(value) for declared, value in pairs if declared.kind is Kind.REAL]
    return reals, [value for declared, value in pairs if declared.kind is not Kind.REAL]


def _join(op: Op, reals: Sequence[float], integers: Sequence[int]) -> list[Any]:
    next_real, next_integer = iter(reals).__next__, iter(integers).__next__
    return [next_real() if declared.kind is Kind.REAL else next_integer() for declared in op.parameters]


def _encode(view: View | None) -> list[int]:
    if view is None:
        return [_ABSENT]
    return [_DTYPES.index(view.dtype), len(view.shape), *view.shape, *view.strides]


def _decode(op: Op, layouts: Sequence[int]) -> dict[str, View]:
    numbers: Iterator[int] = iter(layouts)
    views = {}
    for declared in op.inputs:
        if (code := int(next(numbers))) != _ABSENT:
            rank = int(next(numbers))
            views[declared.name] = View(_DTYPES[code], *(tuple(islice(numbers, rank)) for _ in range(2)))
    return views


def _names(op: Op) -> list[str]:
    return [each.name for each in op.inputs] + [each.name for each in op.outputs]


def _returned(op: Op, job: Job) -> list[str]:
    """The names of what `forward` returns."""
    names = [output.name for output in op.outputs]
    names += [f"new.{each.name}" for each in op.inputs if f"new.{each.name}" in job.program.stores]
    return names + [name for name in job.program.stores if name not in names]


def _job(operator: Operator, views: dict[str, View], *settings: Any) -> Job:
    """`views` are those of the inputs and of `out=`. Their sizes may be symbols."""
    reals, integers, wrt, out_dtype, deterministic = settings
    op = operator._op
    with operator._plans.lock:
        job = forward_job(
            operator._plans.programs,
            {each.name: views[each.name] for each in op.inputs if each.name in views},
            operator._signature.sizes(_join(op, reals, integers)),
            wrt=wrt.split() or None,
            outs={each.name: views[each.name].compact() for each in op.outputs if each.name in views},
            out_dtype=DType(out_dtype) if out_dtype else None,
            deterministic=deterministic,
        )
    new = {name: view.compact() for name, view in job.views.items() if name.startswith("new.")}
    return replace(job, views=job.views | new)


def _views(tensors: Sequence[torch.Tensor], names: str) -> dict[str, View]:
    return dict(zip(names.split(), map(view_of, tensors), strict=True))


def _device(tensors: Sequence[Any]) -> torch.device:
    return next(tensor.device for tensor in tensors if tensor is not None)


class _Forward:
    """A checked call that writes to none of its tensors."""

    def __init__(self, operator: Operator, tensors: list[Any], names: list[str], *settings: Any) -> None:
        op, examiner = operator._op, Examiner(operator.__name__)
        views = {name: examiner.view(of, f"`{name}`") for name, of in zip(names, tensors, strict=True)}
        job = _job(operator, views, *settings)
        given = {each.name: names.index(each.name) for each in op.inputs if each.name in views}
        states = [name for name in given if name in op.updates]
        self._states = [(given[name], job.views[f"new.{name}"]) for name in states]
        given |= {f"new.{name}": place for place, name in enumerate(states, len(names))}
        self._call = make_call(operator._plans, job, examiner.home, given, len(names) + len(states))
        self._returned = [self._call.places[name] for name in _returned(op, job)]

    def run(self, tensors: list[Any], addresses: list[int], parameters: list[Any]) -> list[torch.Tensor]:
        for place, view in self._states:
            new = empty(view, tensors[place].device)
            tensors.append(new if self._call.updated else new.copy_(tensors[place]))  # an empty batch
            addresses.append(new.data_ptr())
        self._call.run(tensors, addresses, parameters)
        return [tensors[place] for place in self._returned]


def _forward(handle: str, tensors: list[Any], names: str, *settings: Any) -> list[torch.Tensor]:
    operator = pin(handle)
    parameters = _join(operator._op, *settings[:2])
    parts: list[Hashable] = [handle, names, operator._signature.size_key(parameters), *settings[2:]]
    addresses = identify(tensors, parts)
    key = tuple(parts)
    forward = _checked.get(key)
    if forward is None:
        forward = _Forward(operator, tensors, names.split(), *settings)
        remember(_checked, key, forward)
    return forward.run(list(tensors), addresses, parameters)


def _fake_forward(handle: str, tensors: list[Any], names: str, *settings: Any) -> list[torch.Tensor]:
    operator = pin(handle)
    job = _job(operator, _views(tensors, names), *settings)
    return [empty(job.views[name], _device(tensors)) for name in _returned(operator._op, job)]


def _backward(handle: str, tensors: list[Any], layouts: list[int], *settings: Any) -> list[torch.Tensor]:
    operator = pin(handle)
    parameters = _join(operator._op, *settings[:2])
    key = handle, tuple(layouts), operator._signature.size_key(parameters), *settings[2:]
    backward = _checked.get(key)
    if backward is None:
        backward = Backward(operator._plans, _job(operator, _decode(operator._op, layouts), *settings))
        remember(_checked, key, backward)
    results = backward.run(list(tensors), parameters)
    if results is None:
        raise CallError(f"{operator.__name__}: a tensor that backward reads has lost its memory")
    return results


def _fake_backward(handle: str, tensors: list[Any], layouts: list[int], *settings: Any) -> list[torch.Tensor]:
    views = _decode(pin(handle)._op, layouts)
    return [empty(views[name].compact(), _device(tensors)) for name in settings[2].split()]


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
    job = _job(operator, _views(tensors, names), *settings)
    backward, returned = Backward(operator._plans, job), dict(zip(_returned(op, job), output, strict=True))
    ctx.record = handle, backward, _join(op, *settings[:2]), list(given), list(returned)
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
    blanks = [[] if isinstance(each, list) else None for each in ctx.needs_input_grad[2:]]
    return None, [results.get(name) for name in given], *blanks


for _name, _real, _fake in (("forward", _forward, _fake_forward), ("backward", _backward, _fake_backward)):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normgen::{_name}", _fake, lib=_library)
torch.library.register_autograd("normgen::forward", _differentiate, setup_context=_save, lib=_library)
