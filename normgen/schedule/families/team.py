"""The team family: blocks share a reduction group of any size, holding what fits in shared memory.

It takes any stage whose reductions are all over the same dims, so it is also the general fallback.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from normgen.schedule.families.config import chosen
from normgen.schedule.families.family import Family
from normgen.schedule.families.read_back import read_back
from normgen.schedule.families.team_layout import (
    COLUMN_LINES,
    SOLO_BYTES,
    LayoutConfig,
    read_twice,
    runs_of,
    solo_bytes,
    writes_back,
)
from normgen.schedule.families.vectors import suits_ragged
from normgen.schedule.int_expr import SMS, IntExpr, ceil_div, floor_div, least, times
from normgen.schedule.loop_ir.nest import Nest
from normgen.schedule.loop_ir.registers import registers_needed
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import CACHE_LINE, MAX_TEAM, WARP, Spread, Tiling
from normgen.schedule.target import Target

FEW_REGISTERS = 40  # for a thread; ptxas takes a few more unless it is told not to
LARGE_TEAM = 16  # blocks; from here half as many, of twice the size, synchronize sooner
FAR_TOO_MANY_STEPS = 16  # times those on chip; L2 then keeps too little for a policy to pay
LARGE_INPUT = 1.5  # times L2; a policy slows larger ones down, if nothing is read twice
FEW_TEAMS = 2  # more of them over columns are out of step, and then a ring beats pinning


@dataclass(frozen=True)
class TeamConfig(LayoutConfig):
    per_sm: int | None = None  # blocks
    fill: int | None = None  # a block's share of a reduction group, in percent of what it holds
    pinned: int | None = None  # see `Tiling.pinned`
    solo: int | None = None  # whether a block has a reduction group to itself
    stay: int | None = None  # and then goes on to the next
    stagger: int | None = None  # in percent of the usual delay
    evicts: int | None = None  # see `Tiling.evicts`


def _applies(stage: Stage) -> bool:
    """A loop over a reduction group's steps cannot run inside the loop of one thread."""
    return len(stage.overs) == 1 and not stage.merges_in_turns


def _tilings(stage: Stage, target: Target, config: TeamConfig) -> Iterator[Tiling]:
    if not (usual := _usual(stage, target, config)):
        return
    reads_twice = usual.main.dims and (usual.pinned or not usual.prefetched)
    leaner = read_back(stage) if reads_twice else None
    usual = (leaner and _usual(leaner, target, config)) or usual
    yield _with_l2_policy(_pinned_or_not(usual, target) if config.pinned is None else usual, target, config)
    if config == TeamConfig() and not target.trusts_l2 and _overflows_the_chip(usual, target):
        yield from _on_chip(usual, target)


def _pinned_or_not(tiling: Tiling, target: Target) -> Tiling:
    """Settles it for teams over columns, where L2 can be told which steps to keep."""
    if not (target.trusts_l2 and tiling.has_columns and tiling.team != 1 and _prefetches_all(tiling)):
        return tiling
    teams, tiles = _teams_and_tiles(tiling, target)
    # Pinned steps set out one after another, so the arithmetic on several inputs starts with the first.
    nearly_fits = teams == tiles and 3 * _steps(tiling, target) <= 4 * tiling.depth
    is_brief = nearly_fits and len(tiling.prefetched) > 1
    return replace(tiling, pinned=is_brief or (tiling.pinned and teams <= FEW_TEAMS))


def _with_l2_policy(tiling: Tiling, target: Target, config: TeamConfig) -> Tiling:
    has_two_sweeps = tiling.prefetched and not any(map(tiling.stage.phase, tiling.stage.block_reductions))
    if not (target.trusts_l2 and has_two_sweeps):
        return tiling
    return replace(tiling, evicts=chosen(config.evicts, _eviction_pays(tiling, target)))


