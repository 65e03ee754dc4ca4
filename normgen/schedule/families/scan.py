"""The scan family: a block goes along the whole dim, and carries its running results from step to step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from normgen.schedule.families.config import Config
from normgen.schedule.families.family import Family
from normgen.schedule.families.vectors import BUSY_THREADS, GENERAL_THREADS, dims_around, vector_width_along
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import Run, Spread, Stretch, Tiling, power_of_two_above
from normgen.schedule.target import Target

SCAN_PACKS = (2, 8)  # the second where a vector has little of the dim
SCAN_THREADS = (128, 1024)  # the second where blocks are few


@dataclass(frozen=True)
class ScanConfig(Config):
    threads: int | None = None
    packs: int | None = None
    vector_width: int | None = None


def _tilings(stage: Stage, target: Target, config: ScanConfig) -> Iterator[Tiling]:
    assert stage.scans is not None
    space, (dim, from_the_end) = stage.space, stage.scans
    (columns, rest), runs = dims_around(stage, (dim,)), []
    vector_width = min(
        vector_width_along(stage, columns or (dim,)), config.vector_width or stage.max_vector_width
    )
    strips = space.typical(rest)
    if columns:
        vectors = -(-space.typical(columns) // vector_width)
        across = min(power_of_two_above(vectors), GENERAL_THREADS)
        while across > 2 and strips * vectors < across * target.sms:
            across //= 2
        runs.append(Run(columns, Spread.GRID, across, vector_width=vector_width))
        strips, vector_width = strips * vectors, 1
    across, vectors = runs[0].threads if runs else 1, -(-space.dims[dim].typical // vector_width)
    packs = min(config.packs or SCAN_PACKS[vector_width < 4], vectors)
    most = config.threads or min(SCAN_THREADS[strips < target.sms * across * 4], target.limits.threads)
    while most * stage.scan_state_bytes * (runs[0].vector_width if runs else 1) > target.shared_per_block(1):
        most //= 2
    down = min(max(most // across, 1), power_of_two_above(-(-vectors // packs)))
    if columns:
        down = min(down, power_of_two_above(target.sms * BUSY_THREADS // strips))
    main = Run((dim,), Spread.STEPS, down, packs, vector_width, Stretch.PACKS, from_the_end)
    runs += [
        main,
        *([Run(rest, Spread.GRID, max(1, GENERAL_THREADS // 2 // (across * down)))] if rest else []),
    ]
    yield Tiling(stage, FAMILY.name, tuple(runs), main, 1)


def _candidates(tiling: Tiling) -> list[ScanConfig]:
    return [ScanConfig(*setting) for setting in product((128, 512), (2, 4, 8), (2, 4))]


FAMILY = Family("Scan", ScanConfig, lambda stage: bool(stage.scans), _tilings, _candidates)
