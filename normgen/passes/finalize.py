"""Rewrites that keep values but would change gradients, and so come after differentiation."""

from collections.abc import Iterable

from normgen.ir.dtypes import DType, Kind
from normgen.ir.exact import Exact, is_shift, pinned, repeatable
from normgen.ir.graph import Label, Labels, walk
from normgen.ir.nodes import Cast, Const, Gather, Index, Map, Node, Reduce, Scan, Size, is_map
from normgen.ir.primitives import apply
from normgen.passes.simplify import build, centered_over, simplify

# Products for these stay within the error of `pow`. A reciprocal loses more, where its divisor is denormal.
_UNROLLED_POWERS = frozenset(range(-4, 9)) - {0}


def finalize(roots: Iterable[Node], exact: Exact, labels: Labels) -> dict[Node, Node]:
    """Maps each root to the form that is compiled. No rewrite changes the bits of the `exact` values."""
    roots = list(roots)
    cheaper: dict[Node, Node] = {}
    for node in walk(roots):
        new = simplify(node.with_operands(*(cheaper[operand] for operand in node.operands)))
        if is_shift(node) and is_map(new, "sub"):
            new = apply("shift", *new.operands)
        pin = pinned if node in exact.nearest else repeatable
        cheaper[node] = pin(_cheapen(pin(new))) if node in exact.repeatable else _cheapen(new)
        if node in labels:
            labels.setdefault(cheaper[node], labels[node])
    split = _split_means([cheaper[root] for root in roots], labels)
    for node in split.values():
        if is_map(node, "rsqrt") and _is_shifted_variance(node.operands[0]):
            suggest_name(labels, node, "rstd")
    return {root: split[cheaper[root]] for root in roots}


def suggest_name(labels: Labels, node: Node, name: str, statement: str = "") -> None:
    """Names a node unless the user has."""
    label = labels.get(node, Label())
    labels[node] = Label(label.name or name, label.statement or statement)


def _cheapen(node: Node) -> Node:
    match node:
        case Map("detach", (value,)):
            return value
        case Map("pow", (base, Const(exponent))) if base.kind is Kind.REAL and exponent in _UNROLLED_POWERS:
            power = _power(base, abs(int(exponent)))
            return power if exponent > 0 else apply("div", 1.0, power)
        case Map("div" | "exact_div", (value, Cast(to=DType.F8E8M0) as power)) if power.axes < node.axes:
            return apply("mul", value, apply("exact_div", 1.0, power))  # of two, so nothing is rounded
        case Map("div", (value, Map("sqrt", (square,)))) if value is Const(1.0) or square.axes < node.axes:
            return build("mul", value, apply("rsqrt", square))
        case Gather(Scan("cumsum", value, axis, False) as sums, indexed, (at,), Const(0)) if (
            indexed == (axis,) and axis in value.axes and value.kind is sums.kind and _lags(at, axis)
        ):
            return sums.with_operands(node.with_operands(value, at))  # which takes no second kernel
        case Gather(Scan(function, _, axis, from_the_end) as scan) if _mirrors(node, axis) and all(
            _mirrors(each, axis) for each in scan.operands if axis in each.axes
        ):
            value, *factor = (each.operands[0] if axis in each.axes else each for each in scan.operands)
            return Scan(function, value, axis, not from_the_end, *factor)
    return node


def _mirrors(node: Node, axis: str) -> bool:
    last = apply("sub", Size(frozenset({axis})), 1)
    return (
        isinstance(node, Gather)
        and (node.indexed, node.positions) == ((axis,), (apply("sub", last, Index(axis)),))
        and axis in node.source.axes
    )


def _lags(position: Node, axis: str) -> bool:
    match position:
        case Map("sub", (Index(along), Const(lag))):
            return along == axis and lag > 0
    return False


def _power(base: Node, exponent: int) -> Node:
    if exponent == 1:
        return base
    return apply("mul", _power(base, exponent - exponent // 2), _power(base, exponent // 2))


def _is_shifted_variance(node: Node) -> bool:
    match node.operands[0] if is_map(node, "add") else node:
        case Reduce("var", _, _):
            return True
        case Reduce("mean", Map("mul", (a, b)), _):
            return a is b
    return False


def _split_means(roots: list[Node], labels: Labels) -> dict[Node, Node]:
    """Writes a mean as `pivot + offset` where it centres its own operand or has a variance beside it."""
    nodes = walk(roots)
    paired = {node.operands[1] for node in nodes if centered_over(node) is not None}
    paired |= {
        Reduce("mean", n.value, n.over) for n in nodes if isinstance(n, Reduce) and n.function == "var"
    }
    new: dict[Node, Node] = {}
    for node in nodes:
        operands = [new[operand] for operand in node.operands]
        label = labels.get(node, Label())
        if isinstance(node, Reduce) and node in paired:
            halves = Reduce("pivot", operands[0], node.over), Reduce("offset", operands[0], node.over)
            for half in halves:
                suggest_name(labels, half, f"{label.name or 'mean'}_{half.function}", label.statement)
            new[node] = apply("add", *halves)
        elif centered_over(node) is not None:
            pivot, offset = operands[1].operands
            new[node] = apply("sub", apply("sub", operands[0], pivot), offset)
            label = Label(label.name or "centered", label.statement)
        else:
            new[node] = node.with_operands(*operands)
        if label != Label():
            suggest_name(labels, new[node], label.name, label.statement)
    return new
