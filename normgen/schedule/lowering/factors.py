"""Takes a product apart, and puts terms or factors together."""

from functools import partial, reduce

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Const, Node, is_map
from normgen.ir.primitives import apply
from normgen.passes.simplify import build

_DEEPEST = 4


def factors_of(node: Node, depth: int = _DEEPEST) -> list[Node]:
    if not (depth and is_map(node, "mul") and node.kind is Kind.REAL):
        return [node]
    return [factor for operand in node.operands for factor in factors_of(operand, depth - 1)]


def product_of(factors: list[Node]) -> Node:
    """A real, even of integers."""
    real_first = sorted(factors, key=lambda factor: factor.kind is not Kind.REAL)
    start = [] if real_first and real_first[0].kind is Kind.REAL else [Const(1.0)]
    return reduce(partial(build, "mul"), [*start, *real_first])


def joined(function: str, operands: list[Node]) -> Node:
    """From the left, and not simplified."""
    return reduce(partial(apply, function), operands)
