"""Writes the reductions of segments as sums, counts and maxima of whole rows, which atomics can find."""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from normgen.ir.graph import Labels, rewrite, walk
from normgen.ir.nodes import Axes, Const, Index, Node, Reduce, Scatter, Size, axes_among
from normgen.ir.overflow import scaled_down
from normgen.ir.primitives import apply, reversed_order
from normgen.ir.products import is_real_product, over_all_elements
from normgen.ir.segments import SAMPLED_EVERY, in_sums, moments_about, sibling
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.lowering.gather import gather_at, in_range
from normgen.schedule.lowering.scatter import LONGEST_CHAIN, last_member, lower_scatter

SHORTEST_SAMPLED = 4  # rows of a segment; a sample of fewer spares nothing

SAMPLED_MEAN = "sampled_mean"  # a segment's function, until its rows are dims
_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio, whose multiples spread evenly

Count = Callable[[Axes], int]  # of the elements of some axes


def in_atomics(roots: Iterable[Node], labels: Labels, count: Count, deterministic: bool) -> dict[Node, Node]:
    roots = list(roots)
    paired = {_places(node) for node in walk(roots) if isinstance(node, Scatter) and node.function == "var"}

    def in_parts(node: Node) -> Node:
        if deterministic and isinstance(node, Scatter) and is_real_product(node):
            return over_all_elements(node)
        if not isinstance(node, Scatter) or node.function not in ("mean", "var"):
            return node
        has_variance = node.function == "var" or _places(node) in paired
        scaled = scaled_down(node, _most_terms(node, count), has_variance)
        segment, factor = scaled.operands
        assert isinstance(segment, Scatter)
        if not has_variance:
            return scaled.with_operands(in_sums(segment), factor)
        mean, variance = moments_about(_pivot(segment, count, deterministic), segment)
        return scaled.with_operands(mean if node.function == "mean" else variance, factor)

    parts = rewrite(roots, in_parts, labels)
    rows = rewrite((parts[root] for root in roots), partial(_of_rows, count), labels)
    return {root: rows[parts[root]] for root in roots}


def _places(segment: Scatter) -> tuple[object, ...]:
    return segment.value, segment.indexed, segment.positions, segment.over


def _crowding(segment: Scatter, count: Count) -> float:
    return count(segment.over & axes_among(segment.positions)) / max(count(frozenset(segment.indexed)), 1)


def _most_terms(segment: Scatter, count: Count) -> int:
    """That a sum leaves room for. Atomics on f32 drop what is below its normal range, so those get less."""
    rows = segment.over & axes_among(segment.positions)
    is_long = _crowding(segment, count) > LONGEST_CHAIN
    return count(segment.over - rows) * (count(rows) if is_long else min(count(rows), 4 * LONGEST_CHAIN))


def _pivot(segment: Scatter, count: Count, deterministic: bool) -> Node:
    """A finite value near the mean."""
    if deterministic or _crowding(segment, count) < SHORTEST_SAMPLED:
        return _finite(in_sums(_unreported("mean", segment)))
    return _unreported(SAMPLED_MEAN, segment)


def _unreported(function: str, segment: Scatter) -> Scatter:
    return Scatter(segment.value, segment.indexed, segment.positions, segment.over, function, False, True)


def _finite(value: Node) -> Node:
    return apply("where", apply("lt", apply("abs", value), inf), value, 0.0)


def lower_sampled_mean(lowering: Lowering, segment: Scatter) -> Node:
    """Of one row in every few, or else of the last. A segment that the sample misses is short."""
    space, rows = lowering.space, segment.over & axes_among(segment.positions)
    if space.size(segment.axes) == 0:
        return Const(0.0)
    if len(rows) != 1 or space.typical(rows) <= SAMPLED_EVERY or set(segment.indexed) - set(space.dims):
        return lowering.through_memory(_finite(_lowered_mean(lowering, _unreported("mean", segment))))
    (row,), within = rows, segment.over - rows
    draws = ceil_div(space.dims[row].size, SAMPLED_EVERY)
    draw = space.add_dim("draw", draws, -(-space.typical(rows) // SAMPLED_EVERY))
    # At places that follow no period, since the ids may.
    offset = apply("remainder", apply("shift_right", apply("mul", Index(draw), _GOLDEN), 28), SAMPLED_EVERY)
    at = {row: apply("add", apply("mul", Index(draw), SAMPLED_EVERY), offset)}
    exists = in_range(space, at[row], row)
    positions = tuple(apply("where", exists, gather_at(lowering, each, at), -1) for each in segment.positions)
    value, over = gather_at(lowering, segment.value, at), within | {draw}
    sampled = _lowered_mean(lowering, Scatter(value, segment.indexed, positions, over, "mean", False, True))
    last = gather_at(lowering, segment.value, {row: last_member(lowering, segment, row)})
    near = apply(
        "where", apply("eq", sampled, sampled), sampled, Reduce("mean", last, within) if within else last
    )
    return lowering.through_memory(_finite(near))


def _lowered_mean(lowering: Lowering, segment: Scatter) -> Node:
    def lowered(node: Node) -> Node:
        if isinstance(node, Size):
            return lowering.space.size_node(node.of)
        return lower_scatter(lowering, node) if isinstance(node, Scatter) else node

    def count(axes: Axes) -> int:  # one of size one is no dim
        return lowering.space.typical(axes.intersection(lowering.space.dims))

    mean = in_sums(segment)
    mean = rewrite([mean], partial(_of_rows, count))[mean]
    return rewrite([mean], lowered)[mean]


def _of_rows(count: Count, node: Node) -> Node:
    """Axes that the positions lack are reduced before or afterwards, whichever leaves less in between."""
    if not isinstance(node, Scatter) or not node.in_runs or node.function == SAMPLED_MEAN:
        return node
    function, rows = node.function, node.over & axes_among(node.positions)
    if function == "min":
        return reversed_order(_of_rows(count, sibling("max", node, reversed_order(node.value))))
    if not (within := node.over - rows):
        return node

    def scattered(value: Node) -> Node:
        return Scatter(value, node.indexed, node.positions, rows, function, node.reported, True)

    if function == "count":
        return apply("mul", scattered(node.value), Size(within))
    if count(within) < _crowding(node, count) and within.isdisjoint(node.indexed):
        return Reduce(function, scattered(node.value), within)
    return scattered(Reduce(function, node.value, within))
