"""Writes the reductions of segments as sums, counts and maxima of whole rows, which atomics can find."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from math import inf

from normgen.ir.graph import Labels, rewrite, walk
from normgen.ir.nodes import Axes, Const, Gather, Index, Node, Reduce, Scatter, Size, axes_among
from normgen.ir.op import is_group
from normgen.ir.primitives import apply
from normgen.ir.segments import SAMPLED_EVERY, in_sums, moments_about, sibling
from normgen.schedule.measured import SHORTEST_SAMPLED

Count = Callable[[Axes], int]  # of the elements of some axes


def in_atomics(roots: Iterable[Node], labels: Labels, count: Count, deterministic: bool) -> dict[Node, Node]:
    roots = list(roots)
    paired = {_places(node) for node in walk(roots) if isinstance(node, Scatter) and node.function == "var"}

    def in_parts(node: Node) -> Node:
        if not isinstance(node, Scatter) or node.function not in ("mean", "var"):
            return node
        if node.function == "mean" and _places(node) not in paired:
            return in_sums(node)
        mean, variance = moments_about(_pivot(node, count, deterministic), node)
        return mean if node.function == "mean" else variance

    parts = rewrite(roots, in_parts, labels)
    rows = rewrite((parts[root] for root in roots), partial(_of_rows, count), labels)
    return {root: rows[parts[root]] for root in roots}


def _places(segment: Scatter) -> tuple[object, ...]:
    return segment.value, segment.picked, segment.positions, segment.over


def _crowding(segment: Scatter, count: Count) -> float:
    return count(segment.over & axes_among(segment.positions)) / max(count(frozenset(segment.picked)), 1)


def _pivot(segment: Scatter, count: Count, deterministic: bool) -> Node:
    """The mean of a sample. That has the start of every run, so it is all of an unsorted segment."""
    rows = sorted(segment.over & axes_among(segment.positions))
    value, positions = segment.value, segment.positions
    if (
        len(rows) == 1
        and not (deterministic or is_group(rows[0]))
        and _crowding(segment, count) >= SHORTEST_SAMPLED
    ):
        row, along = Index(rows[0]), (rows[0],)
        starts = (apply("ne", at, Gather(at, along, (apply("sub", row, 1),), Const(-1))) for at in positions)
        sampled = reduce(partial(apply, "or"), starts, apply("eq", apply("remainder", row, SAMPLED_EVERY), 0))
        value = Gather(value, along, (apply("where", sampled, row, -1),), Const(0.0))
        positions = tuple(apply("where", sampled, at, -1) for at in positions)
    mean = in_sums(Scatter(value, segment.picked, positions, segment.over, "mean", False, True))
    return apply("where", apply("lt", apply("abs", mean), inf), mean, 0.0)


def _of_rows(count: Count, node: Node) -> Node:
    """Axes that the positions lack are reduced before or afterwards, whichever leaves less in between."""
    if not isinstance(node, Scatter) or not node.in_runs:
        return node
    function, rows = node.function, node.over & axes_among(node.positions)
    if function == "min":
        return apply("neg", _of_rows(count, sibling("max", node, apply("neg", node.value))))
    if not (within := node.over - rows):
        return node

    def scattered(value: Node) -> Node:
        return Scatter(value, node.picked, node.positions, rows, function, node.reported, True)

    if function == "count":
        return apply("mul", scattered(node.value), Size(within))
    if count(within) < _crowding(node, count) and within.isdisjoint(node.picked):
        return Reduce(function, scattered(node.value), within)
    return scattered(Reduce(function, node.value, within))
