"""The temporaries that kernels need."""

from collections.abc import Iterable

from normgen.schedule.loop_ir.effects import Lookup
from normgen.schedule.loop_ir.space import Buffer, Space
from normgen.schedule.loop_ir.tiling import Tiling
from normgen.schedule.target import Target


def zeroed_buffers(tiling: Tiling) -> list[Buffer]:
    names = [
        write.tensor for write in tiling.stage.writes if write.zeroed and write is not tiling.shared_table
    ]
    names += [read.tensor for read in tiling.stage.reads if isinstance(read, Lookup) and read.counts]
    return [tiling.space.buffers[name] for name in dict.fromkeys(names)]


def temporaries(tiling: Tiling) -> list[Buffer]:
    """Those that it writes."""
    written = (tiling.space.buffers[write.tensor] for write in (*tiling.stage.writes, *tiling.partials))
    return list(dict.fromkeys([*zeroed_buffers(tiling), *(buffer for buffer in written if buffer.temporary)]))


def excess_bytes(space: Space, tilings: Iterable[Tiling], target: Target) -> int:
    """By how much the workspace outgrows the op's own tensors, leaving out what scatters add into."""
    tilings = list(tilings)
    added_to = {
        write.tensor for tiling in tilings for write in tiling.stage.writes if write.combine != "store"
    }
    scratch = {buffer for tiling in tilings for buffer in temporaries(tiling) if buffer.name not in added_to}
    given = [buffer for buffer in space.buffers.values() if not buffer.temporary]

    def size(buffers: Iterable[Buffer]) -> int:
        return sum(space.estimate(space.bytes_of(buffer), target.sms) for buffer in buffers)

    return max(0, size(scratch) - size(given))
