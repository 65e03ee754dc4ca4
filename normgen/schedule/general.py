"""Stages with no reduction: one run over the whole domain, or two where whole rows are picked."""

from itertools import takewhile

from normgen.ir.nodes import NO_AXES
from normgen.schedule.effects import Lookup
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import WARP, Knobs, Run, Spread, Tiling, full_lanes, lanes_along

_THREADS = 256
_PACKS = 4
_SLICE_BYTES = 512  # of a row; shorter pieces at random places would slow memory down


def tile_elementwise(stage: Stage, target: Target, knobs: Knobs) -> Tiling:
    lanes, threads = lanes_along(stage, stage.order), knobs.get("threads", _THREADS)
    vectors = stage.space.typical(stage.order) // lanes
    # Several vectors in flight per thread, as long as every SM still gets blocks and registers last.
    wide_reads = sum(stage.order[0] in read.axes for read in stage.reads) if stage.order else 0
    packs = min(_PACKS, 8 // max(wide_reads, 1), vectors // (threads * target.sms * 4))
    if any(write.zeroed and write.combine == "add" for write in stage.writes):
        packs = min(8, vectors // (threads * target.sms))  # a thread sums those that go to one place
    elif by_rows := _tile_picked_rows(stage, threads, knobs.get("packs", max(packs, 1)), knobs):
        return by_rows
    run = Run(stage.order, Spread.GRID, threads, knobs.get("packs", max(packs, 1)), lanes)
    return Tiling(stage, "general", (run,), run, blocks_per_sm=1)


def _tile_picked_rows(stage: Stage, threads: int, packs: int, knobs: Knobs) -> Tiling | None:
    """A warp stays on one row, so it finds that row's place once."""
    lookups = [read for read in stage.reads if isinstance(read, Lookup)]
    positions = [node for read in lookups for node in read.positions]
    positions += [node for write in stage.writes for node in write.positions]
    placing = NO_AXES.union(*(node.axes for node in positions))
    columns = tuple(takewhile(lambda dim: dim not in placing, stage.order))
    lanes, rows = lanes_along(stage, columns), stage.order[len(columns) :]
    vectors = stage.space.typical(columns) // lanes
    if not positions or not rows or vectors < WARP:
        return None
    others = Run(rows, Spread.GRID, threads // WARP)
    if all(write.picked for write in stage.writes):  # most rows may go nowhere, and then cost one look
        main = Run(columns, Spread.STEPS, WARP, min(_PACKS, vectors // WARP), lanes)
        return Tiling(stage, "general", (main, others), main, blocks_per_sm=1)
    # A source row that is picked twice is still in L2, if the grid goes through one slice at a time.
    sliced = bool(knobs.get("sliced", len(lookups) == 1))
    most = knobs.get("line", _SLICE_BYTES) * full_lanes(stage) // (16 * lanes * WARP) if sliced else packs
    packs = min(range(1, max(most, 1) + 1), key=lambda count: (-vectors % (count * WARP), -count))
    main = Run(columns, Spread.GRID, WARP, packs, lanes)
    return Tiling(stage, "general", (main, others), main, blocks_per_sm=1, sliced=sliced)
