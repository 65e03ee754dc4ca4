"""Moves a gather through the arithmetic under it, so that only loads see computed positions."""

from collections.abc import Mapping

from normgen.ir.graph import replace, walk
from normgen.ir.nodes import NO_AXES, Cast, Const, Index, Load, Map, Node, Reduce, Size, unknown_kind
from normgen.ir.primitives import apply
from normgen.passes.simplify import build
from normgen.schedule.loop_ir.effects import InRange, Lookup
from normgen.schedule.loop_ir.positions import span_of, with_one_shift
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.lowering.context import Lowering, LoweringOption


def in_range(space: Space, position: Node, dim: str, reported: bool = False) -> Node:
    """An axis of size one is no dim, and may be named here all the same."""
    size = space.size_node(frozenset({dim})) if dim in space.dims else Const(1)
    span = span_of(position, space)
    if isinstance(size, Size) and _is_kept_inside(position, size):
        return Const(True)
    if span is not None and isinstance(size, Const) and 0 <= span[0] <= span[1] < size.value:
        return Const(True)
    inside = InRange(position, size, Const(False))
    if reported and span is not None and span[0] >= 0 and (last := _at_the_end(space, position)):
        return apply("or", InRange(last, size, Const(True)), inside)  # one report does for all elements
    return InRange(position, size, Const(True)) if reported else inside


def _is_kept_inside(position: Node, size: Size) -> bool:
    match position:
        case Map("remainder", (_, divisor)):
            return divisor is size
        case Map("clamp", (_, Const(0), Map("sub", (end, Const(1))))):
            return end is size
    return False


def _at_the_end(space: Space, position: Node) -> Node | None:
    """Its value at the last indices, if it plainly grows with each."""
    nodes = walk([position])
    for node in nodes:
        match node:
            case Index() | Map("add") | Map("mul" | "floor_div", (_, Const())) | Map("mul", (Const(), _)):
                pass
            case Const(int(number)) if number >= 0:
                pass
            case _:
                return None
    lasts: dict[Node, Node] = {
        Index(dim): build("sub", space.size_node(frozenset({dim})), 1) for dim in position.axes
    }
    return replace([position], lasts)[position] if lasts and space.size(position.axes) != 0 else None


def reporting(space: Space, position: Node, axis: str) -> Node:
    """The position, or -1 once it has been reported as outside the axis."""
    return build("where", in_range(space, position, axis, reported=True), position, -1)


def gather_at(lowering: Lowering, source: Node, at: Mapping[str, Node]) -> Node:
    """`source` at the given positions; anything where one is out of range."""
    space, moved = lowering.space, NO_AXES.union(*(position.axes for position in at.values()))

    def grows(node: Node) -> bool:
        return space.typical(node.axes.difference(at) | moved) > space.typical(node.axes)

    # What follows from a statistic, and is no larger, is worked out once and not for each gather of it.
    totals = {write.tensor for write in lowering.writes if write.in_runs}
    statistics: set[Node] = set()
    for node in walk([source], stop=lambda node: node.axes.isdisjoint(at) or isinstance(node, Reduce)):
        follows = any(operand in statistics and operand.axes == node.axes for operand in node.operands)
        is_total = isinstance(node, Load) and node.tensor in totals
        if not node.axes.isdisjoint(at) and (
            isinstance(node, Reduce) or is_total or (follows and isinstance(node, Map))
        ):
            statistics.add(node)

    def is_stored(node: Node) -> bool:
        if not isinstance(node, Reduce):
            return isinstance(node, Map) and node in statistics and grows(node)
        clashes = not node.over.isdisjoint(moved.union(at, space.filled))
        return grows(node) or clashes or not lowering.options.take(LoweringOption.REDUCED_AGAIN)

    new: dict[Node, Node] = {}
    for node in walk([source], stop=lambda node: node.axes.isdisjoint(at) or is_stored(node)):
        if node.axes.isdisjoint(at):
            new[node] = node
            continue
        match node:
            case Index():
                new[node] = at[node.axis]
            case Load():
                new[node] = _look_up(Lookup(node.tensor, node.axes, (), (), node.kind), at)
            case Reduce() | Map() if is_stored(node):
                stored = lowering.through_memory(node)
                new[node] = _look_up(Lookup(stored.tensor, node.axes, (), (), node.kind), at)
            case Lookup():
                positions = tuple(new[position] for position in node.positions)
                new[node] = _look_up(Lookup(node.tensor, node.paired, node.indexed, positions, node.kind), at)
            case InRange() if node.reported is not Const(False):
                reported = new[node.reported]
                for dim in space.ordered(node.axes.intersection(at)):
                    reported = build("and", reported, in_range(space, at[dim], dim))
                new[node] = InRange(new[node.index], node.size, reported)
            case Map() | Cast() | Reduce() | InRange():
                new[node] = with_one_shift(node.with_operands(*(new[operand] for operand in node.operands)))
            case _:
                raise unknown_kind(node)
        if node in space.labels:
            space.labels.setdefault(new[node], space.labels[node])
    return new[source]


def _look_up(load: Lookup, at: Mapping[str, Node]) -> Node:
    indexed = tuple(dim for dim in at if dim in load.paired)
    positions = load.positions + tuple(at[dim] for dim in indexed)
    return Lookup(
        load.tensor, load.paired.difference(indexed), load.indexed + indexed, positions, load.kind
    ).plainest()
