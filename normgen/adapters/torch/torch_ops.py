"""`torch.ops.normgen.forward` and `.backward`, which stand for every op in PyTorch's graphs.

Both are functional, as `register_autograd` demands: `forward` returns the outputs, then new state and saved
statistics. A call that writes state or `out=` is `update` where it can be, which spares a copy.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from normgen.adapters.torch import private
from normgen.adapters.torch.autograd import run_backward
from normgen.adapters.torch.symbols import comparable, for_pytorch
from normgen.adapters.torch.tensors import are_plain, empty, is_plain, view_of
from normgen.binding.jobs import Job
from normgen.binding.signature import Options
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import DType, Kind
from normgen.ir.op import Op
from normgen.ir.program import Role
from normgen.runtime.backward import Backward
from normgen.runtime.code import PythonCode
from normgen.runtime.definition import Definition, definition_of
from normgen.runtime.fastpath import FastPaths, code_for_lists, write_call
from normgen.runtime.memo import remember
from normgen.runtime.validate import validate

_DTYPES = list(DType)
_ABSENT = -1

# `names` are those of `tensors`, and `wrt` of the inputs that need gradients, with spaces between. A tensor
# with an output's name is one of `out=`, and only says how that result lies. AOTInductor passes an empty
# list as None.
_SETTINGS = "float[]? reals, SymInt[]? integers, str wrt, str out_dtype, bool deterministic, bool saves_all"
LIBRARY = torch.library.Library("normgen", "DEF")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_FORWARD = f"(str op, Tensor[] tensors, str names, {_SETTINGS}) -> Tensor[]"
# Backward is not given inputs that it does not read, so `layouts` describes them all. Its results may not
# alias, so `wanted` names only one of the inputs that have the same gradient.
_BACKWARD = f"(str op, Tensor?[] tensors, SymInt[] layouts, str wanted, {_SETTINGS}) -> Tensor[]"
# `names` are those of `read` and then of `written`, which has all that the job stores.
LIBRARY.define(
    f"update(str op, Tensor[] read, Tensor(a!)[] written, str names, {_SETTINGS}) -> ()", tags=_TAGS
)
# `copy_`, for the dtypes that Inductor has no code for.
LIBRARY.define("copy_bytes(Tensor(a!) target, Tensor source) -> ()", tags=_TAGS)


def encode_parameters(op: Op, parameters: Sequence[Any]) -> tuple[list[float], list[Any]]:
    pairs = list(zip(op.parameters, parameters, strict=True))
    reals = [float(value) for declared, value in pairs if declared.kind is Kind.REAL]
    return reals, [value for declared, value in pairs if declared.kind is not Kind.REAL]


def encode_settings(op: Op, parameters: Sequence[Any], options: Options) -> tuple[Any, ...]:
    wrt, out_dtype, *flags = options
    return *encode_parameters(op, parameters), " ".join(wrt or ()), str(out_dtype or ""), *flags


def pass_of(definition: Definition, name: str) -> Any:
    """The registered op for "forward" or "backward"."""
    return getattr(torch.ops.normgen, name if definition.sharding is None else f"sharded_{name}")


def parameters_of(op: Op, settings: Sequence[Any]) -> list[Any]:
    reals, integers = settings[0] or (), settings[1] or ()
    if not (reals and integers):
        return [*reals, *integers]
    next_real, next_integer = iter(reals).__next__, iter(integers).__next__
    return [next_real() if declared.kind is Kind.REAL else next_integer() for declared in op.parameters]


def encode_view(view: View | None) -> list[int]:
    if view is None:
        return [_ABSENT]
    return [_DTYPES.index(view.dtype), len(view.shape), *for_pytorch([*view.shape, *view.strides])]


def _decode_views(op: Op, layouts: Sequence[int]) -> dict[str, View]:
    numbers: Iterator[int] = iter(layouts)
    views = {}
    for declared in op.inputs:
        if (code := int(next(numbers))) != _ABSENT:
            rank = int(next(numbers))
            shape, strides = comparable(islice(numbers, rank)), comparable(islice(numbers, rank))
            views[declared.name] = View(_DTYPES[code], shape, strides)
    return views


def read_and_written(
    definition: Definition, tensors: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs that are no state, and all the others."""
    inputs, states = definition.signature.inputs, definition.op.updates
    read = {name: tensor for name, tensor in tensors.items() if name in inputs and name not in states}
    return read, {name: tensor for name, tensor in tensors.items() if name not in read}


def returned_names(op: Op, job: Job) -> list[str]:
    """The names of what `forward` returns."""
    names = [output.name for output in op.outputs] + [state.name for state in job.program.stored(Role.STATE)]
    return names + [name for name in job.program.stores if name not in names]


def job_of(
    definition: Definition, views: Mapping[str, View], settings: Sequence[Any], in_place: bool = False
) -> Job:
    """Unless `in_place`, it writes to none of the tensors that it is given."""
    wrt, out_dtype, *flags = settings[2:]
    options = Options(tuple(wrt.split()) or None, DType(out_dtype) if out_dtype else None, *flags)
    views = {
        name: of if in_place or name in definition.signature.inputs else of.compact()
        for name, of in views.items()
    }
    job = definition.forward_job(views, comparable(parameters_of(definition.op, settings)), options)
    for state in () if in_place else job.program.stored(Role.STATE):
        job.views[state.name] = job.views[state.name].compact()
    return job


