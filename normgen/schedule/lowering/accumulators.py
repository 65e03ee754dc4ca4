"""Lets scatters that are added up share one accumulator, which may be the output itself."""

from collections import Counter
from dataclasses import replace

from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import Const, Load, Node, is_map
from normgen.passes.simplify import simplify
from normgen.schedule.loop_ir.effects import Lookup, Write, operands_of, rewritten
from normgen.schedule.lowering.context import Lowering, LoweringOption


def share_accumulators(lowering: Lowering) -> None:
    space, writes = lowering.space, lowering.writes
    summed = {
        w.tensor
        for w in writes
        if w.zeroed and w.combine == "add" and space.buffers[w.tensor].dtype is space.real
    }
    if not summed:
        return
    nodes = walk(operands_of(writes))
    uses = Counter([*operands_of(writes), *(operand for node in nodes for operand in node.operands)])
    summed -= {node.tensor for node in nodes if isinstance(node, Lookup)}
    inputs = {name: _tensors_behind(writes, name) for name in summed}

    outputs = {write.value: write for write in writes if not space.buffers[write.tensor].temporary}
    moved: dict[str, str] = {}  # where the scatters of an accumulator add
    seen: set[Node] = set()
    for root in reversed(nodes):
        if root in seen:
            continue
        tree = _terms(root, uses)
        seen.update(
            node for node in tree if uses[node] == 1 and (is_map(node, "add") or isinstance(node, Load))
        )
        own = [node for node in tree if isinstance(node, Load) and node.tensor in summed and uses[node] == 1]
        own = [load for load in own if load.axes == own[0].axes and inputs[load.tensor].isdisjoint(summed)]
        if not own:
            continue
        output = outputs.get(root)
        holds_sums = (
            output and output.domain == own[0].axes and space.buffers[output.tensor].dtype is space.real
        )
        is_direct = holds_sums and uses[root] == 1 and lowering.options.take(LoweringOption.DIRECT)
        moved |= {load.tensor: output.tensor if output and is_direct else own[0].tensor for load in own}

    def without_moved(node: Node) -> Node:
        if isinstance(node, Load) and moved.get(node.tensor, node.tensor) != node.tensor:
            return Const(0.0)
        return simplify(node) if is_map(node, "add") else node

    sharing = Counter(moved.values())
    kept, direct = [], []
    for write in rewritten(writes, rewrite(operands_of(writes), without_moved, space.labels)):
        if write.tensor not in moved:
            kept.append(write)
        elif space.buffers[place := moved[write.tensor]].temporary:
            kept.append(replace(write, tensor=place, alone=sharing[place] == 1))
        else:  # after the output's other terms, or its zeros
            direct.append(replace(write, tensor=place, zeroed=False))
    lowering.writes = kept + direct


def _terms(root: Node, uses: Counter[Node]) -> list[Node]:
    """The additions that serve only the root, and their operands."""
    return walk([root], stop=lambda node: not is_map(node, "add") or (node is not root and uses[node] > 1))


def _tensors_behind(writes: list[Write], tensor: str) -> set[str]:
    """All that the writes into a buffer wait for."""
    behind = {tensor}
    for write in reversed(writes):
        if write.tensor in behind:
            behind |= {node.tensor for node in walk(write.operands) if isinstance(node, Load | Lookup)}
    return behind - {tensor}
