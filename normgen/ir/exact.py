"""Pins the arithmetic whose last bit can show: under a step function, or beside a value's own extreme."""

from collections.abc import Iterable, Sequence
from math import isinf
from typing import NamedTuple

from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Const, Gather, Map, Node, Reduce, Scan, Scatter, Top, is_map
from normgen.ir.primitives import PRIMITIVES, Typing, apply
from normgen.ir.reductions import selects
from normgen.ir.scans import SCANS

_TINY = 1e-30  # a smaller divisor is scaled first, since its reciprocal might overflow


class Exact(NamedTuple):
    """The values that must have the same bits in every kernel, and those that must also be the nearest."""

    repeatable: set[Node]
    nearest: set[Node]

    @classmethod
    def of(cls, stores: Sequence[tuple[Node, DType]]) -> "Exact":
        return cls(under_steps(stores), under_steps(stores, repeatable=False))


def under_steps(stores: Iterable[tuple[Node, DType]], repeatable: bool = True) -> set[Node]:
    """The values that reach a rounding, comparison, cast, store in fp8 or an integer.

    With `repeatable`, also those that reach a shift or a test for infinity.
    """
    stores = list(stores)
    found = {value for value, dtype in stores if dtype not in FLOATS}
    for node in reversed(walk(value for value, _ in stores)):
        # The bits of a sum depend on its order, so pinning its terms would settle nothing.
        passes_on = not isinstance(node, Reduce | Scatter | Scan) or selects(node)
        passes_on |= isinstance(node, Scan) and SCANS[node.function].selects
        if not repeatable and _tests_for_infinity(node):
            continue
        if (is_step(node) and (repeatable or not is_shift(node))) or (node in found and passes_on):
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


def _tests_for_infinity(node: Node) -> bool:
    return node.kind is Kind.BOOL and any(isinstance(o, Const) and isinf(o.value) for o in node.operands)


def is_shift(node: Node) -> bool:
    """As in `v - max(v)`. It must be 0 at the extreme in every kernel, however large `v` is."""
    return is_map(node, "sub") and node.kind is Kind.REAL and _is_extreme(node.operands[1])


def _is_extreme(node: Node) -> bool:
    """Or a multiple of one by something that is the same for more elements."""
    while is_map(node, "detach", "mul", "div") or isinstance(node, Gather):
        factors = node.operands[:1] if isinstance(node, Gather) else node.operands
        node = max(factors, key=lambda operand: (len(operand.axes), bool(operand.operands)))
    return selects(node)


def repeatable(node: Node) -> Node:
    """As `pinned`, but a division by one number is a product, which is cheaper and as good under a shift."""
    match node:
        case Map("div", (value, Const(divisor))) if _TINY < abs(divisor) < 1 / _TINY:
            return apply("exact_mul", value, 1 / divisor)
        case Map("div", (value, divisor)) if value.axes and not divisor.axes:
            unit = apply("where", apply("lt", apply("abs", divisor), _TINY), 2.0**60, 1.0)
            inverse = apply("exact_div", 1.0, apply("exact_mul", divisor, unit))
            return apply("exact_mul", apply("exact_mul", value, inverse), unit)
    return pinned(node)


def pinned(node: Node) -> Node:
    """The form of the node that no later rewrite touches."""
    if isinstance(node, Map) and node.kind is Kind.REAL and f"exact_{node.function}" in PRIMITIVES:
        return apply(f"exact_{node.function}", *node.arguments)
    return node
