"""What a module's `forward` computes in one situation, and how to tell that situation again."""

from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normgen.adapters.torch.private import has_function_mode, jit_trace
from normgen.torch.patching.guard import ROOT, Guard, Operands
from normgen.torch.patching.layouts import NORMS, keeps_channels_last
from normgen.torch.patching.originals import unpatched
from normgen.torch.patching.private import is_any_autocast_enabled
from normgen.torch.patching.proxy import proxy_of
from normgen.torch.patching.reader import Reader
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.trace import operator_of
from normgen.torch.translation.writer import Spec, write


def traits(tensors: Sequence[Tensor]) -> Hashable:
    """All that a recording can learn of distinct tensors, but for their sizes."""
    return len(set(map(id, tensors))), *map(_traits_of, tensors)


def _traits_of(tensor: Tensor) -> Hashable:
    strides, ones = tensor.stride(), tuple([size == 1 for size in tensor.shape])
    order = sorted((place for place, one in enumerate(ones) if not one), key=strides.__getitem__)
    return (
        type(tensor),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        ones,
        *order,
        tensor.is_contiguous(),
    )


def layout_key(tensor: Tensor) -> tuple[Any, ...]:
    """All that a call can learn of a tensor, but for its values."""
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.shape, tensor.stride()


@dataclass(frozen=True, eq=False)
class Translation:
    """The spec of a `forward`, or the reason why it has none, with the conditions under which that holds."""

    operands: Operands  # gives None in any other situation
    fetch: Operands  # the same tensors, in any situation that has them
    traits: Hashable
    symbols: list[Any]  # for the operands' sizes other than one
    conditions: list[Any]
    spec: Spec | None
    refusal: str  # why there is no spec, unless `forward` raised an error
    operators: Sequence[str]
    needy: Sequence[int]  # the places of the operands that require a gradient
    written: Sequence[int]  # and of those that it overwrites
    differentiates: bool  # autograd records the call
    uses_running_stats: bool
    has_groups: bool  # it is a group or instance norm
    keeps_layout: bool  # its result stays channels-last
    is_like_input: bool  # its first result has the dimensions of its first argument

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        if traits(tensors) != self.traits:
            return False
        sizes = (size for tensor in tensors for size in tensor.shape if size != 1)
        values = dict(zip(self.symbols, sizes, strict=True))
        return all(condition.xreplace(values) for condition in self.conditions)


