"""The sums of a backward pass, made few and independent of each other by linearity."""

from collections.abc import Sequence

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Load, Map, Node, Param, Reduce, Scatter, Size
from normgen.ir.primitives import reciprocal
from normgen.passes.simplify import build, centered_over, simplify
from normgen.passes.terms import Factor, Product, add_up, axes_of, collect, unordered

# Past these, opening a sum or a product costs more work than it can save.
_MOST_TERMS = 8
_MOST_NEW_SUMS = 2
_DEEPEST_PRODUCT = 4


class Sums:
    """Builds the additions and reductions of one backward pass, and remembers them to share them."""

    def __init__(self) -> None:
        self._reductions: dict[tuple[frozenset, Axes], Node] = {}
        self._terms_of: dict[Node, list[Product]] = {}
        self._waits: dict[Node, bool] = {}

    def add(self, terms: Sequence[Product]) -> Product:
        terms = collect(terms)
        if len(terms) == 1:
            return terms[0]
        node = add_up(terms)
        if all(factor.node is not node for term in terms for factor in term.factors):
            self._terms_of.setdefault(node, terms)
        return Product.of(node)

    def over(self, term: Product, axes: Axes, guard_empty: bool) -> list[Product]:
        """Terms that add up to the sum of `term` over `axes`.

        With `guard_empty`, a sum of nothing is 0 even if the statistics pulled out of it are NaN.
        """
        if not axes:
            return [term]
        sums = [self._sum(part, axes, guard_empty) for part in self._independent_parts(term, axes)]
        return [total for total in sums if total is not None]

    def _sum(self, term: Product, axes: Axes, guard_empty: bool) -> Product | None:
        inside, outside = _inside_and_outside(term, axes)
        if _cancels(inside, axes):
            return None
        varying = axes & axes_of(inside)
        totals = []
        if inside:
            key = (unordered(inside), varying)
            if key not in self._reductions:
                self._reductions[key] = _total(Product(tuple(inside)).node(), varying)
                self._waits[self._reductions[key]] = True
            guarded = bool(outside) and any(factor.guarded for factor in inside)
            totals.append(Factor(self._reductions[key], guarded))
        if axes - varying:
            totals.append(Factor(Size(axes - varying)))
        if guard_empty:
            outside = [Factor(f.node, f.guarded or not isinstance(f.node, Load | Param)) for f in outside]
        return Product((), term.coefficient).times(
            *sorted(totals + outside, key=lambda factor: factor.guarded)
        )

    def _independent_parts(self, term: Product, axes: Axes) -> list[Product]:
        """The term multiplied out, if then no part waits for another sum; otherwise the term alone."""
        parts: list[Product] = []
        pending = [term]
        for _ in range(2 * _MOST_TERMS):
            part = pending.pop(0)
            waiting = [f for f in part.factors if f.node.axes & axes and self._waits_for_a_sum(f.node)]
            if not waiting:
                parts.append(part)
            elif len(waiting) == 1 and waiting[0].node in self._terms_of and not waiting[0].guarded:
                rest = tuple(factor for factor in part.factors if factor != waiting[0])
                pending += [
                    Product(inner.factors + rest, inner.coefficient * part.coefficient)
                    for inner in self._terms_of[waiting[0].node]
                ]
            else:
                break
            if not pending:
                is_few = len(parts) <= _MOST_TERMS and self._new_sums(parts, axes) <= _MOST_NEW_SUMS
                return parts if is_few else [term]
        return [term]

    def _new_sums(self, terms: list[Product], axes: Axes) -> int:
        products = (_inside_and_outside(term, axes)[0] for term in terms)
        keys = {(unordered(p), axes & axes_of(p)) for p in products if p and not _cancels(p, axes)}
        return len(keys - self._reductions.keys())

    def _waits_for_a_sum(self, root: Node) -> bool:
        for node in walk([root], stop=self._waits.__contains__):
            if node not in self._waits:
                self._waits[node] = any(self._waits[operand] for operand in node.operands)
        return self._waits[root]


def _total(term: Node, axes: Axes) -> Node:
    """One value that is scattered along the axes, as to a row's label, is their sum."""
    match term:
        case Scatter(value, indexed, positions, over, "sum", False) if not over and axes == set(indexed):
            for axis, at in zip(indexed, positions, strict=True):
                is_inside = build("and", build("ge", at, 0), build("lt", at, Size(frozenset({axis}))))
                value = build("where", is_inside, value, 0.0)
            return value
    return Reduce("sum", term, axes)


def _inside_and_outside(term: Product, axes: Axes) -> tuple[list[Factor], list[Factor]]:
    """The factors that change along the axes, and the others."""
    factors = [piece for factor in term.factors for piece in _separate(factor, axes, _DEEPEST_PRODUCT)]
    return [f for f in factors if f.node.axes & axes], [f for f in factors if not f.node.axes & axes]


def _cancels(factors: list[Factor], axes: Axes) -> bool:
    """Whether they are the distances from a mean, whose sum is 0."""
    mean_axes = centered_over(factors[0].node) if len(factors) == 1 else None
    return bool(mean_axes and mean_axes <= axes)


def _separate(factor: Factor, axes: Axes, depth: int) -> list[Factor]:
    """The factor's own factors, if some of them vary along `axes` and some do not."""
    if not depth or not factor.node.axes & axes or factor.node.kind is not Kind.REAL:
        return [factor]
    match factor.node:
        case Map("mul", (a, b)):
            operands = a, b
        case Map("div", (a, b)) if not b.axes & axes:
            operands = a, simplify(reciprocal(b))
        case _:
            return [factor]
    pieces = [p for node in operands for p in _separate(Factor(node, factor.guarded), axes, depth - 1)]
    return [factor] if all(piece.node.axes & axes for piece in pieces) else pieces
