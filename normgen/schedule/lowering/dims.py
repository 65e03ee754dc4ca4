"""The dims that kernels count in: axes that go together are one, and rows of odd width come in periods."""

from collections.abc import Mapping
from dataclasses import replace
from math import gcd

from normgen.errors import CallError
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import (
    Axes,
    Index,
    Map,
    Node,
    Placing,
    Put,
    Reduce,
    Scan,
    Scatter,
    Size,
    Top,
    axes_among,
)
from normgen.ir.op import is_group
from normgen.ir.program import Program
from normgen.ir.reductions import selects
from normgen.passes.simplify import ungathered
from normgen.schedule.geometry import MAX_VECTOR_WIDTH, VECTOR_BYTES
from normgen.schedule.int_expr import IntExpr, floor_div, substitute, times
from normgen.schedule.loop_ir.space import Buffer, Space
from normgen.schedule.lowering.context import LoweringOption, LoweringOptions
from normgen.schedule.lowering.slices import Slice
from normgen.schedule.pattern import Dim, Pattern

UNKNOWN_STRIDE = 1 << 16  # elements, for a stride that is an argument


def space_of(
    program: Program,
    pattern: Pattern,
    slices: Mapping[str, Slice],
    nodes: list[Node],
    options: LoweringOptions,
) -> Space:
    dims = {dim.name: dim for dim in (*pattern.dims, *pattern.refined) if dim.size != 1}
    symbols = {dim.size: dims[dim.name] for dim in pattern.dims if isinstance(dim.size, str)}
    fixed = {symbol: dim.size for symbol, dim in symbols.items() if isinstance(dim.size, int)}
    buffers = {}
    for layout in pattern.layouts:
        strides = {dim: substitute(stride, fixed) for dim, stride in layout.strides}
        tensor = program.tensors[layout.tensor]
        alignment = layout.alignment * (2 if tensor.dtype.is_packed else 1)
        buffers[tensor.name] = Buffer(tensor.name, tensor.dtype, strides, alignment, role=tensor.role)
    multiples = {symbol: dim.multiple_of for symbol, dim in symbols.items()}
    typicals = {symbol: dim.typical for symbol, dim in symbols.items()}
    for symbol, _, _, multiple_of in pattern.free_strides:
        multiples[symbol], typicals[symbol] = multiple_of, UNKNOWN_STRIDE
    for axis in _gathered_along(nodes):
        if any(dim.axis == axis != dim.name for dim in dims.values()):
            what = "every array's dimensions" if is_group(axis) else "the bytes of a 4-bit array"
            raise CallError(
                f"{program.name}: it gathers or sums along `{axis}`, so {what} must be neighbours along it; "
                "pass a contiguous copy"
            )
    space = Space(
        dims, buffers, program.real, {}, pattern.deterministic, _finds_extremes(nodes), multiples, typicals
    )
    for name in slices.keys() & buffers.keys():
        buffer, offset = buffers[name], substitute(slices[name].offset, fixed)
        alignment = gcd(buffer.alignment, space.divisor(offset) * buffer.dtype.size)
        buffers[name] = replace(buffer, alignment=alignment, base=slices[name].base, offset=offset)
    if all(dim.size != 0 for dim in dims.values()):
        _join_neighbours(space, nodes)
        _split_into_periods(space, nodes, options)
    return space


def _finds_extremes(nodes: list[Node]) -> bool:
    """Whether anything is compared with a maximum or a minimum, as in their gradients and an `argtop`."""
    comparisons = (node for node in nodes if isinstance(node, Map) and node.kind is Kind.BOOL)
    compared = (operand for comparison in comparisons for operand in comparison.operands)
    return any(selects(ungathered(node)) for node in compared) or any(isinstance(n, Top) for n in nodes)


def _gathered_along(nodes: list[Node]) -> set[str]:
    """The axes that must each stay one dim."""
    indexed = {axis for node in nodes if isinstance(node, Placing) for axis in node.indexed}
    indexed |= {node.axis for node in nodes if isinstance(node, Scan)}
    return indexed | {node.into for node in nodes if isinstance(node, Top) and node.into}


