"""Sees each ATen operator that the code runs, and hands it to its rule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.torch.private import (
    FakeTensor,
    TorchDispatchMode,
    arguments_of,
    tree_leaves,
    tree_map,
    tree_map_only,
    without_dispatch_modes,
)
from normgen.torch.translation import indexing, private, rules, scatters  # noqa: F401
from normgen.torch.translation.assumptions import INTEGERS
from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import (
    COMPLEX_RULES,
    DECOMPOSED,
    RULES,
    OperatorCall,
    Recording,
    Translate,
)
from normgen.torch.translation.constants import literal
from normgen.torch.translation.memory import Memory, storage, without_put
from normgen.torch.translation.refusal import SIZE_FROM_DATA, Refuse, Untranslatable, why_no_rule
from normgen.torch.translation.sizes import flat
from normgen.torch.translation.terms import Value, reads_tensor

aten = torch.ops.aten
_EACH_ITS_OWN_DTYPE = ("broadcast_tensors",)
_REPEATING = ("expand", "expand_as", "broadcast_tensors", "meshgrid", "unfold")
_MAY_COPY = ("reshape", "reshape_as", "flatten", "contiguous")


class Operators(TorchDispatchMode):
    def __init__(self, recording: Recording, memory: Memory, refuse: Refuse) -> None:
        super().__init__()
        self.fakes = private.FakeTensorMode()
        self.names: list[str] = []  # of those that ran, in order
        self.log: list[str] = []  # each with its arguments, at the examples' sizes
        self.dtype_donors: list[Value] = []  # whose dtypes the running function may pass on as constants
        self.untracked: set[int] = set()  # the ids of results that autograd is sure to know nothing of
        self._repeating: set[int] = set()  # and of views in which a write to one element may change others
        self._recording, self._memory, self._refuse = recording, memory, refuse
        self._differentiates = torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.overloadpacket in (aten.promote_types, aten.result_type):
            return func(*args, **kwargs)
        spelt, declared = func.overloadpacket.__name__, arguments_of(func)
        name = spelt if spelt.endswith("__") else spelt.removesuffix("_")
        try:
            if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                return self._constant(args[0])
            if name in ("item", "_local_scalar_dense", "is_nonzero"):
                raise Untranslatable("it reads a tensor's value in Python, which no op can")
            is_known = func.namespace == "aten" and not any(each.is_out for each in declared)
            if is_known and name == spelt and not func.is_view and private.is_composite(func):
                with enable_reentrant_dispatch():
                    args, kwargs = self.autocast(func, args, kwargs)
            if is_known and not DECOMPOSED.isdisjoint((name, func.__name__)):
                return self._decompose(name, func, args, kwargs)
            if not is_known or name not in RULES:
                raise Untranslatable(why_no_rule(name, func))
            reshapes = torch.Tag.inplace_view in func.tags and name != "detach"
            if reshapes and any(given.fake is args[0] for given in self._memory.inputs):
                raise Untranslatable("it changes the shape of an input, which no op can")
            if not private.is_forward_grad_enabled():
                raise Untranslatable("it runs in an `autograd.Function`, which has a gradient of its own")
            named = {each.name: each.default_value for each in declared}
            named |= dict(zip(named, args, strict=False)) | kwargs
            examples = at_examples((args, kwargs))
            in_place = (name != spelt and not reshapes) or name.startswith("__i")
            return self.record(name, named, lambda: func(*examples[0], **examples[1]), in_place)
        except Untranslatable as reason:
            raise self._refuse(f"`{spelt}`: {reason}") from None
        except private.DynamicOutputShapeException:
            raise self._refuse(f"`{spelt}`: {SIZE_FROM_DATA}") from None

    def autocast(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The arguments of a composite function, in the dtype that autocast gives the last of its parts."""
        reals = [
            of for of in tree_leaves((args, kwargs)) if isinstance(of, Tensor) and of.is_floating_point()
        ]
        if not any(torch.is_autocast_enabled("cuda" if of.is_cuda else "cpu") for of in reals):
            return args, kwargs
        plain, keywords = at_examples((args, kwargs))
        with _only(self.fakes), private.above_autograd(), torch.no_grad():
            result = tree_leaves(func(*plain, **keywords))[0]
        if not torch.is_tensor(result) or not result.is_floating_point() or result.dtype is reals[0].dtype:
            return args, kwargs
        with _only(self.fakes), self:
            return tree_map_only(
                Tensor, lambda of: of.to(result.dtype) if of.is_floating_point() else of, (args, kwargs)
            )

    def _constant(self, real: Tensor) -> Tensor:
        """`torch.tensor([1, 2, 1])`, or a number that a function has made a tensor."""
        with without_dispatch_modes():
            value, numbers = literal(self._recording.sizes, real), real.tolist()
        self._recording.assume.dtypes_of(self.dtype_donors)
        fake = aten.lift_fresh.default(real)
        self._memory.bind(fake, value)
        self.log.append(repr(numbers))
        return fake

    def _decompose(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        earlier = len(self.names)
        with self:
            result = func.decompose(*args, **kwargs)
        if self.names[earlier:] not in ([], ["view"]):
            self.names[earlier:] = [name]
        return result

    def record(self, name: str, named: dict[str, Any], run: Callable[[], Any], in_place: bool = False) -> Any:
        arguments = {key: tree_map(self._argument, argument) for key, argument in named.items()}
        values = _values_among(arguments)
        if named.get("dtype") is not None:
            self._recording.assume.dtypes_of(self.dtype_donors)
        if name in ("index", "index_put"):  # before a fake tensor fails on a mask
            indexing.refuse_masks(arguments, self._recording.assume)
        if name == "one_hot":
            scatters.refuse_open_count(arguments)
        if name != "cat" and any(self._recording.sizes.of(flat(value.dims)) == 0 for value in values):
            raise Untranslatable("the translator takes an empty tensor only in `cat`")
        first = next(iter(named.values()))
        with _only(self.fakes):
            results = tree_leaves(result := run())
            if isinstance(first, Tensor) and first.device != results[0].device and _is_stored(values[0]):
                raise Untranslatable("it moves a tensor to another device, which no op can")
        translate = _rule_for(name, values, results[0].dtype)
        is_view = not in_place and isinstance(first, Tensor) and storage(first) == storage(results[0])
        if not (is_view or all(map(torch.is_floating_point, results))):  # integers wrap at their own width
            self._recording.assume.dtypes_of(value for value in values if value.dtype in INTEGERS)
        if RULES[name].broadcasts:
            values = aligned(self._recording, values)
            arguments = _with_values(arguments, iter(values))
        with without_dispatch_modes():
            call = OperatorCall(self._recording, name, arguments, values, results[0].dtype, in_place)
            found = translate(call)
        self._describe(name, named, results[0], in_place, is_view)
        stops = self._differentiates and not torch.is_grad_enabled()
        for key, value in call.written.items():
            self._memory.overwrite(named[key], value, stops=True, is_statistic=True)
        for tensor, value in zip(results, [found] if isinstance(found, Value) else found, strict=True):
            promotion = value.promotion if name in _EACH_ITS_OWN_DTYPE else call.promotion_to(tensor.dtype)
            value = value._replace(promotion=promotion)
            if in_place and name != "detach":
                self._memory.overwrite(tensor, value, stops)
            else:
                value = without_put(value)
                self._memory.bind(tensor, value.detached() if stops and tensor is not first else value)
        self._note_tracking(name, named, results, in_place, stops and not is_view)
        if name in _REPEATING or (is_view and id(first) in self._repeating):
            self._repeating.update(map(id, results))
        elif is_view and not stops and name not in _MAY_COPY:
            for view, lens in zip(results, call.lenses, strict=False):
                if view is not first:
                    self._memory.note_view(view, first, lens)
        if not in_place:
            self._note_sharing(call, first, results[0])
        return result

    def _describe(
        self, name: str, named: dict[str, Any], result: Tensor, in_place: bool, is_view: bool
    ) -> None:
        first = next(iter(named.values()))
        if result is not first or in_place:
            self.names.append("view" if is_view else name)
        if result.is_floating_point() and not (isinstance(first, Tensor) and first.is_floating_point()):
            self._recording.uses_default_dtype = True
        serials = tree_map_only(Tensor, lambda of: f"tensor {self._memory.serial(of)}", at_examples(named))
        self.log.append(f"{name} {list(serials.values())} {in_place} {torch.is_grad_enabled()}")

    def _note_tracking(
        self, name: str, named: dict[str, Any], results: Sequence[Tensor], in_place: bool, stops: bool
    ) -> None:
        operands = [of for of in tree_leaves(named) if isinstance(of, Tensor) and _is_differentiable(of)]
        is_untracked = name == "detach" or self.untracked.issuperset(map(id, operands))
        if in_place and not (is_untracked or stops):  # every alias is tracked from now on
            self.untracked.clear()
        new = (of for of in results if name == "detach" or not any(of is each for each in operands))
        self.untracked.update(id(of) for of in new if is_untracked or stops or not _is_differentiable(of))

    def _note_sharing(self, call: OperatorCall, source: Any, result: Tensor) -> None:
        """For the operators that give an alias or a copy, depending on their operand."""
        assume, may_share = self._recording.assume, partial(self._memory.may_share, source, result)
        if call.name in _MAY_COPY or (
            call.name == "to" and call.get("memory_format") not in (None, torch.preserve_format)
        ):
            may_share(partial(assume.layout, storage(source) == storage(result)))
        if call.name in ("to", "type_as") and not call.get("copy"):
            same_dtypes = partial(assume.dtypes_of, [call.first, self._memory.peek(result)])
            if source is result:  # nothing tells the two apart from now on
                same_dtypes()
            may_share(same_dtypes)
        if call.name == "index" and not any(ids.dims for ids in call["indices"] if ids is not None):
            may_share(_refuse_selection)

    def _argument(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if (value := self._memory.read(argument)).term.head == "put":
            raise Untranslatable("the translator cannot read an input after a write at positions")
        return value


def _values_among(arguments: dict[str, Any]) -> list[Value]:
    members = (of for each in arguments.values() for of in (each if isinstance(each, list) else [each]))
    return [each for each in members if isinstance(each, Value)]


def _with_values(arguments: dict[str, Any], values: Iterator[Value]) -> dict[str, Any]:
    def replaced(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(replaced, argument))
        return next(values) if isinstance(argument, Value) else argument

    return {key: replaced(argument) for key, argument in arguments.items()}


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_stored(value: Value) -> bool:
    """Whether it is more than a number, or a formula of positions."""
    return bool(value.term.axes) and reads_tensor(value.term)


def _rule_for(name: str, operands: Sequence[Value], dtype: torch.dtype) -> Translate:
    if dtype not in (*DTYPE_OF_TORCH, torch.complex64, torch.complex128):
        raise Untranslatable(f"the language has no {dtype}")
    if not (dtype.is_complex or any(each.dtype.is_complex for each in operands)):
        return RULES[name].translate
    if name not in COMPLEX_RULES:
        raise Untranslatable("the translator has no rule for it on complex numbers")
    return COMPLEX_RULES[name]


def _refuse_selection() -> None:
    raise Untranslatable("it writes where a tensor with no dimensions has selected a view")


def at_examples(arguments: Any) -> Any:
    return tree_map_only(torch.SymInt | torch.SymFloat, lambda size: size.node.hint, arguments)


@contextmanager
def _only(mode: private.FakeTensorMode) -> Iterator[None]:
    with without_dispatch_modes(), mode:
        yield
