"""Forms of reductions whose sums stay in range wherever their results do."""

from collections.abc import Callable
from math import inf

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Const, Map, Node, Reduce, Scatter
from normgen.ir.primitives import PRIMITIVES, apply

# By how many factors of the terms' scale a result changes. Those of one state take the same scale.
_DEGREES = {"sum": 1, "mean": 1, "var": 2, "pivot": 1, "offset": 1}
_MOMENTS = ("var", "pivot", "offset")
_SPARE_BITS = 4  # squares are taken about a value that is only near the mean
_DEEPEST = 4


def may_overflow(node: Reduce | Scatter) -> bool:
    """Whether a partial sum can be larger than the result."""
    is_monotonic = node.function == "sum" and _is_nonnegative(node.value, _DEEPEST)
    return node.function in _DEGREES and node.kind is Kind.REAL and not is_monotonic


def scaled_down(node: Reduce | Scatter, count: int, has_squares: bool = False) -> Node:
    """The same value, from at most `count` terms that are divided by a power of two, which rounds nothing."""
    bits = (count - 1).bit_length()
    if has_squares or node.function in _MOMENTS:
        bits = (bits + _SPARE_BITS + 1) // 2
    result = node.with_operands(apply("scale", node.value, 2.0**-bits), *node.operands[1:])
    return apply("scale", result, 2.0 ** (bits * _DEGREES[node.function]))


def is_scaled_down(node: Node) -> bool:
    match node:
        case Map("scale", (_, Const(factor))):
            return factor < 1
    return False


def _is_nonnegative(node: Node, depth: int) -> bool:
    match node:
        case Const(value):
            return value >= 0
        case Map(function) if PRIMITIVES[function].never_negative:
            return True
        case Map("mul" | "exact_mul", (a, b)) if a is b:
            return True
        case Map("where", (_, a, b)) | Map("add" | "mul" | "div", (a, b)) if depth:
            return _is_nonnegative(a, depth - 1) and _is_nonnegative(b, depth - 1)
    return False


def length_in_sums(
    value: Node, reduced: Callable[[str, Node], Node], at_elements: Callable[[Node], Node]
) -> Node:
    """`l2` as a maximum and a sum, with the elements measured in the largest, so that no square overflows."""
    top = apply("detach", reduced("max", apply("abs", value)))
    unit = apply("where", apply("and", apply("gt", top, 0.0), apply("lt", top, inf)), top, 1.0)
    share = apply("div", value, at_elements(unit))
    squares = reduced("sum", apply("mul", share, share))
    # The guard changes no value. It makes the gradient 0 at 0, where that of `sqrt` is infinite.
    return apply("where", apply("eq", squares, 0.0), 0.0, apply("mul", unit, apply("sqrt", squares)))