def _counted_along(nodes: list[Node]) -> set[str]:
    counted = _gathered_along(nodes) | {node.axis for node in nodes if isinstance(node, Index | Top)}
    return counted.union(*(axes_among(node.positions) for node in nodes if isinstance(node, Put)))


def _join_neighbours(space: Space, nodes: list[Node]) -> None:
    """The joint dim goes by the inner one's axis. Nothing names one axis without the other."""
    sets: set[Axes] = {node.over for node in nodes if isinstance(node, Reduce | Scatter)}
    sets |= {node.of for node in nodes if isinstance(node, Size)}
    counted = _counted_along(nodes)

    def go_together(inner: Dim, outer: Dim) -> bool:
        pair = inner.name, outer.name
        return (
            counted.isdisjoint((inner.axis, outer.axis))
            and all((inner.axis in axes) == (outer.axis in axes) for axes in sets)
            and all(b.dims.isdisjoint(pair) or space.is_dense(b, pair) for b in space.buffers.values())
        )

    for name in list(space.buffers):
        order = list(space.buffers[name].strides)
        while len(order) > 1:
            inner, outer = space.dims[order.pop(0)], space.dims[order[0]]
            if go_together(inner, outer):
                order[0] = _join(space, inner, outer)


def _join(space: Space, inner: Dim, outer: Dim) -> str:
    name, pair = f"{outer.name} {inner.name}", (inner.name, outer.name)
    size, multiple_of = times(inner.size, outer.size), inner.multiple_of * outer.multiple_of
    joint = Dim(name, inner.axis, size, space.typical(pair), space.limit(pair), multiple_of)
    _replace(space, inner.name, {name: (joint, 1)})
    _replace(space, outer.name, {})
    return name


def _split_into_periods(space: Space, nodes: list[Node], options: LoweringOptions) -> None:
    """So many rows make whole vectors that a thread which takes one of each period stays on its columns."""
    largest = max(space.buffers.values(), key=lambda buffer: space.typical(buffer.dims), default=None)
    if largest is None or space.deterministic:
        return
    vector_width, width = min(MAX_VECTOR_WIDTH, VECTOR_BYTES // largest.dtype.size), 1
    indexed = _gathered_along(nodes)
    overs = {node.over for node in nodes if isinstance(node, Reduce)}
    for name, stride in largest.strides.items():
        dim, period = space.dims[name], vector_width // gcd(vector_width, width)
        if stride != width or (width > 1 and period == 1):
            return
        if width > 1 and dim.multiple_of % period == 0 and dim.typical > period and dim.axis not in indexed:
            has_columns = not overs or any(dim.axis in over for over in overs)
            if has_columns and options.take(LoweringOption.PERIODIC):
                _split(space, dim, period)
            return
        if not isinstance(dim.size, int):
            return
        width *= dim.size


def _split(space: Space, dim: Dim, period: int) -> None:
    size: IntExpr = floor_div(dim.size, period)
    limit = dim.limit and dim.limit // period
    periods = Dim(
        f"{dim.name} period", dim.axis, size, dim.typical // period, limit, dim.multiple_of // period
    )
    within = Dim(f"{dim.name} within", dim.axis, period, period, period, period)
    _replace(space, dim.name, {periods.name: (periods, period), within.name: (within, 1)})


def _replace(space: Space, old: str, new: dict[str, tuple[Dim, int]]) -> None:
    """`new` are outermost first, each with the steps of the old dim that one of its own makes."""
    dims = {name: dim for name, (dim, _) in new.items()}
    space.dims = {
        k: v for name, dim in space.dims.items() for k, v in (dims if name == old else {name: dim}).items()
    }
    for buffer in list(space.buffers.values()):
        strides: dict[str, IntExpr] = {}
        for name, stride in buffer.strides.items():
            parts = {part: steps for part, (_, steps) in reversed(new.items())} if name == old else {name: 1}
            strides |= {part: times(stride, steps) for part, steps in parts.items()}
        space.buffers[buffer.name] = replace(buffer, strides=strides)
