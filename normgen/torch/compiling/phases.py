"""Divides the nodes between products into groups that can each run as one, with no cycle among them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch.fx import Node

from normgen.torch.compiling.boundaries import LARGE
from normgen.torch.compiling.effects import is_view
from normgen.torch.compiling.nodes import bytes_of, count, is_part, is_tuple, tensor_operands
from normgen.torch.compiling.traits import Kind, kind_of, traits_of

_SMALL_BYTES = 1 << 17  # so few cost less than a launch
_SMALL_ELEMENTS = 1 << 23  # a kernel on so few takes less time than the host needs for a call
_MAY_GROW = 1.25  # the bytes that wait for a later phase, when work moves there


def groups(
    nodes: Sequence[Node], taken: set[Node], effects: Mapping[Node, list[Node]]
) -> tuple[list[list[Node]], dict[Node, int]]:
    """Of the `taken` among one segment's nodes, and the phase of each node.

    A node's phase counts the other work, such as products, that must come before it. It starts in the
    earliest, and moves to the phase of its users if that leaves no more bytes waiting.
    """
    phases: dict[Node, int] = {}
    for node in nodes:
        after_operands = (
            phases[of] + _is_wall(of, node, taken) for of in node.all_input_nodes if of in phases
        )
        phases[node] = max([0, *after_operands, *(phases[of] + 1 for of in effects[node])])
    fixed = {earlier for node in nodes for earlier in effects[node]}
    by_phase = defaultdict[int, set[Node]](set)
    for node in taken:
        by_phase[phases[node]].add(node)
    found = []
    for phase in range(max(by_phase, default=-1) + 1):
        members = by_phase[phase]
        for moved in deferrable(sorted(members), taken, fixed):
            later = min(phases[user] for node in moved for user in node.users if user not in moved)
            phases |= dict.fromkeys(moved, later)
            by_phase[later].update(moved)
            members.difference_update(moved)
        found += _side_by_side(connected(sorted(members)))
    return found, phases


def _side_by_side(components: list[list[Node]]) -> list[list[Node]]:
    """Small ones of a phase make one call if they serve one node, or write state at the same positions."""
    groups: list[list[Node]] = []
    by_link: dict[Node, list[Node]] = {}
    for nodes in components:
        links = [user for node in nodes for user in node.users if kind_of(user) is Kind.PRODUCT]
        links += [of for node in nodes if traits_of(node).written for of in tensor_operands(node)[1:]]
        is_small = max(map(count, nodes)) < _SMALL_ELEMENTS and not all(map(is_view, nodes))
        group = next((by_link[link] for link in links if link in by_link), None) if is_small else None
        if group is None:
            groups.append(group := [])
        group += nodes
        by_link |= dict.fromkeys(links if is_small else (), group)
    return list(map(sorted, groups))


def _is_wall(operand: Node, reader: Node, taken: set[Node]) -> bool:
    """Whether the operand has to be in memory. Under a window, each element would be computed many times."""
    if operand not in taken:
        return kind_of(operand) is not Kind.NUMBER
    return (
        reader in taken and traits_of(reader).has_window and not is_view(operand) and count(operand) >= LARGE
    )


def deferrable(
    members: Sequence[Node], taken: Collection[Node], fixed: Collection[Node] = ()
) -> list[list[Node]]:
    """Sets of members that only `taken` nodes outside read, and that are better done with those.

    Each comes before the sets that it reads.
    """
    inside, free = set(members), set[Node]()
    for node in reversed(members):
        readers = (
            user in taken and (user in free or user not in inside) and not _is_wall(node, user, {node, user})
            for user in node.users
        )
        if node.users and node not in fixed and all(readers):
            free.add(node)
    free -= {node for node in free if is_part(node) and node.args[0] not in free}
    found, moved = [], set[Node]()
    for component in connected(sorted(free), by_operands=False):
        singles = ([node] for node in reversed(component) if not (is_part(node) or is_tuple(node)))
        for nodes in (component, *singles):
            users = {user for node in nodes for user in node.users}.difference(nodes)
            if moved.isdisjoint(nodes) and users & inside <= moved and _adds_no_bytes(nodes):
                found.append(nodes)
                moved.update(nodes)
    return found


def _adds_no_bytes(nodes: Sequence[Node]) -> bool:
    inside = set(nodes)
    read = {operand for node in nodes for operand in tensor_operands(node)} - inside
    given = [node for node in nodes if not inside.issuperset(node.users)]
    return sum(map(bytes_of, read)) <= _MAY_GROW * sum(map(bytes_of, given)) + _SMALL_BYTES


def connected(nodes: Sequence[Node], by_operands: bool = True) -> list[list[Node]]:
    """Nodes belong together if one reads another, or `by_operands` if a main operand of both is the same."""
    leaders, inside = dict[Node, Node](), set(nodes)

    def leader(node: Node) -> Node:
        path = []
        while node in leaders:
            path.append(node)
            node = leaders[node]
        leaders.update(dict.fromkeys(path, node))
        return node

    for node in nodes:
        for operand in _linked(node, inside, by_operands):
            if (first := leader(operand)) is not (second := leader(node)):
                leaders[second] = first
    components = defaultdict(list)
    for node in nodes:
        components[leader(node)].append(node)
    return list(components.values())


def _linked(node: Node, inside: set[Node], by_operands: bool) -> Iterable[Node]:
    return (of for of in tensor_operands(node) if of in inside or (by_operands and count(of) >= count(node)))
