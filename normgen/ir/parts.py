"""A reduction of a whole from those of its parts, which are the shards of ranks or the shares of blocks."""

from abc import ABC, abstractmethod
from math import inf

from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Axes, Cast, Node, Reduce
from normgen.ir.primitives import apply


class Parts(ABC):
    """Gives what each part finds by itself, along `axes`. A part may be empty."""

    axes: Axes
    real: DType
    sums_fit = True  # the terms are scaled so that no sum of them overflows

    @abstractmethod
    def of(self, reduce: Reduce) -> Node: ...

    @abstractmethod
    def counts(self, moments: Reduce) -> Node:
        """How many elements each part has, in any one unit."""

    @abstractmethod
    def count(self, reduce: Reduce) -> Node:
        """How many all have."""

    def total(self, values: Node) -> Node:
        return Reduce("sum", values, self.axes)


def _sibling(function: str, reduce: Reduce) -> Reduce:
    return Reduce(function, reduce.value, reduce.over)


def alike(reduce: Reduce, parts: Parts) -> Node:
    return Reduce(reduce.function, parts.of(reduce), parts.axes)


def never(reduce: Reduce, parts: Parts) -> Node:
    raise ValueError(f"`{reduce.function}` must be finished in one kernel")


def mean(reduce: Reduce, parts: Parts) -> Node:
    if parts.sums_fit:
        return apply("div", parts.total(parts.of(_sibling("sum", reduce))), parts.count(reduce))
    return _average(reduce, parts, parts.of(reduce))


def count(reduce: Reduce, parts: Parts) -> Node:
    return parts.total(parts.of(reduce))


def _where_finite(tested: Node, value: Node) -> Node:
    return apply("where", apply("lt", apply("abs", tested), inf), value, 0.0)


def _average(reduce: Reduce, parts: Parts, values: Node) -> Node:
    counts = parts.counts(reduce)
    present = apply("where", apply("gt", counts, 0.0), apply("mul", counts, values), 0.0)
    return apply("div", parts.total(present), parts.count(reduce))


def pivot(reduce: Reduce, parts: Parts) -> Node:
    """Only distances from a value near the mean are added or squared, so constant data stays exact."""
    present, pivots = apply("gt", parts.counts(reduce), 0.0), parts.of(_sibling("pivot", reduce))
    largest = Reduce("max", apply("where", present, pivots, -inf), parts.axes)
    anchor = _where_finite(largest, largest)
    # The offset must be measured from the pivot as it will be stored.
    moved = apply("add", anchor, _average(reduce, parts, apply("sub", pivots, anchor)))
    return Cast(moved, parts.real, Kind.REAL)


def _distances(reduce: Reduce, parts: Parts) -> Node:
    whole = pivot(reduce, parts)
    apart = apply("sub", parts.of(_sibling("pivot", reduce)), whole)
    return apply("add", apart, parts.of(_sibling("offset", reduce)))


def offset(reduce: Reduce, parts: Parts) -> Node:
    return _where_finite(pivot(reduce, parts), _average(reduce, parts, _distances(reduce, parts)))


def variance(reduce: Reduce, parts: Parts) -> Node:
    centered = apply("sub", _distances(reduce, parts), offset(reduce, parts))
    return _average(reduce, parts, apply("add", parts.of(reduce), apply("mul", centered, centered)))


def greatest(reduce: Reduce, parts: Parts) -> Node:
    return Reduce("max", parts.of(reduce), parts.axes)


def _below_greatest(reduce: Reduce, parts: Parts) -> Node:
    return apply("sub", parts.of(reduce), greatest(reduce, parts))


def _rescaled(reduce: Reduce, top: str, parts: Parts) -> Node:
    return apply("mul", parts.of(reduce), apply("exp", _below_greatest(_sibling(top, reduce), parts)))


def rescaled_sum(reduce: Reduce, parts: Parts, top: str = "top") -> Node:
    return parts.total(_rescaled(reduce, top, parts))


def moment(reduce: Reduce, parts: Parts) -> Node:
    mass = _rescaled(_sibling("mass", reduce), "mass_top", parts)
    moved = apply("mul_or_zero", mass, _below_greatest(_sibling("peak", reduce), parts))
    return parts.total(apply("add", _rescaled(reduce, "mass_top", parts), moved))
