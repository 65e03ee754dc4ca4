"""The sums family: blocks stream through a stage that waits for no statistic, and leave partial results."""

from collections.abc import Iterator
from dataclasses import replace

from normgen.schedule.families.family import Family
from normgen.schedule.families.occupancy import ROW_PACKS, OccupancyConfig, is_costly, persist
from normgen.schedule.families.vectors import (
    GENERAL_THREADS,
    more_when_short,
    squares,
    threads_across,
    vector_width_along,
    with_fitting_vectors,
)
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import MAX_THREADS, WARP, Run, Spread, Tiling, power_of_two_above
from normgen.schedule.target import Target


def _tilings(stage: Stage, target: Target, config: OccupancyConfig) -> Iterator[Tiling]:
    """One for each class of dims that some reduction crosses, as the one that persistent blocks go along."""
    stage = with_fitting_vectors(stage, config.vector_width)
    for looped in stage.dim_classes(stage.domain):
        if stage.space.typical(looped) < WARP or not any(
            reduce.over.issuperset(looped) for reduce in stage.partial_reductions
        ):
            continue
        if looped[0] == stage.order[0]:
            yield _persistent(stage, target, config, (), looped)
        # Columns may take in crossed dims to fill their vectors, which leaves those to the next kernel.
        for split in range(1, len(stage.order)):
            columns, rows = (
                stage.order[:split],
                tuple(dim for dim in looped if dim not in stage.order[:split]),
            )
            if stage.space.typical(rows) >= WARP:
                yield _persistent(stage, target, config, columns, rows)
    for first, main in squares(stage, config.threads or GENERAL_THREADS // 2):
        is_of_one_class = all(len(stage.dim_classes(frozenset(run.dims))) == 1 for run in (first, main))
        if is_of_one_class and stage.crossed_by_every_partial(main.dims):
            main = replace(main, spread=Spread.PERSISTENT)
            others = (
                Run(dims, Spread.GRID)
                for dims in stage.dim_classes(stage.domain.difference(first.dims, main.dims))
            )
            yield persist(Tiling(stage, FAMILY.name, (first, main, *others), main, 1), target, config)


def _persistent(
    stage: Stage, target: Target, config: OccupancyConfig, columns: tuple[str, ...], looped: tuple[str, ...]
) -> Tiling:
    space, threads = stage.space, config.threads or GENERAL_THREADS
    vector_width, runs = vector_width_along(stage, columns or looped), []
    if columns:
        vectors = -(-space.typical(columns) // vector_width)
        # Tiles that start inside a sector would share it, so a row of odd width is taken whole.
        most = MAX_THREADS // 2 if space.typical(columns) % (2 * stage.max_vector_width) else 2 * WARP
        across = threads_across(vectors, most if vectors <= most else WARP)
        if any(reduce.over.issuperset(columns) for reduce in stage.partial_reductions) and across < WARP:
            across = power_of_two_above(across)
        runs.append(Run(columns, Spread.GRID, across, vector_width=vector_width))
        threads, vector_width = max(1, threads // across), 1
    vectors = -(-space.typical(looped) // vector_width)
    copies = sum(stage.copies(read.axes) for read in stage.streamed_reads)
    wanted = ROW_PACKS * more_when_short(stage, runs[0].vector_width if runs else vector_width)
    # More warps hide the latency of costly functions better than more elements for each do.
    packs = config.packs or (1 if is_costly(stage) and stage.writes else max(1, wanted // max(copies, 1)))
    down = min(threads, power_of_two_above(-(-vectors // packs)))
    main = Run(looped, Spread.PERSISTENT, down, min(packs, -(-vectors // down)), vector_width)
    others = stage.dim_classes(stage.domain.difference(columns, looped))
    runs += [main, *(Run(dims, Spread.GRID, 1 if at else threads // down) for at, dims in enumerate(others))]
    return persist(Tiling(stage, FAMILY.name, tuple(runs), main, 1), target, config)


FAMILY = Family(
    "Sums",
    OccupancyConfig,
    lambda stage: stage.only_leaves_partials,
    _tilings,
    lambda tiling: OccupancyConfig.for_persistent_blocks(),
)
