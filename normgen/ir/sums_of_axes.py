"""`split` and `concat` as positions: where each part lies in the whole, and the gathers that say the same."""

from collections.abc import Sequence
from functools import reduce

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import AxisSum, Concat, Const, Factors, Gather, Node, Size, Split
from normgen.ir.primitives import apply, flat_position

_ZERO = {Kind.REAL: 0.0, Kind.INT: 0, Kind.BOOL: False}


def size_of(factors: Sequence[str]) -> Node:
    return Size(frozenset(factors)) if factors else Const(1)


def total_size(terms: Sequence[Factors]) -> Node:
    return reduce(lambda total, size: apply("add", total, size), map(size_of, terms)) if terms else Const(0)


def positions_among(factors: Factors, position: Node) -> tuple[Node, ...]:
    """Along each factor, from the row-major position over them all. Only the first can be out of range."""
    positions: list[Node] = []
    for factor in factors[:0:-1]:
        positions.insert(0, apply("remainder", position, size_of([factor])))
        position = apply("floor_div", position, size_of([factor]))
    return (position, *positions) if factors else ()


def as_gathers(node: Split | Concat) -> Node:
    whole, terms = node.sum.whole, node.sum.terms
    if isinstance(node, Split):
        return gathered(node.value, whole, _moved("add", flat_position(node.term), node.sum, node.place))
    position = flat_position(whole)
    parts = [
        gathered(part, terms[place], _moved("sub", position, node.sum, place))
        for place, part in enumerate(node.parts)
    ]
    result = parts.pop()
    while parts:
        result = apply("where", apply("lt", position, total_size(terms[: len(parts)])), parts.pop(), result)
    return result if result.kind is node.kind else apply("ne", result, 0)


def _moved(function: str, position: Node, axis_sum: AxisSum, place: int) -> Node:
    return apply(function, position, total_size(axis_sum.terms[:place])) if place else position


def gathered(source: Node, factors: Factors, position: Node) -> Node:
    """At a row-major position over the factors, which must be in range wherever the result is used."""
    pairs = zip(factors, positions_among(factors, position), strict=True)
    places = {axis: at for axis, at in pairs if axis in source.axes}
    if not places:
        return source
    return Gather(source, tuple(places), tuple(places.values()), Const(_ZERO[source.kind]), True)
