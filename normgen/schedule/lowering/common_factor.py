"""Counts the axes of a `split` or `concat` in pieces of one size.

`D = F + F + U` with 32 and 64 becomes 4 = 1 + 1 + 2 pieces of 32. A vector then lies within a piece, and
a thread that takes all four has each part's code once, with no test.
"""

from dataclasses import replace
from math import gcd

from normgen.ir.graph import rewrite, walk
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
    for members in _related(sums_of(walk(program.stores.values()))):
        sizes = [dim.size for dim in pattern.dims if dim.axis in members]
        piece = gcd(*(size if isinstance(size, int) and size else 1 for size in sizes))
        if piece > 1 and _may_share(program, members):
            inner = f"{min(members)} piece"
            program = _program_in_pieces(program, members, inner, piece)
            pattern = _pattern_in_pieces(pattern, members, inner, piece)
    return program, pattern


def _innermost(axis_sum: AxisSum) -> Axes:
    return frozenset(factors[-1] for factors in (axis_sum.whole, *axis_sum.terms) if factors)


def _related(sums: list[AxisSum]) -> list[Axes]:
    """The sets of axes that sums tie together."""
    found: list[Axes] = []
    for members in map(_innermost, sums):
        tied = [other for other in found if other & members]
        found = [*(other for other in found if other not in tied), members.union(*tied)]
    return found


def _may_share(program: Program, members: Axes) -> bool:
    """Whether no value has two of the axes, and only sums and reductions cross them."""
    for node in walk(program.stores.values()):
        if isinstance(node, Split | Concat):
            sides = (node.sum.whole, *node.sum.terms)
            fits = members.isdisjoint(node.sum.axes) or all(
                members & set(s) == set(s[-1:]) != set() for s in sides
            )
            spanned = node.axes
        else:
            over = node.over if isinstance(node, Reduce | Scatter) else NO_AXES
            crossed = frozenset(node.indexed) if isinstance(node, Scatter) else crossed_axes(node) - over
            fits, spanned = members.isdisjoint(crossed), node.axes | over | axes_among(node.operands)
        if not fits or len(spanned & members) > 1:
            return False
    return all(len(members.intersection(tensor.axes)) < 2 for tensor in program.tensors.values())


def _program_in_pieces(program: Program, members: Axes, inner: str, piece: int) -> Program:
    def refined(axes: Axes) -> Axes:
        return axes | {inner} if axes & members else axes

    def rule(node: Node) -> Node:
        match node:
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

    labels = dict(program.labels)
    new = rewrite(program.stores.values(), rule, labels)
    tensors = {
        name: replace(each, axes=(*each.axes, inner)) if members.intersection(each.axes) else each
        for name, each in program.tensors.items()
    }
    stores = {name: new[value] for name, value in program.stores.items()}
    return replace(program, axes=(*program.axes, inner), tensors=tensors, stores=stores, labels=labels)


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
    return replace(pattern, dims=(*dims, fixed(inner, piece)), layouts=tuple(layouts))
