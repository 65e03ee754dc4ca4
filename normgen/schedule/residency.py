"""How many blocks of the row family share an SM, and how far they fetch ahead."""

from dataclasses import replace

from normgen.schedule.formula import CLUSTERED_SMS, SMS, Formula, ceil_div, floor_div, least, most, times
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import REGISTERS_PER_SM, Knobs, Spread, Tiling, can_hold, round_up, slot_bytes

SPARE_REGISTERS = 28  # for addresses, statistics and temporaries
# What an SM should have on its way from memory. More than this makes an H100's memory slower.
_BYTES_IN_FLIGHT = 36 * 1024
# A running sum loses accuracy with its length, so no block adds more tiles than this.
_MAX_TILES_PER_WALKER = 256


def is_costly(stage: Stage) -> bool:
    """Whether arithmetic, and not memory, would hold back an SM that has only a few warps."""
    return stage.instructions_per_byte > 5


def registers_per_element(stage: Stage) -> int:
    """A rough count: a value per stream that is read, a sum per side reduction, half for each weight."""
    each = stage.slab | set(stage.order[:1])
    weights = sum(read.axes != stage.domain and read.axes >= each for read in stage.reads)
    sums = sum(reduce.axes >= each for reduce in stage.side)
    return max(1, len(stage.streamed_reads) + sums + (weights + 1) // 2) * stage.space.real.size // 4


def _fitting(tiling: Tiling, target: Target, registers: int) -> int:
    return min(target.threads, REGISTERS_PER_SM // round_up(registers, 8)) // tiling.threads


def occupy(tiling: Tiling, target: Target, knobs: Knobs) -> Tiling | None:
    """For blocks that do one tile. Only other blocks keep memory busy meanwhile, so registers are capped."""
    stage, space, first = tiling.stage, tiling.space, tiling.runs[0]
    if space.estimate(tiling.blocks, target.sms) <= target.sms:
        return tiling
    packed = sum(slot_bytes(stage, read, first, tiling.main) for read in stage.reads) // 4
    statistics = 5 * tiling.lanes if first.spread is Spread.GRID else 0

    def blocks(spare: int) -> int:
        registers = knobs.get("registers", packed + (spare + statistics) * space.real.size // 4)
        return min(_fitting(tiling, target, registers), 16)

    count = max(blocks(min(16 + packed // 2, 36)), min(blocks(SPARE_REGISTERS), 2), 1)
    if count == 1 and len({reduce.over for reduce in stage.inner}) == 1 and "packs" not in knobs:
        return None  # the team family fetches ahead, and so does better with an SM to itself
    return replace(tiling, blocks_per_sm=count)


def walk(tiling: Tiling, target: Target, knobs: Knobs) -> Tiling:
    """Makes the blocks persistent, each fetching its next tiles while it works on this one."""
    stage, first = tiling.stage, tiling.runs[0]
    walked = frozenset(dim for run in tiling.spread(Spread.WALK) for dim in run.dims)
    held = {
        load: tiling.threads * slot_bytes(stage, load, first, tiling.main)
        for load in stage.loads_over(walked)
        if can_hold(stage, load, first) or (tiling.ragged and load.axes == stage.domain)
    }
    streamed = sum(size for load, size in held.items() if load.axes == stage.domain)
    in_flight = _BYTES_IN_FLIGHT + 4096 * len(stage.inner)  # each merge is time in which nothing is asked for

    registers = min(255, SPARE_REGISTERS + registers_per_element(stage) * tiling.main.packs * tiling.lanes)
    per_sm = max(1, min(_fitting(tiling, target, registers + 32 * is_costly(stage)), 4))
    if streamed and not is_costly(stage):
        per_sm = min(per_sm, -(-in_flight // (4 * streamed)))
    per_sm = 1 if tiling.clustered else knobs.get("per_sm", per_sm)
    while per_sm > 1 and tiling.scratch_limit > target.shared_per_block(per_sm):
        per_sm -= 1  # or the blocks of a team could not all be resident
    tiling = replace(tiling, blocks_per_sm=per_sm)

    shallowest = 2 if tiling.team != 1 and not (tiling.ragged or tiling.clustered) else 1
    wanted = max(shallowest, min(round(in_flight / (tiling.blocks_per_sm * streamed or 1)), 3))
    room = target.shared_per_block(tiling.blocks_per_sm) - tiling.scratch_limit
    depth = max(0, min(knobs.get("depth") or wanted, room // sum(held.values()))) if held else 0
    streaming = depth == 1 or tiling.team != 1  # long rows, which leave many partial sums for L2 to keep
    tiling = replace(tiling, held=tuple(held) if depth else (), depth=depth, streaming=streaming)
    return replace(tiling, walkers=_walkers(tiling))


def _walkers(tiling: Tiling) -> Formula:
    resident = CLUSTERED_SMS if tiling.clustered else times(SMS, tiling.blocks_per_sm)
    tiles = tiling.count(Spread.WALK)
    if tiling.team != 1:
        walkers = most(floor_div(resident, tiling.team), 1)
    else:
        # How a sum is split must not depend on the sizes that it keeps, if results are to be repeatable.
        others = 1 if tiling.space.deterministic else tiling.count(Spread.GRID)
        walkers = most(floor_div(resident, others), 1)
        walkers = times(walkers, ceil_div(tiles, times(walkers, _MAX_TILES_PER_WALKER)))
    walkers = least(walkers, tiles)
    return times(most(floor_div(walkers, tiling.lanes), 1), tiling.lanes) if tiling.ragged else walkers
