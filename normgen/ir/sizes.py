"""The sizes that follow from others, and the sums that sizes must meet."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, AxisSum, Const, Map, Node, Size

# Python's own, since a size may be a symbol of a traced graph.
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_div": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "maximum": max,
    "minimum": min,
}
LARGEST_SIZE = 2**63 - 1

Extents = dict[str, tuple[int, ...]]  # one size for an axis, zero or more for a group


class SizeFault(Exception):
    """Sizes that break a rule. The caller says where."""


def sources_of(size: Node) -> Axes:
    return NO_AXES.union(*(node.of for node in walk([size]) if isinstance(node, Size)))


def size_from(expression: Node, extents: Mapping[str, tuple[int, ...]]) -> int:
    """One above LARGEST_SIZE if any step of it is beyond that, since products could grow without bound."""
    values: dict[Node, Any] = {}
    for node in walk([expression]):
        if isinstance(node, Map):
            values[node] = SIZE_FUNCTIONS[node.function](*(values[operand] for operand in node.operands))
        elif isinstance(node, Size):
            values[node] = prod(size for axis in sorted(node.of) for size in extents[axis])
        else:
            assert isinstance(node, Const)
            values[node] = node.value
        if isinstance(values[node], int) and abs(values[node]) > LARGEST_SIZE:
            return LARGEST_SIZE + 1
    return values[expression]


@dataclass(frozen=True, eq=False)
class SizeRules:
    """What an op says of its sizes, besides the shapes of its tensors."""

    derived: dict[str, Node] = field(default_factory=dict)  # by axis, each after those that it needs
    sums: tuple[AxisSum, ...] = ()

    def sources(self, axis: str) -> Axes:
        """The axes that an axis follows from in the end: itself, if it is not derived."""
        found = frozenset({axis})
        for derived in reversed(self.derived):
            if derived in found:
                found = found - {derived} | sources_of(self.derived[derived])
        return found

    @property
    def axes(self) -> Axes:
        """All that some rule binds."""
        sources = map(sources_of, self.derived.values())
        return NO_AXES.union(self.derived, *sources, *(each.axes for each in self.sums))

    def due(self, extents: Extents) -> Iterator[tuple[str, int]]:
        """Each derived axis with its size, if `extents` has what it follows from by then."""
        for axis, expression in self.derived.items():
            if sources_of(expression) <= extents.keys():
                yield axis, size_from(expression, extents)

    def apply(self, extents: Extents) -> None:
        """Adds the sizes that follow from those in `extents`, and checks all that it can."""
        for axis, size in self.due(extents):
            if size < 0 or (isinstance(size, int) and size > LARGEST_SIZE):
                raise SizeFault(self._bad_size(axis, size, extents))
            if extents.setdefault(axis, (size,)) != (size,):
                given = self._given(sources_of(self.derived[axis]), extents)
                raise SizeFault(f"`{axis}` is {extents[axis][0]} in an input, but {given} makes it {size}")
        for each in self.sums:
            if each.axes <= extents.keys() and not holds(each, extents):
                raise SizeFault(self._unmet(each, extents))

    def _bad_size(self, axis: str, size: int, extents: Extents) -> str:
        sources = sources_of(self.derived[axis])
        if size > LARGEST_SIZE:
            return f"the formula of `{axis}` passes the limit of 2^63 - 1"
        if solved := next((each for each in self.sums if each.axes == sources | {axis}), None):
            return f"`{solved}` cannot hold with {self._given(sources, extents)}"
        return f"`{axis}` would be {size} with {self._given(sources, extents)}, which is no size of an axis"

    def _unmet(self, axis_sum: AxisSum, extents: Extents) -> str:
        solved = (
            a
            for a in axis_sum.axes & self.derived.keys()
            if sources_of(self.derived[a]) | {a} == axis_sum.axes
        )
        return f"`{axis_sum}` cannot hold with {self._given(axis_sum.axes.difference(solved), extents)}"

    @staticmethod
    def _given(axes: Axes, extents: Extents) -> str:
        return ", ".join(f"{axis} = {prod(extents[axis])}" for axis in sorted(axes)) or "its formula"


def sides(axis_sum: AxisSum, extents: Extents) -> tuple[int, int]:
    """The size of the whole, and that of the terms together."""
    whole, *terms = (prod(extents[axis][0] for axis in each) for each in (axis_sum.whole, *axis_sum.terms))
    return whole, sum(terms)


def holds(axis_sum: AxisSum, extents: Extents) -> bool:
    whole, terms = sides(axis_sum, extents)
    return bool(whole == terms)
