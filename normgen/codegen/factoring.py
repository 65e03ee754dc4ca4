"""Finds sums that differ only by a factor which a loop does not change, so that they can share its work."""

from normgen.codegen.scope import Loop
from normgen.codegen.values import Values
from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Map, Node


def split_product(value: Node, values: Values, moving: Loop) -> tuple[Node | None, Node | None]:
    """The product of the factors that change in those loops, and that of the others. None is empty."""

    def varies(node: Node) -> bool:
        return bool(values.loops[node] & moving)

    def times(left: Node | None, right: Node | None) -> Node | None:
        if left is None or right is None:
            return left or right
        product = Map("mul", (left, right), Kind.REAL)
        values.loops[product] = values.loops[left] | values.loops[right]
        return product

    def is_factor(node: Node) -> bool:
        product = isinstance(node, Map) and node.function == "mul" and node.kind is Kind.REAL
        return not (product and varies(node))

    parts: dict[Node, tuple[Node | None, Node | None]] = {}
    for node in walk([value], stop=is_factor):
        if is_factor(node):
            parts[node] = (node, None) if varies(node) else (None, node)
        else:
            left, right = (parts[operand] for operand in node.operands)
            parts[node] = (times(left[0], right[0]), times(left[1], right[1]))
    return parts[value]
