"""The runs family: a thread adds up neighbouring rows of one segment, so that few atomics are left."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from normgen.ir.nodes import axes_among
from normgen.schedule.families.config import Config
from normgen.schedule.families.family import Family
from normgen.schedule.families.vectors import (
    BUSY_THREADS,
    GENERAL_THREADS,
    dims_around,
    threads_across,
    vector_width_along,
)
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import CACHE_LINE, WARP, Run, Spread, Stretch, Tiling
from normgen.schedule.target import Target

RUN_PACKS = 2  # rows that a thread has on their way; more cost warps
RUN_ROWS = (8, 32)  # for a thread; the second where they are neighbours, and so spare atomics


@dataclass(frozen=True)
class RunsConfig(Config):
    threads: int | None = None
    packs: int | None = None
    vector_width: int | None = None
    steps: int | None = None  # of a thread along a run


def _tilings(stage: Stage, target: Target, config: RunsConfig) -> Iterator[Tiling]:
    space, threads = stage.space, config.threads or GENERAL_THREADS // 2
    adding = stage.crowded_writes or [write for write in stage.writes if write.in_runs]
    placing = axes_among(tuple(at for write in adding for at in write.positions))
    rows = tuple(dim for dim in stage.order if dim in placing)
    (columns, rest), runs = dims_around(stage, rows), []
    vector_width = min(vector_width_along(stage, columns), config.vector_width or stage.max_vector_width)
    across = threads_across(-(-space.typical(columns) // vector_width), max(threads, WARP))
    if columns:
        runs.append(Run(columns, Spread.GRID, across, vector_width=vector_width))
    scatters = any(write.indexed and write not in adding for write in stage.writes)
    packs = config.packs or (1 if scatters else RUN_PACKS)
    # Threads that each went their own way along short rows would ask for a sector at a time.
    row_bytes = across * vector_width * max((stream.dtype.size for stream in stage.streams), default=0)
    stretch = Stretch.VECTOR if row_bytes < CACHE_LINE and across < WARP else Stretch.STEPS
    main = Run(rows, Spread.STEPS, max(1, threads // across), packs, 1, stretch)
    runs += [main, *([Run(rest, Spread.GRID)] if rest else [])]
    enough = space.typical(stage.domain) // (vector_width * packs * target.sms * BUSY_THREADS)
    steps = config.steps or max(1, min(enough, RUN_ROWS[stretch is Stretch.STEPS] // packs))
    team = ceil_div(ceil_div(space.size(rows), main.width), steps)
    yield Tiling(stage, FAMILY.name, tuple(runs), main, 1, team)


def _candidates(tiling: Tiling) -> list[RunsConfig]:
    return [RunsConfig(128, packs, steps=steps) for packs, steps in product((1, 2, 4), (4, 8, 16, 32))]


def _applies(stage: Stage) -> bool:
    return stage.adds_in_runs or (stage.is_pointwise and bool(stage.crowded_writes))


FAMILY = Family("Runs", RunsConfig, _applies, _tilings, _candidates)
