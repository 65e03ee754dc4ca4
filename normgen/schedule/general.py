"""Stages with no reduction: the whole domain is one run."""

from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import Knobs, Run, Spread, Tiling, lanes_along

_THREADS = 256
_PACKS = 4


def tile_elementwise(stage: Stage, target: Target, knobs: Knobs) -> Tiling:
    lanes, threads = lanes_along(stage, stage.order), knobs.get("threads", _THREADS)
    vectors = stage.space.typical(stage.order) // lanes
    # Several vectors in flight per thread, as long as every SM still gets blocks and registers last.
    wide_reads = sum(stage.order[0] in read.axes for read in stage.reads) if stage.order else 0
    packs = min(_PACKS, 8 // max(wide_reads, 1), vectors // (threads * target.sms * 4))
    if any(write.zeroed and write.combine == "add" for write in stage.writes):
        packs = min(8, vectors // (threads * target.sms))  # a thread sums those that go to one place
    run = Run(stage.order, Spread.GRID, threads, knobs.get("packs", max(packs, 1)), lanes)
    return Tiling(stage, "general", (run,), run, blocks_per_sm=1)