def _eviction_pays(tiling: Tiling, target: Target) -> bool:
    steps, (teams, tiles) = _steps(tiling, target), _teams_and_tiles(tiling, target)
    if steps > FAR_TOO_MANY_STEPS * tiling.depth:
        return False
    is_large = tiling.stage.typical_bytes(tiling.prefetched) > LARGE_INPUT * target.profile.l2_bytes
    if steps <= tiling.depth and is_large:
        return False
    if teams == tiles:
        return True
    if tiling.pinned and teams == 1:  # what it pins is the oldest in L2 anyway
        return False
    # A cache line that two tiles share must wait in L2 for the later one.
    piece = tiling.runs[0].width * min(map(tiling.stage.item_bytes, tiling.prefetched))
    return steps > tiling.depth + 1 or not (tiling.has_columns and piece % CACHE_LINE)


def _teams_and_tiles(tiling: Tiling, target: Target) -> tuple[int, int]:
    """At typical sizes."""
    estimate = tiling.space.estimate
    return estimate(tiling.workers, target.sms), estimate(tiling.count(Spread.PERSISTENT), target.sms)


def _prefetches_all(tiling: Tiling) -> bool:
    return 0 < len(tiling.prefetched) == len(tiling.stage.streamed_reads)


def _steps(tiling: Tiling, target: Target) -> int:
    """Of one block in one tile, at typical sizes."""
    return tiling.space.estimate(ceil_div(tiling.chunks(tiling.main), tiling.team), target.sms)


def _overflows_the_chip(tiling: Tiling, target: Target) -> bool:
    return _steps(tiling, target) > max(tiling.depth, 1) and bool(read_twice(tiling.stage))


def _on_chip(usual: Tiling, target: Target) -> Iterator[Tiling]:
    """Variants that keep more of each reduction group in shared memory, and so read less of it twice."""
    lines = (None, COLUMN_LINES[0]) if usual.has_columns else (None,)
    for (threads, per_sm), line in product(((256, 2), (256, 1), (512, 1)), lines):
        config = TeamConfig(threads, line=line, per_sm=per_sm, fill=100)
        if tiling := _tile(usual.stage, target, config):
            yield tiling


def _usual(stage: Stage, target: Target, config: TeamConfig) -> Tiling | None:
    tiling = _tile(stage, target, config)
    if not tiling or config != TeamConfig():
        return tiling
    if wider := _on_whole_sms(tiling, target):
        return _tile(stage, target, wider) or tiling
    return _without_idle_threads(tiling, target) or tiling


def _without_idle_threads(tiling: Tiling, target: Target) -> Tiling | None:
    """A quarter more threads, where the columns go into those evenly and the registers last."""
    threads = tiling.threads * 5 // 4
    is_uneven = tiling.has_columns and tiling.active_threads < tiling.threads
    if not (is_uneven and tiling.team != 1 and tiling.prefetched) or threads % tiling.runs[0].threads:
        return None
    fuller = _tile(tiling.stage, target, TeamConfig(threads))
    fits = fuller and fuller.prefetched and registers_needed(Nest(fuller)).total <= fuller.allowed_registers
    return fuller if fits else None


