"""Makes the gradient of picks along several axes one scatter, so that nothing is spread out in between."""

from collections.abc import Callable, Iterable

from normgen.ir.dtypes import Kind
from normgen.ir.graph import Labels, rewrite
from normgen.ir.nodes import NO_AXES, Axes, Const, Gather, Map, Node, Scatter, Size
from normgen.ir.primitives import apply
from normgen.passes.simplify import constant
from normgen.schedule.effects import Scattering

# Past this many sums and products between two scatters, they stay apart.
_DEEPEST = 4


def join_scatters(roots: Iterable[Node], labels: Labels, count: Callable[[Axes], int]) -> dict[Node, Node]:
    """Every `Scatter` becomes a `Scattering`. `count` gives the elements of some axes."""

    def spreads(inner: Scattering) -> bool:
        source = NO_AXES.union(inner.over, *(operand.axes for operand in inner.operands))
        return inner.over.isdisjoint(inner.picked) and count(inner.axes) >= count(source)

    def terms(node: Node, depth: int) -> list[Scattering] | None:
        """The node as a sum of such scatters, if it is one."""
        match node:
            case Scattering():
                return [node] if spreads(node) else None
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
        if not isinstance(node, Scatter):
            return node
        found = terms(node.value, _DEEPEST) or []
        if not found or any(not term.over.isdisjoint(node.over | node.index.axes) for term in found):
            return Scattering(node.value, (node.axis,), (node.index,), node.over)
        total, *others = (_composed(node, term) for term in found)
        for other in others:
            total = apply("add", total, other)
        return total

    return rewrite(roots, rule, labels)


def _at_destination(node: Node, scatter: Scattering) -> Node:
    """For each element that is scattered, the node where that one lands."""
    for axis, position in zip(scatter.picked, scatter.positions, strict=True):
        if axis in node.axes:
            node = Gather(node, axis, position, constant(0, node.kind))
    return node


def _inside(node: Map, place: int, term: Scattering) -> Scattering:
    operands = [term.value if at == place else _at_destination(o, term) for at, o in enumerate(node.operands)]
    return Scattering(node.with_operands(*operands), term.picked, term.positions, term.over)


def _composed(outer: Scatter, inner: Scattering) -> Node:
    value, places = inner.value, {}
    for axis, position in zip(inner.picked, inner.positions, strict=True):
        if axis in outer.over:  # summed away again, so it only has to exist
            exists = apply("and", apply("ge", position, 0), apply("lt", position, Size(frozenset({axis}))))
            value = apply("where", exists, value, constant(0, Kind.REAL))
        else:
            places[axis] = position
    places[outer.axis] = _at_destination(outer.index, inner)
    over = inner.over | outer.over.difference(inner.picked)
    return Scattering(value, tuple(places), tuple(places.values()), over)
