"""Gradients as products whose factors can still be regrouped, shared, and pulled out of sums."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from normgen.ir.nodes import NO_AXES, Axes, Const, Node
from normgen.passes.simplify import build

# Beyond this a product is closed, which keeps the work on a long formula linear.
_MOST_FACTORS = 12


class Factor(NamedTuple):
    node: Node
    guarded: bool = False  # if the rest of the product is 0, so is the product, whatever this is


def axes_of(factors: Iterable[Factor]) -> Axes:
    return NO_AXES.union(*(factor.node.axes for factor in factors))


def unordered(factors: Iterable[Factor]) -> frozenset[tuple[Factor, int]]:
    """A key that is equal for the same factors in any order."""
    return frozenset(Counter(factors).items())


@dataclass(frozen=True)
class Product:
    factors: tuple[Factor, ...]
    coefficient: float = 1.0

    @staticmethod
    def of(node: Node) -> Product:
        return Product((Factor(node),))

    @property
    def axes(self) -> Axes:
        return axes_of(self.factors)

    def scaled(self, by: float) -> Product:
        return Product(self.factors, self.coefficient * by)

    def times(self, *factors: Factor) -> Product:
        term = self
        for factor in factors:
            # Coefficients multiply in f64, and must not leave the range of f32 by doing so.
            if isinstance(factor.node, Const) and 1e-6 < abs(factor.node.value * term.coefficient) < 1e6:
                term = term.scaled(factor.node.value)
                continue
            # A guard that is settled at its own size need not be tested again for each element later.
            settled = factor.guarded and factor.node.axes == term.axes and bool(term.factors)
            term = Product((*term.factors, factor), term.coefficient)
            if settled or len(term.factors) > _MOST_FACTORS:
                term = Product((Factor(Product(term.factors).node()),), term.coefficient)
        return term

    def node(self) -> Node:
        """The product, with factors that lack some of its axes multiplied together first."""
        scalars = [factor for factor in self.factors if not factor.node.axes]
        groups = _grouped([factor for factor in self.factors if factor.node.axes], self.axes)
        if self.coefficient != 1:
            scalars.append(Factor(Const(self.coefficient)))
        if not groups:
            return _chain(scalars).node if scalars else Const(1.0)
        if scalars:
            min(reversed(groups), key=lambda group: len(axes_of(group))).append(_chain(scalars))
        return _chain([_chain(group) for group in groups]).node


def _grouped(factors: list[Factor], whole: Axes) -> list[list[Factor]]:
    groups: list[list[Factor]] = []
    for factor in factors:
        fitting = [group for group in groups if axes_of([*group, factor]) < whole]
        if fitting:
            min(fitting, key=lambda group: len(axes_of([*group, factor]))).append(factor)
        else:
            groups.append([factor])
    return groups


def _chain(factors: Sequence[Factor]) -> Factor:
    first, *rest = sorted(factors, key=lambda factor: factor.guarded)
    node = first.node
    for factor in rest:
        node = build("mul_or_zero" if factor.guarded else "mul", node, factor.node)
    return Factor(node, any(factor.guarded for factor in factors))


def collect(terms: Iterable[Product]) -> list[Product]:
    """Adds up the terms that differ only in their coefficient."""
    like: dict[frozenset, Product] = {}
    for term in terms:
        earlier = like.get(key := unordered(term.factors))
        like[key] = (
            term if earlier is None else Product(earlier.factors, earlier.coefficient + term.coefficient)
        )
    return list(like.values())


def add_up(terms: Sequence[Product]) -> Node:
    """The sum, smallest terms first, and with `d * a + d * b` as `d * (a + b)` where only `d` is large."""
    whole = NO_AXES.union(*(term.axes for term in terms))
    alike: dict[object, tuple[list[Factor], list[Product]]] = {}
    for number, term in enumerate(terms):
        large = [factor for factor in term.factors if factor.node.axes == whole]
        shareable = large and not any(factor.guarded for factor in term.factors)
        alike.setdefault(unordered(large) if shareable else number, (large, []))[1].append(term)

    nodes = []
    for large, members in alike.values():
        if len(members) == 1:
            nodes.append(members[0].node())
        else:
            rests = [Product(tuple(f for f in m.factors if f not in large), m.coefficient) for m in members]
            nodes.append(Product(tuple(large)).times(Factor(_added([rest.node() for rest in rests]))).node())
    return _added(nodes)


def _added(nodes: list[Node]) -> Node:
    ordered = sorted(reversed(nodes), key=lambda node: len(node.axes))
    return reduce(lambda total, node: build("add", node, total), ordered)
