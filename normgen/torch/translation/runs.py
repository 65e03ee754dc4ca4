"""Translates a function or module once, for tensors of certain shapes, dtypes and attributes."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.binding.cases import Case
from normgen.binding.view import View
from normgen.torch.private import tree_leaves, tree_map_only, without_torch_function
from normgen.torch.translation.assumptions import family
from normgen.torch.translation.conditions import conditions
from normgen.torch.translation.functions import Functions
from normgen.torch.translation.private import showing_device_to
from normgen.torch.translation.recorder import Recorder, check_recordable
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.structure import Template, as_reals, holds_tensor, members, template_of
from normgen.torch.translation.terms import Promotion, Value, reduced_axes
from normgen.torch.translation.writer import write

_sqrt = math.sqrt


class TensorFacts(NamedTuple):
    """All that code can learn of a tensor."""

    view: View
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool
    is_cuda: bool  # what the code is told, which need not be true of `device`

    @staticmethod
    def of(name: str, tensor: Tensor) -> "TensorFacts":
        check_recordable(name, tensor)
        view = View(DTYPE_OF_TORCH[tensor.dtype], tuple(tensor.shape), tensor.stride())
        is_parameter = isinstance(tensor, nn.Parameter)
        return TensorFacts(
            view, tensor.dtype, tensor.device, tensor.requires_grad, is_parameter, tensor.is_cuda
        )

    def resized(self, shape: Sequence[int]) -> "TensorFacts":
        like = self.view.strides if len(shape) == len(self.view.shape) else None
        is_same = tuple(shape) == self.view.shape
        return self if is_same else self._replace(view=View.dense(self.view.dtype, shape, like))

    def tensor(self) -> Tensor:
        meta = torch.empty_strided(self.view.shape, self.view.strides, dtype=self.dtype, device="meta")
        requires_grad = self.requires_grad and self.dtype.is_floating_point
        return nn.Parameter(meta, requires_grad) if self.is_parameter else meta.requires_grad_(requires_grad)


class TraceRun(NamedTuple):
    case: Case
    recorder: Recorder
    error: Exception | None = None  # that the code raised
    template: Template = ()


@dataclass(frozen=True)
class TracedCode:
    """A function or module, with the arguments that it is traced on."""

    callee: Callable[..., Any]
    name: str
    arguments: Sequence[Any]
    rounds: bool = True  # as in `Recording`
    template: Template | None = None  # that every run must give

    def tensors(self) -> list[tuple[str, Tensor]]:
        """The op's inputs, with their names in the code. It takes a complex one as pairs of reals."""
        return [(name, as_reals(tensor)) for name, tensor in (*self.given(), *self.owned())]

    def given(self) -> list[tuple[str, Tensor]]:
        """The tensors in the arguments."""
        return [
            (name + path, member)
            for name, argument in zip(self._parameter_names(), self.arguments, strict=False)
            for path, member in members(argument).items()
            if isinstance(member, Tensor)
        ]

    def run(self, examples: Sequence[TensorFacts]) -> TraceRun:
        """The code gets its sizes as symbols, unless it does something else with those than with ints."""
        run = self._run(examples, symbols=True)
        if not run.recorder.recording.sizes.were_read:
            return run
        plain = self._run(examples, symbols=False)
        return run if plain.recorder.log == run.recorder.log and not run.error else plain

    def _run(self, examples: Sequence[TensorFacts], symbols: bool) -> TraceRun:
        """A refusal is a case too: it holds for all calls that come as far in the code."""
        first, template = examples[0], Template()
        told = torch.device("cuda:0" if first.is_cuda else "cpu")
        with torch.inference_mode(False), torch.enable_grad():
            device = None if told.type == first.device.type else told
            recorder, cause = Recorder(self.rounds, True, symbols, device, products=True), None
            try:
                found, template = self._translate(recorder, examples)
            except Untranslatable as reason:
                found = Case((), (), (), refusal=str(reason))
            except Exception as error:
                found, cause = Case((), (), (), refusal=f"it raises {type(error).__name__}: {error}"), error
        assume = recorder.recording.assume
        dtypes = [(frozenset({place}), family(each.dtype)) for place, each in enumerate(examples)]
        case = found._replace(
            ranks=[len(each.view.shape) for each in examples],
            dtypes=[(_stored(of), _stored(allowed)) for of, allowed in (*dtypes, *assume.dtypes)],
            flags=[(place, name, getattr(examples[place], name)) for place, name in sorted(assume.flags)],
        )
        return TraceRun(case, recorder, cause, template)

    def _translate(self, recorder: Recorder, examples: Sequence[TensorFacts]) -> tuple[Case, Template]:
        pairs = zip(self.tensors(), examples, strict=True)
        fakes = [recorder.input(name, each.tensor(), each.device) for (name, _), each in pairs]
        with _functions_of_sizes(), showing_device_to(Functions), _attributes_restored(self.callee):
            result, replaced = recorder.run(partial(self._call, fakes))
            results = recorder.run(
                lambda: [as_reals(of) for of in tree_leaves(result) if torch.is_tensor(of)]
            )
        template = template_of(result, recorder)
        if self.template not in (None, template):
            raise Untranslatable("it returns other things than it does for the examples")
        numbers = (of.node.hint if isinstance(of, torch.SymInt) else of for of in tree_leaves(result))
        recorder.log += [repr(of) for of in numbers if isinstance(of, int | float | str | None)]
        for place, tensor in replaced.items():
            recorder.inputs[place].update = _replacement(recorder, recorder.inputs[place].value, tensor)
        values = list(map(recorder.value, results))
        spec = write(recorder, self.name, values, for_people=True)
        case = Case(
            (),
            (),
            (),
            text=spec.text.rstrip(),
            outputs=[_stored(value.promotion) for value in values],
            conditions=conditions(recorder, spec.names),
            apart=sorted(recorder.recording.assume.apart),
        )
        return case, template

    def _call(self, fakes: Sequence[Tensor]) -> tuple[Any, dict[int, Any]]:
        """The result, and by its place among the inputs what `self.mean = ...` has put for a buffer."""
        with without_torch_function():
            pairs = zip(fakes, [of.is_complex() for _, of in (*self.given(), *self.owned())], strict=True)
        tensors = iter([torch.view_as_complex(fake) if is_complex else fake for fake, is_complex in pairs])
        arguments = tuple(
            tree_map_only(Tensor, lambda _: next(tensors), each) if holds_tensor(each) else each
            for each in self.arguments
        )
        before = {path: next(tensors) for path, _ in self.owned()}
        state, contents = dict(before), _identities(arguments)
        if isinstance(self.callee, nn.Module):
            result = torch.func.functional_call(self.callee, state, arguments)
        else:
            result = self.callee(*arguments)
        if _identities(arguments) != contents:
            raise Untranslatable("it changes a list or dictionary that it is given, which no op can")
        places = enumerate(before, len(fakes) - len(before))
        replaced = {place: state[path] for place, path in places if state[path] is not before[path]}
        return result, replaced

    def owned(self) -> list[tuple[str, Tensor]]:
        module = self.callee
        return [*module.named_parameters(), *module.named_buffers()] if isinstance(module, nn.Module) else []

    def _parameter_names(self) -> list[str]:
        try:
            function = self.callee.forward if isinstance(self.callee, nn.Module) else self.callee
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # it is built in
            parameters = []
        names = [of.name for of in parameters if of.kind in (of.POSITIONAL_ONLY, of.POSITIONAL_OR_KEYWORD)]
        return names + ["x"] * len(self.arguments)


