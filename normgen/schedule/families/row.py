"""The row family: a group stays in the registers of part of a warp, a warp, a block or a few blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product, takewhile
from math import gcd, prod

from normgen.ir.dtypes import Kind
from normgen.schedule.families.family import Family
from normgen.schedule.families.occupancy import (
    ROW_PACKS,
    SPARE_REGISTERS,
    OccupancyConfig,
    is_costly,
    occupy,
    persist,
    registers_per_element,
)
from normgen.schedule.families.vectors import suits_ragged, vector_width_along
from normgen.schedule.geometry import MAX_VECTOR_WIDTH, VECTOR_BYTES
from normgen.schedule.loop_ir.nest import Nest
from normgen.schedule.loop_ir.registers import registers_needed
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import (
    CACHE_LINE,
    MAX_REGISTERS,
    MAX_THREADS,
    MOST_PACKS,
    REGISTERS_PER_SM,
    SECTOR,
    WARP,
    Run,
    Spread,
    Tiling,
    power_of_two_above,
    round_up,
)
from normgen.schedule.profiles.profile import H100
from normgen.schedule.target import Target

CLUSTER_SHARE = 1280  # vectors; a longer row is better split, and a much shorter share is bound by latency
SMALL_DOMAIN = 1 << 22  # elements; below this, latency counts for more than whole cache lines
ROW_REGISTERS = 64  # for the elements of one thread, which leaves room for eight warps on a scheduler
MANY_REGISTERS = 100  # from here a thread may do better with half as many elements
SHORT_ROW_BYTES = 48  # a thread with less of a row to fetch takes several rows
BUSY_THREAD_BYTES = 96  # with this much to fetch for each thread, four persistent warps keep memory busy
FEW_THREADS = 256  # on an SM: two warps for each scheduler
UNEVEN_WARPS = 1.1  # the cost of a block whose warps do not share out over four schedulers
WITH_BARRIERS = 1.15  # the cost of a row that is more than a warp's
COLUMN_PACKS = (6, 12)  # rows for a thread whose vectors cross groups, without partial sums and with


@dataclass(frozen=True)
class RowConfig(OccupancyConfig):
    line: int | None = None  # bytes of neighbouring reduction groups in a tile
    team: int | None = None  # blocks
    cluster: int | None = None  # blocks
    team_family: int | None = None  # leaves the stage to the team family


@dataclass(frozen=True)
class _GroupLayout:
    runs: tuple[Run, ...]  # the last is the main run
    team: int = 1
    ragged: bool = False
    clustered: bool = False


def _tilings(stage: Stage, target: Target, config: RowConfig) -> Iterator[Tiling]:
    if config.team_family:
        return
    if usual := _tile(stage, target, config):
        yield from _variants(usual, target, config)
    # Persistent blocks load a row's weights, and work out what follows from them, only once.
    weights = [read for read in stage.reads if stage.order[0] in read.axes and not stage.is_streamed(read)]
    outgrow_l1 = stage.typical_bytes(weights) > target.profile.l1_kept_bytes
    if (weights and not usual.spread(Spread.PERSISTENT)) if usual else outgrow_l1:
        depth = config.depth or (2 if usual else 1)  # one row that is so long keeps memory busy
        yield from filter(None, [_tile(stage, target, replace(config, depth=depth))])


def _variants(usual: Tiling, target: Target, config: RowConfig) -> Iterator[Tiling]:
    stage = usual.stage
    yield usual
    if not config.packs and (leaner := _with_fewer_packs(usual, target, config)):
        yield leaner
    if not config.packs and any(reduce.kind is Kind.INT for reduce in stage.block_reductions):
        # Each place of an `argtop` takes a merge, which is shorter among fewer threads.
        longer = (replace(config, packs=usual.main.packs * times) for times in (2, 4))
        yield from filter(None, (_tile(stage, target, each) for each in longer))
    if config == RowConfig() and (paired := _with_more_blocks(usual, target)):
        yield paired
    if config == RowConfig() and target.profile.bytes_in_flight > H100.bytes_in_flight:
        yield from _with_larger_tiles(usual, target)


def _with_more_blocks(usual: Tiling, target: Target) -> Tiling | None:
    """Long shares of odd rows, with partial sums, leave too few warps to cover each other's merges.

    Other persistent kernels lose more by the shallower prefetch than they gain.
    """
    is_busy = usual.ragged and usual.stage.partial_reductions and usual.main.packs > ROW_PACKS
    if not is_busy or usual.team != 1 or usual.threads * usual.blocks_per_sm > FEW_THREADS:
        return None
    more = _tile(usual.stage, target, RowConfig(per_sm=2 * usual.blocks_per_sm))
    return more if more and registers_needed(Nest(more)).total <= more.allowed_registers else None


def _with_larger_tiles(usual: Tiling, target: Target) -> Iterator[Tiling]:
    """The usual sizes suit an H100. Where memory feeds an SM faster, each merge must serve more bytes."""
    if usual.clustered:
        config = RowConfig(cluster=usual.cluster // 2)
    elif usual.team == 1 and (usual.spread(Spread.PERSISTENT) or usual.has_columns):
        config = RowConfig(usual.threads, 2 * usual.main.packs, vector_width=MAX_VECTOR_WIDTH)
    else:
        return
    yield from filter(None, [_tile(usual.stage, target, config)])


def _with_fewer_packs(usual: Tiling, target: Target, config: RowConfig) -> Tiling | None:
    """Where a thread's values take so many registers that they spill, or that few warps fit an SM."""
    room = usual.allowed_registers if usual.spread(Spread.PERSISTENT) else MANY_REGISTERS
    if usual.main.packs == 1 or usual.team != 1 or registers_needed(Nest(usual)).total <= room:
        return None
    leaner = _tile(usual.stage, target, replace(config, packs=usual.main.packs // 2))
    return leaner if leaner and leaner.main != usual.main else None


def _tile(stage: Stage, target: Target, config: RowConfig) -> Tiling | None:
    if not stage.reduced_dims or stage.space.limit(stage.reduced_dims) is None:
        return None
    layout = (_along_memory if stage.order[0] in stage.reduced_dims else _across_memory)(
        stage, target, config
    )
    if layout is None:
        return None
    space, main = stage.space, layout.runs[-1]
    has_sums = stage.partial_reductions or stage.crowded_writes
    persists = bool(has_sums) or layout.team > 1 or layout.ragged or bool(config.depth)
    placed = frozenset(dim for run in layout.runs for dim in run.dims)
    classes = stage.dim_classes(stage.domain - placed)

    def spread(dims: tuple[str, ...]) -> Spread:
        return (
            Spread.PERSISTENT
            if persists and (layout.team > 1 or stage.crossed_by_every_partial(dims))
            else Spread.GRID
        )

    runs = [
        replace(run, spread=spread(run.dims)) if run.spread is Spread.GRID else run for run in layout.runs
    ]
    kept = sorted((Run(dims, spread(dims)) for dims in classes), key=lambda run: run.spread is Spread.GRID)
    group_threads = prod(run.threads for run in runs)
    if kept and not layout.clustered:
        # Four warps are enough for a persistent block, if each has much to fetch and little to compute.
        own_bytes = main.packs * runs[0].vector_width * sum(map(stage.item_bytes, stage.streamed_reads))
        few = not persists or (own_bytes >= BUSY_THREAD_BYTES and not is_costly(stage))
        rows = (config.threads or (128 if few else 256)) // group_threads
        rows = max(1, min(rows, power_of_two_above(space.typical(kept[0].dims))))
        kept[0] = replace(
            kept[0], threads=rows, packs=_rows_per_thread(stage, target, layout, own_bytes, rows, kept[0])
        )
    tiling = Tiling(
        stage,
        FAMILY.name,
        (*runs, *kept),
        main,
        1,
        layout.team,
        layout.clustered,
        ragged=layout.ragged,
        keeps_columns=layout.ragged,
    )
    if tiling.scratch_limit > target.shared_per_block(1):
        return None
    return (persist if tiling.spread(Spread.PERSISTENT) else occupy)(tiling, target, config)


def _rows_per_thread(
    stage: Stage, target: Target, layout: _GroupLayout, own_bytes: int, rows: int, kept: Run
) -> int:
    """A thread with little of one row takes several, as far as there are enough for every SM."""
    if (
        layout.team > 1
        or layout.ragged
        or layout.runs[0].spread is Spread.GRID
        or 2 * own_bytes > SHORT_ROW_BYTES
    ):
        return 1
    if own_bytes < 4 * layout.runs[-1].packs:  # each element would take a register, and save no instruction
        return 1
    if not stage.crossed_by_every_partial(kept.dims):  # each row would have sums of its own
        return 1
    plenty = min(
        stage.space.typical(kept.dims),
        stage.space.typical(stage.domain - stage.reduced_dims) // (16 * target.sms),
    )
    return max(1, min(SHORT_ROW_BYTES // max(own_bytes, 1), ROW_PACKS, plenty // rows))


def _along_memory(stage: Stage, target: Target, config: RowConfig) -> _GroupLayout | None:
    """Vectors lie inside a reduction group, as in a token's row."""
    space, classes = stage.space, stage.dim_classes(stage.reduced_dims)
    piece = frozenset(takewhile(stage.reduced_dims.__contains__, stage.order))
    small = space.typical(stage.domain) <= SMALL_DOMAIN
    whole_vectors = vector_width_along(stage, classes[0]) == stage.max_vector_width
    shortest = CACHE_LINE // 4 if small and whole_vectors else CACHE_LINE
    if piece != stage.reduced_dims and space.typical(piece) * 16 < shortest * stage.max_vector_width:
        return None
    ragged = _suits_ragged(stage)
    vector_width = stage.max_vector_width if ragged else vector_width_along(stage, classes[0])
    runs: list[Run] = []
    for dims in classes[:-1]:
        vectors = -(-(space.limit(dims) or 0) // (1 if runs else vector_width))
        threads = _threads_for(stage, vectors)
        runs.append(Run(dims, Spread.WHOLE, threads, vector_width=1 if runs else vector_width))
    inner_threads = prod(run.threads for run in runs)
    length = (space.limit(classes[-1]) or 0) + (vector_width - 1 if ragged else 0)
    vectors = length if runs else -(-length // vector_width)

    keeps_sums = any(reduce.axes & stage.reduced_dims for reduce in stage.partial_reductions)
    # Blocks that reduce together have one result each, and go through no loop of their own meanwhile.
    may_synchronize = not any(reduce.axes & stage.serial for reduce in stage.block_reductions)
    if keeps_sums and may_synchronize and not (runs or ragged) and piece == stage.reduced_dims:
        main = Run(classes[-1], Spread.TEAM, vector_width=vector_width)
        if layout := _in_a_cluster(stage, target, config, main, vectors):
            return layout
    if (shares := _share_out(stage, target, config, vectors, vector_width, inner_threads, ragged)) is None:
        return None
    threads, packs = shares
    team = -(-vectors // (threads * packs))
    # Unless there are sums to keep or vectors to align, the team family holds a long row better.
    needs_registers = ragged or config.team or keeps_sums
    if team > 1 and (runs or piece != stage.reduced_dims or not (needs_registers and may_synchronize)):
        return None
    if packs > (5 if runs and stage.partial_reductions else MOST_PACKS) or (
        team > 1 and team > _places(target, vector_width, ragged)
    ):
        return None
    main = Run(
        classes[-1], Spread.TEAM if team > 1 else Spread.WHOLE, threads, packs, 1 if runs else vector_width
    )
    return _GroupLayout((*runs, main), team, ragged)


def _in_a_cluster(
    stage: Stage, target: Target, config: RowConfig, main: Run, vectors: int
) -> _GroupLayout | None:
    """For a row whose sums would crowd the registers of one block, if a few blocks can hold it."""
    per_element = registers_per_element(stage)
    most_threads = config.threads or (512 if per_element <= 4 else 256)
    room = 200 if most_threads <= 256 else REGISTERS_PER_SM // most_threads
    capacity = most_threads * min(MOST_PACKS, room // (per_element * main.vector_width))
    share = max(1, min(capacity, CLUSTER_SHARE * stage.max_vector_width // main.vector_width))
    most = min(target.limits.cluster, power_of_two_above(target.sms + 1) // 2)
    size = config.cluster or (1 if config.team else min(power_of_two_above(-(-vectors // share)), most))
    if size not in (2, 4, 8) or size > most or vectors > size * capacity:
        return None
    threads, packs = _split(-(-vectors // size), config.packs or 2, most_threads, 1)
    if threads < WARP or packs > MOST_PACKS or vectors <= (size - 1) * threads * packs:
        return None
    return _GroupLayout((replace(main, threads=threads, packs=packs),), size, clustered=True)


def _share_out(
    stage: Stage,
    target: Target,
    config: RowConfig,
    vectors: int,
    vector_width: int,
    inner_threads: int,
    ragged: bool,
) -> tuple[int, int] | None:
    """A block's threads and packs along the main run. If they do not cover it, a team does."""
    per_element = registers_per_element(stage)
    per_pack = per_element * vector_width
    wanted = min(ROW_PACKS, max(1, ROW_REGISTERS // max(per_element, 2) // vector_width))
    most_threads = MAX_THREADS
    persists = stage.partial_reductions or stage.crowded_writes or ragged
    if persists:  # such a block has an SM's registers to itself
        if not stage.serial:
            wanted = max(wanted, 2) if vectors <= 512 else ROW_PACKS
        most_threads = max(1, min(REGISTERS_PER_SM // (per_pack * 4 * 128), 4)) * 128
    shorter = max(1, wanted // 2)
    idle = stage.space.typical(stage.domain) < target.sms * 256 * vector_width * wanted
    if idle and vectors * inner_threads <= 512 * shorter:  # a larger block would be slow to merge
        wanted = shorter
    if inner_threads > min(most_threads, MAX_THREADS // 2):
        return None
    room = min(REGISTERS_PER_SM // most_threads, MAX_REGISTERS) - (
        0 if stage.partial_reductions else SPARE_REGISTERS
    )
    most_packs = min(MOST_PACKS, max(1, room // per_pack))
    most_threads //= inner_threads
    if vectors <= most_threads * most_packs and not config.team:
        return _split(vectors, config.packs or wanted, most_threads, inner_threads)
    # No team can take over such a row, and half as many threads leave more registers for its elements.
    halved = min(MOST_PACKS, (2 * REGISTERS_PER_SM // MAX_THREADS - SPARE_REGISTERS) // per_pack)
    has_no_team = (inner_threads > 1 or stage.serial or config.depth) and not (
        stage.partial_reductions or ragged or config.team
    )
    if has_no_team and vectors <= most_threads // 2 * halved:
        return _split(vectors, config.packs or wanted, most_threads // 2, inner_threads)

    # A team reduces once for each row, so its blocks take as much of the row as they can.
    if stage.partial_reductions and (per_element > 4 or ragged):  # so does the team's merge
        most_threads, most_packs = min(most_threads, 256), max(most_packs, 200 // per_pack)
    wanted = config.packs or min(most_packs, 5)
    fewest, places = -(-vectors // (most_threads * wanted)), _places(target, vector_width, ragged)
    filling = (size for size in range(fewest, places + 1) if places % size <= places // 8)
    team = config.team or next(filling, fewest)
    return _split(-(-vectors // team), wanted, most_threads, inner_threads)


def _places(target: Target, vector_width: int, ragged: bool) -> int:
    """The SMs that teams may fill. Ragged rows take as many again for each alignment."""
    return target.sms // vector_width if ragged else target.sms


def _threads_for(stage: Stage, vectors: int) -> int:
    """Shuffles need a power of two within a warp, and whole warps beyond.

    A large group's block does without them, if many threads would only pad costly arithmetic.
    """
    if vectors > WARP:
        return round_up(vectors, WARP)
    padded = power_of_two_above(vectors)
    is_large = stage.space.typical(stage.reduced_dims) >= 8 * WARP * stage.max_vector_width
    return vectors if is_large and stage.has_costly_functions and 2 * padded >= 3 * vectors else padded


def _split(vectors: int, wanted: int, most_threads: int, inner_threads: int) -> tuple[int, int]:
    """Threads and packs that cover the vectors with little padding and about `wanted` packs."""

    def cost(option: tuple[int, int]) -> float:
        threads, packs = option
        padding = threads * packs / vectors
        distance = max(packs / wanted, wanted / packs) ** 0.5 * (2 if packs > max(wanted, 6) else 1)
        narrow = threads * inner_threads < min(vectors, 4)  # would read single sectors
        uneven = threads > 4 * WARP and threads % (4 * WARP) != 0  # an SM has four schedulers
        penalty = (5 if narrow else 1) * (UNEVEN_WARPS if uneven else 1)
        penalty *= WITH_BARRIERS if threads > WARP else 1
        return padding**3 * distance * penalty

    counts = [
        count for count in (1, 2, 4, 8, 16, *range(WARP, MAX_THREADS + 1, WARP)) if count <= most_threads
    ]
    return min(((threads, -(-vectors // threads)) for threads in counts), key=cost)


def _suits_ragged(stage: Stage) -> bool:
    """Rows of one dim, which persistent blocks can take in turn."""
    return (
        len(stage.dim_classes(stage.domain)) == 2
        and stage.reduced_dims == {stage.order[0]}
        and suits_ragged(stage, stage.order[:1])
        and stage.crossed_by_every_partial(stage.order[1:])
    )


def _across_memory(stage: Stage, target: Target, config: RowConfig) -> _GroupLayout | None:
    """Each element of a vector belongs to another reduction group, as in a norm over the channels of NCHW."""
    space, classes = stage.space, stage.dim_classes(stage.reduced_dims)
    columns = stage.dim_classes(stage.domain - stage.reduced_dims)[0]
    rows = space.limit(stage.reduced_dims) or 0
    if len(classes) > 1:
        return None
    # Every element has statistics of its own to merge, so short vectors and many packs are cheaper.
    vector_width = min(vector_width_along(stage, columns), config.vector_width or (8 if rows <= 16 else 4))
    line_bytes = config.line or (CACHE_LINE if stage.partial_reductions else CACHE_LINE // 2)
    line = line_bytes * stage.max_vector_width // (16 * vector_width)
    across = min(line, power_of_two_above(space.typical(columns) // vector_width))
    wanted = config.packs or max(
        1, COLUMN_PACKS[bool(stage.partial_reductions)] // stage.copies(stage.serial)
    )
    if classes[0] == (stage.crosswise_dim,) and not config.packs:
        wanted, across = MAX_VECTOR_WIDTH, min(across, WARP // 4)
    threads = power_of_two_above(-(-rows // wanted))
    while (
        threads * across > MAX_THREADS // 2
        and across * vector_width * VECTOR_BYTES > 2 * SECTOR * stage.max_vector_width
    ):
        across //= 2  # a longer reduction group fits with fewer neighbours
    threads = min(threads, max(1, MAX_THREADS // 2 // across))
    if rows > threads * MOST_PACKS:
        return None
    while threads * across < 128 and across * vector_width < space.typical(columns):
        across *= 2
    main = Run(classes[0], Spread.WHOLE, threads, -(-rows // threads))
    if classes[0] == (stage.crosswise_dim,):  # a thread then transposes in its registers
        width = gcd(vector_width_along(stage, classes[0]), main.packs)
        main = replace(main, packs=main.packs // width, vector_width=width)
    return _GroupLayout((Run(columns, Spread.GRID, across, vector_width=vector_width), main))


def _candidates(tiling: Tiling) -> list[RowConfig]:
    if tiling.has_columns:
        return [
            RowConfig(vector_width=vector_width, packs=packs, line=line, depth=depth)
            for vector_width, packs, line, depth in product((2, 4, 8), (6, 12), (64, 128), (0, 2))
        ]
    if not tiling.spread(Spread.PERSISTENT):
        shares = [
            RowConfig(packs=packs, registers=most) for packs, most in product((1, 2, 4, 8), (40, 64, 96))
        ]
        return [*shares, RowConfig(threads=64), RowConfig(threads=256), RowConfig(team_family=1)]
    if tiling.clustered:
        return [
            RowConfig(cluster=cluster, threads=threads, packs=packs, depth=depth)
            for cluster, threads, packs, depth in product((1, 2, 4, 8), (256, 512), (2, 4), (1, 2))
        ]
    teams = (None,) if tiling.team == 1 else (4, 8, 16)
    return [replace(config, team=team) for config in RowConfig.for_persistent_blocks() for team in teams]


FAMILY = Family("Row", RowConfig, lambda stage: bool(stage.block_reductions), _tilings, _candidates)
