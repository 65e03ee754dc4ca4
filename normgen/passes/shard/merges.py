"""For each reduction: what a rank computes from its own shard, and how the ranks' results are merged."""

from collections.abc import Callable
from math import inf

from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Cast, Node, Reduce, Size
from normgen.ir.primitives import apply

RANK = "shard.rank"  # the axis along which the ranks' partial results lie

# Takes a value that a rank computes alone, and gives every rank's along RANK.
Exchange = Callable[[Node], Node]


def merged(local: Node, exchange: Exchange, real: DType) -> Node:
    """A reduction over all shards, given the same over one. Any other value is summed over the ranks."""
    match local:
        case Reduce("max" | "min" as function):
            return Reduce(function, exchange(local), frozenset({RANK}))
        case Reduce("mean", value, over):
            return apply("div", _total(exchange(Reduce("sum", value, over))), _total(exchange(Size(over))))
        case Reduce("pivot" | "offset" | "var"):
            return _moment(local, exchange, real)
    return _total(exchange(local))


def _total(parts: Node) -> Node:
    return Reduce("sum", parts, frozenset({RANK}))


def _where_finite(tested: Node, value: Node) -> Node:
    return apply("where", apply("lt", apply("abs", tested), inf), value, 0.0)


def _moment(local: Reduce, exchange: Exchange, real: DType) -> Node:
    """Only distances from a value near the mean are added or squared, so constant data stays exact."""
    counts = exchange(Size(local.over))
    present = apply("gt", counts, 0.0)  # the moments of an empty shard are NaN

    def average(parts: Node) -> Node:
        return apply("div", _total(apply("where", present, apply("mul", counts, parts), 0.0)), _total(counts))

    pivots = exchange(Reduce("pivot", local.value, local.over))
    largest = Reduce("max", apply("where", present, pivots, -inf), frozenset({RANK}))
    anchor = _where_finite(largest, largest)
    # The offset must be measured from the pivot as it will be stored.
    pivot = Cast(apply("add", anchor, average(apply("sub", pivots, anchor))), real, Kind.REAL)
    if local.function == "pivot":
        return pivot
    distances = apply("add", apply("sub", pivots, pivot), exchange(Reduce("offset", local.value, local.over)))
    offset = _where_finite(pivot, average(distances))
    if local.function == "offset":
        return offset
    centered = apply("sub", distances, offset)
    return average(apply("add", exchange(local), apply("mul", centered, centered)))
