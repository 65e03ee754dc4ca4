"""Folds a norm's statistics and weights into one factor and one term, where many elements share them."""

from collections import Counter
from collections.abc import Callable

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Load, Map, Node, Reduce, Scan, axes_among
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Role

_FEWEST_SHARING = 4  # elements


def with_folded_norms(program: Program, count: Callable[[Axes], int]) -> Program:
    """`(x - pivot - offset) * rstd * w + b` becomes `(x - pivot) * scale + shift`."""
    statistics: set[Node] = set()

    def shared(varying: Node, *values: Node) -> bool:
        axes = axes_among(values)
        return axes < varying.axes and count(varying.axes - axes) >= _FEWEST_SHARING

    def noted(node: Node) -> Node:
        is_saved = isinstance(node, Load) and program.tensors[node.tensor].role is Role.SAVED
        if is_saved or isinstance(node, Reduce | Scan) or not statistics.isdisjoint(node.operands):
            statistics.add(node)
        return node

    def one_factor(node: Node) -> Node:
        match node:
            case Map("mul", (Map("mul", (value, factor), Kind.REAL), weight), Kind.REAL) if (
                factor in statistics and shared(value, factor, weight) and factor.kind is Kind.REAL
            ):
                node = apply("mul", value, noted(apply("mul", factor, weight)))
        return noted(node)

    def one_term(node: Node) -> Node:
        match node:
            # An offset is no larger than the spread of the elements, so nothing cancels.
            case Map(
                "add", (Map("mul", (Map("sub", (near, Reduce("offset") as offset)) as centered, scale)), bias)
            ) if uses[centered] == 1 and shared(near, offset, scale, bias):
                return apply(
                    "add", apply("mul", near, scale), apply("sub", bias, apply("mul", offset, scale))
                )
        return node

    program = program.rewritten(one_factor)
    uses = Counter(operand for node in walk(program.stores.values()) for operand in node.operands)
    return program.rewritten(one_term)
