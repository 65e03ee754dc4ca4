"""Decides which views belong to a region, and what it gives to each of its readers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch.fx import Node

from normgen.torch.compiling.effects import Memory, is_view, memory_of
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import (
    count,
    example,
    hints,
    is_part,
    is_tuple,
    name_of,
    only_user,
    tensor_operands,
    tensors_of,
)
from normgen.torch.compiling.products import marks_bias
from normgen.torch.compiling.replay import Formula, Output
from normgen.torch.compiling.subgraph import Subgraph
from normgen.torch.compiling.traits import Kind, kind_of, traits_of

LARGE = 1 << 19  # elements; below that, a kernel takes less time than the host needs to launch it


@dataclass(eq=False)
class Region:
    """Nodes that one op stands for."""

    subgraph: Subgraph
    stored: list[Node]  # the values that its forward pass writes
    views: list[Node]  # of its inputs, for other nodes. Only its backward pass has work to do for these.
    repeated: list[Node] = field(default_factory=list)  # once for each reader of these after the first
    formula: Formula | None = None

    @property
    def members(self) -> Sequence[Node]:
        return self.subgraph.members

    @cached_property
    def computing(self) -> list[Node]:
        return [node for node in self.members if not is_view(node)]

    @property
    def outputs(self) -> list[Output]:
        nodes = [*self.stored, *self.views, *self.repeated]
        return [
            Output(node, example(node).requires_grad, at < len(self.stored)) for at, node in enumerate(nodes)
        ]

    @cached_property
    def reached(self) -> list[frozenset[Node]]:
        """For each output, the inputs to which PyTorch would pass its gradient."""
        sources = {node: frozenset({node}) for node in self._needy}
        for node in self.members:
            if any(tensor.requires_grad for tensor in tensors_of(node)):
                sources[node] = frozenset().union(*(sources.get(of, ()) for of in _differentiated(node)))
        return [sources.get(output.node, frozenset()) for output in self.outputs]

    @cached_property
    def cut_off(self) -> set[Node]:
        """The inputs that need a gradient, and that the outputs' gradients do not reach, as past `detach`."""
        return self._needy.difference(*self.reached) if any(self.reached) else set()

    @cached_property
    def _needy(self) -> set[Node]:
        return {node for node in self.subgraph.inputs if needs_gradient(node, self.members[0])}

    @property
    def size(self) -> int:
        """The elements of its largest tensor."""
        return max(map(count, [*self.subgraph.inputs, *self.stored]), default=0)


def _differentiated(node: Node) -> list[Node]:
    """Of its operands. `type_as` and its kin take only a dtype or a shape from the others."""
    return tensor_operands(node)[: 1 if name_of(node) == "to" or name_of(node).endswith("_as") else None]


def region_of(nodes: Sequence[Node], visible: Memory, gives_views: bool) -> Region | None:
    """None if the nodes are only views. Those views that are left out run in PyTorch, for free."""
    members = dict.fromkeys(nodes)
    views = []
    for source, family in _views_of_inputs(nodes).items():
        given = [node for node in family if not members.keys() >= node.users.keys()]
        is_read = any(user in members and user not in family for of in (source, *family) for user in of.users)
        if given and gives_views and _gathers_gradients(source, family, given, is_read, visible):
            views += given
        else:
            for node in _with_sources(given, family):
                del members[node]
    needed = {node for node in members if not members.keys() >= node.users.keys()}.difference(views)
    stored, live = list[Node](), set(views)
    for node in reversed(members):
        if node in needed and is_view(node) and not _can_be_stored(node, visible):
            needed.add(tensor_operands(node)[0])
        elif node in needed:
            stored.insert(0, node)
        if node in live or node in stored or traits_of(node).written:
            live.update([node, *node.all_input_nodes])
    if not live or any(map(is_tuple, stored)):
        return None
    return Region(Subgraph([node for node in members if node in live]), stored, views)


def _views_of_inputs(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """By the tensor outside that they are views of."""
    inside, sources, families = set(nodes), dict[Node, Node](), defaultdict(list)
    for node in filter(is_view, nodes):
        operand = tensor_operands(node)[0]
        if operand in sources or operand not in inside:
            sources[node] = sources.get(operand, operand)
            families[sources[node]].append(node)
    return families


def _gathers_gradients(
    source: Node, family: list[Node], given: list[Node], is_read: bool, visible: Memory
) -> bool:
    """Whether one kernel should put the views' gradients together, as for a query, key and value.

    `is_read` if the region computes from that tensor too.
    """
    if not needs_gradient(source, family[0]) or memory_of([source]) & visible or count(source) < LARGE:
        return False
    chain = Subgraph(family)
    if chain.numbers or any(map(is_tuple, given)) or not all(map(needs_gradient, given)):
        return False
    is_cut = len(given) > 1 and all(count(node) < count(source) for node in given)
    return is_cut or is_read


def _with_sources(given: list[Node], family: list[Node]) -> list[Node]:
    """These views, those that they come from, and the other parts of any tuple among them."""
    found = set(given)
    for node in reversed(family):
        if node in found:
            found.add(tensor_operands(node)[0])
    return [node for node in family if node in found or (is_part(node) and node.args[0] in found)]


def _can_be_stored(view: Node, visible: Memory) -> bool:
    """Whether it is all that is read of a value, so that the op can write it in place of that."""
    source = tensor_operands(view)[0]
    if is_part(view):
        return not is_view(source)
    if is_tuple(view) or marks_bias(view) or only_user(source) is not view or memory_of([view]) & visible:
        return False
    # PyTorch could skip the copy that such a reader makes of a slice, and return the stored tensor itself.
    if memory_of(user for user in view.users if kind_of(user) is Kind.FUSIBLE) & visible:
        return False
    tensor = example(view)
    is_expanded = any(
        size > 1 and not step for size, step in zip(hints(tensor.shape), hints(tensor.stride()), strict=True)
    )
    return not is_expanded and (not is_view(source) or _can_be_stored(source, visible))
