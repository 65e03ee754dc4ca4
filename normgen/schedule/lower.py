"""From a program over axes to writes over dims, with every gather pushed down to the loads."""

from functools import cache
from math import inf, nan

from normgen.ir.dtypes import Kind, holder_of
from normgen.ir.graph import Label, walk
from normgen.ir.nodes import Axes, Const, Gather, Index, Load, Map, Node, Param, Reduce, Scatter, Size
from normgen.ir.primitives import apply, flat_position
from normgen.ir.program import Program
from normgen.schedule.bands import bands
from normgen.schedule.effects import InRange, Write
from normgen.schedule.pattern import Pattern
from normgen.schedule.pick import pick
from normgen.schedule.scatter import lower_scatter
from normgen.schedule.space import Buffer, Space

_OVER_NOTHING = {"sum": 0.0, "max": -inf, "min": inf}


def lower(program: Program, pattern: Pattern) -> tuple[Space, list[Write]]:
    dims = {dim.name: dim for dim in pattern.dims if dim.size != 1}
    buffers = {
        layout.tensor: Buffer(
            layout.tensor, program.tensors[layout.tensor].dtype, dict(layout.strides), layout.alignment
        )
        for layout in pattern.layouts
    }
    multiples = {dim.size: dim.multiple_of for dim in pattern.dims if isinstance(dim.size, str)}
    multiples |= {symbol: multiple_of for symbol, _, _, multiple_of in pattern.free_strides}
    space = Space(dims, buffers, program.real, {}, pattern.deterministic, _finds_extremes(program), multiples)
    empty = frozenset(dim.axis for dim in pattern.dims if dim.size == 0)
    stores = {name: v for name, v in program.stores.items() if empty.isdisjoint(program.tensors[name].axes)}
    writes: list[Write] = []

    def dims_of(axes: Axes) -> Axes:
        return frozenset(dim.name for dim in dims.values() if dim.axis in axes)

    def lower_node(node: Node) -> Node:
        match node:
            case Load():
                return buffers[node.tensor].load()
            case Size():
                size = space.size(dims_of(node.of))
                return Const(size) if isinstance(size, int) else Size(dims_of(node.of))
            case Index():
                return flat_position(space.ordered(dims_of(node.axes - empty)))
            case Reduce() if node.over & empty:
                return Const(_OVER_NOTHING.get(node.function, nan))
            case Reduce():
                return Reduce(node.function, node.value, dims_of(node.over))
            case Gather():
                length = lower_node(Size(frozenset({node.axis})))
                valid = InRange(node.index, length, Const(node.fill is None))
                fill = node.fill or Const({Kind.REAL: nan, Kind.INT: 0, Kind.BOOL: False}[node.kind])
                if node.axis in empty:
                    return apply("where", valid, fill, fill)
                return apply("where", valid, pick(space, writes, node.source, {node.axis: node.index}), fill)
            case Scatter() if node.over & empty or node.axis in empty:
                return Const(0.0)
            case Scatter():
                return lower_scatter(space, writes, node.value, node.axis, node.index, dims_of(node.over))
        return node

    @cache
    def through_memory(value: Node) -> Node:
        if isinstance(value, Load | Const | Param | Size | Index) or space.size(value.axes) == 0:
            return value
        dtype = holder_of(value.kind, space.real)
        name = space.labels.get(value, Label()).name or "value"
        buffer = space.add_temporary(name, dtype, space.memory_order(value.axes))
        writes.append(Write(buffer.name, value, buffer.dims))
        return buffer.load()

    lowered: dict[Node, Node] = {}
    band = bands(stores.values())
    for node in band:
        operands = (through_memory(lowered[o]) if band[o] < band[node] else lowered[o] for o in node.operands)
        lowered[node] = lower_node(node.with_operands(*operands))
        if node in program.labels:
            space.labels.setdefault(lowered[node], program.labels[node])
    return space, writes + [Write(name, lowered[value], buffers[name].dims) for name, value in stores.items()]


def _finds_extremes(program: Program) -> bool:
    """Whether anything is compared with a maximum or a minimum, as their gradients do."""
    comparisons = [n for n in walk(program.stores.values()) if isinstance(n, Map) and n.kind is Kind.BOOL]
    compared = (operand for comparison in comparisons for operand in comparison.operands)
    return any(isinstance(node, Reduce) and node.function in ("max", "min") for node in compared)
