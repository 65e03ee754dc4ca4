"""The row family: a slab stays in the registers of part of a warp, a warp, a block or a few blocks."""

from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod

from normgen.ir.nodes import Load
from normgen.schedule.formula import SMS, Formula, ceil_div, floor_div, least, most, times
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import (
    MAX_THREADS,
    REGISTERS_PER_SM,
    WARP,
    Knobs,
    Run,
    Spread,
    Tiling,
    can_hold,
    full_lanes,
    lanes_along,
    power_of_two_above,
    round_up,
    slot_bytes,
)

_CACHE_LINE = 128
_MAX_PACKS = 16
# What an SM should have on its way from memory. More than this makes an H100's memory slower.
_BYTES_IN_FLIGHT = 36 * 1024
_SMALL_DOMAIN = 1 << 22  # elements; below this, latency counts for more than whole cache lines
# A running sum loses accuracy with its length, so no block adds more tiles than this.
_MAX_TILES_PER_WALKER = 256
_SPARE_REGISTERS = 28  # for addresses, statistics and temporaries


@dataclass(frozen=True)
class _Slab:
    runs: tuple[Run, ...]  # the last is the main run
    team: int = 1
    ragged: bool = False


def tile_rows(stage: Stage, target: Target, knobs: Knobs) -> Tiling | None:
    if not stage.slab or stage.space.limit(stage.slab) is None or knobs.get("team_family"):
        return None
    slab = (_along_memory if stage.order[0] in stage.slab else _across_memory)(stage, target, knobs)
    if slab is None:
        return None
    space, main = stage.space, slab.runs[-1]
    walks = bool(stage.side) or slab.team > 1 or slab.ragged or knobs.get("depth", 0) > 0
    placed = frozenset(dim for run in slab.runs for dim in run.dims)
    classes = stage.alike(stage.domain - placed)

    def spread(dims: tuple[str, ...]) -> Spread:
        return Spread.WALK if walks and (slab.team > 1 or stage.crossed_by_every_side(dims)) else Spread.GRID

    runs = [replace(run, spread=spread(run.dims)) if run.spread is Spread.GRID else run for run in slab.runs]
    kept = sorted((Run(dims, spread(dims)) for dims in classes), key=lambda run: run.spread is Spread.GRID)
    slab_threads = prod(run.threads for run in runs)
    if kept:
        # Four warps are enough for a block that walks, if each has much to fetch and little to compute.
        own_bytes = main.packs * runs[0].lanes * sum(map(stage.item_bytes, stage.streamed_reads))
        few = not walks or (own_bytes >= 96 and not _is_costly(stage))
        rows = knobs.get("threads", 128 if few else 256) // slab_threads
        rows = max(1, min(rows, power_of_two_above(space.typical(kept[0].dims))))
        kept[0] = replace(kept[0], threads=rows)
    tiling = Tiling(stage, "row", (*runs, *kept), main, 1, slab.team, ragged=slab.ragged)

    if tiling.spread(Spread.WALK):
        return _walk(tiling, target, knobs)
    return _occupy(tiling, target, knobs)


