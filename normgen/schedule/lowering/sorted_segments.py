"""A program as it is if its ids are sorted: rows are counted by segment, and within each as its members.

A reduction into the segments is then one over the members, and a gather by the ids is a broadcast. Sizes and
strides are those of segments of equal length, which only the emitter knows better.
"""

from collections.abc import Iterator
from dataclasses import replace

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    Cast,
    Concat,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
    Top,
    axes_among,
)
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Tensor
from normgen.ir.reductions import over_nothing
from normgen.ir.verify import crossed_axes, mentioned_axes
from normgen.schedule.int_expr import IntExpr, times
from normgen.schedule.loop_ir.effects import Lookup, Write, operands_of
from normgen.schedule.loop_ir.space import ENDS, MEMBER, STARTS
from normgen.schedule.loop_ir.stage import domain_of
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.factors import factors_of, product_of
from normgen.schedule.lowering.lower import lowerings
from normgen.schedule.lowering.segmentation import Segmentation, unwrapped, with_one_axis_of_segments
from normgen.schedule.pattern import Layout, Pattern

_IN_ANY_PARTS = "sum", "max", "min"  # reductions whose partial results need no counts, and may be of nothing


def sorted_lowerings(program: Program, pattern: Pattern, segmentation: Segmentation) -> Iterator[Lowering]:
    """None if the program takes the rows in any other order than their own."""
    program, pattern = with_one_axis_of_segments(program, pattern, segmentation)
    if by_members := _Rewriter(program, segmentation).rewritten():
        for lowering in lowerings(by_members, _pattern_of_members(pattern, segmentation)):
            lowering.space.buffers[STARTS] = segmentation.starts  # the emitter needs it, even if no node does
            # An owner works out a segment's values only once, so they are not worth a kernel.
            if LoweringOption.HOISTED not in lowering.options.chosen and _keeps_to_own_members(lowering):
                yield lowering


def _pattern_of_members(pattern: Pattern, segmentation: Segmentation) -> Pattern:
    rows, segments, members = segmentation.rows.name, segmentation.segments.name, segmentation.members

    def split(dim: str, stride: IntExpr) -> list[tuple[str, IntExpr]]:
        return [(MEMBER, stride), (segments, times(stride, members.size))] if dim == rows else [(dim, stride)]

    layouts = [
        replace(layout, strides=tuple(each for step in layout.strides for each in split(*step)))
        for layout in pattern.layouts
    ]
    starts = segmentation.starts
    layouts += [Layout(name, tuple(starts.strides.items()), starts.alignment) for name in (STARTS, ENDS)]
    return replace(pattern, dims=(*pattern.dims, members), layouts=tuple(layouts))


def _keeps_to_own_members(lowering: Lowering) -> bool:
    """Whether no step has counted on the segments being of equal length."""
    space, bounds = lowering.space, lowering.space.buffers[STARTS].dims
    if not space.dims.keys() >= {MEMBER, *bounds}:
        return False
    users: list[Node | Write] = [*walk(operands_of(lowering.writes)), *lowering.writes]
    for user in users:
        if isinstance(user, Size) and MEMBER in user.of:
            return False
        dims = domain_of(user) if isinstance(user, Write | Reduce) else user.axes
        if MEMBER in dims and not bounds <= dims and not isinstance(user, Index):
            return False
        is_of_rows = isinstance(user, Lookup | Write) and MEMBER in space.buffers[user.tensor].dims
        if is_of_rows and not {MEMBER, *bounds}.isdisjoint(getattr(user, "indexed", ())):
            return False
    return True


