"""Gives dear values with few elements a kernel of their own, so that no large one redoes them."""

from normgen.ir.dtypes import Kind
from normgen.ir.graph import replace as substitute
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Const, Load, Map, Node, Param, Size
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.reductions import inside_reducers
from normgen.schedule.loop_ir.effects import operands_of, rewritten
from normgen.schedule.loop_ir.stage import WORTH_SHARING
from normgen.schedule.lowering.context import Lowering, LoweringOption

WORTH_HOISTING = 16  # instructions of a value, and elements that share it, from which it may get a kernel

_LOAD_INSTRUCTIONS = 3


def hoist_small_values(lowering: Lowering) -> None:
    space, writes = lowering.space, lowering.writes
    nodes = walk(operands_of(writes))
    costs: dict[Node, int] = {}  # of the values that need only the op's inputs
    left_to_reducers = inside_reducers(nodes)
    for node in (node for node in nodes if node not in left_to_reducers):
        if isinstance(node, Const | Param | Size):
            costs[node] = 0
        elif isinstance(node, Load) and not space.buffers[node.tensor].temporary:
            costs[node] = _LOAD_INSTRUCTIONS
        elif isinstance(node, Map | Cast) and all(operand in costs for operand in node.operands):
            own = PRIMITIVES[node.function].instructions if isinstance(node, Map) else 1
            costs[node] = min(own + sum(costs[operand] for operand in node.operands), WORTH_HOISTING)

    def is_dear(value: Node, user: Node) -> bool:
        """Where neighbours in memory differ in it, so that a vector does not share it."""
        if costs.get(value, 0) < WORTH_HOISTING or value.kind is not Kind.REAL or not value.axes:
            return False
        is_small = space.typical(user.axes) >= max(WORTH_HOISTING * space.typical(value.axes), WORTH_SHARING)
        return is_small and space.memory_order(user.axes)[0] in value.axes

    dear = dict.fromkeys(value for user in nodes for value in user.operands if is_dear(value, user))
    if dear and lowering.options.take(LoweringOption.HOISTED):
        ahead = Lowering(space, lowering.options)
        loads: dict[Node, Node] = {value: ahead.through_memory(value) for value in dear}
        lowering.writes = ahead.writes + rewritten(
            writes, substitute(operands_of(writes), loads, space.labels)
        )
