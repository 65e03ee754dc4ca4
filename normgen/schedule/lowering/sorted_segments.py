"""A program as it is if its ids are sorted: rows are counted by segment, and within each as its members.

A reduction into the segments is then one over the members, and a gather by the ids is a broadcast. Sizes and
strides are those of segments of equal length, which only the emitter knows better.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    Cast,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Param,
    Reduce,
    Scan,
    Scatter,
    Size,
    Top,
    axes_among,
)
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Tensor
from normgen.ir.reductions import over_nothing
from normgen.schedule.int_expr import IntExpr, Operation, times
from normgen.schedule.loop_ir.effects import Lookup, Write, operands_of
from normgen.schedule.loop_ir.space import ENDS, MEMBER, STARTS
from normgen.schedule.loop_ir.stage import domain_of
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.lowering.factors import factors_of, product_of
from normgen.schedule.lowering.lower import lowerings
from normgen.schedule.pattern import NARROW_LIMIT, Dim, Layout, Pattern

_IN_ANY_PARTS = "sum", "max", "min"  # reductions whose partial results need no counts, and may be of nothing


@dataclass(frozen=True)
class Segmentation:
    """The ids that say which of the segments each of the rows is in."""

    ids: Load
    rows: Dim
    segments: Dim

    @cached_property
    def members(self) -> Dim:
        average = Operation("ceil_div", self.rows.size, self.segments.size)
        typical = max(2, self.rows.typical // self.segments.typical)
        return Dim(MEMBER, MEMBER, average, typical, self.rows.limit, 1)


def segmentation_of(program: Program, pattern: Pattern) -> Segmentation | None:
    """That of the first segments whose ids are a vector among the inputs."""
    if pattern.wide or pattern.deterministic or any(dim.size == 0 for dim in pattern.dims):
        return None
    dims = {dim.name: dim for dim in (*pattern.dims, *pattern.refined)}
    usable = {name for name, dim in dims.items() if 1 < (dim.limit or NARROW_LIMIT) < NARROW_LIMIT}
    for node in walk(program.stores.values()):
        match node:
            case Scatter(indexed=(segments,), positions=(Load(kind=Kind.INT) as ids,), in_runs=True):
                if len(ids.axes) == 1 and segments not in ids.axes and usable >= {segments, *ids.axes}:
                    return Segmentation(ids, dims[min(ids.axes)], dims[segments])
    return None


def sorted_lowerings(program: Program, pattern: Pattern, segmentation: Segmentation) -> Iterator[Lowering]:
    """None if the program takes the rows in any other order than their own."""
    if by_members := _Rewriter(program, segmentation).rewritten():
        every = lowerings(by_members, _pattern_of_members(pattern, segmentation))
        yield from filter(_keeps_to_own_members, every)


def _pattern_of_members(pattern: Pattern, segmentation: Segmentation) -> Pattern:
    rows, segments, members = segmentation.rows.name, segmentation.segments.name, segmentation.members

    def split(dim: str, stride: IntExpr) -> list[tuple[str, IntExpr]]:
        return [(MEMBER, stride), (segments, times(stride, members.size))] if dim == rows else [(dim, stride)]

    layouts = [
        replace(layout, strides=tuple(each for step in layout.strides for each in split(*step)))
        for layout in pattern.layouts
    ]
    layouts += [Layout(name, ((segments, 1),), DType.I32.size) for name in (STARTS, ENDS)]
    return replace(pattern, dims=(*pattern.dims, members), layouts=tuple(layouts))


def _keeps_to_own_members(lowering: Lowering) -> bool:
    """Whether no step has counted on the segments being of equal length."""
    space = lowering.space
    if MEMBER not in space.dims or STARTS not in space.buffers:
        return False
    segment = space.segment_dim
    users: list[Node | Write] = [*walk(operands_of(lowering.writes)), *lowering.writes]
    for user in users:
        if isinstance(user, Size) and MEMBER in user.of:
            return False
        dims = domain_of(user) if isinstance(user, Write | Reduce) else user.axes
        if MEMBER in dims and segment not in dims and not isinstance(user, Index):
            return False
        is_of_rows = isinstance(user, Lookup | Write) and MEMBER in space.buffers[user.tensor].dims
        if is_of_rows and not {MEMBER, segment}.isdisjoint(getattr(user, "indexed", ())):
            return False
    return True


class _Rewriter:
    """Each of its rules gives None for what sorted ids do not help with."""

    def __init__(self, program: Program, segmentation: Segmentation) -> None:
        self._program, self._ids = program, segmentation.ids
        self._rows, self._segments = segmentation.rows.axis, segmentation.segments.axis
        self._bounds = [Tensor(name, (self._segments,), DType.I32) for name in (STARTS, ENDS)]
        self._start, end = (tensor.load() for tensor in self._bounds)
        self._length = apply("sub", end, self._start)
        self._has_members = apply("gt", end, self._start)
        self._nodes = walk(program.stores.values())
        self._new: dict[Node, Node] = {}

    def rewritten(self) -> Program | None:
        program, labels, both = self._program, dict(self._program.labels), {self._rows, self._segments}
        for tensor in program.tensors.values():
            if both <= set(tensor.axes) or (self._rows in tensor.axes and tensor.dtype.is_packed):
                return None
        for node in self._nodes:
            if both <= node.axes or (new := self._of(node)) is None:
                return None
            self._new[node] = new
            if node in labels:
                labels.setdefault(new, labels[node])
        tensors = [replace(tensor, axes=self._split(tensor.axes)) for tensor in program.tensors.values()]
        return replace(
            program,
            axes=(*program.axes, MEMBER),
            tensors={tensor.name: tensor for tensor in (*tensors, *self._bounds)},
            stores={name: self._new[value] for name, value in program.stores.items()},
            labels=labels,
        )

    def _split(self, axes: tuple[str, ...] | frozenset[str]) -> tuple[str, ...]:
        parts = {self._rows: (self._segments, MEMBER)}
        return tuple(part for axis in axes for part in parts.get(axis, (axis,)))

    def _of(self, node: Node) -> Node | None:
        rows, new = self._rows, node.with_operands(*map(self._new.__getitem__, node.operands))
        if rows not in node.axes | axes_among(node.operands) | getattr(node, "over", frozenset()):
            return new
        match new:
            case Load() if new is self._ids:
                return Index(self._segments)
            case Load():
                return Load(new.tensor, frozenset(self._split(new.over)), new.holds)
            case Index():
                return apply("add", self._start, Index(MEMBER))
            case Map("require", (holds, check)):
                return new.with_operands(self._or_if_empty(holds, Const(True)), check)
            case Map() | Cast() | Const() | Param():
                return new
            case Reduce():
                return self._over_all_rows(new) if rows in new.over else new
            case Gather() if isinstance(node, Gather) and rows not in new.indexed:
                is_broadcast = (node.indexed, node.positions) == ((self._segments,), (self._ids,))
                return new.source if is_broadcast else self._checked_for_members(new)
            case Scatter() if isinstance(node, Scatter) and rows not in new.indexed:
                return self._scatter(node, new)
            case Scan() | Top() if new.axis != rows != getattr(new, "into", None):
                return new
        return None

    def _or_if_empty(self, value: Node, otherwise: Node) -> Node:
        return value if MEMBER in value.axes else apply("where", self._has_members, value, otherwise)

    def _checked_for_members(self, placing: Gather | Scatter) -> Node:
        """What an empty segment gives as a position is no row's, so it must not be reported."""
        source, *positions = placing.operands
        guarded = (self._or_if_empty(at, Const(0)) if self._segments in at.axes else at for at in positions)
        return placing.with_operands(source, *guarded)

    def _over_all_rows(self, reduce: Reduce) -> Node | None:
        over = frozenset(self._split(reduce.over))
        if reduce.function == "mean":
            return Reduce("sum", apply("div", reduce.value, Size(reduce.over)), over)
        return Reduce(reduce.function, reduce.value, over) if reduce.function in _IN_ANY_PARTS else None

    def _scatter(self, old: Scatter, new: Scatter) -> Node | None:
        if self._rows not in old.over:
            return self._checked_for_members(new)
        if old.positions != (self._ids,):
            if old.in_runs or old.function != "sum":
                return None
            over = frozenset(self._split(old.over))
            return self._checked_for_members(
                Scatter(new.value, new.indexed, new.positions, over, "sum", new.reported)
            )
        reduced = self._over_members(old)
        if reduced is None or old.indexed == (self._segments,):
            return reduced
        if old.function != "sum" or old.reported or self._segments in old.value.axes:
            return None
        at = apply("where", self._has_members, Index(self._segments), -1)
        return Scatter(reduced, old.indexed, (at,), frozenset({self._segments}))

    def _over_members(self, segment: Scatter) -> Node | None:
        value, within = self._new[segment.value], segment.over - {self._rows}
        if segment.function == "count":
            return apply("mul", self._count(within), 1.0)
        if MEMBER in value.axes and segment.function == "mean" and self._has_variance(segment):
            halves = (Reduce(half, value, within | {MEMBER}) for half in ("pivot", "offset"))
            return self._or_if_empty(apply("add", *halves), over_nothing(segment))
        if MEMBER in value.axes:
            reduce = Reduce(segment.function, value, within | {MEMBER})
            is_sum = segment.function == "sum"  # under a maximum, that of nothing would be NaN
            return self._or_if_empty(_as_one_sum(reduce), over_nothing(segment)) if is_sum else reduce
        if segment.function == "sum" and value.axes.isdisjoint(within):
            return self._or_if_empty(apply("mul", value, self._count(within)), over_nothing(segment))
        return None

    def _count(self, within: frozenset[str]) -> Node:
        return apply("mul", self._length, Size(within)) if within else self._length

    def _has_variance(self, mean: Scatter) -> bool:
        return any(
            isinstance(node, Scatter)
            and (node.function, node.operands, node.over) == ("var", mean.operands, mean.over)
            for node in self._nodes
        )


def _as_one_sum(total: Reduce) -> Reduce:
    """A sum of sums within each row, so that threads merge once and not for every member."""
    factors = factors_of(total.value) if total.kind is Kind.REAL else []
    for place, inner in enumerate(factors):
        others = factors[:place] + factors[place + 1 :]
        match inner:
            case Reduce("sum", value, over) if inner.axes == total.value.axes and over.isdisjoint(total.over):
                return Reduce("sum", product_of([value, *others]), total.over | over)
    return total
