"""Every tiling of a stage that may be the fastest."""

from collections.abc import Iterator
from dataclasses import replace

from normgen.ir.dtypes import Kind
from normgen.schedule.config import (
    GeneralConfig,
    Knobs,
    RowConfig,
    SearchConfig,
    TableConfig,
    TeamConfig,
    WalkConfig,
)
from normgen.schedule.families.general import tile_general
from normgen.schedule.families.row import tile_rows
from normgen.schedule.families.sums import tile_sums
from normgen.schedule.families.table import tile_table
from normgen.schedule.families.team import tile_team
from normgen.schedule.families.walks import tile_runs, tile_scan
from normgen.schedule.measured import CROWDED_REGISTERS
from normgen.schedule.nest import Nest
from normgen.schedule.read_back import read_back
from normgen.schedule.registers import registers_needed
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import Spread, Tiling


def tilings(stage: Stage, target: Target, knobs: Knobs) -> Iterator[Tiling]:
    """The usual one first."""
    if stage.inner:
        config = RowConfig.of(knobs)
        rows = None if SearchConfig.of(knobs).team_family else tile_rows(stage, target, config)
        yield from filter(None, [rows, _team(stage, target, TeamConfig.of(knobs))])
        if rows and not config.packs and (leaner := _with_fewer_packs(rows, target, config)):
            yield leaner
        if rows and not config.packs and any(reduce.kind is Kind.INT for reduce in stage.inner):
            # Each place of an `argtop` takes a merge, which is shorter among fewer threads.
            longer = (replace(config, packs=rows.main.packs * times) for times in (2, 4))
            yield from filter(None, (tile_rows(stage, target, each) for each in longer))
        # Persistent blocks load a row's weights, and work out what follows from them, only once.
        has_weights = any(stage.order[0] in read.axes and not stage.is_streamed(read) for read in stage.reads)
        if has_weights and rows and not rows.spread(Spread.PERSISTENT):
            yield from filter(None, [tile_rows(stage, target, replace(config, depth=config.depth or 2))])
    elif stage.side:
        yield from tile_sums(stage, target, RowConfig.of(knobs))
    elif stage.scans:
        yield tile_scan(stage, target, WalkConfig.of(knobs))
    elif any(at.axes & stage.domain for write in stage.writes if write.in_runs for at in write.positions):
        yield tile_runs(stage, target, WalkConfig.of(knobs))
    elif table := tile_table(stage, target, TableConfig.of(knobs)):
        yield table
    else:
        yield from tile_general(stage, target, GeneralConfig.of(knobs))


def _with_fewer_packs(rows: Tiling, target: Target, config: RowConfig) -> Tiling | None:
    """Where a thread's values take so many registers that they spill, or that few warps fit an SM."""
    room = rows.allowed_registers if rows.spread(Spread.PERSISTENT) else CROWDED_REGISTERS
    if rows.main.packs == 1 or rows.team != 1 or registers_needed(Nest(rows)).total <= room:
        return None
    leaner = tile_rows(rows.stage, target, replace(config, packs=rows.main.packs // 2))
    return leaner if leaner and leaner.main != rows.main else None


def _team(stage: Stage, target: Target, config: TeamConfig) -> Tiling | None:
    tiling = tile_team(stage, target, config)
    reads_twice = tiling and tiling.main.dims and (tiling.pinned or not tiling.held)
    if reads_twice and (leaner := read_back(stage)):
        return tile_team(leaner, target, config) or tiling
    return tiling
