"""How many blocks that keep their tiles in registers share an SM, and how far they prefetch."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from normgen.schedule.families.config import Config
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import CLUSTERED_SMS, SMS, IntExpr, ceil_div, floor_div, least, most, times
from normgen.schedule.loop_ir.nest import Nest
from normgen.schedule.loop_ir.registers import REGISTER_SLACK, registers_needed
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import MAX_REGISTERS, REGISTERS_PER_SM, WARP, Spread, Tiling, round_up
from normgen.schedule.target import Target

SPARE_REGISTERS = 28  # for addresses, statistics and temporaries
BYTES_PER_MERGE = 4096  # more of them, since each merge is time in which nothing is asked for
COSTLY_INSTRUCTIONS_PER_BYTE = 5  # from here arithmetic holds back an SM that has only a few warps
MOST_SHARING = 128  # rows that may have the same element of a load which is prefetched
TILES_PER_WORKER = 256  # a running sum loses accuracy with its length, so no block adds more
PAIRED_THREADS = 256  # of a block in a cluster; too few to keep an SM busy through their merges
RAGGED_THREADS, RAGGED_VECTORS = 256, 768  # the fewest on an SM, for rows of odd width
ROW_PACKS = 4  # vectors for a thread, where registers allow


@dataclass(frozen=True)
class OccupancyConfig(Config):
    """The knobs of tilings that keep a tile in registers."""

    threads: int | None = None
    packs: int | None = None
    depth: int | None = None  # tiles that are prefetched
    per_sm: int | None = None  # blocks
    registers: int | None = None  # of a thread
    vector_width: int | None = None

    @classmethod
    def for_persistent_blocks(cls) -> list[Self]:
        """Those that a tuner tries."""
        settings = product((128, 256), (1, 2), (2, 4), (1, 2, 3))
        return [cls(threads, packs, depth, per_sm) for threads, per_sm, packs, depth in settings]


def is_costly(stage: Stage) -> bool:
    """Whether arithmetic, and not memory, would hold back an SM that has only a few warps."""
    return stage.instructions_per_byte > COSTLY_INSTRUCTIONS_PER_BYTE


def registers_per_element(stage: Stage) -> int:
    """A rough count: a value per stream that is read, a sum per partial reduction, half for each weight."""
    each = stage.reduced_dims | set(stage.order[:1])
    weights = sum(stage.copies(r.axes) for r in stage.reads if not stage.is_streamed(r) and r.axes >= each)
    sums = sum(stage.copies(reduce.axes) for reduce in stage.partial_reductions if reduce.axes >= each)
    sums += sum(stage.copies(write.domain) for write in stage.crowded_writes)
    values = sum(stage.copies(read.axes) for read in stage.streamed_reads)
    return max(1, values + sums + (weights + 1) // 2) * stage.space.real.size // 4


def _fitting(tiling: Tiling, target: Target, registers: int) -> int:
    """Each of an SM's four schedulers has its own registers, and so whole warps."""
    threads = REGISTERS_PER_SM // round_up(registers, 8) // (4 * WARP) * (4 * WARP)
    return min(target.limits.threads, threads) // tiling.threads


