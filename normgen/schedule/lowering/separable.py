"""Takes a window or an interpolation along one axis at a time, where its weights allow that."""

from collections.abc import Callable

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Axes, Const, Gather, Node, Reduce, axes_among
from normgen.ir.program import Program
from normgen.schedule.loop_ir.positions import is_computed_from_indices
from normgen.schedule.lowering.context import LoweringOption, LoweringOptions
from normgen.schedule.lowering.factors import factors_of, product_of
from normgen.schedule.pattern import Pattern

_FEWEST_READS = 16  # of each element, from which two passes may cost less than one


def separated(
    program: Program, pattern: Pattern, count: Callable[[Axes], int], options: LoweringOptions
) -> Program:
    """The innermost axis goes first, since a gather along it takes single elements."""
    inner_first = [dim for layout in pattern.layouts for dim, _ in layout.strides]

    def depth(axis: str) -> int:
        return inner_first.index(axis) if axis in inner_first else 0

    def rule(node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.kind is node.value.kind is Kind.REAL):
            return node
        factors = factors_of(node.value) if node.function in ("sum", "mean") else [node.value]
        for near in factors:
            if not (isinstance(near, Gather) and len(near.indexed) > 1 and _is_separable(node, near)):
                continue
            weights = [*factors[: factors.index(near)], *factors[factors.index(near) + 1 :]]
            apart = _apart(node, near, weights, min(near.indexed, key=depth))
            is_worth_it = count(node.value.axes) >= _FEWEST_READS * count(near.source.axes) > 0
            if apart and is_worth_it and options.take(LoweringOption.SEPARATED):
                return apart
        return node

    return program if program.is_derivative else program.rewritten(rule)


def _is_separable(reduce: Reduce, near: Gather) -> bool:
    """What a whole row of the window gives outside the tensor must be what one element does."""
    adds = reduce.function in ("sum", "mean") and (near.fill is None or near.fill is Const(0.0))
    is_regular = all(map(is_computed_from_indices, near.positions))
    return is_regular and near.kind is Kind.REAL and (adds or reduce.function in ("max", "min"))


def _apart(reduce: Reduce, near: Gather, weights: list[Node], axis: str) -> Node | None:
    places = dict(zip(near.indexed, near.positions, strict=True))
    position = places.pop(axis)
    taps, others = reduce.over & position.axes, axes_among(tuple(places.values())).union(places)
    early = [weight for weight in weights if weight.axes & taps]
    if not taps or reduce.over == taps or not taps.isdisjoint(near.source.axes - {axis}):
        return None
    if not others.isdisjoint(axes_among((position, *early))):
        return None
    along = Gather(near.source, (axis,), (position,), near.fill, near.trusted)
    rows = Reduce(reduce.function, product_of([along, *early]), taps)
    across = Gather(rows, tuple(places), tuple(places.values()), near.fill, near.trusted)
    late = [weight for weight in weights if not weight.axes & taps]
    return Reduce(reduce.function, product_of([across, *late]), reduce.over - taps)
