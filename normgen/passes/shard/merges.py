"""For each reduction: what a rank computes from its own shard, and how the ranks' results are merged."""

from collections.abc import Callable

from normgen.ir.dtypes import DType
from normgen.ir.nodes import Node, Reduce, Scatter, Size
from normgen.ir.parts import Parts
from normgen.ir.primitives import apply
from normgen.ir.reductions import REDUCTIONS, selects

RANK = "shard.rank"  # the axis along which the ranks' partial results lie

# Takes a value that a rank computes alone, and gives every rank's along RANK.
Exchange = Callable[[Node], Node]


class _Shards(Parts):
    sums_fit = False

    def __init__(self, exchange: Exchange, real: DType) -> None:
        self.axes, self.real, self._exchange = frozenset({RANK}), real, exchange

    def of(self, reduce: Reduce) -> Node:
        return self._exchange(reduce)

    def counts(self, moments: Reduce) -> Node:
        counts = self._exchange(Size(moments.over))
        return apply("div", counts, self.total(counts))

    def count(self, reduce: Reduce) -> Node:
        return self.total(self.counts(reduce))


def merged(local: Node, exchange: Exchange, real: DType) -> Node:
    """A reduction over all shards, given the same over one. Any other value is summed over the ranks."""
    shards = _Shards(exchange, real)
    if isinstance(local, Reduce):
        return REDUCTIONS[local.function].merge(local, shards)
    if isinstance(local, Scatter) and (selects(local) or local.function == "prod"):
        return Reduce(local.function, exchange(local), shards.axes)
    return shards.total(exchange(local))
