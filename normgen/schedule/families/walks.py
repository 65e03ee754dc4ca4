"""Two families whose threads go along neighbouring rows in order: running sums, and runs of one segment."""

from itertools import takewhile

from normgen.ir.nodes import axes_among
from normgen.schedule import measured
from normgen.schedule.config import WalkConfig
from normgen.schedule.geometry import SCAN_ITEM_BYTES
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import (
    CACHE_LINE,
    WARP,
    Family,
    Run,
    Spread,
    Stretch,
    Tiling,
    lanes_along,
    power_of_two_above,
    threads_across,
)


def _around(stage: Stage, rows: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The other dims: those that lie inside the rows in memory, and the rest."""
    columns = tuple(takewhile(lambda dim: dim not in rows, stage.order))
    return columns, tuple(dim for dim in stage.order if dim not in (*columns, *rows))


def tile_scan(stage: Stage, target: Target, config: WalkConfig) -> Tiling:
    """A block goes along the whole dim, and carries its sums from step to step."""
    assert stage.scans is not None
    space, (dim, from_the_end) = stage.space, stage.scans
    (columns, rest), runs = _around(stage, (dim,)), []
    lanes = min(lanes_along(stage, columns or (dim,)), config.lanes or stage.full_lanes)
    strips = space.typical(rest)
    if columns:
        vectors = -(-space.typical(columns) // lanes)
        across = min(power_of_two_above(vectors), measured.GENERAL_THREADS)
        while across > 2 and strips * vectors < across * target.sms:
            across //= 2
        runs.append(Run(columns, Spread.GRID, across, lanes=lanes))
        strips, lanes = strips * vectors, 1
    across, vectors = runs[0].threads if runs else 1, -(-space.dims[dim].typical // lanes)
    packs = min(config.packs or measured.SCAN_PACKS[lanes < 4], vectors)
    most = config.threads or min(measured.SCAN_THREADS[strips < target.sms * across * 4], target.threads)
    while most * SCAN_ITEM_BYTES * (runs[0].lanes if runs else 1) > target.shared_per_block(1):
        most //= 2
    down = min(max(most // across, 1), power_of_two_above(-(-vectors // packs)))
    if columns:
        down = min(down, power_of_two_above(target.sms * measured.BUSY_THREADS // strips))
    main = Run((dim,), Spread.STEPS, down, packs, lanes, Stretch.PACKS, from_the_end)
    runs += [
        main,
        *([Run(rest, Spread.GRID, max(1, measured.GENERAL_THREADS // 2 // (across * down)))] if rest else []),
    ]
    return Tiling(stage, Family.SCAN, tuple(runs), main, 1)


def tile_runs(stage: Stage, target: Target, config: WalkConfig) -> Tiling:
    """A thread adds up its rows for as long as they go to one segment, so few atomics are left."""
    space, threads = stage.space, config.threads or measured.GENERAL_THREADS // 2
    placing = axes_among(tuple(at for write in stage.writes if write.in_runs for at in write.positions))
    rows = tuple(dim for dim in stage.order if dim in placing)
    (columns, rest), runs = _around(stage, rows), []
    lanes = min(lanes_along(stage, columns), config.lanes or stage.full_lanes)
    across = threads_across(-(-space.typical(columns) // lanes), max(threads, WARP))
    if columns:
        runs.append(Run(columns, Spread.GRID, across, lanes=lanes))
    packs = config.packs or measured.RUN_PACKS
    # Threads that each went their own way along short rows would ask for a sector at a time.
    row_bytes = across * lanes * max((stream.dtype.size for stream in stage.streams), default=0)
    stretch = Stretch.LANES if row_bytes < CACHE_LINE and across < WARP else Stretch.STEPS
    main = Run(rows, Spread.STEPS, max(1, threads // across), packs, 1, stretch)
    runs += [main, *([Run(rest, Spread.GRID)] if rest else [])]
    enough = space.typical(stage.domain) // (lanes * packs * target.sms * measured.BUSY_THREADS)
    steps = config.steps or max(1, min(enough, measured.RUN_ROWS[stretch is Stretch.STEPS] // packs))
    team = ceil_div(ceil_div(space.size(rows), main.width), steps)
    return Tiling(stage, Family.RUNS, tuple(runs), main, 1, team)
