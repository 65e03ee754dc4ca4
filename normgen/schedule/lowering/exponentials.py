"""Lets `max(v)` and sums of `w * exp(v - max(v))` share a sweep, by rescaling as the maximum grows."""

from functools import reduce

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Map, Node, Reduce
from normgen.ir.primitives import apply, reciprocal
from normgen.schedule.loop_ir.effects import operands_of, rewritten
from normgen.schedule.lowering.context import Lowering, LoweringOption

_DEEPEST_PRODUCT = 4


def rescale_sums(lowering: Lowering) -> None:
    space, nodes = lowering.space, walk(operands_of(lowering.writes))
    found = {node: parts for node in nodes if (parts := _weighted_exponential(node))}
    if not found or not lowering.options.take(LoweringOption.RESCALED):
        return
    shifts = {shift for shift, _, _ in found.values()}
    new: dict[Node, Node] = {}

    def updated(factor: Node) -> Node:
        return new.get(factor) or factor.with_operands(*map(updated, factor.operands))

    for node in nodes:
        if node in shifts:
            assert isinstance(node, Reduce)
            new[node] = Reduce("top", apply("exp", new[node.value]), node.over)
        elif node in found:
            assert isinstance(node, Reduce)
            shift, weights, outside = found[node]
            exponent, top = new[shift.value], new[shift]
            term = (
                apply("times_exp", _product(list(map(updated, weights))), exponent)
                if weights
                else apply("exp", exponent)
            )
            # A maximum that is infinite makes the formula NaN.
            total = apply("add", Reduce("rescaled_sum", term, node.over), apply("sub", top, top))
            total = _product([total, *map(updated, outside)])
            new[node] = apply("div", total, space.size_node(node.over)) if node.function == "mean" else total
        else:
            new[node] = node.with_operands(*(new[operand] for operand in node.operands))
        if node in space.labels:
            space.labels.setdefault(new[node], space.labels[node])
    lowering.writes = rewritten(lowering.writes, new)


def _product(factors: list[Node]) -> Node:
    return reduce(lambda left, right: apply("mul", left, right), factors)


def _weighted_exponential(node: Node) -> tuple[Reduce, list[Node], list[Node]] | None:
    """The maximum, the factors that vary within the sum, and those that do not."""
    if not isinstance(node, Reduce) or node.function not in ("sum", "mean"):
        return None
    factors = _factors(node.value, node.over, _DEEPEST_PRODUCT)
    for place, factor in enumerate(factors):
        match factor:
            case Map("exp", (Map("shift", (value, Reduce("max", top_of, over) as shift)),)):
                others = factors[:place] + factors[place + 1 :]
                weights = [other for other in others if other.axes & over]
                if (
                    top_of is value
                    and over == node.over
                    and value.kind is Kind.REAL
                    and shift not in walk(weights)
                ):
                    return shift, weights, [other for other in others if not other.axes & over]
    return None


def _factors(node: Node, over: Axes, depth: int) -> list[Node]:
    match node:
        case Map("mul", (a, b), Kind.REAL) if depth and node.axes & over:
            return _factors(a, over, depth - 1) + _factors(b, over, depth - 1)
        case Map("div", (a, b)) if depth and node.axes & over and not b.axes & over:
            return [*_factors(a, over, depth - 1), reciprocal(b)]
    return [node]