def _tile(stage: Stage, target: Target, config: TeamConfig) -> Tiling | None:
    threads = min(
        config.threads or (512 if writes_back(stage) and not stage.serial else 256), target.limits.threads
    )
    runs = runs_of(stage, target, threads, config)
    if runs is None:
        return None
    (main,) = (run for run in runs if run.spread is Spread.STEPS)
    if not config.threads and threads > 256:
        # Columns with statistics of their own need more registers than 1024 threads can have.
        if runs[0] is not main:
            return _tile(stage, target, replace(config, threads=256))
        if _wants_a_whole_sm(stage, target):
            return _tile(stage, target, replace(config, per_sm=config.per_sm or 1, threads=1024))
    per_sm = min(config.per_sm or 2, target.limits.threads // threads)
    ragged = runs[0] is main and suits_ragged(stage, main.dims)
    tiling = Tiling(stage, FAMILY.name, runs, main, per_sm, ragged=ragged)
    if tiling.scratch_limit > target.shared_per_block(per_sm):
        if threads > WARP:
            return _tile(stage, target, replace(config, threads=threads // 2))
        return _tile(stage, target, replace(config, per_sm=1)) if per_sm > 1 else None
    return _share(tiling, target, config)


def _on_whole_sms(tiling: Tiling, target: Target) -> TeamConfig | None:
    """Half as many blocks for large teams: over rows if they fit the chip, and over columns if not."""
    stage, space, first = tiling.stage, tiling.space, tiling.runs[0]
    team = space.estimate(tiling.team, target.sms)
    overflows = (tiling.pinned and team >= LARGE_TEAM) or team > 1.5 * target.sms
    if first is tiling.main:
        teams, tiles = _teams_and_tiles(tiling, target)
        merges_often = team >= 2 * LARGE_TEAM and tiles > teams and target.trusts_l2
        in_ring = tiling.prefetched and not tiling.pinned and tiling.blocks_per_sm == 2
        return TeamConfig(threads=2 * tiling.threads, per_sm=1) if merges_often and in_ring else None
    if not (overflows and tiling.prefetched):
        return None
    (narrow, wide), line = COLUMN_LINES, first.width * min(map(stage.item_bytes, tiling.prefetched))
    wide_group = space.typical(tiling.main.dims) * wide * len(tiling.prefetched)
    widens = line == narrow and wide_group <= 3 * target.sms * target.shared_bytes
    return TeamConfig(threads=512, per_sm=1, line=wide if widens else line)


def _wants_a_whole_sm(stage: Stage, target: Target) -> bool:
    group_bytes = stage.space.typical(stage.reduced_dims) * sum(map(stage.item_bytes, stage.streamed_reads))
    enough = stage.space.typical(stage.domain - stage.reduced_dims) >= target.sms
    return enough and target.shared_per_block(2) < group_bytes <= min(SOLO_BYTES, target.shared_per_block(1))


def _share(tiling: Tiling, target: Target, config: TeamConfig) -> Tiling:
    """Decides what is prefetched, and how many blocks share a reduction group."""
    stage, space, main, first = tiling.stage, tiling.space, tiling.main, tiling.runs[0]
    rows, nest = frozenset(main.dims), Nest(tiling)
    streamed = [load for load in stage.loads_over(rows) if stage.is_streamed(load)]
    step_bytes = tiling.threads * max(4, sum(map(nest.slot_bytes, stage.streamed_reads)))
    twice = read_twice(stage) if rows else set()
    prefetched = tuple(load for load in streamed if load in twice and nest.can_prefetch(load))
    prefetched_bytes = tiling.threads * sum(map(nest.slot_bytes, prefetched))
    room = target.shared_per_block(tiling.blocks_per_sm) - tiling.scratch_limit
    typical_steps = -(-space.typical(rows) // main.width)
    depth = max(0, min(room // prefetched_bytes, typical_steps)) if prefetched else 0
    tiling = replace(tiling, prefetched=prefetched if depth else (), depth=depth, streaming=depth > 0)
    spare = room - depth * prefetched_bytes if depth else 0

    groups, chunks = tiling.count(Spread.PERSISTENT), tiling.chunks(main)
    typical_groups = prod(
        -(-space.typical(run.dims) // run.width) for run in tiling.spread(Spread.PERSISTENT)
    )
    plenty = typical_groups >= target.sms * tiling.blocks_per_sm and not space.deterministic
    bounded = space.limit(dim for dim in rows if not dim.startswith("$")) is not None
    group_bytes, has_columns = typical_steps * step_bytes, first is not main
    small = bounded and group_bytes <= solo_bytes(typical_groups, target)
    resident = times(SMS, tiling.blocks_per_sm)
    # A block starts once memory has had the time to fill those before it.
    percent = 100 if config.stagger is None else config.stagger
    stagger = depth * prefetched_bytes * percent * 10 // target.profile.dram_bytes_per_us
    if chosen(config.solo, small or (plenty and (not depth or typical_steps <= depth))):
        stays = chosen(config.stay, depth and (has_columns or group_bytes < SOLO_BYTES // 4))
        pinned = bool(depth and chosen(config.pinned, typical_steps > depth))
        workers = least(groups, resident) if stays else groups
        alone = tiling.blocks_per_sm == 1 and not stays
        tiling = replace(tiling, workers=workers, pinned=pinned, stagger=stagger // 2 if alone else 0)
        if stays:
            return replace(tiling, spare_shared=spare)
        return tiling if config.per_sm else _with_one_more_block(tiling, target, depth * prefetched_bytes)

    # Memory idles during a grid-wide reduction, unless other teams are out of step. Where they cannot be,
    # it is cheaper to have half as many, and to read half of each group again from L2.
    on_chip = target.sms * tiling.blocks_per_sm * room
    overflows = group_bytes * typical_groups > 2 * on_chip if has_columns else group_bytes > on_chip // 2
    # A ring also overlaps the second read with arithmetic, which counts for more if there is much of it.
    pinned = overflows and not (has_columns and stage.has_costly_functions)
    tiling = replace(tiling, pinned=bool(depth and chosen(config.pinned, pinned)))
    fill = config.fill or (200 if has_columns or overflows else 100)

    # Reduction groups in flight: as many as that allows, evened out over the rounds.
    capacity = depth * fill if depth else 100 * SOLO_BYTES // step_bytes + 100
    needed = least(ceil_div(times(chunks, 100), capacity), resident)
    team: IntExpr = needed
    teams = least(floor_div(resident, needed) if depth or space.deterministic else resident, groups)
    if not space.deterministic:
        teams = ceil_div(groups, ceil_div(groups, teams))
        team = least(floor_div(resident, teams), chunks)
    team = ceil_div(chunks, ceil_div(chunks, least(team, MAX_TEAM)))  # no block is left without work
    stagger = 0 if 1 in (team, teams) else stagger
    return replace(tiling, team=team, workers=teams, stagger=stagger, spare_shared=spare)


def _with_one_more_block(tiling: Tiling, target: Target, prefetched_bytes: int) -> Tiling:
    """Caps the registers, where only they could keep one more block off each SM."""
    fuller = replace(tiling, blocks_per_sm=tiling.blocks_per_sm + 1)
    fits = (
        0 < prefetched_bytes <= target.shared_per_block(fuller.blocks_per_sm) - 1024  # for merges
        and fuller.blocks_per_sm * tiling.threads <= target.limits.threads
        and registers_needed(Nest(fuller)).total <= fuller.allowed_registers <= FEW_REGISTERS
    )
    return fuller if fits else tiling


def _candidates(tiling: Tiling) -> list[TeamConfig]:
    return [
        *(_for_columns() if tiling.has_columns else _for_rows()),
        TeamConfig(stagger=0),
        TeamConfig(evicts=0),
    ]


def _for_rows() -> Iterator[TeamConfig]:
    for threads, per_sm in (256, 4), (512, 1), (512, 2), (1024, 1):
        for packs, fill in product((2, 4), (100, 200)):
            yield TeamConfig(threads, packs, per_sm=per_sm, fill=fill)
        for stay in 0, 1:
            yield TeamConfig(threads, 2, per_sm=per_sm, solo=1, stay=stay)


def _for_columns() -> Iterator[TeamConfig]:
    for threads, per_sm, vector_width, packs in (256, 2, None, None), (512, 1, None, None), (512, 2, 4, 4):
        for line, fill, pinned in product((128, 256, 512, 1024), (100, 200), (0, 1)):
            yield TeamConfig(threads, packs, vector_width, line, per_sm, fill, pinned)


FAMILY = Family("Team", TeamConfig, _applies, _tilings, _candidates)
