"""The axes behind tensors' dimensions, and the conditions on their sizes under which a translation holds.

Code runs on tensors of the examples' sizes, but whenever it asks for a size it gets a symbol.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from normgen.torch.translation.private import (
    CeilToInt,
    FloorDiv,
    FloorToInt,
    IntTrueDiv,
    LocalSource,
    Mod,
    int_oo,
)
from normgen.torch.translation.refusal import Untranslatable

Size = Any  # a SymPy expression of the inputs' sizes; conditions make any fraction in it whole


@dataclass(eq=False)
class Axis:
    size: Size
    parts: tuple["Axis", ...] = ()  # its factors, or the one axis that it has turned out to be
    is_spatial: bool = False  # a norm over channels has taken it for a side of an image
    letters: str = "KPQ"  # to name it by, if no input has it


Dim = tuple[Axis, ...]  # outermost first; none if its size is one


def leaves(axes: Iterable[Axis]) -> Dim:
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis]))


def flat(dims: Iterable[Dim]) -> Dim:
    return leaves(axis for dim in dims for axis in dim)


def ratio(size: Size, divisor: Size) -> Size:
    """In lowest terms."""
    return sympy.cancel(found) if (found := size / divisor).has(sympy.Add) else found


def floor_divided(size: Size, divisor: Size) -> Size:
    top, bottom = sympy.sympify(size).as_numer_denom()
    over, under = sympy.sympify(divisor).as_numer_denom()
    return FloorDiv(sympy.expand(top * under), sympy.expand(bottom * over))


def _as_floor_divisions(size: Size) -> Size:
    """`math.ceil(a / b)` and `math.floor(a / b)`."""

    def is_rounded(each: Any) -> bool:
        return isinstance(each, CeilToInt | FloorToInt) and isinstance(each.args[0], IntTrueDiv)

    def divided(each: Any) -> Size:
        top, bottom = each.args[0].args
        return -FloorDiv(-top, bottom) if isinstance(each, CeilToInt) else FloorDiv(top, bottom)

    return size.replace(is_rounded, divided)


class Sizes:
    def __init__(self) -> None:
        self.env = ShapeEnv(duck_shape=False)  # which notes the branches that the code takes on sizes
        self._in_env: dict[sympy.Symbol, sympy.Symbol] = {}  # on demand: the first takes half a second
        self.axes: dict[sympy.Symbol, Axis] = {}  # of the inputs' dimensions
        self.conditions: list[Any] = []
        self.bounds: list[Any] = []  # conditions that a signature cannot state, such as that a slice fits
        self._examples: dict[sympy.Symbol, sympy.Integer] = {}
        self._known: dict[sympy.Symbol, Size] = {}
        self._rounded: set[Size] = set()  # quotients that need not be exact, whatever they are in the example

    @property
    def were_read(self) -> bool:
        """Whether the code has got a symbol."""
        return bool(self._in_env)

    def input_dim(self, example: int) -> Dim:
        if example == 1:
            return ()
        symbol = sympy.Symbol(f"size{len(self.axes)}", integer=True, nonnegative=True)
        self._examples[symbol], self.axes[symbol] = sympy.Integer(example), Axis(symbol)
        return (self.axes[symbol],)

    def new_dim(self, size: Size, letters: str = "KPQ") -> Dim:
        return () if size == 1 else (Axis(sympy.sympify(size), letters=letters),)

    def derived_dim(self, size: Size, letters: str) -> Dim:
        """For a size that an operator works out. One that is 1 in the example must stay so, to broadcast."""
        size = self.length(sympy.sympify(size))
        self._rounded |= size.atoms(FloorDiv)
        if self.example(size) == 1:
            self.equate(size, sympy.S.One)
            return ()
        return self.new_dim(size, letters)

    def of(self, axes: Iterable[Axis]) -> Size:
        return self.now(sympy.prod((axis.size for axis in leaves(axes)), sympy.S.One))

    def now(self, size: Size) -> Size:
        """In the fewest symbols, by the equalities that are known."""
        size = sympy.sympify(size).xreplace(self._known)
        return sympy.expand(size) if size.has(sympy.Add) else size

    def example(self, size: Size) -> Any:
        return sympy.sympify(size).xreplace(self._examples)

    def for_code(self, size: Size) -> Any:
        """An int or a SymInt."""
        if size.is_number:
            return int(size)
        whole = size if size.is_integer else FloorDiv(*size.as_numer_denom())
        for symbol in sorted(size.free_symbols - self._in_env.keys(), key=str):
            example, source = int(self._examples[symbol]), LocalSource(symbol.name)
            self._in_env[symbol] = self.env.create_symbol(
                example, source, DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True
            )
            self.env.constrain_symbol_range(self._in_env[symbol], 0, int_oo)
        return self.env.create_symintnode(whole.xreplace(self._in_env), hint=int(self.example(size)))

    def from_env(self, expression: Any) -> Any:
        return _as_floor_divisions(self._renamed(expression))

    def _renamed(self, expression: Any) -> Any:
        return expression.xreplace({theirs: ours for ours, theirs in self._in_env.items()})

    def from_code(self, number: Any, exact: bool = True) -> Size:
        """With `exact`, a quotient that has no remainder in the example is required to stay so."""
        if not isinstance(number, torch.SymInt):
            return sympy.Integer(number)

        def divided(size: Size, divisor: Size) -> Size:
            rounded = floor_divided(size, divisor)
            return rounded if rounded in self._rounded else self.quotient(size, divisor)

        size = self._renamed(number.node.expr)
        return self.now(_as_floor_divisions(size.replace(FloorDiv, divided) if exact else size))

    def quotient(self, size: Size, divisor: Size) -> Size:
        """Rounded down. One that is exact in the example is required to stay so."""
        if self.example(size) % self.example(divisor):
            return floor_divided(size, divisor)
        if not (quotient := ratio(size, divisor)).is_integer:
            self.conditions.append(sympy.Eq(Mod(*quotient.as_numer_denom()), 0))
        return quotient

    def length(self, size: Size) -> Size:
        """A size that an axis can have."""
        size = self.now(size)
        if self.example(size) < 1:
            raise Untranslatable("it gives an empty tensor")
        if not size.is_nonnegative:
            self.bounds.append(size >= 0)
        return size

    def need_elements(self, axes: Iterable[Axis]) -> None:
        self.bounds += [self.of([axis]) > 0 for axis in leaves(axes)]

    def pin(self, size: Size) -> Size:
        for symbol in sorted(size.free_symbols, key=list(self.axes).index):
            self.equate(symbol, self._examples[symbol])
        return self.example(size)

    def equate(self, first: Size, second: Size) -> None:
        if self.example(first) != self.example(second):
            raise Untranslatable("it pairs dimensions of different sizes")
        first, second = self.now(first), self.now(second)
        if first == second:
            return
        if self.example(first) == 0:
            self.conditions.append(sympy.Eq((first - second).as_numer_denom()[0], 0))
            return
        if first.is_Symbol and second.is_Integer:  # as below, in a tenth of the time
            self.conditions.append(sympy.Eq(first, second, evaluate=False))
            self._learn(first, second)
            return
        factor = ratio(first, second)
        self.conditions.append(sympy.Eq(*factor.as_numer_denom()))
        for symbol in sorted(factor.free_symbols, key=list(self.axes).index, reverse=True):
            for value in (symbol / factor, symbol * factor):
                if symbol not in value.free_symbols and value.as_numer_denom()[1].is_number:
                    self._learn(symbol, value)
                    return

    def _learn(self, symbol: sympy.Symbol, value: Size) -> None:
        self._known = {key: of.xreplace({symbol: value}) for key, of in self._known.items()}
        self._known[symbol] = value

    def broadcast(self, shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
        dims: list[Dim] = [()] * max(map(len, shapes), default=0)
        for shape in shapes:
            for place, dim in enumerate(shape, len(dims) - len(shape)):
                if dim and dims[place]:
                    self.unify(dims[place], dim)
                dims[place] = dims[place] or dim
        return tuple(dims)

    def match(self, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
        """As `broadcast`, for shapes that must be equal."""
        dims = self.broadcast(shapes)
        for shape in shapes:
            for own, common in zip(shape, dims, strict=True):
                self.equate(self.of(common), self.of(own))
        return dims

    def fit(self, shape: Sequence[Dim], target: Sequence[Dim]) -> tuple[Dim, ...]:
        """As `broadcast`, where the target cannot grow."""
        dims = self.broadcast([target, shape])
        return self.match(target, dims[len(dims) - len(target) :])

    def unify(self, first: Dim, second: Dim) -> None:
        """Makes two dimensions consist of the same axes."""
        if self.example(self.of(first)) != self.example(self.of(second)):
            raise Untranslatable("it pairs dimensions of different sizes")
        while (first := leaves(first)) != (second := leaves(second)):
            if not (first and second):
                raise Untranslatable("it pairs dimensions that are split in different ways")
            if len(second) == 1 or len(first) == 1:
                (whole,), parts = (second, first) if len(second) == 1 else (first, second)
                self._join(whole, parts)
                continue
            smaller, larger = sorted((first[0], second[0]), key=lambda axis: self.example(axis.size))
            if smaller is larger:
                first, second = first[1:], second[1:]
            elif self.example(smaller.size) == self.example(larger.size):
                self._join(larger, (smaller,))
            else:
                self._split(larger, self.of([smaller]))

    def regroup(self, axes: Dim, sizes: Sequence[Size]) -> tuple[Dim, ...]:
        """The dimensions of a view."""
        pending, dims = list(leaves(axes)), []
        for place, size in enumerate(sizes):
            if size != 1 and all(later == 1 for later in sizes[place + 1 :]):
                self.equate(self.of(pending), size)
                dims.append(tuple(pending))
                pending = []
            else:
                dims.append(self._take(pending, size))
        if pending:
            raise Untranslatable("it drops a dimension whose size is one only in the example")
        return tuple(dims)

    def _take(self, pending: list[Axis], size: Size) -> Dim:
        taken = []
        while (size := self.now(size)) != 1 and pending:
            rest = ratio(size, self.of(pending[:1]))
            if self.example(rest) < 1 or (self.example(rest) == 1 and size.is_number and rest != 1):
                pending[:1] = self._split(pending[0], size)
                rest = sympy.S.One
            elif not self.example(rest).is_integer:
                raise Untranslatable("its new dimensions cut across the old ones")
            elif self.example(rest) == 1 and not rest.as_numer_denom()[1].is_number:
                self.equate(rest, sympy.S.One)
                rest = sympy.S.One
            taken.append(pending.pop(0))
            size = rest
        self.equate(size, sympy.S.One)
        return tuple(taken)

    def _split(self, axis: Axis, outer: Size) -> Dim:
        if self.example(axis.size) % self.example(outer):
            raise Untranslatable("its new dimensions cut across the old ones")
        factors = self.quotient(outer, sympy.S.One), self.quotient(self.of([axis]), outer)
        axis.parts = tuple(map(Axis, factors))
        return axis.parts

    def _join(self, axis: Axis, parts: Dim) -> None:
        if axis in parts:
            raise Untranslatable("it pairs an axis with a part of itself")
        self.equate(self.of([axis]), self.of(parts))
        axis.parts = parts
        parts[0].is_spatial |= axis.is_spatial