def translate(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Translation:
    """The code gets its sizes as symbols, unless it computes or reads something else with plain ints."""
    translation, names = _translate(symbolic := Recorder(), module, args, kwargs)
    if not symbolic.recording.sizes.were_read:
        return translation
    fixed, fixed_names = _translate(plain := Recorder(symbols=False), module, args, kwargs)
    return translation if (symbolic.log, names) == (plain.log, fixed_names) else fixed


def _translate(
    recorder: Recorder, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Translation, set[str]]:
    """Also gives the names that the code has looked up."""
    spec, refusal, is_like_input = None, "", False
    sizes = recorder.recording.sizes
    with closing(Reader(recorder)) as reader:
        try:
            values = list(map(recorder.value, _record(reader, recorder, module, args, kwargs)))
            operator_of(written := write(recorder, "norm", values))
            shapes = [list(map(sizes.of, of.dims)) for of in (values[0], recorder.inputs[0].value)]
            spec, is_like_input = written, shapes[0] == shapes[1]
        except Untranslatable as reason:
            refusal = str(reason)
        except Exception:  # the original will raise it too, or fake tensors fall short
            for symbol in sizes.axes:
                sizes.pin(symbol)
        reader.guard_settings()
        guard, taken = reader.guard, reader.tensors
    if recorder.recording.uses_default_dtype:
        guard.expect(guard.call(torch.get_default_dtype), torch.get_default_dtype())
    has_groups = bool(recorder.recording.norms & NORMS)
    keeps_layout = has_groups and keeps_channels_last(module)
    if has_groups:
        guard.expect(f"{guard.name(keeps_channels_last)}({ROOT})", keeps_layout)
    inputs = spec.inputs if spec else recorder.inputs
    for given, (tensor, variable, _) in taken.items():
        if given not in inputs:  # an operand is checked with its traits
            _guard_layout(guard, variable, tensor)
    own = [axis.size for given in inputs for dim in given.value.dims for axis in dim]
    others = {symbol: sizes.example(symbol) for symbol in sizes.axes if symbol not in own}
    conditions = [each.xreplace(others) for each in (*sizes.conditions, *sizes.bounds, *recorder.branches)]
    variables = [taken[given].variable for given in inputs]
    translation = Translation(
        operands=guard.define(variables),
        fetch=guard.define(variables, with_tests=False),
        traits=traits([taken[given].real for given in inputs]),
        symbols=own,
        conditions=[condition for condition in conditions if condition.free_symbols],
        spec=spec,
        refusal=refusal,
        operators=recorder.operators,
        needy=[place for place, given in enumerate(inputs) if given.requires_grad],
        written=[place for place, given in enumerate(inputs) if given.update],
        differentiates=torch.is_grad_enabled() and any(given.requires_grad for given in recorder.inputs),
        uses_running_stats=recorder.recording.uses_running_stats,
        has_groups=has_groups,
        keeps_layout=keeps_layout,
        is_like_input=is_like_input,
    )
    return translation, guard.strings


def _record(
    reader: Reader, recorder: Recorder, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Tensor]:
    """Runs the module's own `forward` on what the reader gives it, and returns its results."""
    guard = reader.guard
    guard.fail_if(f"len(args) != {len(args)} or len(kwargs) != {len(kwargs)}")
    _guard_modes(guard, next(filter(torch.is_tensor, (*args, *kwargs.values()))))
    positional = [reader.take(f"args[{place}]", "x", value) for place, value in enumerate(args)]
    named = {name: reader.take(guard.entry("kwargs", name), name, value) for name, value in kwargs.items()}
    arguments, proxy = list(recorder.inputs), proxy_of(reader.take(ROOT, "self", module))
    bases = unpatched(type(module)).__mro__
    result = recorder.run(lambda: proxy.inherited(bases, "forward")(*positional, **named))

    results = list(result) if type(result) is tuple and len(result) > 1 else [result]
    if any(given.update for given in arguments):
        raise Untranslatable("it overwrites its argument")
    if not all(issubclass(type(each), Tensor) and each.is_floating_point() for each in results):
        raise Untranslatable("it returns more than floating-point tensors")
    if not recorder.are_new(results):
        raise Untranslatable("it returns an input, or one tensor twice")
    if recorder.recording.is_random:
        raise Untranslatable("it draws random numbers, which would not be PyTorch's")
    reader.check_writes(results)
    return results


def _guard_modes(guard: Guard, first: Tensor) -> None:
    device = "cuda" if first.is_cuda else "cpu"
    guard.fail_if(guard.call(has_function_mode))
    guard.expect(guard.call(torch.is_grad_enabled), torch.is_grad_enabled())
    if not is_any_autocast_enabled():  # which is ten times as quick to ask
        guard.fail_if(guard.call(is_any_autocast_enabled))
        return
    guard.expect(guard.call(torch.is_autocast_enabled, device), torch.is_autocast_enabled(device))
    if torch.is_autocast_enabled(device):
        guard.expect(guard.call(torch.get_autocast_dtype, device), torch.get_autocast_dtype(device))


def _guard_layout(guard: Guard, variable: str, tensor: Tensor) -> None:
    guard.fail_if(guard.call(jit_trace))  # which would see the sizes being read
    guard.expect(f"type({variable})", type(tensor))
    guard.fail_if(f"{variable}.is_nested or {variable}.layout is not {guard.name(torch.strided)}")
    guard.fail_if(f"{guard.name(layout_key)}({variable}) != {guard.name(layout_key(tensor))}")
