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
    """The tensors that a graph's products and ops allocate, and that only one region reads."""

    def __init__(self, graph: Graph, regions: Sequence[Region], visible: Memory) -> None:
        self._visible = visible
        self._stored = {node for region in regions for node in region.stored}
        self._owners = {node: region for region in regions for node in region.members}
        holders = defaultdict[Hashable, list[Node]](list)
        for node in graph.nodes:
            for memory in memory_of([node]) - visible:
                holders[memory].append(node)
        self._readers: dict[Node, Region] = {}  # of each temporary, and of its views that show all of it
        for nodes in holders.values():
            self._note(nodes)

    def spent_by(self, region: Region, operands: Sequence[Node]) -> tuple[int, ...]:
        """By their places. There are none if the op has a backward pass, or the caller gets its result."""
        trains = any(needs_gradient(operand, region.members[0]) for operand in operands)
        if trains or memory_of(region.stored) & self._visible:
            return ()
        uses = Counter(memory for operand in operands for memory in memory_of([operand]))
        return tuple(
            place
            for place, operand in enumerate(operands)
            if self._readers.get(operand) is region and all(uses[of] == 1 for of in memory_of([operand]))
        )

    def _note(self, holders: list[Node]) -> None:
        """These nodes share one memory. An op may store a view in place of the value behind it."""
        start = max((place for place, node in enumerate(holders) if node in self._stored), default=0)
        maker, *views = holders[start:]
        is_new = maker in self._stored or (kind_of(maker) is Kind.PRODUCT and len(tensors_of(maker)) == 1)
        is_tracked = any(tensor.requires_grad for node in holders for tensor in tensors_of(node))
        if not is_new or is_tracked or not all(map(is_view, views)):
            return
        users = {user for node in (maker, *views) for user in node.users}.difference(views)
        readers = {self._owners.get(user) for user in users}
        if len(readers) == 1 and (reader := readers.pop()) is not None:
            self._readers |= {node: reader for node in (maker, *views) if count(node) == count(maker)}
