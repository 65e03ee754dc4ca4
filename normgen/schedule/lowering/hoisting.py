"""Gives dear values with few elements a kernel of their own, so that no large one redoes them."""

from itertools import takewhile

from normgen.ir.dtypes import Kind
from normgen.ir.graph import replace as substitute
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Const, Gather, Index, Load, Map, Node, Param, Reduce, Size
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.reductions import inside_reducers
from normgen.schedule.loop_ir.effects import InRange, Lookup, operands_of, rewritten
from normgen.schedule.loop_ir.positions import is_regular
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import WORTH_SHARING
from normgen.schedule.lowering.context import Lowering, LoweringOption

WORTH_HOISTING = 16  # instructions of a value, and elements that share it, from which it may get a kernel

# A large table of such values, as of a rotary embedding's sines, gets one beside so many elements.
_SURELY_DEAR, _HIDES_A_LAUNCH = 32, 1 << 23
_LOAD_INSTRUCTIONS = 3
_SHORTEST_VECTOR = 4
_GATHERED_OFTEN = 4  # times for each element


def hoist_small_values(lowering: Lowering) -> None:
    space, writes = lowering.space, lowering.writes
    nodes = walk(operands_of(writes))
    costs: dict[Node, int] = {}  # of the values that need only the op's inputs
    left_to_reducers = inside_reducers(nodes)
    for node in (node for node in nodes if node not in left_to_reducers):
        if (own := _instructions(space, node)) is not None and all(o in costs for o in node.operands):
            costs[node] = min(own + sum(costs[operand] for operand in node.operands), _SURELY_DEAR)

    def is_dear(value: Node, user: Node) -> bool:
        """Where neighbours in memory differ in it, so that a vector does not share it."""
        if value not in costs or value.kind is not Kind.REAL or not value.axes:
            return False
        if costs[value] < WORTH_HOISTING and not _is_strided(space, value):
            return False
        is_small = space.typical(user.axes) >= max(WORTH_HOISTING * space.typical(value.axes), WORTH_SHARING)
        shared = takewhile(lambda dim: dim not in value.axes, space.memory_order(user.axes))
        return is_small and space.typical(shared) < _SHORTEST_VECTOR

    dear = {value: user for user in nodes for value in user.operands if is_dear(value, user)}
    is_sure = any(
        costs[value] == _SURELY_DEAR
        and space.typical(value.axes) >= WORTH_SHARING
        and space.typical(user.axes) >= _HIDES_A_LAUNCH
        for value, user in dear.items()
    )
    if is_sure or (dear and lowering.options.take(LoweringOption.HOISTED)):
        ahead = Lowering(space, lowering.options)
        loads: dict[Node, Node] = {value: ahead.through_memory(value) for value in dear}
        lowering.writes = ahead.writes + rewritten(
            writes, substitute(operands_of(writes), loads, space.labels)
        )


def before_gathering(lowering: Lowering, gather: Gather) -> Node:
    """Its source, from memory if many elements would each work it out, from several tensors or at length."""
    space, source = lowering.space, gather.source
    if not isinstance(source, Map) or space.typical(gather.axes) < WORTH_SHARING:
        return source
    nodes = [
        node for node in walk([source], stop=lambda n: isinstance(n, Reduce)) if node.axes == source.axes
    ]
    times = space.typical(gather.axes) / max(space.typical(source.axes), 1)
    reads_several = sum(isinstance(node, Load | Lookup) for node in nodes) > 1
    is_dear = sum(_instructions(space, node) or 0 for node in nodes) >= WORTH_HOISTING
    by_ids = reads_several and times >= _GATHERED_OFTEN and not all(map(is_regular, gather.positions))
    if (by_ids or (is_dear and times >= WORTH_HOISTING)) and lowering.options.take(LoweringOption.HOISTED):
        return lowering.through_memory(source)
    return source


def _is_strided(space: Space, node: Node) -> bool:
    """Whether it is a read whose elements lie apart, as those of one tap in a convolution's weights do."""
    if not isinstance(node, Load | Lookup):
        return False
    strides = space.buffers[node.tensor].strides
    return len(node.axes) == 1 and strides.get(min(node.axes), 1) not in (0, 1)


def _has_an_id_for_each(space: Space, read: Load | Lookup) -> bool:
    """Whether neighbours each load a position of their own first, as those of a relative bias do."""
    innermost = space.memory_order(read.axes)[:1]
    return any(isinstance(ids, Load) and ids.axes.intersection(innermost) for ids in walk(read.operands))


def _instructions(space: Space, node: Node) -> int | None:
    """Its own, or None if it needs more than the op's inputs."""
    match node:
        case Const() | Param() | Size() | Index():
            return 0
        case Load() | Lookup() if not space.buffers[node.tensor].temporary:
            return WORTH_HOISTING if _has_an_id_for_each(space, node) else _LOAD_INSTRUCTIONS
        case Map(function):
            return PRIMITIVES[function].instructions
        case Cast() | InRange():
            return 1
    return None
