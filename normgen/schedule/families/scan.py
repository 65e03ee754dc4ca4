"""The scan family: a block goes along the whole dim, and carries its running results from step to step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from normgen.schedule.families.config import Config
from normgen.schedule.families.family import Family
from normgen.schedule.families.vectors import BUSY_THREADS, GENERAL_THREADS, dims_around, vector_width_along
from normgen.schedule.geometry import MAX_VECTOR_WIDTH
from normgen.schedule.loop_ir.nest import Nest
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import MOST_PACKS, Run, Spread, Stretch, Tiling, power_of_two_above
from normgen.schedule.target import Target

SCAN_PACKS = (2, 8)  # the second where a vector has little of the dim
SHORT_ROW = 64  # vectors, up to which a thread takes one, so that a warp reads whole lines
SCAN_THREADS = (128, 1024)  # the second where blocks are few
COLUMN_THREADS = (128, 256)  # fewer, since a thread merges the other warps' totals for each of its columns
MOST_THREADS = 512  # of a block that scans both ways
COLUMNS_PER_THREAD = 4
SHORTEST_LINE = 32  # bytes of a row that a block takes
DEEPEST = 4  # steps that are prefetched


@dataclass(frozen=True)
class ScanConfig(Config):
    threads: int | None = None
    packs: int | None = None
    vector_width: int | None = None
    line: int | None = None  # bytes of a row of columns that a block takes
    depth: int | None = None  # steps that are prefetched


def _applies(stage: Stage) -> bool:
    """Its scans go along one dim, which is all that a block reduces over."""
    along = {scan.axis for scan in stage.scans}
    is_plain = all(write.is_plain for write in stage.writes) and not stage.rolled
    has_packs = any(not isinstance(stage.space.dims[dim].size, int) for dim in stage.unrolled)
    if len(along) > 1 or not along <= stage.domain or not is_plain or has_packs:
        return False
    if stage.only_leaves_partials:  # those leave a run that they cross in part to the next kernel
        return True
    others = dims_around(stage, tuple(along))
    return all(over == along for over in stage.overs) and all(
        reduce.over.isdisjoint(dims) or reduce.over.issuperset(dims)
        for reduce in stage.partial_reductions
        for dims in others
    )


def _tilings(stage: Stage, target: Target, config: ScanConfig) -> Iterator[Tiling]:
    space, dim, from_the_end = stage.space, stage.scans[0].axis, stage.scans[0].from_the_end
    columns, rest = dims_around(stage, (dim,))
    runs = [_across(stage, target, config, columns, space.typical(rest))] if columns else []
    across, width = (runs[0].threads, runs[0].vector_width) if runs else (1, 1)
    strips = space.typical(rest) * -(-space.typical(columns) // width)
    vector_width = (
        1 if columns else min(vector_width_along(stage, (dim,)), config.vector_width or MAX_VECTOR_WIDTH)
    )
    vectors = -(-space.dims[dim].typical // vector_width)
    is_short = vector_width >= 4 and vectors <= SHORT_ROW
    packs = min(config.packs or (1 if is_short else SCAN_PACKS[vector_width < 4]), vectors)
    usual = COLUMN_THREADS[strips < target.sms * across] if columns else SCAN_THREADS[strips < target.sms * 4]
    most = config.threads or min(usual, target.limits.threads)
    while most * stage.scan_state_bytes * width > target.shared_per_block(1):
        most //= 2
    down = min(max(most // across, 1), power_of_two_above(-(-vectors // packs)))
    if columns:
        down = min(down, power_of_two_above(target.sms * BUSY_THREADS // strips))
    if any(scan.from_the_end != from_the_end for scan in stage.scans):  # then one step must take it all
        down = min(max(MOST_THREADS // across, 1), power_of_two_above(-(-vectors // packs)))
        packs = -(-vectors // down)
        if space.dims[dim].limit is None or packs > MOST_PACKS:
            return
    main = Run((dim,), Spread.STEPS, down, packs, vector_width, Stretch.PACKS, from_the_end)
    runs += [
        main,
        *([Run(rest, Spread.GRID, max(1, GENERAL_THREADS // 2 // (across * down)))] if rest else []),
    ]
    tiling = Tiling(stage, FAMILY.name, tuple(runs), main, 1)
    if tiling.scratch_limit <= target.shared_per_block(1):
        # A ring of prefetched steps is read again latest first, which no scan could follow.
        yield tiling if stage.block_reductions else _prefetching(tiling, target, config)


def _across(stage: Stage, target: Target, config: ScanConfig, columns: tuple[str, ...], others: int) -> Run:
    """As many columns for a block as still leaves each SM a block or two."""
    item = max((stream.dtype.size for stream in stage.streams), default=1)
    width = min(vector_width_along(stage, columns), config.vector_width or COLUMNS_PER_THREAD)
    vectors = -(-stage.space.typical(columns) // width)
    across = min(power_of_two_above(vectors), GENERAL_THREADS // 2)
    while across * width * item > (config.line or SHORTEST_LINE) and across > 1:
        if not config.line and others * vectors >= across * target.sms * 3 // 2:
            break
        across //= 2
    return Run(columns, Spread.GRID, across, vector_width=width)


def _prefetching(tiling: Tiling, target: Target, config: ScanConfig) -> Tiling:
    """Where blocks are too few to hide each other's waits, each asks for its next steps ahead."""
    stage, space, nest = tiling.stage, tiling.space, Nest(tiling)
    blocks_per_sm = -(-space.estimate(tiling.blocks, target.sms) // target.sms)
    loads = [
        r
        for r in stage.loads_over(frozenset(tiling.main.dims))
        if stage.is_streamed(r) and nest.can_prefetch(r)
    ]
    step_bytes = tiling.threads * sum(map(nest.slot_bytes, loads))
    steps = space.estimate(tiling.count(Spread.STEPS), target.sms)
    if (
        not loads
        or steps < 2
        or (config.depth is None and blocks_per_sm * tiling.threads > BUSY_THREADS // 2)
    ):
        return tiling
    room = target.shared_per_block(min(blocks_per_sm, DEEPEST)) - tiling.scratch_limit
    wanted = min(1 + -(-target.profile.bytes_in_flight // (blocks_per_sm * step_bytes)), DEEPEST)
    depth = min(wanted if config.depth is None else config.depth, steps, room // step_bytes)
    return replace(tiling, prefetched=tuple(loads), depth=depth) if depth > 1 else tiling


def _candidates(tiling: Tiling) -> list[ScanConfig]:
    if tiling.has_columns:
        shapes = product((128, 256), ((8, 4), (16, 4), (8, 8)), (64, 128))
        return [ScanConfig(threads, *elements, line) for threads, elements, line in shapes] + [
            ScanConfig(depth=0)
        ]
    return [ScanConfig(*setting) for setting in product((128, 512), (2, 4, 8), (2, 4))]


FAMILY = Family("Scan", ScanConfig, _applies, _tilings, _candidates, scans=True)
