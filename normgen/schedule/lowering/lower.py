"""From a program over axes to writes over dims, with every gather pushed down to the loads."""

from collections.abc import Iterator
from math import nan, prod

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Const, Gather, Index, Load, Node, Param, Reduce, Size
from normgen.ir.primitives import apply, flat_position
from normgen.ir.program import Program
from normgen.ir.reductions import reference_of
from normgen.schedule.effects import Lookup, Scattering, Write
from normgen.schedule.lowering.accumulators import share_accumulators
from normgen.schedule.lowering.bands import bands
from normgen.schedule.lowering.chains import join_scatters
from normgen.schedule.lowering.context import Lowering, Way, Ways
from normgen.schedule.lowering.dims import space_of
from normgen.schedule.lowering.exponentials import rescale_sums
from normgen.schedule.lowering.hoisting import hoist_small_values
from normgen.schedule.lowering.layouts import relay_odd_ones
from normgen.schedule.lowering.pick import in_range, pick
from normgen.schedule.lowering.scatter import lower_scatter
from normgen.schedule.measured import MOST_UNROLLED
from normgen.schedule.pattern import Pattern

# Of all the lowerings of one program together, which bounds the time that they take.
_MOST_NODES = 1500


def lowerings(program: Program, pattern: Pattern) -> Iterator[Lowering]:
    """One for each set of ways that makes a difference, the plainest first."""
    sets = [Way.PLAIN]
    for chosen in sets:
        lowering = lower(program, pattern, chosen)
        if chosen in lowering.ways.offered:
            yield lowering
        room = _MOST_NODES // max(len(walk(program.stores.values())), 1) - len(sets)
        sets += [chosen | way for way in lowering.ways.offered if chosen | way not in sets][: max(room, 0)]


def lower(program: Program, pattern: Pattern, chosen: Way) -> Lowering:
    ways = Ways(chosen)
    lowering = Lowering(space_of(program, pattern, ways), ways)
    space, labels = lowering.space, dict(program.labels)
    empty = frozenset(dim.axis for dim in pattern.dims if dim.size == 0)
    stores = {name: v for name, v in program.stores.items() if empty.isdisjoint(program.tensors[name].axes)}

    def count(axes: Axes) -> int:
        return prod(dim.typical for dim in pattern.dims if dim.axis in axes)

    joined = join_scatters(stores.values(), labels, count)
    band = bands((joined[value] for value in stores.values()), lambda axes: count(axes) <= MOST_UNROLLED)
    lowered: dict[Node, Node] = {}

    def seen_from(user: Node, operand: Node) -> Node:
        value = lowered[operand]
        is_free = isinstance(value, Load | Const | Param | Size | Index) or space.size(value.axes) == 0
        return value if band[operand] == band[user] or is_free else lowering.through_memory(value)

    for node in band:
        operands = (seen_from(node, operand) for operand in node.operands)
        lowered[node] = _lower_node(lowering, node.with_operands(*operands), empty)
        if node in labels:
            space.labels.setdefault(lowered[node], labels[node])
    lowering.writes += [
        Write(name, lowered[joined[value]], space.buffers[name].dims) for name, value in stores.items()
    ]
    _drop_unread(lowering)
    share_accumulators(lowering)
    rescale_sums(lowering)
    hoist_small_values(lowering)
    relay_odd_ones(lowering)
    return lowering


def _lower_node(lowering: Lowering, node: Node, empty: Axes) -> Node:
    space = lowering.space

    def dims_of(axes: Axes) -> Axes:
        return frozenset(dim.name for dim in space.dims.values() if dim.axis in axes)

    match node:
        case Load():
            return space.buffers[node.tensor].load()
        case Size():
            return space.size_node(dims_of(node.of))
        case Index():
            return flat_position(space.ordered(dims_of(node.axes - empty)))
        case Reduce() if node.over & empty:
            return Const(reference_of(node).over_nothing)
        case Reduce():
            return Reduce(node.function, node.value, dims_of(node.over))
        case Gather():
            valid = in_range(space, node.index, node.axis, reported=node.fill is None)
            fill = node.fill or Const({Kind.REAL: nan, Kind.INT: 0, Kind.BOOL: False}[node.kind])
            if node.axis in empty:
                return apply("where", valid, fill, fill)
            picked = pick(lowering, node.source, {node.axis: node.index})
            return picked if valid is Const(True) else apply("where", valid, picked, fill)
        case Scattering() if not empty.isdisjoint(node.over.union(node.picked)):
            return Const(0.0)
        case Scattering():
            return lower_scatter(
                lowering, Scattering(node.value, node.picked, node.positions, dims_of(node.over))
            )
    return node


def _drop_unread(lowering: Lowering) -> None:
    """Leaves out the temporaries that no output needs."""
    wanted: set[str] = set()
    seen: set[Node] = set()
    kept = []
    for write in reversed(lowering.writes):
        if not lowering.space.buffers[write.tensor].temporary or write.tensor in wanted:
            nodes = walk(write.operands, stop=seen.__contains__)
            wanted |= {node.tensor for node in nodes if isinstance(node, Load | Lookup)}
            seen.update(nodes)
            kept.append(write)
    lowering.writes = kept[::-1]
