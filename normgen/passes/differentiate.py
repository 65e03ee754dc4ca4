"""Reverse-mode differentiation, from IR to IR.

A gradient may lack axes of its value, along which it is constant.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from normgen.ir.dtypes import Kind
from normgen.ir.graph import Label, Labels, rewrite, walk
from normgen.ir.nodes import (
    Axes,
    AxisSum,
    Cast,
    Concat,
    Const,
    Gather,
    Leaf,
    Load,
    Map,
    Node,
    Put,
    Reduce,
    Scan,
    Scatter,
    Split,
    axes_among,
    is_map,
    unknown_kind,
)
from normgen.ir.primitives import PRIMITIVES, Slope, reciprocal
from normgen.ir.reductions import REDUCTIONS
from normgen.ir.scans import SCANS, carried
from normgen.ir.segments import at_elements, segment_slopes
from normgen.passes.finalize import suggest_name
from normgen.passes.rolls import rolled_back
from normgen.passes.shifts import idle_shifts
from normgen.passes.simplify import build, centered_over, simplify
from normgen.passes.sums import Sums
from normgen.passes.terms import Factor, Product, add_up, collect

# Each sum is much code. So past these, the terms for a broadcast value are added first, and then summed.
_MOST_SEPARATE_SUMS = 16
_MOVING = Reduce | Gather | Scatter | Scan | Split | Concat


def carrying_gradient(
    roots: Iterable[Node], wrt: Collection[Node], fixed: Collection[Node] = ()
) -> set[Node]:
    """The nodes from which a gradient reaches one of `wrt`, other than through those that are `fixed`."""
    active: set[Node] = set()
    for node in walk(roots):
        if node in wrt or (
            node.kind is Kind.REAL
            and node not in fixed
            and any(o in active for o in _differentiable_operands(node))
        ):
            active.add(node)
    return active


def _differentiable_operands(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Leaf | Cast | Reduce | Gather | Scatter | Put):
        return node.operands[:1]
    if isinstance(node, Scan | Split | Concat):
        return node.operands
    if not isinstance(node, Map):
        raise unknown_kind(node)
    derivative = PRIMITIVES[node.function].derivative
    slopes = derivative(node, *node.arguments) if derivative else ()
    return tuple(operand for operand, slope in zip(node.arguments, slopes, strict=False) if slope is not None)


def gradients(seeds: Sequence[tuple[Node, Load]], wrt: Sequence[Load], labels: Labels) -> list[Node]:
    """The gradient of each of `wrt`, given stored values and the gradients of the tensors they go to."""
    nodes = walk(value for value, _ in seeds)
    active = carrying_gradient(nodes, set(wrt), idle_shifts([value for value, _ in seeds]))
    statistics: set[Node] = set()
    for node in nodes:
        if isinstance(node, Reduce | Scatter) or any(operand in statistics for operand in node.operands):
            statistics.add(node)
    segments = {node.positions for node in nodes if isinstance(node, Scatter) and node.in_runs}
    sums = Sums()
    arriving: dict[Node, list[Product]] = defaultdict(list)
    summed: Counter[Node] = Counter()
    held_back: dict[Node, dict[Axes, list[Product]]] = {}

    def send(term: Product, spanning: Axes, to: Node, statement: str = "") -> None:
        summed[to] += bool(axes := spanning - to.axes)
        if axes and summed[to] > _MOST_SEPARATE_SUMS:
            held_back.setdefault(to, {}).setdefault(axes, []).append(term)
        else:
            deliver(term, axes, to, statement)

    def release(to: Node) -> None:
        for axes, terms in held_back.pop(to, {}).items():
            terms = collect(terms)
            deliver(terms[0] if len(terms) == 1 else Product.of(add_up(terms)), axes, to)

    def deliver(term: Product, axes: Axes, to: Node, statement: str = "") -> None:
        parts = sums.over(term, axes, guard_empty=to not in statistics)
        arriving[to] += parts
        for factor in (factor for part in parts for factor in part.factors):
            if isinstance(factor.node, Reduce) and statement and factor.node not in statistics:
                suggest_name(labels, factor.node, "", f"through {statement}")

    for value, cotangent in seeds:
        if value in active:
            send(Product.of(cotangent), cotangent.axes, value)
    found: dict[Node, Node] = {}
    for node in reversed(nodes):
        # Terms from both sides of a reduction or a gather may lie in different kernels, so they stay apart.
        for to in [*held_back] if isinstance(node, _MOVING) else [node]:
            release(to)
        if not arriving[node]:
            continue
        gradient = sums.add(_joined(arriving.pop(node)))
        _label(gradient.node(), node, labels)
        if isinstance(node, Load):
            found[node] = gradient.node()
        for operand, term, spanning in _pull_back(node, gradient, active, segments):
            send(term, spanning, operand, labels.get(node, Label()).statement)
    return [found.get(load, Const(0.0)) for load in wrt]


def _joined(terms: list[Product]) -> list[Product]:
    """The gradients of the parts of one `split` become one `concat`, with no zeros to add."""
    parts: dict[AxisSum, list[list[Product]]] = {}
    others = []
    for term in terms:
        if len(term.factors) == 1 and isinstance(padded := term.factors[0].node, Concat):
            found = parts.setdefault(padded.sum, [[] for _ in padded.parts])
            for place, part in enumerate(padded.parts):
                found[place] += [] if part is Const(0.0) else [Product.of(part).scaled(term.coefficient)]
        else:
            others.append(term)
    for axis_sum, found in parts.items():
        totals = tuple(add_up(each) if each else Const(0.0) for each in found)
        others.append(Product.of(simplify(Concat(totals, axis_sum))))
    return others


def _label(gradient: Node, value: Node, labels: Labels) -> None:
    label = Label(value.tensor) if isinstance(value, Load) else labels.get(value, Label())
    if label.name and gradient.operands:
        statement = label.statement and f"gradient of {label.statement}"
        suggest_name(labels, gradient, f"d_{label.name}", statement)


def _pull_back(
    node: Node, gradient: Product, active: set[Node], segments: set[tuple[Node, ...]]
) -> Iterator[tuple[Node, Product, Axes]]:
    """For each operand: its share of the gradient, and the axes that the share spans before it is summed."""
    match node:
        case Map(function, operands):
            derivative = PRIMITIVES[function].derivative
            assert derivative is not None
            for operand, slope in zip(operands, derivative(node, *operands), strict=True):
                if slope is not None and operand in active:
                    yield operand, along_slope(gradient, slope), node.axes
        case Cast(value):
            yield value, gradient, node.axes
        case Reduce(_, value, over):
            yield value, through_reduction(node, gradient), value.axes | over
        case Gather(source) if (back := rolled_back(node, gradient.node())) is not None:
            yield source, Product.of(back), node.axes
        case Gather(source, indexed, positions):
            over = axes_among(positions) - source.axes.difference(indexed)
            scatter = Scatter(gradient.node(), indexed, positions, over, "sum", False, positions in segments)
            yield source, Product.of(scatter), source.axes.union(indexed)
        case Scatter(value, _, positions, over):
            in_segments, at_each = segment_slopes(node)
            spread = Product.of(at_elements(along_slope(gradient, in_segments).node(), node))
            yield value, along_slope(spread, at_each), value.axes | over | axes_among(positions)
        case Scan(function):
            carry, slopes = SCANS[function].slopes(node)
            total = Product.of(carried(node, carry, gradient.node(), backwards=True))
            for operand, slope in zip(node.operands, slopes, strict=True):
                if operand in active:
                    yield operand, along_slope(total, slope), node.axes
        case Split(value, axis_sum, place):
            padded = tuple(gradient.node() if n == place else Const(0.0) for n in range(len(axis_sum.terms)))
            yield value, Product.of(simplify(Concat(padded, axis_sum))), value.axes.union(axis_sum.whole)
        case Concat(parts, axis_sum):
            for place, part in enumerate(parts):
                if part in active:
                    share = simplify(Split(gradient.node(), axis_sum, place))
                    yield part, Product.of(share), Split(node, axis_sum, place).axes
        case Load():
            pass
        case _:
            raise unknown_kind(node)


def along_slope(gradient: Product, slope: Slope) -> Product:
    if slope.only_where is not None and (condition := _simplified(slope.only_where)) is not Const(True):
        # Selecting last drops an infinite slope along with the gradient.
        passed = along_slope(gradient, replace(slope, only_where=None))
        selected = build("where", condition, Product(passed.factors).node(), 0.0)
        return Product.of(selected).scaled(passed.coefficient)
    for node in slope.factors:
        gradient = gradient.times(*_as_factors(_simplified(node), slope.singular))
    return gradient.times(*map(Factor, slope.then)).scaled(slope.coefficient)


def _simplified(root: Node, depth: int = 3) -> Node:
    """Simplifies the top of a slope, which is all that is new in it."""
    if not depth or not isinstance(root, Map):
        return root
    return simplify(root.with_operands(*(_simplified(operand, depth - 1) for operand in root.operands)))


def _as_factors(node: Node, guarded: bool) -> list[Factor]:
    """Turns a division by a smaller value into a product with its reciprocal."""
    match node:
        case Map("div", (value, divisor)) if divisor.axes < value.axes:
            # Where a value is not finite, neither is its own statistic, and no guard could help.
            source = value if centered_over(value) is None else value.operands[0]
            needs_guard = guarded and source not in walk([divisor])
            return [Factor(value, needs_guard), Factor(simplify(reciprocal(divisor)), guarded)]
    return [Factor(node, guarded)]


def through_reduction(node: Reduce, gradient: Product) -> Product:
    slope = REDUCTIONS[node.function].gradient
    if slope is None:
        raise ValueError(f"`{node.function}` appears only after differentiation")
    return along_slope(gradient, slope(node))


def without_reports(roots: Iterable[Node], labels: Labels) -> dict[Node, Node]:
    """Gives each gather the fill that it implies, and drops checks: the forward pass has reported faults."""

    def rule(node: Node) -> Node:
        if is_map(node, "require"):
            return node.operands[0]
        if isinstance(node, Scatter):
            return Scatter(
                node.value, node.indexed, node.positions, node.over, node.function, False, node.in_runs
            )
        if not isinstance(node, Gather) or node.fill is not None:
            return node
        fill = {Kind.REAL: float("nan"), Kind.INT: 0, Kind.BOOL: False}[node.kind]
        return Gather(node.source, node.indexed, node.positions, Const(fill))

    return rewrite(roots, rule, labels)
