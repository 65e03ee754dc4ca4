"""The temporaries that kernels need."""

from collections.abc import Iterable

from normgen.schedule.loop_ir.effects import Lookup
from normgen.schedule.loop_ir.space import Buffer, Space
from normgen.schedule.loop_ir.tiling import Tiling
from normgen.schedule.target import Target

EXCESS_BYTES_PER_US = 100_000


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


def excess_us(space: Space, tilings: Iterable[Tiling], target: Target) -> float:
    """The price of a workspace that outgrows the op's own tensors, leaving out what scatters add into.

    The sums under patches are large but cost no traffic, so they pay for outgrowing the outputs.
    """
    tilings = list(tilings)
    writes = [write for tiling in tilings for write in tiling.stage.writes]
    adds = [write for write in writes if write.combine != "store"]
    sums = {space.buffers[add.tensor] for add in adds}
    patched = {space.buffers[add.tensor] for add in adds if not add.overflow_fixup}
    given = {buffer for buffer in space.buffers.values() if not buffer.temporary}

    def size(buffers: Iterable[Buffer]) -> int:
        return sum(space.estimate(space.bytes_of(buffer), target.sms) for buffer in buffers)

    scratch = size({buffer for tiling in tilings for buffer in temporaries(tiling)} - sums) - size(given)
    outputs = size(given.intersection(space.buffers[write.tensor] for write in writes))
    sparse = size(buffer for buffer in patched if buffer.rarely_touched) - outputs
    return max(0, scratch) / EXCESS_BYTES_PER_US + max(0, sparse) / target.profile.dram_bytes_per_us