def _identities(arguments: Sequence[Any]) -> list[dict[str, int]]:
    """Of all that is in the arguments."""
    return [{path: id(of) for path, of in members(each).items()} for each in arguments]


def _replacement(recorder: Recorder, old: Value, tensor: Any) -> Value:
    """The op writes it into the tensor that the module had."""
    if not isinstance(tensor, Tensor):
        raise Untranslatable("it replaces a buffer by something that is not a tensor")
    new = recorder.value(tensor)
    if new.promotion != old.promotion:
        recorder.recording.assume.dtypes_of([old, new])
    if new.dtype is not old.dtype or len(new.dims) != len(old.dims):
        raise Untranslatable("it replaces a buffer by a tensor of another dtype or rank")
    recorder.recording.sizes.match(old.dims, new.dims)
    recorder.recording.sizes.need_elements(reduced_axes(new.term))  # or the op would skip the write
    return new


def _stored(members: Promotion | Sequence[torch.dtype]) -> list[Any]:
    """With the language's name for each dtype."""
    return sorted((of if isinstance(of, int) else str(DTYPE_OF_TORCH[of]) for of in members), key=str)


@contextmanager
def _functions_of_sizes() -> Iterator[None]:
    """`math.sqrt` would fix a size at the example's, and NumPy's functions would not take one."""

    def root(number: Any) -> Any:
        return torch.sym_sqrt(number) if isinstance(number, torch.SymInt | torch.SymFloat) else _sqrt(number)

    def on_size(_size: Any, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if ufunc is np.sqrt and method == "__call__" and not keywords:
            return root(*operands)
        plain = {torch.SymInt: int, torch.SymFloat: float}
        return getattr(ufunc, method)(*(plain.get(type(of), lambda x: x)(of) for of in operands), **keywords)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(math, "sqrt", root))
        for kind in (torch.SymInt, torch.SymFloat):
            stack.enter_context(mock.patch.object(kind, "__array_ufunc__", on_size, create=True))
        yield


@contextmanager
def _attributes_restored(callee: Any) -> Iterator[None]:
    """Each run starts from the same module, and leaves no fake tensor in it."""
    modules = callee.modules() if isinstance(callee, nn.Module) else ()
    saved = [(vars(module), dict(vars(module))) for module in modules]
    try:
        yield
        for name, old, new in ((n, old, now.get(n)) for now, before in saved for n, old in before.items()):
            if isinstance(old, int | float) and new is not old and repr(new) != repr(old):
                raise Untranslatable(f"it changes the number `{name}` of a module, which an op cannot")
    finally:
        for now, before in saved:
            now.clear()
            now.update(before)
