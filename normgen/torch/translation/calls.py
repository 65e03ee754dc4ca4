"""One call of an ATen operator, as the rule that translates it sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from normgen.torch.translation.assumptions import Assumptions, family
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.size_terms import size_term
from normgen.torch.translation.sizes import Dim, Sizes, flat
from normgen.torch.translation.terms import Promotion, Term, Value, cast, reduce, term, within


@dataclass
class Recording:
    """What the rules of one translation share."""

    rounds: bool  # each operator's result, as eager PyTorch does; else only casts round
    takes_products: bool = False  # what takes many steps for each element, as `Recorder` lists it
    sizes: Sizes = field(default_factory=Sizes)
    history: list[Value] = field(default_factory=list)  # every value so far; the axes of each stay distinct
    partitions: list[tuple[Dim, tuple[Dim, ...]]] = field(
        default_factory=list
    )  # dimensions, with their parts
    pair: Dim = ()  # along which the terms of complex tensors hold their real and imaginary parts
    assume: Assumptions = field(default_factory=Assumptions)
    parameters: list[Term] = field(default_factory=list)  # a value of None is the seed
    norms: set[str] = field(default_factory=set)  # the names of PyTorch's norm operators that ran
    uses_running_stats: bool = False
    uses_default_dtype: bool = False
    is_random: bool = False


class Lens(NamedTuple):
    """How the term of a view follows from that of its base, and the base's from a write to the view."""

    read: Callable[[Term], Term]
    write: Callable[[Term, Term], Term]  # takes the base's old term and the view's new one


SAME_ELEMENTS = Lens(lambda base: base, lambda _, new: new)


@dataclass
class OperatorCall:
    recording: Recording
    name: str
    arguments: dict[str, Any]  # with a Value for each tensor, in the order of the schema
    operands: list[Value]  # all of those Values
    dtype: torch.dtype  # of the first result
    in_place: bool
    written: dict[str, Value] = field(default_factory=dict)  # arguments that it changes besides
    lenses: list[Lens] = field(default_factory=list)  # of its results, if they are views that can be written

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def sizes(self) -> Sizes:
        return self.recording.sizes

    @property
    def assume(self) -> Assumptions:
        return self.recording.assume

    @property
    def promotion(self) -> Promotion:
        """Of the first result."""
        return self.promotion_to(self.dtype)

    def promotion_to(self, dtype: torch.dtype) -> Promotion:
        """Of the result that has this dtype."""
        if self.get("dtype") is not None:
            return frozenset({dtype})
        if RULES[self.name].promotes and not self.in_place:
            return self.common_promotion(dtype)
        return self.common_promotion(dtype, [self["other"]] if self.name == "type_as" else self.operands[:1])

    def common_promotion(self, dtype: torch.dtype, operands: Sequence[Value] | None = None) -> Promotion:
        """Of operands that PyTorch has promoted to `dtype`. Those with no dimensions yield to others."""
        alike = [of for of in (self.operands if operands is None else operands) if of.dtype in family(dtype)]
        promotion = frozenset().union(*(of.promotion for of in [of for of in alike if of.dims] or alike))
        if promotion and self.assume.dtype_of(promotion) is dtype:
            return promotion
        self.assume.dtypes_of(alike)
        return frozenset({dtype})

    @property
    def first(self) -> Value:
        return next(iter(self.arguments.values()))

    def result(self, computed: Term, dims: Sequence[Dim]) -> Value:
        rounds = self.recording.rounds and self.dtype.is_floating_point and computed.head != "number"
        return Value(
            cast(computed, self.dtype, self.promotion) if rounds else computed, tuple(dims), self.dtype
        )

    def view(self, dims: Sequence[Dim], lens: Lens = SAME_ELEMENTS) -> Value:
        """The next result, which is a view of the first operand."""
        self.lenses.append(lens)
        return self.first._replace(term=lens.read(self.first.term), dims=tuple(dims))

    def keep_apart(self, *dims: Dim) -> None:
        """No tensor has all these dimensions, but a term does."""
        self.recording.history.append(Value(term(0), dims, torch.bool))

    def reduce(self, function: str, operand: Term, axes: Dim) -> Term:
        self.sizes.need_elements(within(operand, axes)[1])  # `reduce` takes one element for all of them
        return reduce(function, operand, axes)

    def place(self, dim: int, rank: int | None = None) -> int:
        if not (rank := len(self.first.dims) if rank is None else rank):
            raise Untranslatable("its operand has no dimensions")
        return dim % rank

    def reduced(self) -> tuple[Dim, tuple[Dim, ...]]:
        """The axes that `dim` names, and the dimensions that `keepdim` leaves."""
        dims, named = self.first.dims, self.get("dim")
        named = [named] if isinstance(named, int) else named
        places = set(map(self.place, named)) if named and dims else set(range(len(dims)))
        kept = [
            () if at in places else dim
            for at, dim in enumerate(dims)
            if self.get("keepdim") or at not in places
        ]
        axes = flat(dims[at] for at in sorted(places))
        self.sizes.need_elements(within(self.first.term, axes)[1])  # `reduce` takes one for all of them
        return axes, tuple(kept)

    def term(self, operand: Any) -> Term:
        if isinstance(operand, Value):
            return operand.term
        if isinstance(operand, torch.SymInt | torch.SymFloat):
            return self.size_term(self.sizes.from_env(operand.node.expr))
        if not isinstance(operand, int | float):
            raise Untranslatable(f"it takes a {type(operand).__name__}")
        return term(operand)

    def size_term(self, expression: Any) -> Term:
        return size_term(expression, self.sizes, self.sizes.axes)

    def parameter(self, name: str, value: float | None) -> Term:
        """A number that can change without a new kernel."""
        parameters = self.recording.parameters
        for known in parameters:
            if (known.name, repr(known.detail)) == (name, repr(value)):
                return known
        parameters.append(Term("parameter", detail=value, name=name))
        return parameters[-1]


Translate = Callable[[OperatorCall], Value | Sequence[Value]]
Translator = TypeVar("Translator", bound=Translate)


class Rule(NamedTuple):
    translate: Translate
    promotes: bool  # all its operands to the result's dtype; else that follows the first one, or `dtype=`
    broadcasts: bool  # its operands against each other


# By the operator's name, without the underscore of one that works in place.
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Translate] = {}  # for those of them that may take or give complex tensors
DECOMPOSED: set[str] = set()  # such names, or those of overloads


def rule(*names: str, promotes: bool = False, broadcasts: bool = False) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        RULES.update(dict.fromkeys(names, Rule(function, promotes, broadcasts)))
        return function

    return register


def decompose(*names: str) -> None:
    """PyTorch's own definition of these composite operators serves. It must not read a size."""
    DECOMPOSED.update(names)
