"""Finds the operands that an op may overwrite with its results, because nothing else will read them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from torch.fx import Graph, Node

from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.effects import Memory, is_view, memory_of
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import count, tensors_of
from normgen.torch.compiling.traits import Kind, kind_of


class Temporaries:
    """The tensors that a graph's products and ops allocate, and who reads each."""

    def __init__(self, graph: Graph, regions: Sequence[Region], visible: Memory) -> None:
        self._visible = visible
        self._stored = {node for region in regions for node in region.stored}
        self._holders = defaultdict[Hashable, list[Node]](list)
        for node in graph.nodes:
            for memory in memory_of([node]):
                self._holders[memory].append(node)

    def spent_by(self, region: Region, operands: Sequence[Node]) -> tuple[int, ...]:
        """By their places. None if the op has a backward pass, or if the caller gets one of its results."""
        if (
            any(needs_gradient(of, region.members[0]) for of in operands)
            or memory_of(region.stored) & self._visible
        ):
            return ()
        uses, members = Counter(memory for of in operands for memory in memory_of([of])), set(region.members)
        return tuple(
            place
            for place, operand in enumerate(operands)
            if [uses[memory] for memory in memory_of([operand])] == [1] and self._is_spent(operand, members)
        )

    def _is_spent(self, operand: Node, members: set[Node]) -> bool:
        (memory,) = memory_of([operand])
        holders = self._holders[memory]
        # An op may store a view in place of the value behind it.
        start = max((place for place, node in enumerate(holders) if node in self._stored), default=0)
        maker, *views = holders[start:]
        is_new = maker in self._stored or (kind_of(maker) is Kind.PRODUCT and len(tensors_of(maker)) == 1)
        if (
            not is_new
            or memory in self._visible
            or operand not in holders[start:]
            or count(operand) != count(maker)
        ):
            return False
        readers = {user for node in (maker, *views) for user in node.users}.difference(views)
        is_tracked = any(tensor.requires_grad for node in holders for tensor in tensors_of(node))
        return all(map(is_view, views)) and readers <= members and not is_tracked
