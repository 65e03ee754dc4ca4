"""Counts the axes of a `split` or `concat` in pieces of one size.

`D = F + F + U` with 32 and 64 becomes 4 = 1 + 1 + 2 pieces of 32. A vector then lies within a piece, and
a thread that takes all four has each part's code once, with no test.
"""

from dataclasses import replace
from math import gcd

from normgen.ir.graph import walk
from normgen.ir.nodes import (
    NO_AXES,
    Axes,
    AxisSum,
    Concat,
    Index,
    Load,
    Node,
    Put,
    Reduce,
    Scatter,
    Size,
    Split,
    axes_among,
)
from normgen.ir.primitives import apply, flat_position
from normgen.ir.program import Program
from normgen.ir.verify import crossed_axes
from normgen.schedule.int_expr import IntExpr, times
from normgen.schedule.lowering.slices import sums_of
from normgen.schedule.pattern import Dim, Layout, Pattern


def with_common_factors(program: Program, pattern: Pattern) -> tuple[Program, Pattern]:
    """A piece is an axis of the sum that has just that size, or else a new one."""
    for members in _related(sums_of(walk(program.stores.values()))):
        sizes = {dim.axis: dim.size for dim in pattern.dims if dim.axis in members}
        piece = gcd(*(size if isinstance(size, int) and size else 1 for size in sizes.values()))
        inner = next((axis for axis, size in sizes.items() if size == piece), f"{min(members)} piece")
        if piece > 1 and _may_share(program, members, inner):
            return with_common_factors(
                _program_in_pieces(program, members - {inner}, inner, piece),
                _pattern_in_pieces(pattern, members - {inner}, inner, piece),
            )
    return program, pattern


def _innermost(axis_sum: AxisSum) -> Axes:
    """The last factor of the whole and of each term, unless one is a single position."""
    sides = (axis_sum.whole, *axis_sum.terms)
    return frozenset(factors[-1] for factors in sides) if all(sides) else NO_AXES


def _related(sums: list[AxisSum]) -> list[Axes]:
    """The sets of axes that sums tie together."""
    found: list[Axes] = []
    for members in filter(None, map(_innermost, sums)):
        tied = [other for other in found if other & members]
        found = [*(other for other in found if other not in tied), members.union(*tied)]
    return found


def _may_share(program: Program, members: Axes, inner: str) -> bool:
    """Whether no value has two of the axes, and only sums and reductions cross those that are cut."""
    cut = members - {inner}
    for node in walk(program.stores.values()):
        if isinstance(node, Split | Concat):
            outer = (axis for side in (node.sum.whole, *node.sum.terms) for axis in side[:-1])
            is_tied = not members.isdisjoint(_innermost(node.sum))
            fits, spanned = members.isdisjoint(outer) if is_tied else cut.isdisjoint(node.sum.axes), node.axes
        else:
            over = node.over if isinstance(node, Reduce | Scatter) else NO_AXES
            crossed = frozenset(node.indexed) if isinstance(node, Scatter) else crossed_axes(node) - over
            fits, spanned = cut.isdisjoint(crossed), node.axes | over | axes_among(node.operands)
        if not fits or len(spanned & members) > 1:
            return False
    return all(len(members.intersection(tensor.axes)) < 2 for tensor in program.tensors.values())


def _program_in_pieces(program: Program, members: Axes, inner: str, piece: int) -> Program:
    def refined(axes: Axes) -> Axes:
        return axes | {inner} if axes & members else axes

    def counted(axis_sum: AxisSum) -> AxisSum:
        if _innermost(axis_sum).isdisjoint({*members, inner}):
            return axis_sum
        whole, *terms = (
            side[:-1] if side[-1] == inner else side for side in (axis_sum.whole, *axis_sum.terms)
        )
        return AxisSum(whole, tuple(terms))

    def rule(node: Node) -> Node:
        match node:
            case Split(value, axis_sum, place):
                return Split(value, counted(axis_sum), place)
            case Concat(parts, axis_sum):
                return Concat(parts, counted(axis_sum))
            case Load(name, axes, kind):
                return Load(name, refined(axes), kind)
            case Index(axis) if axis in members:
                return flat_position([axis, inner])
            case Size(axes) if axes & members:
                return apply("mul", node, piece ** len(axes & members))
            case Reduce(function, value, over):
                return Reduce(function, value, refined(over))
            case Scatter(value, indexed, positions, over, function, reported, in_runs):
                return Scatter(value, indexed, positions, refined(over), function, reported, in_runs)
            case Put(value, indexed, positions, spans, reported):
                return Put(value, indexed, positions, refined(spans), reported)
        return node

    tensors = {
        name: replace(each, axes=(*each.axes, inner)) if members.intersection(each.axes) else each
        for name, each in program.tensors.items()
    }
    return replace(
        program.rewritten(rule), axes=tuple(dict.fromkeys([*program.axes, inner])), tensors=tensors
    )


def _pattern_in_pieces(pattern: Pattern, members: Axes, inner: str, piece: int) -> Pattern:
    def fixed(axis: str, size: int) -> Dim:
        return Dim(axis, axis, size, size, size, size)

    counts = {dim.name: dim.typical // piece for dim in pattern.dims if dim.axis in members}
    dims = [fixed(dim.name, counts[dim.name]) if dim.name in counts else dim for dim in pattern.dims]
    layouts = []
    for layout in pattern.layouts:
        strides: list[tuple[str, IntExpr]] = []
        for name, stride in layout.strides:
            strides.append((inner if name in counts else name, stride))
            strides += [(name, times(stride, piece))] if counts.get(name, 1) > 1 else []
        layouts.append(Layout(layout.tensor, tuple(strides), layout.alignment))
    dims += [] if any(dim.axis == inner for dim in dims) else [fixed(inner, piece)]
    return replace(pattern, dims=tuple(dims), layouts=tuple(layouts))
