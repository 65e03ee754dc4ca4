"""The row family: a slab stays in the registers of part of a warp, a warp, a block or a few blocks."""

from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod

from normgen.schedule import measured
from normgen.schedule.config import RowConfig
from normgen.schedule.families.residency import is_costly, occupy, persist, registers_per_element
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import (
    CACHE_LINE,
    MAX_REGISTERS,
    MAX_THREADS,
    MOST_PACKS,
    REGISTERS_PER_SM,
    SECTOR,
    WARP,
    Family,
    Run,
    Spread,
    Tiling,
    lanes_along,
    power_of_two_above,
    round_up,
    suits_ragged,
)


@dataclass(frozen=True)
class _Slab:
    runs: tuple[Run, ...]  # the last is the main run
    team: int = 1
    ragged: bool = False
    clustered: bool = False


def tile_rows(stage: Stage, target: Target, config: RowConfig) -> Tiling | None:
    if not stage.slab or stage.space.limit(stage.slab) is None:
        return None
    slab = (_along_memory if stage.order[0] in stage.slab else _across_memory)(stage, target, config)
    if slab is None:
        return None
    space, main = stage.space, slab.runs[-1]
    persists = bool(stage.side) or slab.team > 1 or slab.ragged or bool(config.depth)
    placed = frozenset(dim for run in slab.runs for dim in run.dims)
    classes = stage.alike(stage.domain - placed)

    def spread(dims: tuple[str, ...]) -> Spread:
        return (
            Spread.PERSISTENT
            if persists and (slab.team > 1 or stage.crossed_by_every_side(dims))
            else Spread.GRID
        )

    runs = [replace(run, spread=spread(run.dims)) if run.spread is Spread.GRID else run for run in slab.runs]
    kept = sorted((Run(dims, spread(dims)) for dims in classes), key=lambda run: run.spread is Spread.GRID)
    slab_threads = prod(run.threads for run in runs)
    if kept and not slab.clustered:
        # Four warps are enough for a persistent block, if each has much to fetch and little to compute.
        own_bytes = main.packs * runs[0].lanes * sum(map(stage.item_bytes, stage.streamed_reads))
        few = not persists or (own_bytes >= measured.BUSY_THREAD_BYTES and not is_costly(stage))
        rows = (config.threads or (128 if few else 256)) // slab_threads
        rows = max(1, min(rows, power_of_two_above(space.typical(kept[0].dims))))
        kept[0] = replace(
            kept[0], threads=rows, packs=_rows_per_thread(stage, target, slab, own_bytes, rows, kept[0])
        )
    tiling = Tiling(stage, Family.ROW, (*runs, *kept), main, 1, slab.team, slab.clustered, ragged=slab.ragged)
    if tiling.scratch_limit > target.shared_per_block(1):
        return None
    return (persist if tiling.spread(Spread.PERSISTENT) else occupy)(tiling, target, config)


