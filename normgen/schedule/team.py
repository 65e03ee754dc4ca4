"""The team family: blocks share a slab of any size, holding what fits in shared memory.

It takes any stage whose reductions are all over the same dims, so it is also the general fallback.
"""

from dataclasses import replace
from itertools import takewhile
from math import gcd, lcm, prod

from normgen.ir.nodes import Node
from normgen.schedule.formula import SMS, Formula, ceil_div, floor_div, least, times
from normgen.schedule.stage import Stage, domain_of
from normgen.schedule.target import Target
from normgen.schedule.tiling import (
    MAX_TEAM,
    Knobs,
    Run,
    Spread,
    Tiling,
    can_hold,
    full_lanes,
    lanes_along,
    power_of_two_above,
    slot_bytes,
)

_SHORT_PIECE_BYTES = 256  # a contiguous piece of a slab below this is read together with its neighbours
_SECTOR = 32
# Up to here one block gets through a slab in about the time that a team needs to meet.
_SOLO_BYTES = 160 * 1024


def tile_team(stage: Stage, target: Target, knobs: Knobs) -> Tiling | None:
    if len({reduce.over for reduce in stage.inner}) > 1:
        return None
    threads = min(knobs.get("threads", 512 if _writes_back(stage) else 256), target.threads)
    runs = _runs(stage, target, threads, knobs)
    if runs is None:
        return None
    (main,) = (run for run in runs if run.spread is Spread.STEPS)
    if "threads" not in knobs and threads > 256:
        # Columns with statistics of their own need more registers than 1024 threads can have.
        if runs[0] is not main:
            return tile_team(stage, target, {**knobs, "threads": 256})
        if _wants_a_whole_sm(stage, target):
            return tile_team(stage, target, {"per_sm": 1, **knobs, "threads": 1024})
    per_sm = min(knobs.get("per_sm", 2), target.threads // threads)
    tiling = Tiling(stage, "team", runs, main, per_sm)
    if tiling.scratch_limit > target.shared_per_block(per_sm):
        return tile_team(stage, target, {**knobs, "threads": threads // 2})
    return _share(tiling, target, knobs)


def _wants_a_whole_sm(stage: Stage, target: Target) -> bool:
    slab_bytes = stage.space.typical(stage.slab) * sum(map(stage.item_bytes, stage.streamed_reads))
    enough = stage.space.typical(stage.domain - stage.slab) >= target.sms
    return enough and target.shared_per_block(2) < slab_bytes <= min(_SOLO_BYTES, target.shared_per_block(1))


def _solo_bytes(slabs: int, target: Target) -> int:
    return _SOLO_BYTES if slabs >= target.sms // 2 else _SOLO_BYTES // 3


def _writes_back(stage: Stage) -> bool:
    return any(write.domain == stage.domain for write in stage.writes)


def _read_twice(stage: Stage) -> set[Node]:
    later = (sink for sink in stage.sinks if stage.phase(sink) and domain_of(sink) & stage.slab)
    return stage.read_by(stage.inner).intersection(stage.read_by(later), stage.streamed_reads)


def _packs(stage: Stage, has_columns: bool) -> int:
    streams = max(1, len(stage.read_by(stage.inner).intersection(stage.streamed_reads)))
    if not _writes_back(stage):  # nothing is held, and only loads in flight keep memory busy
        return max(2, min(8, 16 // streams))
    return max(2, 4 // streams) if has_columns else 2


def _runs(stage: Stage, target: Target, threads: int, knobs: Knobs) -> tuple[Run, ...] | None:
    space, order, slab = stage.space, stage.order, stage.slab
    columns = _columns(stage, target, threads, knobs)
    outer = slab.difference(columns.dims if columns else ())
    rows = tuple(dim for dim in order if dim in outer and stage.crossed_by_every_side((dim,)))
    # Slab dims that a side reduction keeps (a group's channels): each thread must stay at one place.
    bands = [
        Run(dims, Spread.WHOLE, space.limit(dims) or threads + 1) for dims in stage.alike(outer - set(rows))
    ]
    leads = columns is None and rows[:1] == order[:1]
    spare = threads // prod(run.threads for run in [*bands, *filter(None, [columns])])
    if spare < (4 if bands else 1) or (bands and not (columns or leads)):
        return None
    lanes = lanes_along(stage, rows) if leads else 1
    if columns is None:
        spare = 1 << spare.bit_length() - 1
    vectors = -(-space.typical(rows) // lanes)
    row_threads = min(spare, power_of_two_above(vectors))
    packs = knobs.get("packs", max(1, min(_packs(stage, bool(columns)), -(-vectors // row_threads))))
    main = Run(rows, Spread.STEPS, row_threads, packs, lanes)
    kept = stage.alike(stage.domain - slab - set(columns.dims if columns else ()))
    return (*filter(None, [columns]), main, *bands, *(Run(dims, Spread.WALK) for dims in kept))


def _columns(stage: Stage, target: Target, threads: int, knobs: Knobs) -> Run | None:
    """Where statistics lie side by side in memory, the run that keeps each thread on its own."""
    space, order = stage.space, stage.order
    piece = tuple(takewhile(stage.slab.__contains__, order))
    if len(piece) == len(order):
        return None
    item = 16 // full_lanes(stage)
    segment = space.size(piece)
    dims = order[: len(piece) + 1] if piece else stage.alike(stage.domain - stage.slab)[0]
    if not isinstance(segment, int) or len(piece) > 1 or (piece and stage.slab == set(piece)):
        return None
    if segment * item >= _SHORT_PIECE_BYTES and segment % full_lanes(stage) == 0:
        return None
    # Within a run, a reduction can cross everything, nothing, or each segment.
    if piece and any(dims[1] in reduce.over and dims[0] not in reduce.over for reduce in stage.side):
        return None
    # Segments are merged once for the whole block, so a sum over them must cross all of the slab.
    if piece and any(dims[0] in r.over and dims[1] not in r.over and stage.slab - r.over for r in stage.side):
        return None
    lanes = min(lanes_along(stage, dims), knobs.get("lanes", 8))
    unit = lcm(segment, lanes) // lanes
    if unit > threads:
        return None
    vectors = -(-space.typical(dims) // lanes)
    others = space.typical(stage.domain - stage.slab - set(dims))
    rows = space.typical(stage.slab - set(piece))

    def widen(line_bytes: int) -> int:
        units = min(max(1, -(-line_bytes // (unit * lanes * item))), threads // unit, -(-vectors // unit))
        whole = vectors // unit  # a count that divides it leaves no ragged last tile
        return unit * next(
            (n for n in range(units, 2 * units) if gcd(n, whole) == n and n * unit <= threads), units
        )

    if "line" in knobs:
        return Run(dims, Spread.WALK, widen(knobs["line"]), lanes=lanes)
    row_threads = power_of_two_above(-(-rows // _packs(stage, True)))
    # Narrow tiles let more of a slab stay on chip. Wide ones suit memory, and cost a longer exchange.
    twice = len(_read_twice(stage))
    little_stays = rows * 128 * min(twice, 2) > 3 * target.sms * target.shared_bytes
    little_stays |= 0 < twice < len(stage.streamed_reads)
    usual = (256 if segment > 1 or little_stays else 128) * (2 if 128 % (unit * lanes * item) else 1)
    line_bytes = max(usual, threads // row_threads * lanes * item)
    # Small problems: narrower tiles give more SMs a slab of their own, and no team has to meet.
    solo_bytes = _solo_bytes(others * -(-vectors // widen(_SECTOR)), target)
    narrowest = _SECTOR if rows * widen(_SECTOR) * lanes * item <= solo_bytes else usual
    while line_bytes > narrowest and others * -(-vectors // widen(line_bytes)) < target.sms // 2:
        line_bytes //= 2
    across = widen(line_bytes)
    return Run(dims, Spread.WALK, across, lanes=lanes)


def _share(tiling: Tiling, target: Target, knobs: Knobs) -> Tiling:
    """Decides what is held, and how many blocks share a slab."""
    stage, space, main, first = tiling.stage, tiling.space, tiling.main, tiling.runs[0]
    rows = frozenset(main.dims)
    streamed = [load for load in stage.loads_over(rows) if load.axes == stage.domain]
    step_bytes = tiling.threads * max(4, sum(slot_bytes(stage, load, first, main) for load in streamed))
    twice = _read_twice(stage) if rows else set()
    held = tuple(load for load in streamed if load in twice and can_hold(stage, load, first))
    held_bytes = tiling.threads * sum(slot_bytes(stage, load, first, main) for load in held)
    room = target.shared_per_block(tiling.blocks_per_sm) - tiling.scratch_limit
    typical_steps = -(-space.typical(rows) // main.width)
    depth = max(0, min(room // held_bytes, typical_steps)) if held else 0
    tiling = replace(tiling, held=held if depth else (), depth=depth, streaming=depth > 0)

    slabs, chunks = tiling.count(Spread.WALK), tiling.chunks(main)
    typical_slabs = prod(-(-space.typical(run.dims) // run.width) for run in tiling.spread(Spread.WALK))
    plenty = typical_slabs >= target.sms * tiling.blocks_per_sm and not space.deterministic
    bounded = space.limit(dim for dim in rows if not dim.startswith("$")) is not None
    slab_bytes, has_columns = typical_steps * step_bytes, first is not main
    small = bounded and slab_bytes <= _solo_bytes(typical_slabs, target)
    resident = times(SMS, tiling.blocks_per_sm)
    if knobs.get("solo", small or (plenty and (not depth or typical_steps <= depth))):
        stays = knobs.get("stay", depth and (has_columns or slab_bytes < _SOLO_BYTES // 4))
        pinned = bool(depth and knobs.get("pinned", typical_steps > depth))
        return replace(tiling, walkers=least(slabs, resident) if stays else slabs, pinned=pinned)

    # Memory idles while a team meets, unless other teams are out of step with it. Where they cannot be,
    # it is cheaper to meet half as often, and to read half of each slab again from L2.
    on_chip = target.sms * tiling.blocks_per_sm * room
    overflows = slab_bytes * typical_slabs > 2 * on_chip if has_columns else slab_bytes > on_chip // 2
    # A ring also overlaps the second read with arithmetic, which counts for more if there is much of it.
    pinned = overflows and not (has_columns and stage.has_costly_functions)
    tiling = replace(tiling, pinned=bool(depth and knobs.get("pinned", pinned)))
    fill = knobs.get("fill", 200 if has_columns or overflows else 100)

    # Slabs in flight: as many as that allows, evened out over the rounds.
    capacity = depth * fill if depth else 100 * _SOLO_BYTES // step_bytes + 100
    needed = least(ceil_div(times(chunks, 100), capacity), resident)
    team: Formula = needed
    teams = least(floor_div(resident, needed) if depth or space.deterministic else resident, slabs)
    if not space.deterministic:
        teams = ceil_div(slabs, ceil_div(slabs, teams))
        team = least(floor_div(resident, teams), chunks)
    team = ceil_div(chunks, ceil_div(chunks, least(team, MAX_TEAM)))  # no block is left without work
    return replace(tiling, team=team, walkers=teams)