class _Rewriter:
    """Each of its rules gives None for what sorted ids do not help with."""

    def __init__(self, program: Program, segmentation: Segmentation) -> None:
        self._program, self._ids = program, segmentation.ids
        self._rows, self._segments = segmentation.rows.axis, segmentation.segments.axis
        self._batch = frozenset(dim.axis for dim in segmentation.batch)
        self._bounds = [Tensor(name, (*self._batch, self._segments), DType.I32) for name in (STARTS, ENDS)]
        start, end = (tensor.load() for tensor in self._bounds)
        self._length, self._has_members = apply("sub", end, start), apply("gt", end, start)
        self._start: Node = start
        for axis in self._batch:  # bounds count through the whole batch
            self._start = apply("sub", self._start, apply("mul", Index(axis), Size(frozenset({self._rows}))))
        self._nodes = walk(program.stores.values())
        self._new: dict[Node, Node] = {}

    def rewritten(self) -> Program | None:
        program, labels = self._program, dict(self._program.labels)
        for tensor in (tensor for tensor in program.tensors.values() if self._rows in tensor.axes):
            if self._segments in tensor.axes or not self._batch <= set(tensor.axes) or tensor.dtype.is_packed:
                return None
        for node in self._nodes:
            if self._mixes_segments(node) or (new := self._of(node)) is None:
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

    def _mixes_segments(self, node: Node) -> bool:
        """Whether a row would meet other segments or batch positions than its own."""
        outer = self._batch | {self._segments}
        if isinstance(node, Split | Concat):
            return not node.sum.axes.isdisjoint({self._rows, *outer})
        given = axes_among(node.operands)
        if self._rows not in given | mentioned_axes(node):
            return False
        if isinstance(node, Reduce | Scatter) and self._rows in node.over:
            return self._segments in given | node.over or not self._batch <= given
        picks = isinstance(node, Gather) and self._rows not in node.source.axes
        return self._segments in node.axes or not (picks or crossed_axes(node).isdisjoint(outer))

    def _split(self, axes: tuple[str, ...] | frozenset[str]) -> tuple[str, ...]:
        parts = {self._rows: (self._segments, MEMBER)}
        return tuple(part for axis in axes for part in parts.get(axis, (axis,)))

    def _of(self, node: Node) -> Node | None:
        rows, new = self._rows, node.with_operands(*map(self._new.__getitem__, node.operands))
        if rows not in mentioned_axes(node) | axes_among(node.operands):
            return new
        match new:
            case _ if self._are_the_ids(node):
                return Index(self._segments)
            case Load():
                return Load(new.tensor, frozenset(self._split(new.over)), new.holds)
            case Index():
                return apply("add", self._start, Index(MEMBER))
            case Map("require", (holds, check)):
                return new.with_operands(self._or_if_empty(holds, Const(True)), check)
            case Map() | Cast() | Size() | Split() | Concat():
                return new
            case Reduce():
                return self._over_all_rows(new) if rows in new.over else new
            case Gather() if isinstance(node, Gather) and rows not in new.indexed:
                is_broadcast = node.indexed == (self._segments,) and self._are_the_ids(node.positions[0])
                return new.source if is_broadcast else self._checked_for_members(new)
            case Scatter() if isinstance(node, Scatter) and rows not in new.indexed:
                return self._scatter(node, new)
            case Scan() | Top() if new.axis != rows != getattr(new, "into", None):
                return new
        return None

    def _are_the_ids(self, node: Node) -> bool:
        """Sorted ones are never negative."""
        return unwrapped(node) is self._ids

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
        if len(old.positions) > 1 or not self._are_the_ids(old.positions[0]):
            if old.in_runs or old.function != "sum":
                return None
            over = frozenset(self._split(old.over))
            return self._checked_for_members(
                Scatter(new.value, new.indexed, new.positions, over, "sum", new.reported)
            )
        reduced, across = self._over_members(old), old.over & self._batch
        if reduced is None or (old.indexed == (self._segments,) and not across):
            return reduced
        if old.function != "sum":
            return None
        if old.indexed == (self._segments,):
            return Reduce("sum", reduced, across)
        if old.reported:
            return None
        at = apply("where", self._has_members, Index(self._segments), -1)
        return Scatter(reduced, old.indexed, (at,), across | {self._segments})

    def _over_members(self, segment: Scatter) -> Node | None:
        value, within = self._new[segment.value], segment.over - {self._rows} - self._batch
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