def _rows_per_thread(stage: Stage, target: Target, slab: _Slab, own_bytes: int, rows: int, kept: Run) -> int:
    """A thread with little of one row takes several, as far as there are enough for every SM."""
    if (
        slab.team > 1
        or slab.ragged
        or slab.runs[0].spread is Spread.GRID
        or 2 * own_bytes > measured.SHORT_ROW_BYTES
    ):
        return 1
    if own_bytes < 4 * slab.runs[-1].packs:  # each element would take a register, and save no instruction
        return 1
    if not stage.crossed_by_every_side(kept.dims):  # each row would have sums of its own
        return 1
    plenty = min(
        stage.space.typical(kept.dims), stage.space.typical(stage.domain - stage.slab) // (16 * target.sms)
    )
    return max(1, min(measured.SHORT_ROW_BYTES // max(own_bytes, 1), measured.ROW_PACKS, plenty // rows))


def _along_memory(stage: Stage, target: Target, config: RowConfig) -> _Slab | None:
    """Vectors lie inside a slab, as in a token's row."""
    space, classes = stage.space, stage.alike(stage.slab)
    piece = frozenset(takewhile(stage.slab.__contains__, stage.order))
    small = space.typical(stage.domain) <= measured.SMALL_DOMAIN
    whole_vectors = lanes_along(stage, classes[0]) == stage.full_lanes
    shortest = CACHE_LINE // 4 if small and whole_vectors else CACHE_LINE
    if piece != stage.slab and space.typical(piece) * 16 < shortest * stage.full_lanes:
        return None
    ragged = _suits_ragged(stage)
    lanes = stage.full_lanes if ragged else lanes_along(stage, classes[0])
    runs: list[Run] = []
    for dims in classes[:-1]:
        vectors = -(-(space.limit(dims) or 0) // (1 if runs else lanes))
        runs.append(Run(dims, Spread.WHOLE, _threads_for(vectors), lanes=1 if runs else lanes))
    inner_threads = prod(run.threads for run in runs)
    length = (space.limit(classes[-1]) or 0) + (lanes - 1 if ragged else 0)
    vectors = length if runs else -(-length // lanes)

    keeps_sums = any(reduce.axes & stage.slab for reduce in stage.side)
    # Blocks that meet have one result each of a reduction, and go through no loop of their own meanwhile.
    may_meet = not any(reduce.axes & stage.serial for reduce in stage.inner)
    if keeps_sums and may_meet and not (runs or ragged) and piece == stage.slab:
        main = Run(classes[-1], Spread.TEAM, lanes=lanes)
        if slab := _in_a_cluster(stage, target, config, main, vectors):
            return slab
    if (shares := _share_out(stage, target, config, vectors, lanes, inner_threads, ragged)) is None:
        return None
    threads, packs = shares
    team = -(-vectors // (threads * packs))
    # Unless there are sums to keep or vectors to align, the team family holds a long row better.
    needs_registers = ragged or config.team or keeps_sums
    if team > 1 and (runs or piece != stage.slab or not (needs_registers and may_meet)):
        return None
    if packs > (5 if runs and stage.side else MOST_PACKS) or (
        team > 1 and team > _places(target, lanes, ragged)
    ):
        return None
    main = Run(classes[-1], Spread.TEAM if team > 1 else Spread.WHOLE, threads, packs, 1 if runs else lanes)
    return _Slab((*runs, main), team, ragged)


def _in_a_cluster(stage: Stage, target: Target, config: RowConfig, main: Run, vectors: int) -> _Slab | None:
    """For a row whose sums would crowd the registers of one block, if a few blocks can hold it."""
    per_element = registers_per_element(stage)
    most_threads = config.threads or (512 if per_element <= 4 else 256)
    room = 200 if most_threads <= 256 else REGISTERS_PER_SM // most_threads
    capacity = most_threads * min(MOST_PACKS, room // (per_element * main.lanes))
    share = max(1, min(capacity, measured.CLUSTER_SHARE * stage.full_lanes // main.lanes))
    most = min(target.cluster, power_of_two_above(target.sms + 1) // 2)
    size = config.cluster or (1 if config.team else min(power_of_two_above(-(-vectors // share)), most))
    if size not in (2, 4, 8) or size > most or vectors > size * capacity:
        return None
    threads, packs = _split(-(-vectors // size), config.packs or 2, most_threads, 1)
    if threads < WARP or packs > MOST_PACKS or vectors <= (size - 1) * threads * packs:
        return None
    return _Slab((replace(main, threads=threads, packs=packs),), size, clustered=True)


def _share_out(
    stage: Stage,
    target: Target,
    config: RowConfig,
    vectors: int,
    lanes: int,
    inner_threads: int,
    ragged: bool,
) -> tuple[int, int] | None:
    """A block's threads and packs along the main run. If they do not cover it, a team does."""
    per_element = registers_per_element(stage)
    per_pack = per_element * lanes
    wanted = min(measured.ROW_PACKS, max(1, measured.ROW_REGISTERS // max(per_element, 2) // lanes))
    most_threads = MAX_THREADS
    if stage.side or ragged:  # such a block persists, with an SM's registers to itself
        if not stage.serial:
            wanted = max(wanted, 2) if vectors <= 512 else measured.ROW_PACKS
        most_threads = max(1, min(REGISTERS_PER_SM // (per_pack * 4 * 128), 4)) * 128
    shorter = max(1, wanted // 2)
    idle = stage.space.typical(stage.domain) < target.sms * 256 * lanes * wanted
    if idle and vectors * inner_threads <= 512 * shorter:  # a larger block would be slow to merge
        wanted = shorter
    if inner_threads > min(most_threads, MAX_THREADS // 2):
        return None
    room = min(REGISTERS_PER_SM // most_threads, MAX_REGISTERS) - (
        0 if stage.side else measured.SPARE_REGISTERS
    )
    most_packs = min(MOST_PACKS, max(1, room // per_pack))
    most_threads //= inner_threads
    if vectors <= most_threads * most_packs and not config.team:
        return _split(vectors, config.packs or wanted, most_threads, inner_threads)
    # No team can take over such a row, and half as many threads leave more registers for its elements.
    halved = min(MOST_PACKS, (2 * REGISTERS_PER_SM // MAX_THREADS - measured.SPARE_REGISTERS) // per_pack)
    has_no_team = (inner_threads > 1 or stage.serial) and not (stage.side or ragged or config.team)
    if has_no_team and vectors <= most_threads // 2 * halved:
        return _split(vectors, config.packs or wanted, most_threads // 2, inner_threads)

    # A team meets once for each row, so its blocks take as much of the row as they can.
    if stage.side and (per_element > 4 or ragged):  # meeting takes registers too
        most_threads, most_packs = min(most_threads, 256), max(most_packs, 200 // per_pack)
    wanted = config.packs or min(most_packs, 5)
    fewest, places = -(-vectors // (most_threads * wanted)), _places(target, lanes, ragged)
    filling = (size for size in range(fewest, places + 1) if places % size <= places // 8)
    team = config.team or next(filling, fewest)
    return _split(-(-vectors // team), wanted, most_threads, inner_threads)


def _places(target: Target, lanes: int, ragged: bool) -> int:
    """The SMs that teams may fill. Ragged rows take as many again for each alignment."""
    return target.sms // lanes if ragged else target.sms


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
        penalty = (5 if narrow else 1) * (measured.UNEVEN_WARPS if uneven else 1)
        penalty *= measured.WITH_BARRIERS if threads > WARP else 1
        return padding**3 * distance * penalty

    counts = [
        count for count in (1, 2, 4, 8, 16, *range(WARP, MAX_THREADS + 1, WARP)) if count <= most_threads
    ]
    return min(((threads, -(-vectors // threads)) for threads in counts), key=cost)


def _suits_ragged(stage: Stage) -> bool:
    """Rows of one dim, which persistent blocks can take in turn."""
    return (
        len(stage.order) == 2
        and stage.slab == {stage.order[0]}
        and suits_ragged(stage, stage.order[:1])
        and stage.crossed_by_every_side(stage.order[1:])
    )


def _across_memory(stage: Stage, target: Target, config: RowConfig) -> _Slab | None:
    """Each lane of a vector belongs to another slab, as in a norm over the channels of NCHW."""
    space, classes = stage.space, stage.alike(stage.slab)
    columns = stage.alike(stage.domain - stage.slab)[0]
    rows = space.limit(stage.slab) or 0
    if len(classes) > 1:
        return None
    # Every lane has statistics of its own to merge, so short vectors and many packs are cheaper.
    lanes = min(lanes_along(stage, columns), config.lanes or (8 if rows <= 16 else 4))
    line_bytes = config.line or (CACHE_LINE if stage.side else CACHE_LINE // 2)
    line = line_bytes * stage.full_lanes // (16 * lanes)
    across = min(line, power_of_two_above(space.typical(columns) // lanes))
    wanted = config.packs or max(1, measured.COLUMN_PACKS[bool(stage.side)] // stage.copies(stage.serial))
    threads = power_of_two_above(-(-rows // wanted))
    while (
        threads * across > MAX_THREADS // 2 and across * lanes * VECTOR_BYTES > 2 * SECTOR * stage.full_lanes
    ):
        across //= 2  # a longer slab fits with fewer neighbours
    threads = min(threads, max(1, MAX_THREADS // 2 // across))
    if rows > threads * MOST_PACKS:
        return None
    while threads * across < 128 and across * lanes < space.typical(columns):
        across *= 2
    main = Run(classes[0], Spread.WHOLE, threads, -(-rows // threads))
    return _Slab((Run(columns, Spread.GRID, across, lanes=lanes), main))
