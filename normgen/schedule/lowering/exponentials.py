"""Lets `max(v)` and sums of `w * exp(v - max(v))` share a sweep, by rescaling as the maximum grows."""

from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Map, Node, Reduce, is_map
from normgen.ir.primitives import apply, reciprocal
from normgen.schedule.loop_ir.effects import operands_of, rewritten
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.factors import joined
from normgen.schedule.lowering.overflow import most_terms

_DEEPEST = 4  # of the products and the sums that are taken apart

_Terms = list[tuple[Node, float]]  # with their signs


class _Weighted(NamedTuple):
    """A sum of `exp(v - top)`, times the `outside` factors, and the `weights` or the sum of `terms`."""

    top: Reduce
    outside: list[Node]  # which do not vary within the sum
    weights: list[Node]
    terms: (
        _Terms  # each does not vary either, or is a value less its own maximum, as those of a `log_softmax`
    )


class _Functions(NamedTuple):
    """The reductions that give one result, by the state that it comes from."""

    alone: str
    beside_weights: str
    beside_moment: str


_TOP = _Functions("top", "weighted_top", "mass_top")
_MASS = _Functions("rescaled_sum", "weighted_mass", "mass")


def rescale_sums(lowering: Lowering) -> None:
    space, nodes = lowering.space, walk(operands_of(lowering.writes))
    found = {node: parts for node in nodes if (parts := _weighted_exponential(node))}
    if not found or not lowering.options.take(LoweringOption.RESCALED):
        return
    tops = {each.top for each in found.values()}
    with_moments = {
        each.top for each in found.values() if any(_maximum_in(t) is each.top for t, _ in each.terms)
    }
    with_weights = {each.top: each.weights for each in found.values() if _may_share_a_state(space, each)}
    new: dict[Node, Node] = {}

    def updated(factor: Node) -> Node:
        return new.get(factor) or factor.with_operands(*map(updated, factor.operands))

    def weighted(function: str, weights: list[Node], top: Reduce) -> Node:
        term = apply("times_exp", joined("mul", list(map(updated, weights))), new[top.value])
        return Reduce(function, term, top.over)

    def of_state(top: Reduce, functions: _Functions) -> Node:
        exponent = new[top.value]
        if top in with_moments:
            return _weighed(space, functions.beside_moment, exponent, exponent, top.over)
        if top in with_weights:
            return weighted(functions.beside_weights, with_weights[top], top)
        return Reduce(functions.alone, apply("exp", exponent), top.over)

    def summed(term: Node, top: Reduce) -> Node:
        if term.axes.isdisjoint(top.over):
            return apply("mul", updated(term), of_state(top, _MASS))
        return _moment(space, updated(term.operands[0]), new[top.value], top.over)

    for node in nodes:
        if node in tops:
            assert isinstance(node, Reduce)
            new[node] = of_state(node, _TOP)
        elif node in found:
            assert isinstance(node, Reduce)
            top, outside, weights, terms = found[node]
            if terms:
                total = joined("add", [apply("mul", summed(term, top), sign) for term, sign in terms])
            elif weights:
                total = weighted("weighted_sum", weights, top)
            else:
                total = of_state(top, _MASS)
            total = joined("mul", [_if_finite(new[top], total), *map(updated, outside)])
            new[node] = apply("div", total, space.size_node(node.over)) if node.function == "mean" else total
        else:
            new[node] = node.with_operands(*(new[operand] for operand in node.operands))
        if node in space.labels:
            space.labels.setdefault(new[node], space.labels[node])
    lowering.writes = rewritten(lowering.writes, new)


def _may_share_a_state(space: Space, total: _Weighted) -> bool:
    """Whether the maximum would be found no later, and no more often, beside this weighted sum."""

    def may_wait_for_it(node: Node) -> bool:
        return isinstance(node, Reduce) or (isinstance(node, Read) and space.buffers[node.tensor].temporary)

    weights = walk(total.weights)
    return bool(weights) and all(n.axes <= total.top.value.axes and not may_wait_for_it(n) for n in weights)


def _if_finite(maximum: Node, total: Node) -> Node:
    """A maximum that is infinite makes the formula NaN."""
    return apply("add", total, apply("sub", maximum, maximum))


def _room(space: Space, over: Axes) -> float:
    """A power of two that the values of a moment are divided by, so that their sum does not overflow."""
    return 2.0 ** (most_terms(space, over) - 1).bit_length()


def _weighed(space: Space, function: str, value: Node, exponent: Node, over: Axes) -> Node:
    return Reduce(function, apply("times_exp", apply("scale", value, 1 / _room(space, over)), exponent), over)


def _moment(space: Space, value: Node, exponent: Node, over: Axes) -> Node:
    """The sum of `(value - max(value)) * exp(exponent - max(exponent))`."""
    moment, peak = (_weighed(space, function, value, exponent, over) for function in ("moment", "peak"))
    return _if_finite(peak, apply("scale", moment, _room(space, over)))


def _maximum_in(node: Node) -> Reduce | None:
    """`max(v)`, if the node is `v - max(v)`."""
    match node:
        case Map("shift", (value, Reduce("max", of) as top), Kind.REAL) if of is value:
            return top
    return None


def _weighted_exponential(node: Node) -> _Weighted | None:
    if not isinstance(node, Reduce) or node.function not in ("sum", "mean"):
        return None
    over, factors = node.over, _factors(node.value, node.over, _DEEPEST)

    def has_a_moment(term: Node) -> bool:
        return (own := _maximum_in(term)) is not None and own.over == over and top not in walk([own.value])

    for place, factor in enumerate(factors):
        top = _maximum_in(factor.operands[0]) if is_map(factor, "exp") else None
        if top is None or top.over != over:
            continue
        others = factors[:place] + factors[place + 1 :]
        weights, outside = [f for f in others if f.axes & over], [f for f in others if not f.axes & over]
        terms = _terms(weights[0], 1.0, over, _DEEPEST) if len(weights) == 1 else []
        if terms and all(term.axes.isdisjoint(over) or has_a_moment(term) for term, _ in terms):
            return _Weighted(top, outside, [], terms)
        if top not in walk(weights):
            return _Weighted(top, outside, weights, [])
    return None


def _factors(node: Node, over: Axes, depth: int) -> list[Node]:
    match node:
        case Map("mul", (a, b), Kind.REAL) if depth and node.axes & over:
            return _factors(a, over, depth - 1) + _factors(b, over, depth - 1)
        case Map("div", (a, b)) if depth and node.axes & over and not b.axes & over:
            return [*_factors(a, over, depth - 1), reciprocal(b)]
    return [node]


def _terms(node: Node, sign: float, over: Axes, depth: int) -> _Terms:
    match node if depth and node.axes & over else None:
        case Map("add" | "sub" as function, (a, b), Kind.REAL):
            other = sign if function == "add" else -sign
            return _terms(a, sign, over, depth - 1) + _terms(b, other, over, depth - 1)
        case Map("neg", (a,), Kind.REAL):
            return _terms(a, -sign, over, depth - 1)
    return [(node, sign)]
