"""Pins the arithmetic whose last bit can show: that of values which a step function reads."""

from collections.abc import Iterable

from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Map, Node, Reduce
from normgen.ir.primitives import PRIMITIVES, Typing, apply
from normgen.ir.reductions import REDUCTIONS


def under_steps(stores: Iterable[tuple[Node, DType]]) -> set[Node]:
    """The values that reach a rounding, a comparison, a cast, or a store in fp8 or an integer."""
    stores = list(stores)
    found = {value for value, dtype in stores if dtype not in FLOATS}
    for node in reversed(walk(value for value, _ in stores)):
        # The bits of a sum depend on its order, so pinning its terms would settle nothing.
        passes_on = not isinstance(node, Reduce) or REDUCTIONS[node.function].selects
        if _is_step(node) or (node in found and passes_on):
            found.update(node.operands)
        elif isinstance(node, Map) and PRIMITIVES[node.function].typing is Typing.SELECT:
            found.add(node.operands[0])
    return found


def _is_step(node: Node) -> bool:
    if not isinstance(node, Map):
        return isinstance(node, Cast)
    primitive = PRIMITIVES[node.function]
    return primitive.steps or primitive.typing in (Typing.COMPARE, Typing.LOGIC)


def pinned(node: Node) -> Node:
    """The form of the node that no later rewrite touches."""
    if isinstance(node, Map) and node.kind is Kind.REAL and f"exact_{node.function}" in PRIMITIVES:
        return apply(f"exact_{node.function}", *node.arguments)
    return node