def _forward(
    handle: str, tensors: list[Any], names: str, *settings: Any, in_place: bool = False
) -> list[torch.Tensor] | None:
    definition = definition_of(handle)
    op, parameters = definition.op, parameters_of(definition.op, settings)
    key = names, in_place, definition.signature.sizes(parameters), *settings[2:]
    if (paths := definition.registered.get(key)) is None:
        remember(definition.registered, key, paths := FastPaths())
    if definition.puts and not in_place:
        tensors = [
            empty(view_of(tensor).compact(), tensors).copy_(tensor) if name in definition.puts else tensor
            for tensor, name in zip(tensors, names.split(), strict=True)
        ]
    if (results := paths.run(tensors, parameters)) is not None or not are_plain(tensors):
        return results
    described = zip(tensors, names.split(), strict=True)
    found, home = validate(op.name, ((of, name, Role.DECLARED, False) for of, name in described))
    views = dict(zip(names.split(), found, strict=True))

    def write() -> PythonCode:
        job, code = job_of(definition, views, settings, in_place), code_for_lists(tensors, parameters)
        given = {name: at for at, name in enumerate(views) if in_place or name in definition.signature.inputs}
        for state in job.program.stored(Role.STATE):
            if in_place or state.owner in definition.puts:
                given[state.name] = given[state.owner]
        call = write_call(code, definition, job, home, given, tensors)
        for state in (job.program.tensors[name] for name in call.discarded if name not in given):
            code.body.append(f"array{call.places[state.name]}.copy_(array{given[state.owner]})")
        code.body.append(f"return [*{call.arrays(returned_names(op, job))}]")
        return code

    return paths.run_checked((home, *views.values()), write, tensors, parameters)


def _forward_in_place(handle: str, read: list[Any], written: list[Any], names: str, *settings: Any) -> Any:
    return _forward(handle, read + written, names, *settings, in_place=True)


def _update(handle: str, *arguments: Any) -> None:
    if _forward_in_place(handle, *arguments) is None:
        raise CallError(f"{definition_of(handle).op.name}: a tensor of the call has no values in memory")


def _copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    target.view(torch.uint8).copy_(source.view(torch.uint8))


def _fake_forward(handle: str, tensors: list[Any], names: str, *settings: Any) -> list[torch.Tensor]:
    definition = definition_of(handle)
    given = dict(zip(names.split(), map(view_of, tensors), strict=True))
    job = job_of(definition, given, settings)
    targets = {Role.STATE.of(name): view.compact() for name, view in given.items() if name in definition.puts}
    return [
        empty(targets.get(name) or job.views[name], tensors) for name in returned_names(definition.op, job)
    ]


def _backward(handle: str, tensors: list[Any], layouts: list[int], wanted: str, *settings: Any) -> Any:
    definition = definition_of(handle)
    parameters = parameters_of(definition.op, settings)
    key = tuple(layouts), definition.signature.sizes(parameters), *settings[2:]
    if (backward := definition.registered.get(key)) is None:
        backward = Backward(definition, job_of(definition, _decode_views(definition.op, layouts), settings))
        remember(definition.registered, key, backward)
    if (results := run_backward(backward, tensors, parameters)) is None:
        return None
    distinct = list(tensors)  # a result may be none of these, and no other result
    for name in wanted.split():
        result = results[backward.wrt.index(name)]
        distinct.append(result.clone() if any(result is other for other in distinct) else result)
    return distinct[len(tensors) :]


def _fake_backward(handle: str, tensors: list[Any], layouts: list[int], wanted: str, *_: Any) -> list[Any]:
    views = _decode_views(definition_of(handle).op, layouts)
    return [empty(views[name].compact(), tensors) for name in wanted.split()]


def _register(name: str, schema: str, on_plain: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """`on_plain` gives None unless all its tensors are plain."""

    def dispatched(handle: str, *arguments: Any) -> list[torch.Tensor]:
        if (results := on_plain(handle, *arguments)) is None:
            op = definition_of(handle).op.name
            raise CallError(f"{op}: a tensor that {name} reads has no values in memory")
        return results

    LIBRARY.define(name + schema, tags=_TAGS)
    _bypass_dispatcher(name, on_plain, returns=True)
    LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normgen::{name}", fake, lib=LIBRARY)


def _bypass_dispatcher(name: str, on_plain: Callable[..., Any], returns: bool) -> None:
    """Compiled graphs call the overload, and the dispatcher would more than double their time on the host."""

    def around(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def direct(*arguments: Any, **keywords: Any) -> Any:
            if keywords or torch.is_grad_enabled():
                return dispatch(*arguments, **keywords)
            if (
                private.is_watched()
                or private.has_function_mode()
                or (results := on_plain(*arguments)) is None
            ):
                return dispatch(*map(_without_subclasses, arguments))
            return results if returns else None

        return direct

    private.bypass_dispatcher(getattr(torch.ops.normgen, name).default, around)


def _without_subclasses(argument: Any) -> Any:
    """A graph's first run has a dispatch mode that fails on a subclass with no dispatch of its own."""
    if isinstance(argument, list):
        return list(map(_without_subclasses, argument))
    is_subclass = type(argument) not in (torch.Tensor, torch.nn.Parameter) and is_plain(argument)
    return private.without_subclass(argument) if is_subclass else argument


for _prefix in ("", "sharded_"):
    _register(f"{_prefix}forward", _FORWARD, _forward, _fake_forward)
    _register(f"{_prefix}backward", _BACKWARD, _backward, _fake_backward)
# Every rank must make the same exchanges in the same order.
private.keep_in_order(torch.ops.normgen.sharded_forward.default)
private.keep_in_order(torch.ops.normgen.sharded_backward.default)
_bypass_dispatcher("update", _forward_in_place, returns=False)
_bypass_dispatcher("copy_bytes", lambda *arguments: None, returns=False)  # only to be rid of subclasses
for _name, _write in (("update", _update), ("copy_bytes", _copy_bytes)):
    LIBRARY.impl(_name, _write, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normgen::{_name}", lambda *arguments: None, lib=LIBRARY)
