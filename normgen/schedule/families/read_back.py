"""Lets the second sweep over a group read an output of the first, in place of the inputs behind it."""

from dataclasses import replace

from normgen.ir.graph import replace as substitute
from normgen.ir.nodes import Cast, Const, Load, Node
from normgen.passes.simplify import choices
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import Stage


def read_back(stage: Stage) -> Stage | None:
    """None unless an output holds its value exactly, and spares bytes."""
    if stage.serial or any(
        stage.phase(reduce) for reduce in (*stage.block_reductions, *stage.partial_reductions)
    ):
        return None
    late = [write for write in stage.writes if stage.phase(write)]
    for early in stage.writes:
        whole = early.is_plain and early.domain == early.value.axes == stage.domain
        if early not in late and whole and _is_exact(stage.space, early):
            stored: dict[Node, Node] = {reduce: reduce for reduce in stage.block_reductions}
            stored[early.value] = stage.space.buffers[early.tensor].load()
            new = substitute([write.value for write in late], stored, stage.space.labels)
            writes = tuple(replace(w, value=new[w.value]) if w in late else w for w in stage.writes)
            changed = replace(stage, writes=writes)
            rest = [write for write in writes if write is not early]
            if _streamed_bytes(changed, rest) < _streamed_bytes(stage, list(stage.writes)):
                return changed
    return None


def _streamed_bytes(stage: Stage, writes: list[Write]) -> int:
    needed = stage.read_by(writes)
    return sum(stage.item_bytes(read) for read in stage.streamed_reads if read in needed)


def _is_exact(space: Space, write: Write) -> bool:
    """Whether the value only selects among zeros and numbers of the output's own dtype."""
    dtype = space.buffers[write.tensor].dtype

    def fits(node: Node) -> bool:
        is_stored = isinstance(node, Load) and space.buffers[node.tensor].dtype is dtype
        is_rounded = isinstance(node, Cast) and node.to is dtype
        return is_stored or is_rounded or (isinstance(node, Const) and node.value == 0)

    return dtype is space.real or (not dtype.is_code and all(map(fits, choices(write.value))))
