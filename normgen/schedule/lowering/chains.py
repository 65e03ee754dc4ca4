"""Makes the gradient of gathers along several axes one scatter, so that nothing is spread out in between."""

from collections.abc import Callable, Iterable

from normgen.ir.dtypes import Kind
from normgen.ir.graph import Labels, rewrite
from normgen.ir.nodes import NO_AXES, Axes, Const, Gather, Map, Node, Reduce, Scatter, axes_among
from normgen.ir.primitives import all_inside, apply
from normgen.passes.simplify import constant

# Past this many sums and products between two scatters, they stay apart.
_DEEPEST = 4
_SPARSE = 8  # destinations for each source, from which their sum is taken over the sources


def join_scatters(roots: Iterable[Node], labels: Labels, count: Callable[[Axes], int]) -> dict[Node, Node]:
    """`count` gives the elements of some axes."""

    def spreads(inner: Scatter) -> bool:
        return inner.over.isdisjoint(inner.indexed) and count(inner.axes) >= count(_sources(inner))

    def terms(node: Node, depth: int) -> list[Scatter] | None:
        """The node as a sum of such scatters, if it is one."""
        match node:
            case Scatter():
                return [node] if spreads(node) and not node.in_runs else None
            case Map("add", (a, b)) if depth:
                left, right = terms(a, depth - 1), terms(b, depth - 1)
                return left + right if left and right else None
            case Map("mul" | "mul_or_zero" | "neg" | "where", operands) if depth:
                if node.function == "where" and operands[2] is not Const(0.0):
                    return None
                for place in [1] if node.function == "where" else range(len(operands)):
                    found = terms(operands[place], depth - 1)
                    if found and all(term.over.isdisjoint(node.axes) for term in found):
                        return [_inside(node, place, term) for term in found]
        return None

    def rule(node: Node) -> Node:
        match node:
            case Reduce("sum", Scatter(function="sum", reported=False, in_runs=False) as scatter, over):
                is_sparse = _SPARSE * count(_sources(scatter)) <= count(scatter.axes)
                is_whole = set(scatter.indexed) <= over <= scatter.axes
                return _summed_at_sources(scatter, over) if is_sparse and is_whole else node
        if not isinstance(node, Scatter) or node.in_runs:
            return node
        found = terms(node.value, _DEEPEST) or []
        if not found or any(
            not term.over.isdisjoint(node.over | axes_among(node.positions)) for term in found
        ):
            return node
        total, *others = (_composed(node, term) for term in found)
        for other in others:
            total = apply("add", total, other)
        return total

    return rewrite(roots, rule, labels)


def _sources(scatter: Scatter) -> Axes:
    return NO_AXES.union(scatter.over, *(operand.axes for operand in scatter.operands))


def _summed_at_sources(scatter: Scatter, over: Axes) -> Node:
    """A sum over all the destinations is one over the sources that have one."""
    inside = all_inside(scatter.indexed, scatter.positions)
    value = apply("where", inside, scatter.value, constant(0, scatter.kind))
    sources = scatter.over | over.difference(scatter.indexed)
    return Reduce("sum", value, sources) if sources else value


def _at_destination(node: Node, scatter: Scatter) -> Node:
    """For each element that is scattered, the node where that one lands."""
    places = {
        axis: at for axis, at in zip(scatter.indexed, scatter.positions, strict=True) if axis in node.axes
    }
    return Gather(node, tuple(places), tuple(places.values()), constant(0, node.kind)) if places else node


def _inside(node: Map, place: int, term: Scatter) -> Scatter:
    operands = [term.value if at == place else _at_destination(o, term) for at, o in enumerate(node.operands)]
    return Scatter(node.with_operands(*operands), term.indexed, term.positions, term.over)


def _composed(outer: Scatter, inner: Scatter) -> Node:
    value, places = inner.value, {}
    for axis, position in zip(inner.indexed, inner.positions, strict=True):
        if axis in outer.over:  # summed away again, so it only has to exist
            value = apply("where", all_inside([axis], [position]), value, constant(0, Kind.REAL))
        else:
            places[axis] = position
    places |= {
        axis: _at_destination(at, inner) for axis, at in zip(outer.indexed, outer.positions, strict=True)
    }
    over = inner.over | outer.over.difference(inner.indexed)
    return Scatter(value, tuple(places), tuple(places.values()), over)