def occupy(tiling: Tiling, target: Target, config: OccupancyConfig) -> Tiling | None:
    """For blocks that do one tile. Only other blocks keep memory busy meanwhile, so registers are capped."""
    stage, space, first = tiling.stage, tiling.space, tiling.runs[0]
    if space.estimate(tiling.blocks, target.sms) <= target.sms:
        return tiling
    total, packed = registers_needed(Nest(tiling))
    needed = int(total / REGISTER_SLACK)
    statistics = 5 * tiling.vector_width if first.spread is Spread.GRID else 0

    def blocks(spare: int) -> int:
        registers = packed + (spare + statistics) * space.real.size // 4
        return min(_fitting(tiling, target, config.registers or max(registers, needed)), 16)

    count = max(blocks(min(16 + packed // 2, 36)), min(blocks(SPARE_REGISTERS), 2), 1)
    if count == 1 and len(stage.overs) == 1 and not (config.packs or stage.serial):
        return None  # the team family prefetches, and so does better with an SM to itself
    return replace(tiling, blocks_per_sm=count)


def persist(tiling: Tiling, target: Target, config: OccupancyConfig) -> Tiling:
    """Makes the blocks persistent, each fetching its next tiles while it works on this one."""
    stage, nest = tiling.stage, Nest(tiling)
    looped = frozenset(dim for run in tiling.spread(Spread.PERSISTENT) for dim in run.dims)
    ahead = [] if _has_one_tile(tiling, target) else stage.loads_over(looped)
    # A value that very many rows share is in L1 already.
    ahead = [load for load in ahead if stage.space.typical(looped - load.axes) <= MOST_SHARING]
    prefetched = {load: tiling.threads * nest.slot_bytes(load) for load in ahead if nest.can_prefetch(load)}
    streamed = sum(size for load, size in prefetched.items() if stage.is_streamed(load))
    # Copies of less than a whole vector pass through L1, where more of them only crowd each other out.
    is_narrow = any(
        stage.is_streamed(load) and nest.access(load).alignment < VECTOR_BYTES for load in prefetched
    )
    merges = 0 if is_narrow else len(stage.block_reductions)
    in_flight = target.profile.bytes_in_flight + BYTES_PER_MERGE * merges

    registers = min(
        MAX_REGISTERS,
        SPARE_REGISTERS + registers_per_element(stage) * tiling.main.packs * tiling.vector_width,
    )
    if is_costly(stage):  # its functions take registers, but warps that wait for loads need company
        registers = min(registers + 16 * min(tiling.main.packs, 2), MAX_REGISTERS if streamed else 128)
    registers = max(registers, registers_needed(nest).total)
    per_sm = max(1, min(_fitting(tiling, target, registers), 4))
    # Only other warps cover the wait for a load that is not prefetched.
    if streamed and not is_costly(stage) and all(read in prefetched for read in stage.streamed_reads):
        per_sm = min(per_sm, max(-(-in_flight // (4 * streamed)), _blocks_for_masks(tiling)))
    in_pairs = not config.depth and _suits_two_clusters(tiling, target, streamed)
    per_sm = 1 + in_pairs if tiling.clustered else config.per_sm or per_sm
    while per_sm > 1 and tiling.scratch_limit > target.shared_per_block(per_sm):
        per_sm -= 1  # or a team would never be resident as a whole
    tiling = replace(tiling, blocks_per_sm=per_sm)

    shallowest = 2 if in_pairs or (tiling.team != 1 and not (tiling.ragged or tiling.clustered)) else 1
    wanted = max(shallowest, min(round(in_flight / (tiling.blocks_per_sm * streamed or 1)), 3))
    room = target.shared_per_block(tiling.blocks_per_sm) - tiling.scratch_limit
    depth = max(0, min(config.depth or wanted, room // sum(prefetched.values()))) if prefetched else 0
    streaming = depth == 1 or tiling.team != 1  # long rows, which leave many partial sums for L2 to keep
    tiling = replace(tiling, prefetched=tuple(prefetched) if depth else (), depth=depth, streaming=streaming)
    spare = room - depth * sum(prefetched.values()) if depth else 0
    return replace(tiling, workers=_workers(tiling), spare_shared=spare)


def _blocks_for_masks(tiling: Tiling) -> int:
    """Odd rows spend instructions on their ends, which one warp for each scheduler cannot hide."""
    if not tiling.ragged or tiling.stage.partial_reductions or tiling.team != 1:
        return 1
    return -(-max(RAGGED_THREADS, RAGGED_VECTORS // tiling.main.packs) // tiling.threads)


def _suits_two_clusters(tiling: Tiling, target: Target, tile_bytes: int) -> bool:
    """On one SM, where each covers the other's merges. Larger clusters would not all fit the card."""
    doubled = replace(tiling, blocks_per_sm=2)
    return (
        tiling.cluster == 2
        and tiling.threads == PAIRED_THREADS
        and target.trusts_l2
        and registers_needed(Nest(doubled)).total <= doubled.allowed_registers * REGISTER_SLACK
        and 2 * tile_bytes + tiling.scratch_limit <= target.shared_per_block(2)
    )


def _has_one_tile(tiling: Tiling, target: Target) -> bool:
    """For each block, which then has nothing to prefetch."""
    space = tiling.space
    if any(space.limit(run.dims) is None for run in tiling.spread(Spread.PERSISTENT)):
        return False
    return space.estimate(tiling.count(Spread.PERSISTENT), target.sms) <= space.estimate(
        _workers(tiling), target.sms
    )


def _workers(tiling: Tiling) -> IntExpr:
    resident = times(CLUSTERED_SMS if tiling.clustered else SMS, tiling.blocks_per_sm)
    tiles = tiling.count(Spread.PERSISTENT)
    if tiling.team != 1:
        workers = most(floor_div(resident, tiling.team), 1)
    else:
        # How a sum is split must not depend on the sizes that it keeps, if results are to be repeatable.
        others = 1 if tiling.space.deterministic else tiling.count(Spread.GRID)
        workers = most(floor_div(resident, others), 1)
        workers = times(workers, ceil_div(tiles, times(workers, TILES_PER_WORKER)))
    workers = least(workers, tiles)
    return (
        times(most(floor_div(workers, tiling.vector_width), 1), tiling.vector_width)
        if tiling.aligns_rows
        else workers
    )