def _occupy(tiling: Tiling, target: Target, knobs: Knobs) -> Tiling | None:
    """For blocks that do one tile. Only other blocks keep memory busy meanwhile, so registers are capped."""
    stage, space, first = tiling.stage, tiling.space, tiling.runs[0]
    if space.estimate(tiling.blocks, target.sms) <= target.sms:
        return tiling
    packed = sum(slot_bytes(stage, read, first, tiling.main) for read in stage.reads) // 4
    statistics = 5 * tiling.lanes if first.spread is Spread.GRID else 0

    def blocks(spare: int) -> int:
        registers = knobs.get("registers", round_up(packed + (spare + statistics) * space.real.size // 4, 8))
        return min(min(target.threads, REGISTERS_PER_SM // registers) // tiling.threads, 16)

    count = max(blocks(min(16 + packed // 2, 36)), min(blocks(_SPARE_REGISTERS), 2), 1)
    if count == 1 and len({reduce.over for reduce in stage.inner}) == 1 and "packs" not in knobs:
        return None  # the team family fetches ahead, and so does better with an SM to itself
    return replace(tiling, blocks_per_sm=count)


def _is_costly(stage: Stage) -> bool:
    """Whether arithmetic, and not memory, would hold back an SM that has only a few warps."""
    return stage.instructions_per_byte > 5


def _registers_per_element(stage: Stage) -> int:
    """A rough count: a value per stream that is read, a sum per side reduction, half for each weight."""
    streams = len(stage.streamed_reads)
    each = stage.slab | set(stage.order[:1])
    weights = sum(read.axes != stage.domain and read.axes >= each for read in stage.reads)
    sums = sum(reduce.axes >= each for reduce in stage.side)
    return max(1, streams + sums + (weights + 1) // 2) * stage.space.real.size // 4


def _along_memory(stage: Stage, target: Target, knobs: Knobs) -> _Slab | None:
    """Vectors lie inside a slab, as in a token's row."""
    space, classes = stage.space, stage.alike(stage.slab)
    piece = frozenset(takewhile(stage.slab.__contains__, stage.order))
    small = space.typical(stage.domain) <= _SMALL_DOMAIN
    whole_vectors = lanes_along(stage, classes[0]) == full_lanes(stage)
    shortest = _CACHE_LINE // 4 if small and whole_vectors else _CACHE_LINE
    if piece != stage.slab and space.typical(piece) * 16 < shortest * full_lanes(stage):
        return None
    ragged = _suits_ragged(stage) and knobs.get("ragged", 1) == 1
    lanes = full_lanes(stage) if ragged else lanes_along(stage, classes[0])
    runs: list[Run] = []
    for dims in classes[:-1]:
        vectors = -(-(space.limit(dims) or 0) // (1 if runs else lanes))
        runs.append(Run(dims, Spread.WHOLE, _threads_for(vectors), lanes=1 if runs else lanes))
    inner_threads = prod(run.threads for run in runs)
    length = (space.limit(classes[-1]) or 0) + (lanes - 1 if ragged else 0)
    vectors = length if runs else -(-length // lanes)

    per_element = _registers_per_element(stage)
    wanted = min(4, max(1, min(64 // per_element, 32) // lanes))
    most_threads = MAX_THREADS
    if stage.side or ragged:  # such a block walks, with an SM's registers to itself
        wanted = max(wanted, 2) if vectors <= 512 else 4
        most_threads = max(1, min(REGISTERS_PER_SM // (per_element * lanes * 4 * 128), 4)) * 128
    if space.typical(stage.domain) < target.sms * 256 * lanes * wanted:
        wanted = max(1, wanted // 2)  # too little work to fill the GPU: shorten each thread's
    wanted = knobs.get("packs", wanted)
    if inner_threads > min(most_threads, MAX_THREADS // 2):
        return None
    # All that a block may use: the register file, shared among its threads.
    room = min(REGISTERS_PER_SM // most_threads, 255) - (0 if stage.side else _SPARE_REGISTERS)
    most_packs = min(_MAX_PACKS, max(1, room // (per_element * lanes)))
    most_threads //= inner_threads
    team, group = 1, lanes if ragged else 1  # ragged rows take a team for each alignment
    if vectors > most_threads * most_packs or "team" in knobs:
        # A team meets once for each row, so its blocks take as much of the row as they can.
        if stage.side and (per_element > 4 or ragged):  # meeting takes registers too
            most_threads, most_packs = min(most_threads, 256), max(most_packs, 200 // (per_element * lanes))
        wanted = knobs.get("packs", min(most_packs, 5))
        team = knobs.get("team", _team_size(-(-vectors // (most_threads * wanted)), target.sms // group))
        # Unless there are sums to keep or vectors to align, the team family holds a long row better.
        has_sums = any(reduce.axes & stage.slab for reduce in stage.side)
        if len(classes) > 1 or piece != stage.slab or not (has_sums or ragged or "team" in knobs):
            return None
    share = -(-vectors // team)
    threads, packs = _split(share, wanted, most_threads, inner_threads)
    if packs > _MAX_PACKS or (len(classes) > 1 and stage.side and packs > 5):
        return None
    team = -(-vectors // (threads * packs))
    if team > 1 and team * group > target.sms:
        return None
    main = Run(classes[-1], Spread.TEAM if team > 1 else Spread.WHOLE, threads, packs, 1 if runs else lanes)
    return _Slab((*runs, main), team, ragged)


def _team_size(least: int, places: int) -> int:
    """The smallest whose teams leave few of the places empty."""
    return next((size for size in range(least, places + 1) if places % size <= places // 8), least)


def _threads_for(vectors: int) -> int:
    """Shuffles need a power of two within a warp, and whole warps beyond."""
    return power_of_two_above(vectors) if vectors <= WARP else round_up(vectors, WARP)


def _split(vectors: int, wanted: int, most_threads: int, inner_threads: int) -> tuple[int, int]:
    """Threads and packs that cover the vectors with little padding and about `wanted` packs."""

    def cost(option: tuple[int, int]) -> float:
        threads, packs = option
        padding = threads * packs / vectors
        distance = max(packs / wanted, wanted / packs) ** 0.5 * (2 if packs > max(wanted, 6) else 1)
        narrow = threads * inner_threads < min(vectors, 4)  # would read single sectors
        uneven = threads > 4 * WARP and threads % (4 * WARP) != 0  # an SM has four schedulers
        barriers = threads > WARP
        return (
            padding**3 * distance * (2 if narrow else 1) * (1.1 if uneven else 1) * (1.15 if barriers else 1)
        )

    counts = [
        count for count in (1, 2, 4, 8, 16, *range(WARP, MAX_THREADS + 1, WARP)) if count <= most_threads
    ]
    return min(((threads, -(-vectors // threads)) for threads in counts), key=cost)


def _suits_ragged(stage: Stage) -> bool:
    """Dense rows of a fixed odd width, long enough that the two partial vectors are a small part."""
    space, lanes = stage.space, full_lanes(stage)
    if len(stage.order) != 2 or stage.slab != {stage.order[0]} or space.deterministic:
        return False
    width = space.dims[stage.order[0]].size
    return (
        isinstance(width, int)
        and width >= 16 * lanes
        and lanes_along(stage, stage.order[:1]) * 2 < lanes
        and all(write.is_plain for write in stage.writes)
        and all(isinstance(read, Load) for read in stage.reads)
        and stage.crossed_by_every_side(stage.order[1:])
        and all(
            stream.strides == {stage.order[0]: 1, stage.order[1]: width} and stream.alignment == 16
            for stream in stage.streams
        )
    )


def _across_memory(stage: Stage, target: Target, knobs: Knobs) -> _Slab | None:
    """Each lane of a vector belongs to another slab, as in a norm over the channels of NCHW."""
    space, classes = stage.space, stage.alike(stage.slab)
    columns = stage.alike(stage.domain - stage.slab)[0]
    rows = space.limit(stage.slab) or 0
    if len(classes) > 1:
        return None
    # Every lane has statistics of its own to merge, so short vectors and many packs are cheaper.
    lanes = min(lanes_along(stage, columns), knobs.get("lanes", 8 if rows <= 16 else 4))
    line = (
        knobs.get("line", _CACHE_LINE if stage.side else _CACHE_LINE // 2) * full_lanes(stage) // (16 * lanes)
    )
    across = min(line, power_of_two_above(space.typical(columns) // lanes))
    wanted = knobs.get("packs", 12 if stage.side else 6)
    threads = power_of_two_above(-(-rows // wanted))
    threads = min(threads, max(1, MAX_THREADS // 2 // across))
    if rows > threads * _MAX_PACKS:
        return None
    while threads * across < 128 and across * lanes < space.typical(columns):
        across *= 2
    main = Run(classes[0], Spread.WHOLE, threads, -(-rows // threads))
    return _Slab((Run(columns, Spread.GRID, across, lanes=lanes), main))


def _walk(tiling: Tiling, target: Target, knobs: Knobs) -> Tiling:
    """Makes the blocks persistent, each fetching its next tiles while it works on this one."""
    stage, first = tiling.stage, tiling.runs[0]
    walked = frozenset(dim for run in tiling.spread(Spread.WALK) for dim in run.dims)
    held = tuple(
        load
        for load in stage.loads_over(walked)
        if can_hold(stage, load, first) or (tiling.ragged and load.axes == stage.domain)
    )
    tile_bytes = tiling.threads * sum(slot_bytes(stage, load, first, tiling.main) for load in held)
    streamed = tiling.threads * sum(
        slot_bytes(stage, load, first, tiling.main) for load in held if load.axes == stage.domain
    )
    registers = min(255, _SPARE_REGISTERS + _registers_per_element(stage) * tiling.main.packs * tiling.lanes)
    registers = round_up(registers, 8)
    registers += 32 * _is_costly(stage)
    most_blocks = max(1, min(min(target.threads, REGISTERS_PER_SM // registers) // tiling.threads, 4))
    in_flight = _BYTES_IN_FLIGHT + 4096 * len(stage.inner)  # each merge is time in which nothing is asked for
    per_sm = -(-in_flight // (4 * streamed)) if streamed and not _is_costly(stage) else most_blocks
    per_sm = knobs.get("per_sm", min(most_blocks, per_sm))
    tiling = replace(tiling, blocks_per_sm=per_sm)
    room = target.shared_per_block(per_sm) - tiling.scratch_limit
    wanted = max(
        2 if tiling.team != 1 and not tiling.ragged else 1,
        min(round(in_flight / (per_sm * streamed or 1)), 3),
    )
    wanted = knobs.get("depth") or wanted
    depth = min(wanted, room // tile_bytes) if held else 0

    resident = times(SMS, tiling.blocks_per_sm)
    tiles = tiling.count(Spread.WALK)
    walkers: Formula
    if tiling.team != 1:
        walkers = most(floor_div(resident, tiling.team), 1)
    else:
        # How a sum is split must not depend on the sizes that it keeps, if results are to be repeatable.
        others = 1 if stage.space.deterministic else tiling.count(Spread.GRID)
        walkers = most(floor_div(resident, others), 1)
        walkers = times(walkers, ceil_div(tiles, times(walkers, _MAX_TILES_PER_WALKER)))
    walkers = least(walkers, tiles)
    if tiling.ragged:
        walkers = times(most(floor_div(walkers, tiling.lanes), 1), tiling.lanes)
    held = held if depth > 0 else ()
    return replace(tiling, walkers=walkers, held=held, depth=max(depth, 0), streaming=depth == 1)
