"""A statistic that is saved for the backward pass needs no temporary beside it."""

from dataclasses import replace

from normgen.ir.graph import rewrite
from normgen.ir.nodes import Load, Node
from normgen.ir.program import Role
from normgen.schedule.loop_ir.effects import Lookup, operands_of, rewritten
from normgen.schedule.lowering.context import Lowering


def read_saved(lowering: Lowering) -> None:
    buffers, moved = lowering.space.buffers, dict[str, str]()
    plain = [write for write in lowering.writes if write.is_plain and not write.scans]
    saved = {
        (w.value, w.domain, buffers[w.tensor].dtype): w for w in plain if buffers[w.tensor].role is Role.SAVED
    }
    for write in (write for write in plain if buffers[write.tensor].temporary):
        twin = saved.pop((write.value, write.domain, buffers[write.tensor].dtype), None)
        if twin and list(buffers[twin.tensor].strides) == list(buffers[write.tensor].strides):
            moved[write.tensor] = twin.tensor
    if not moved:
        return

    def from_saved(node: Node) -> Node:
        if isinstance(node, Lookup) and node.tensor in moved:
            return Lookup(moved[node.tensor], node.paired, node.indexed, node.positions, node.kind)
        return buffers[moved[node.tensor]].load() if isinstance(node, Load) and node.tensor in moved else node

    writes = [write for write in lowering.writes if write.tensor not in moved.values()]
    writes = [replace(write, tensor=moved.get(write.tensor, write.tensor)) for write in writes]
    lowering.writes = rewritten(writes, rewrite(operands_of(writes), from_saved, lowering.space.labels))
