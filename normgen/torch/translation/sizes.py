"""The axes behind tensors' dimensions, and the conditions on their sizes under which a translation holds.

Code runs on tensors of the examples' sizes, but whenever it asks for a size it gets a symbol.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from normgen.torch.translation.private import FloorDiv, LocalSource, Mod, int_oo
from normgen.torch.translation.refusal import Untranslatable

Size = Any  # a SymPy product of symbols and a fraction


@dataclass(eq=False)
class Axis:
    size: Size
    parts: tuple["Axis", ...] = ()  # its factors, or the one axis that it has turned out to be
    is_spatial: bool = False  # a norm over channels has taken it for a side of an image


Dim = tuple[Axis, ...]  # outermost first; none if its size is one


def leaves(axes: Iterable[Axis]) -> Dim:
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis]))


def flat(dims: Iterable[Dim]) -> Dim:
    return leaves(axis for dim in dims for axis in dim)


class Sizes:
    def __init__(self) -> None:
        self.env = ShapeEnv(duck_shape=False)  # which notes the branches that the code takes on sizes
        self._in_env: dict[sympy.Symbol, sympy.Symbol] = {}  # on demand: the first takes half a second
        self.axes: dict[sympy.Symbol, Axis] = {}  # of the inputs' dimensions
        self.conditions: list[Any] = []
        self.bounds: list[Any] = []  # conditions that a signature cannot state, such as that a slice fits
        self._examples: dict[sympy.Symbol, sympy.Integer] = {}
        self._known: dict[sympy.Symbol, Size] = {}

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

    def new_dim(self, size: Size) -> Dim:
        return () if size == 1 else (Axis(size),)

    def of(self, axes: Iterable[Axis]) -> Size:
        return self.now(sympy.prod((axis.size for axis in leaves(axes)), sympy.S.One))

    def now(self, size: Size) -> Size:
        """In the fewest symbols, by the equalities that are known."""
        return size.xreplace(self._known)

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
        return expression.xreplace({theirs: ours for ours, theirs in self._in_env.items()})

    def from_code(self, number: Any) -> Size:
        size = self.from_env(number.node.expr) if isinstance(number, torch.SymInt) else sympy.Integer(number)
        return self.now(size.replace(FloorDiv, self.quotient))

    def quotient(self, size: Size, divisor: Size) -> Size:
        """Rounded down. One that is exact in the example is required to stay so."""
        if self.example(size) % self.example(divisor):
            return self.pin(size) // self.pin(divisor)
        if not (quotient := size / divisor).is_integer:
            self.conditions.append(sympy.Eq(Mod(*quotient.as_numer_denom()), 0))
        return quotient

    def length(self, size: Size) -> Size:
        """A size that an axis can have."""
        size = self.now(size)
        if self.example(size) < 1:
            raise Untranslatable("it gives an empty tensor")
        return (
            size
            if all(power.as_base_exp()[0].is_Atom for power in size.as_ordered_factors())
            else self.pin(size)
        )

    def need_elements(self, axes: Iterable[Axis]) -> None:
        self.bounds += [self.of([axis]) > 0 for axis in leaves(axes)]

    def pin(self, size: Size) -> Size:
        for symbol in sorted(size.free_symbols, key=list(self.axes).index):
            self.equate(symbol, self._examples[symbol])
        return self.example(size)

    def equate(self, first: Size, second: Size) -> None:
        if self.example(first) != self.example(second):
            raise Untranslatable("it pairs dimensions of different sizes")
        if (ratio := self.now(first / second)) == 1:
            return
        self.conditions.append(sympy.Eq(*ratio.as_numer_denom()))
        for symbol in sorted(ratio.free_symbols, key=list(self.axes).index, reverse=True):
            for value in (symbol / ratio, symbol * ratio):
                if symbol not in value.free_symbols and value.as_numer_denom()[1].is_number:
                    self._known = {key: of.xreplace({symbol: value}) for key, of in self._known.items()}
                    self._known[symbol] = value
                    return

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
            rest = size / self.of(pending[:1])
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
        axis.parts = Axis(self.quotient(outer, sympy.S.One)), Axis(self.quotient(self.of([axis]), outer))
        return axis.parts

    def _join(self, axis: Axis, parts: Dim) -> None:
        if axis in parts:
            raise Untranslatable("it pairs an axis with a part of itself")
        self.equate(self.of([axis]), self.of(parts))
        axis.parts = parts
        parts[0].is_spatial |= axis.is_spatial
