"""Finds the nodes of a graph that make up a norm, by their shapes and how they hang together."""

import heapq
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from normgen.torch.compiling.nodes import (
    CASTS,
    VIEWS,
    cast_operand,
    count,
    example,
    is_real,
    name_of,
    tensor_operands,
    tensor_users,
    widenings,
)

BUILT_IN = {
    "layer_norm",
    "rms_norm",
    "group_norm",
    "instance_norm",
    "batch_norm",
    "normalize",
    "local_response_norm",
}
_LENGTHS = {"std", "std_mean", "norm", "linalg_vector_norm", "linalg_norm"}
_STATISTICS = {"mean", "sum", "var", "var_mean", *_LENGTHS}
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "neg", "addcmul", "addcdiv", "reciprocal", "abs"),
    *("square", "pow", "sqrt", "rsqrt", "clamp", "clamp_min", "maximum", "detach", "expand_as"),
}
_SIMPLE = {*_STATISTICS, *_ARITHMETIC, *CASTS, *VIEWS}


@dataclass(frozen=True)
class Region:
    """How `end` follows from `source` and from smaller tensors, such as a weight or a sample's scale."""

    seed: Node  # the built-in norm, or the first statistic
    source: Node
    end: Node
    members: frozenset[Node]


def regions_at(seed: Node) -> list[Region]:
    """The longest first. None if the node starts no norm."""
    operand = next(iter(tensor_operands(seed)), None)
    if name_of(seed) not in BUILT_IN | _STATISTICS or operand is None or not is_real(operand):
        return []
    way_in = widenings(operand) if name_of(seed) in BUILT_IN else _way_in(operand)
    source = tensor_operands(way_in[-1])[0] if way_in else operand
    ancestors: dict[Node, frozenset[Node]] = {source: frozenset()}
    pending, found = sorted(source.users), list[Region]()
    while pending:
        node = heapq.heappop(pending)
        starts_another = found and name_of(node) in _STATISTICS
        if node in ancestors or starts_another or not (node is seed or _follows(node, ancestors)):
            continue
        members = ancestors[node] = frozenset({node}).union(
            *(ancestors.get(of, ()) for of in tensor_operands(node))
        )
        for user in node.users:
            heapq.heappush(pending, user)
        if seed in members and _is_a_norm(source, node, members, way_in):
            found.append(Region(seed, source, node, members | _adjustments(members, source)))
    return found[::-1]


def _way_in(node: Node) -> list[Node]:
    """The squares, views and widenings before a statistic, from it backwards."""
    operands = tensor_operands(node)
    is_square = name_of(node) in ("square", "pow", "abs", "detach") or (
        name_of(node) == "mul" and node.args[0] is node.args[-1]
    )
    if (
        len(operands) == 1
        and is_real(operands[0])
        and (is_square or widenings(node) or name_of(node) in VIEWS)
    ):
        return [node, *_way_in(operands[0])]
    return []


def _follows(node: Node, inside: dict[Node, Any]) -> bool:
    operands = tensor_operands(node)
    if name_of(node) == "getitem":  # of a pair of statistics
        return isinstance(node.args[0], Node) and name_of(node.args[0]).endswith("_mean")
    if (
        name_of(node) not in _SIMPLE
        or "out" in node.kwargs
        or not (is_real(node) or name_of(node).endswith("_mean"))
    ):
        return False
    if name_of(node) in CASTS:
        return cast_operand(node) in inside
    if name_of(node).endswith("_as"):
        return operands[0] in inside
    others = [operand for operand in operands if operand not in inside]
    if len(others) == len(operands) or not all(map(is_real, others)):
        return False
    whole = example(node).dim(), count(next(iter(inside)))
    return all((example(other).dim(), count(other)) != whole for other in others)


def _is_a_norm(source: Node, end: Node, members: frozenset[Node], way_in: list[Node]) -> bool:
    if not is_real(end) or name_of(end) in VIEWS or count(end) != count(source):
        return False
    # Others may read a widening or view of the source, which then stays too.
    inner = [
        node
        for node in members
        if node is not end and not (node in way_in and name_of(node) in CASTS | VIEWS)
    ]
    is_closed = all(members.issuperset(tensor_users(node)) for node in inner)
    return is_closed and any(map(_takes_a_root, members))


def _takes_a_root(node: Node) -> bool:
    exponent: Any = node.args[-1] if name_of(node) == "pow" else None
    return name_of(node) in {*BUILT_IN, *_LENGTHS, "sqrt", "rsqrt"} or (
        isinstance(exponent, float) and abs(exponent) == 0.5
    )


def _adjustments(members: frozenset[Node], source: Node) -> set[Node]:
    """Such as `weight.float()` and `1 + scale`, for which Inductor would need a kernel."""
    found, pending = set(), [operand for node in members for operand in tensor_operands(node)]
    while pending:
        node = pending.pop()
        if node is source or node in members or not is_real(node):
            continue
        offsets = name_of(node) == "add" and any(isinstance(operand, int | float) for operand in node.args)
        if (offsets or cast_operand(node)) and all(map(is_real, tensor_operands(node))):
            found.add(node)
            pending += tensor_operands(node)[:1]
    return found
