"""The owners family: a few threads, a warp or a block own some columns of a sorted segment.

They go along its members in as many steps as it needs, which pass through shared memory as through a ring.
Most segments fit the ring, and so are read only once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import prod

from normgen.ir.nodes import Load
from normgen.schedule.families.config import Config
from normgen.schedule.families.family import Family
from normgen.schedule.families.vectors import vector_width_along
from normgen.schedule.loop_ir.nest import Nest
from normgen.schedule.loop_ir.registers import registers_needed
from normgen.schedule.loop_ir.space import MEMBER, STARTS
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import (
    CACHE_LINE,
    MAX_THREADS,
    REGISTERS_PER_SM,
    WARP,
    Run,
    Spread,
    Tiling,
    power_of_two_above,
    round_up,
)
from normgen.schedule.target import Target

USUAL_THREADS, MOST_THREADS = 128, 512  # of a block, unless one segment's columns need more
SHARE_BYTES = 128  # that a thread reads of an average segment
MOST_PAIRED_BYTES = 32  # that a thread reads of a member, up to which a step takes two
MOST_FILLING = 8  # threads along the members, where only narrow rows ask for more
SPARE_REGISTERS = 12


@dataclass(frozen=True)
class OwnersConfig(Config):
    """No other family has these names, since both branches of a plan are given the same knobs."""

    block: int | None = None  # threads
    piece: int | None = None  # bytes of a row that the threads of one owner take
    down: int | None = None  # threads along the members
    members: int | None = None  # that a thread takes in one step
    held: int | None = None  # steps that the ring holds


def _applies(stage: Stage) -> bool:
    space = stage.space
    if MEMBER not in stage.domain or stage.rolled or stage.is_overflow_fixup:
        return False
    segment = space.segment_dim
    buffers = (space.buffers[access.tensor] for access in (*stage.reads, *stage.writes))
    return (
        space.buffers[STARTS].dims <= stage.domain - stage.reduced_dims
        and not any(write.in_runs for write in stage.writes)
        and all(r.over >= {segment, MEMBER} for r in stage.partial_reductions)
        and all((MEMBER, segment) in pairwise(each.strides) for each in buffers if MEMBER in each.dims)
    )


def _tilings(stage: Stage, target: Target, config: OwnersConfig) -> Iterator[Tiling]:
    if not (runs := _runs(stage, target, config)):
        return
    (main,) = (run for run in runs if run.spread is Spread.STEPS)
    tiling = Tiling(stage, FAMILY.name, runs, main, 1, streaming=True)
    if tiling.scratch_limit > target.shared_per_block(1):
        return
    tiling = _holding(tiling, target, config)
    registers = round_up(registers_needed(Nest(tiling)).total + SPARE_REGISTERS, 8)
    by_threads = min(target.limits.threads, REGISTERS_PER_SM // registers) // tiling.threads
    by_memory = target.shared_bytes // (tiling.depth * _step_bytes(tiling, tiling.prefetched) + 1024)
    yield replace(tiling, blocks_per_sm=max(1, min(by_threads, by_memory, target.limits.blocks)))


def _runs(stage: Stage, target: Target, config: OwnersConfig) -> tuple[Run, ...] | None:
    space, segment = stage.space, stage.space.segment_dim
    batch = space.buffers[STARTS].dims - {segment}
    classes = stage.dim_classes(stage.domain - {MEMBER, segment} - batch)
    inner = [dims for dims in classes if stage.order.index(dims[0]) < stage.order.index(MEMBER)]
    width = vector_width_along(stage, inner[0] if inner else ())
    item = max(map(stage.element_bytes, stage.streams), default=space.real.size)
    pack_bytes = width * max(item, sum(map(stage.item_bytes, stage.streamed_reads)))
    packs = config.members or (2 if pack_bytes <= MOST_PAIRED_BYTES else 1)

    runs: dict[tuple[str, ...], Run] = {}
    for dims in classes:
        own = width if [dims] == inner[:1] else 1
        if stage.reduced_dims.isdisjoint(dims):
            runs[dims] = Run(dims, Spread.GRID, vector_width=own)
        elif limit := space.limit(dims):
            runs[dims] = Run(dims, Spread.WHOLE, power_of_two_above(-(-limit // own)), vector_width=own)
        else:
            return None

    def across() -> int:
        return prod(run.threads for run in runs.values())

    def widen(threads: int) -> None:
        for dims in (dims for dims in inner if runs[dims].spread is Spread.GRID):
            run = runs[dims]
            room = max(1, threads // (across() // run.threads))
            vectors = -(-space.typical(dims) // run.vector_width)
            runs[dims] = replace(run, threads=min(power_of_two_above(min(vectors, room)), MAX_THREADS))

    widen((config.piece or CACHE_LINE) // (width * item))
    most = min(MAX_THREADS, target.limits.threads)
    if across() > most:
        return None
    rows = space.typical([MEMBER])
    filling = min(CACHE_LINE // (across() * width * item), rows // 4, MOST_FILLING)
    wanted = config.down or max(rows * pack_bytes // SHARE_BYTES, filling)
    down = min(power_of_two_above(wanted), max(1, (most if config.down else MOST_THREADS) // across()))
    if not config.piece and across() * down < USUAL_THREADS:
        widen(USUAL_THREADS // down)
    owner = across() * down
    threads = min(power_of_two_above(config.block or USUAL_THREADS), most)
    # Owners that take different numbers of steps cannot meet at a barrier within them.
    has_barriers = owner > WARP and any(MEMBER in reduce.axes for reduce in stage.block_reductions)
    return (
        *(runs[dims] for dims in inner),
        Run((MEMBER,), Spread.STEPS, down, packs),
        *(run for dims, run in runs.items() if dims not in inner),
        Run((segment,), Spread.GRID, 1 if has_barriers else max(1, threads // owner)),
        *(Run((dim,), Spread.GRID) for dim in batch),
    )


def _step_bytes(tiling: Tiling, loads: tuple[Load, ...]) -> int:
    return tiling.threads * sum(map(Nest(tiling).slot_bytes, loads))


def _holding(tiling: Tiling, target: Target, config: OwnersConfig) -> Tiling:
    """With room for somewhat more than an average segment."""
    stage, nest = tiling.stage, Nest(tiling)
    streamed = filter(stage.is_streamed, stage.loads_over(frozenset({MEMBER})))
    loads = tuple(filter(nest.can_prefetch, streamed))
    if not loads:
        return tiling
    usual = -(-stage.space.typical([MEMBER]) * 3 // (2 * tiling.main.width))
    room = target.shared_per_block(1) - tiling.scratch_limit
    depth = min(usual if config.held is None else config.held, room // _step_bytes(tiling, loads))
    return replace(tiling, prefetched=loads, depth=depth) if depth > 0 else tiling


def _candidates(tiling: Tiling) -> list[OwnersConfig]:
    downs = {max(1, tiling.main.threads // 2), tiling.main.threads, 2 * tiling.main.threads}
    settings = product((CACHE_LINE, 2 * CACHE_LINE), sorted(downs), (2, 4), (None, 0))
    return [OwnersConfig(None, piece, down, members, held=held) for piece, down, members, held in settings]


FAMILY = Family("Owners", OwnersConfig, _applies, _tilings, _candidates, takes_members=True)
