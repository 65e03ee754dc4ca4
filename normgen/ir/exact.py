"""Pins the arithmetic whose last bit can show: under a step function, or beside a value's own extreme."""

from collections.abc import Iterable

from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Gather, Map, Node, Reduce, Scan, Scatter, Top, is_map
from normgen.ir.primitives import PRIMITIVES, Typing, apply
from normgen.ir.reductions import selects
from normgen.ir.scans import SCANS


def under_steps(stores: Iterable[tuple[Node, DType]]) -> set[Node]:
    """The values that reach a rounding, comparison, cast, store in fp8 or an integer, or shift."""
    stores = list(stores)
    found = {value for value, dtype in stores if dtype not in FLOATS}
    for node in reversed(walk(value for value, _ in stores)):
        # The bits of a sum depend on its order, so pinning its terms would settle nothing.
        passes_on = not isinstance(node, Reduce | Scatter | Scan) or selects(node)
        passes_on |= isinstance(node, Scan) and SCANS[node.function].selects
        if is_step(node) or (node in found and passes_on):
            found.update(node.operands)
        elif isinstance(node, Map) and PRIMITIVES[node.function].typing is Typing.SELECT:
            found.add(node.operands[0])
    return found


def is_step(node: Node) -> bool:
    """Whether the last bit of an operand can change its result by much."""
    if not isinstance(node, Map):
        return isinstance(node, Cast | Top)
    primitive = PRIMITIVES[node.function]
    return primitive.steps or primitive.typing in (Typing.COMPARE, Typing.LOGIC) or is_shift(node)


def is_shift(node: Node) -> bool:
    """As in `v - max(v)`. It must be 0 at the extreme in every kernel, however large `v` is."""
    return is_map(node, "sub") and node.kind is Kind.REAL and _is_extreme(node.operands[1])


def _is_extreme(node: Node) -> bool:
    """Or a multiple of one by something that is the same for more elements."""
    while is_map(node, "detach", "mul", "div") or isinstance(node, Gather):
        factors = node.operands[:1] if isinstance(node, Gather) else node.operands
        node = max(factors, key=lambda operand: (len(operand.axes), bool(operand.operands)))
    return selects(node)


def pinned(node: Node) -> Node:
    """The form of the node that no later rewrite touches."""
    if isinstance(node, Map) and node.kind is Kind.REAL and f"exact_{node.function}" in PRIMITIVES:
        return apply(f"exact_{node.function}", *node.arguments)
    return node
