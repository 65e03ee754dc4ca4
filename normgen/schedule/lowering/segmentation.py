"""Finds the ids by which a program's rows could be counted, if they are sorted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Const, Gather, Index, Load, Map, Node, Reduce, Scatter, Size, axes_among
from normgen.ir.program import Program
from normgen.ir.verify import mentioned_axes
from normgen.schedule.int_expr import IntExpr, Operation, product, times
from normgen.schedule.loop_ir.space import MEMBER, STARTS, Buffer
from normgen.schedule.pattern import NARROW_LIMIT, Dim, Pattern


@dataclass(frozen=True)
class Segmentation:
    """The ids that say which of the segments each of the rows is in."""

    ids: Load
    buffer: Buffer  # of the ids
    rows: Dim
    segments: Dim
    batch: tuple[Dim, ...]  # one, if there are rows and segments for each of its positions

    @cached_property
    def members(self) -> Dim:
        average = Operation("ceil_div", self.rows.size, self.segments.size)
        typical = max(2, self.rows.typical // self.segments.typical)
        return Dim(MEMBER, MEMBER, average, typical, self.rows.limit, 1)

    @cached_property
    def starts(self) -> Buffer:
        strides: dict[str, IntExpr] = {self.segments.name: 1}
        strides |= {dim.name: self.segments.size for dim in self.batch}
        return Buffer(STARTS, DType.I32, strides, DType.I32.size)

    @property
    def bytes_of_ids(self) -> IntExpr:
        return times(self.in_all(self.rows), self.buffer.dtype.size)

    def in_all(self, dim: Dim) -> IntExpr:
        """The rows or segments of the whole batch."""
        return times(dim.size, product(each.size for each in self.batch))


def segmentation_of(program: Program, pattern: Pattern) -> Segmentation | None:
    """That of the first segments whose ids are a vector, or a batch of vectors, among the inputs."""
    if pattern.wide or pattern.deterministic or any(dim.size == 0 for dim in pattern.dims):
        return None
    dims = {dim.name: dim for dim in (*pattern.dims, *pattern.refined)}
    for scatter, ids in _by_ids(walk(program.stores.values())):
        (segments,) = scatter.indexed
        if segments in ids.axes or not dims.keys() >= {segments, *ids.axes}:
            continue
        rows, batch = (
            tuple(dims[axis] for axis in axes if dims[axis].size != 1)
            for axes in (ids.axes & scatter.over, ids.axes - scatter.over)
        )
        if (
            len(rows) == 1
            and len(batch) <= 1
            and _are_few(*rows, *batch)
            and _are_few(dims[segments], *batch)
        ):
            (layout,) = (each for each in pattern.layouts if each.tensor == ids.tensor)
            buffer = Buffer(ids.tensor, program.tensors[ids.tensor].dtype, dict(layout.strides))
            return Segmentation(ids, buffer, rows[0], dims[segments], batch)
    return None


def _by_ids(nodes: list[Node]) -> Iterator[tuple[Scatter, Load]]:
    """Segments, and the gradients of gathers whose ids also place the gradient of a segment's sum."""
    gathered = {node.positions for node in nodes if isinstance(node, Gather)}
    for node in nodes:
        if isinstance(node, Scatter) and len(node.positions) == 1:
            ids = unwrapped(node.positions[0])
            is_likely = node.in_runs or (ids is not node.positions[0] and (ids,) in gathered)
            if is_likely and isinstance(ids, Load) and ids.kind is Kind.INT:
                yield node, ids


def unwrapped(position: Node) -> Node:
    """Without the rule of PyTorch's indexing that a negative position counts from the end."""
    match position:
        case Map("where", (Map("lt", (tested, Const(0))), _, ids), Kind.INT) if tested is ids:
            return ids
    return position


def _are_few(*dims: Dim) -> bool:
    """Whether 32 bits count through them, and none is known to have just one position."""
    count = 1
    for dim in dims:
        count *= dim.limit or NARROW_LIMIT
    return count < NARROW_LIMIT and all(dim.size != 1 for dim in dims)


def with_one_axis_of_segments(
    program: Program, pattern: Pattern, segmentation: Segmentation
) -> tuple[Program, Pattern]:
    """Code that was traced has an axis for each reduction by the same ids. Those of one size become one."""
    own, sizes = segmentation.segments, {dim.name: dim.size for dim in pattern.dims}
    nodes = walk(program.stores.values())
    twins = {
        node.indexed[0]
        for node in nodes
        if isinstance(node, Gather | Scatter) and [*map(unwrapped, node.positions)] == [segmentation.ids]
        if sizes.get(node.indexed[0]) == own.size
    }
    twins = twins - {own.name} - segmentation.ids.axes
    together = [frozenset(tensor.axes) for tensor in program.tensors.values()]
    together += [mentioned_axes(node) | axes_among(node.operands) for node in nodes]
    if not twins or any(len(axes & (twins | {own.name})) > 1 for axes in together):
        return program, pattern

    def name(axis: str) -> str:
        return own.name if axis in twins else axis

    def names(axes: Axes) -> Axes:
        return frozenset(map(name, axes))

    def renamed(node: Node) -> Node:
        match node:
            case Load(tensor, over, holds):
                return Load(tensor, names(over), holds)
            case Index(axis):
                return Index(name(axis))
            case Reduce(function, value, over):
                return Reduce(function, value, names(over))
            case Gather(source, indexed, positions, fill, trusted):
                return Gather(source, tuple(map(name, indexed)), positions, fill, trusted)
            case Scatter(value, indexed, positions, over, function, reported, in_runs):
                return Scatter(
                    value, tuple(map(name, indexed)), positions, names(over), function, reported, in_runs
                )
        return node

    merged = program.rewritten(renamed)
    if any(mentioned_axes(n) & twins for n in walk(merged.stores.values()) if not isinstance(n, Size)):
        return program, pattern
    tensors = {key: replace(each, axes=tuple(map(name, each.axes))) for key, each in program.tensors.items()}
    layouts = tuple(
        replace(layout, strides=tuple((name(dim), stride) for dim, stride in layout.strides))
        for layout in pattern.layouts
    )
    return replace(merged, tensors=tensors), replace(pattern, layouts=layouts)
