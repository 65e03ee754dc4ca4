"""Finds sums that differ only by a factor which a loop does not change, so that they can share its work."""

from normgen.codegen.values import Values
from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Node, is_map
from normgen.schedule.loop_ir.nest import Loops


def split_product(value: Node, values: Values, moving: Loops) -> tuple[Node | None, Node | None]:
    """The product of the factors that change in those loops, and that of the others. None is empty."""

    def varies(node: Node) -> bool:
        return bool(values.loops(node) & moving)

    def times(left: Node | None, right: Node | None) -> Node | None:
        return values.product(left, right) if left and right else left or right

    def is_factor(node: Node) -> bool:
        product = is_map(node, "mul") and node.kind is Kind.REAL
        return not (product and varies(node))

    parts: dict[Node, tuple[Node | None, Node | None]] = {}
    for node in walk([value], stop=is_factor):
        if is_factor(node):
            parts[node] = (node, None) if varies(node) else (None, node)
        else:
            left, right = (parts[operand] for operand in node.operands)
            parts[node] = (times(left[0], right[0]), times(left[1], right[1]))
    return parts[value]
