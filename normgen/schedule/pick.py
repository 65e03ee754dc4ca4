"""Moves a gather through the arithmetic under it, so that only loads see computed positions."""

from collections.abc import Mapping

from normgen.ir.graph import Label, walk
from normgen.ir.nodes import Const, Index, Load, Node, Reduce, Size
from normgen.ir.primitives import apply
from normgen.schedule.effects import InRange, Lookup, Write
from normgen.schedule.space import Space


def in_range(position: Node, dim: str) -> Node:
    return InRange(position, Size(frozenset({dim})), Const(False))


def pick(space: Space, writes: list[Write], source: Node, at: Mapping[str, Node]) -> Node:
    """`source` at the given positions; anything where one is out of range. May add to `writes`."""

    def is_leaf(node: Node) -> bool:
        return node.axes.isdisjoint(at) or isinstance(node, Reduce)

    new: dict[Node, Node] = {}
    for node in walk([source], stop=is_leaf):
        if node.axes.isdisjoint(at):
            new[node] = node
            continue
        match node:
            case Index():
                new[node] = at[node.axis]
            case Load():
                new[node] = _look_up(Lookup(node.tensor, node.axes, (), (), node.kind), at)
            case Reduce():
                name = space.labels.get(node, Label()).name or node.function
                stored = space.add_temporary(name, space.real, space.memory_order(node.axes))
                writes.append(Write(stored.name, node, stored.dims))
                new[node] = _look_up(Lookup(stored.name, node.axes, (), (), node.kind), at)
            case Lookup():
                positions = tuple(new[position] for position in node.positions)
                new[node] = _look_up(Lookup(node.tensor, node.paired, node.picked, positions, node.kind), at)
            case InRange() if node.reported is not Const(False):
                reported = new[node.reported]
                for dim in space.ordered(node.axes.intersection(at)):
                    reported = apply("and", reported, in_range(at[dim], dim))
                new[node] = InRange(new[node.index], node.size, reported)
            case _:
                new[node] = node.with_operands(*(new[operand] for operand in node.operands))
        if node in space.labels:
            space.labels.setdefault(new[node], space.labels[node])
    return new[source]


def _look_up(load: Lookup, at: Mapping[str, Node]) -> Lookup:
    picked = tuple(dim for dim in at if dim in load.paired)
    positions = load.positions + tuple(at[dim] for dim in picked)
    return Lookup(load.tensor, load.paired.difference(picked), load.picked + picked, positions, load.kind)
