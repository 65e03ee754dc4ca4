"""`torch.ops.normgen.forward` and `.backward`, which stand for every op in PyTorch's graphs.

Both are functional, as `register_autograd` demands: `forward` returns the outputs, then new state and saved
statistics.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from normgen.errors import CallError
from normgen.interop.backward import Backward
from normgen.interop.repeats import call_repeat
from normgen.interop.tensors import empty, identify_plain, is_plain, is_watched, plain_shape, view_of
from normgen.ir.dtypes import DType, Kind
from normgen.ir.op import Op
from normgen.runtime.arguments import Examiner
from normgen.runtime.handles import pin
from normgen.runtime.jobs import Job, forward_job
from normgen.runtime.make_call import make_call
from normgen.runtime.memo import remember
from normgen.runtime.operator import Operator
from normgen.runtime.view import View

_DTYPES = list(DType)
_ABSENT = -1

# `names` are those of `tensors`, and `wrt` of the inputs that need gradients, with spaces between. A tensor
# with an output's name is one of `out=`, and only says how that result lies.
_SETTINGS = "float[] reals, SymInt[] integers, str wrt, str out_dtype, bool deterministic"
LIBRARY = torch.library.Library("normgen", "DEF")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
LIBRARY.define(f"forward(str op, Tensor[] tensors, str names, {_SETTINGS}) -> Tensor[]", tags=_TAGS)
# Backward is not given inputs that it does not read, so `layouts` describes them all. Its results may not
# alias, so `wanted` names only one of the inputs that have the same gradient.
LIBRARY.define(
    f"backward(str op, Tensor?[] tensors, SymInt[] layouts, str wanted, {_SETTINGS}) -> Tensor[]", tags=_TAGS
)

# A `_Forward` or a `Backward` by all that it depends on, and the latest forward's repeat by a part of that.
_checked: dict[Hashable, Any] = {}


def split_parameters(op: Op, parameters: Sequence[Any]) -> tuple[list[float], list[int]]:
    pairs = list(zip(op.parameters, parameters, strict=True))
    reals = [float(value) for declared, value in pairs if declared.kind is Kind.REAL]
    return reals, [value for declared, value in pairs if declared.kind is not Kind.REAL]


def join_parameters(op: Op, reals: Sequence[float], integers: Sequence[int]) -> list[Any]:
    if not (reals and integers):
        return [*reals, *integers]
    next_real, next_integer = iter(reals).__next__, iter(integers).__next__
    return [next_real() if declared.kind is Kind.REAL else next_integer() for declared in op.parameters]


def encode_view(view: View | None) -> list[int]:
    if view is None:
        return [_ABSENT]
    return [_DTYPES.index(view.dtype), len(view.shape), *view.shape, *view.strides]


def _decode_views(op: Op, layouts: Sequence[int]) -> dict[str, View]:
    numbers: Iterator[int] = iter(layouts)
    views = {}
    for declared in op.inputs:
        if (code := int(next(numbers))) != _ABSENT:
            rank = int(next(numbers))
            shape, strides = tuple(islice(numbers, rank)), tuple(islice(numbers, rank))
            views[declared.name] = View(_DTYPES[code], shape, strides)
    return views


def returned_names(op: Op, job: Job) -> list[str]:
    """The names of what `forward` returns."""
    names = [output.name for output in op.outputs]
    names += [f"new.{each.name}" for each in op.inputs if f"new.{each.name}" in job.program.stores]
    return names + [name for name in job.program.stores if name not in names]


def job_of(operator: Operator, views: dict[str, View], *settings: Any) -> Job:
    """`views` are those of the inputs and of `out=`. Their sizes may be symbols."""
    reals, integers, wrt, out_dtype, deterministic = settings
    op = operator._op
    with operator._plans.lock:
        job = forward_job(
            operator._plans.programs,
            {each.name: views[each.name] for each in op.inputs if each.name in views},
            operator._signature.sizes(join_parameters(op, reals, integers)),
            wrt=wrt.split() or None,
            outs={each.name: views[each.name].compact() for each in op.outputs if each.name in views},
            out_dtype=DType(out_dtype) if out_dtype else None,
            deterministic=deterministic,
            may_recompute=operator._plans.may_recompute,
        )
    new = {name: view.compact() for name, view in job.views.items() if name.startswith("new.")}
    return replace(job, views=job.views | new)


def views_of(tensors: Sequence[torch.Tensor], names: str) -> dict[str, View]:
    return dict(zip(names.split(), map(view_of, tensors), strict=True))


def _device(tensors: Sequence[Any]) -> torch.device:
    return next(tensor.device for tensor in tensors if tensor is not None)


class _Forward:
    """A checked call that writes to none of its tensors."""

    def __init__(self, operator: Operator, tensors: list[Any], names: list[str], *settings: Any) -> None:
        op, examiner = operator._op, Examiner(operator.__name__)
        views = {name: examiner.view(of, f"`{name}`") for name, of in zip(names, tensors, strict=True)}
        job = job_of(operator, views, *settings)
        given = {each.name: names.index(each.name) for each in op.inputs if each.name in views}
        self._call = call = make_call(operator._plans, job, examiner.home, given, len(names))
        self._returned = [call.places[name] for name in returned_names(op, job)]
        states = [(call.places[f"new.{name}"], given[name]) for name in given if name in op.updates]
        self._unchanged = [] if call.updated else states  # by an empty batch
        self.repeat = None if self._unchanged else call_repeat(call, self._returned, tensors)

    def run(self, tensors: list[Any], addresses: list[int], parameters: list[Any]) -> list[torch.Tensor]:
        self._call.run(tensors, addresses, parameters)
        for new, old in self._unchanged:
            tensors[new].copy_(tensors[old])
        return [tensors[place] for place in self._returned]


def _forward(handle: str, tensors: list[Any], names: str, *settings: Any) -> list[torch.Tensor] | None:
    operator = pin(handle)
    parameters = join_parameters(operator._op, *settings[:2])
    family = handle, names, operator._signature.size_key(parameters), plain_shape(tensors[0]), *settings[2:]
    if (repeat := _checked.get(family)) and (results := repeat(list(tensors), parameters)) is not None:
        return results
    parts: list[Hashable] = [family]
    if (addresses := identify_plain(tensors, parts)) is None:
        return None
    forward = _checked.get(key := tuple(parts))
    if forward is None:
        if not all(map(is_plain, tensors)):
            return None
        forward = _Forward(operator, tensors, names.split(), *settings)
        remember(_checked, key, forward)
        remember(_checked, family, forward.repeat)
    return forward.run(list(tensors), addresses, parameters)


def _fake_forward(handle: str, tensors: list[Any], names: str, *settings: Any) -> list[torch.Tensor]:
    operator = pin(handle)
    job = job_of(operator, views_of(tensors, names), *settings)
    return [empty(job.views[name], _device(tensors)) for name in returned_names(operator._op, job)]


def _backward(
    handle: str, tensors: list[Any], layouts: list[int], wanted: str, *settings: Any
) -> list[torch.Tensor] | None:
    operator = pin(handle)
    parameters = join_parameters(operator._op, *settings[:2])
    key = handle, tuple(layouts), operator._signature.size_key(parameters), *settings[2:]
    backward = _checked.get(key)
    if backward is None:
        backward = Backward(
            operator._plans, job_of(operator, _decode_views(operator._op, layouts), *settings)
        )
        remember(_checked, key, backward)
    results = backward.repeat(list(tensors), parameters) or backward.run(list(tensors), parameters)
    if results is None:
        return None
    distinct: dict[int, torch.Tensor] = {}
    for name in wanted.split():
        result = results[backward.wrt.index(name)]
        result = result.clone() if id(result) in distinct else result
        distinct[id(result)] = result
    return list(distinct.values())


def _fake_backward(
    handle: str, tensors: list[Any], layouts: list[int], wanted: str, *settings: Any
) -> list[torch.Tensor]:
    views = _decode_views(pin(handle)._op, layouts)
    return [empty(views[name].compact(), _device(tensors)) for name in wanted.split()]


def _register(
    name: str, on_plain: Callable[..., list[torch.Tensor] | None], fake: Callable[..., Any]
) -> None:
    """`on_plain` gives None unless all its tensors are plain."""
    overload = getattr(torch.ops.normgen, name).default
    dispatch, grad_enabled, modes = (
        overload._op,
        torch.is_grad_enabled,
        torch._C._is_torch_function_mode_enabled,
    )

    def dispatched(handle: str, *arguments: Any) -> list[torch.Tensor]:
        if (results := on_plain(handle, *arguments)) is None:
            raise CallError(f"{pin(handle).__name__}: a tensor that {name} reads has no values in memory")
        return results

    # Compiled graphs call the overload, and the dispatcher would more than double their time on the host.
    def direct(*arguments: Any, **keywords: Any) -> Any:
        unusual = keywords or grad_enabled() or is_watched() or modes()
        results = None if unusual else on_plain(*arguments)
        return dispatch(*arguments, **keywords) if results is None else results

    overload._op = direct
    LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normgen::{name}", fake, lib=LIBRARY)


_register("forward", _forward, _fake_forward)
_register("backward", _backward, _fake_backward)
