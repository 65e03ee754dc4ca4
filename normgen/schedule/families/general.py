"""The general family: stages in which no thread waits for another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product, takewhile
from math import lcm

from normgen.ir.nodes import NO_AXES, Axes
from normgen.schedule.families.config import Config, chosen
from normgen.schedule.families.family import Family
from normgen.schedule.families.occupancy import is_costly
from normgen.schedule.families.vectors import (
    GENERAL_THREADS,
    more_when_short,
    squares,
    suits_ragged,
    threads_across,
    vector_width_along,
    with_fitting_vectors,
)
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.in_place import short_rows
from normgen.schedule.loop_ir.nest import Nest
from normgen.schedule.loop_ir.registers import registers_needed
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import REGISTERS_PER_SM, WARP, Run, Spread, Tiling, power_of_two_above
from normgen.schedule.target import Target

FIXUP_THREADS = 8  # for a row that few calls touch
GENERAL_PACKS = 4
PLANES = 16  # for a thread, which share the cost of finding their sources
COSTLY_REGISTERS = 64
SLICE_BYTES = 512  # of a gathered row; shorter pieces at random places would slow memory down
BUCKET_SLICE_BYTES = 1024  # longer, since a thread first waits for its bucket


@dataclass(frozen=True)
class GeneralConfig(Config):
    threads: int | None = None
    packs: int | None = None
    line: int | None = None  # bytes of a gathered row in a slice
    sliced: int | None = None  # see `Tiling.sliced`
    registers: int | None = None  # of a thread
    vector_width: int | None = None


def _tilings(stage: Stage, target: Target, config: GeneralConfig) -> Iterator[Tiling]:
    for tiling in _layouts(with_fitting_vectors(stage, config.vector_width), target, config):
        yield _capped(tiling, target, config)


def _capped(tiling: Tiling, target: Target, config: GeneralConfig) -> Tiling:
    """Left alone, the compiler spreads costly functions over so many registers that few warps fit an SM."""
    is_large = tiling.space.estimate(tiling.blocks, target.sms) > target.sms
    wants_cap = is_large and is_costly(tiling.stage)
    if not (config.registers or (wants_cap and registers_needed(Nest(tiling)).total <= COSTLY_REGISTERS)):
        return tiling
    threads = min(REGISTERS_PER_SM // (config.registers or COSTLY_REGISTERS), target.limits.threads)
    return replace(tiling, blocks_per_sm=max(1, min(threads // tiling.threads, target.limits.blocks)))


def _layouts(stage: Stage, target: Target, config: GeneralConfig) -> Iterator[Tiling]:
    order, vector_width = stage.order, vector_width_along(stage, stage.order)
    if stage.is_overflow_fixup:
        yield _overflow_fixup(stage)
        return
    if by_rows := _gathered_rows(stage, target, config):
        yield by_rows
        if config.sliced is None and _waits_for_buckets(stage) and _outgrows_l2(stage, target):
            slices = replace(config, sliced=1, line=config.line or BUCKET_SLICE_BYTES)
            yield from filter(None, [_gathered_rows(stage, target, slices)])
    yield _flat(stage, target, config, vector_width)
    if vector_width > 1 and order[0] in _placing(stage):  # neighbouring threads then gather near each other
        yield _flat(stage, target, config, 1)
    if suits_ragged(stage, order):
        yield _flat(stage, target, config, stage.max_vector_width, ragged=True)
    if len(order) > 1 and suits_ragged(stage, order[:1]):
        yield _in_rows(stage, target, config, order[:1], stage.max_vector_width, ragged=True)
    shares = any(read.axes and not stage.is_streamed(read) for read in stage.reads)
    shares |= vector_width == 1 and not _placing(stage).isdisjoint(order[:1])  # each element's position
    if shares and _rows_in_flight(stage, target, config, vector_width) > 1:
        for split in range(1, len(order)):
            yield _on_columns(stage, target, config, order[:split])
            if _waits_for_buckets(stage) and order[0] in _placing(stage):
                yield _on_planes(stage, config, order[:split])
            yield _in_rows(stage, target, config, order[:split], vector_width_along(stage, order[:split]))
    yield from _crosswise(stage, config)


def _overflow_fixup(stage: Stage) -> Tiling:
    """A few threads for each row, which leave unless it goes somewhere."""
    placing = stage.writes[0].positions[0].axes
    columns, rows = (
        tuple(dim for dim in stage.order if (dim in placing) == wanted) for wanted in (False, True)
    )
    vector_width = vector_width_along(stage, columns)
    threads = min(
        FIXUP_THREADS, power_of_two_above(stage.space.typical(columns) // vector_width // GENERAL_PACKS)
    )
    threads = 1 if stage.order[0] in rows else threads  # neighbours then take neighbouring rows
    main = Run(columns, Spread.STEPS, threads, 2, vector_width)
    return Tiling(stage, FAMILY.name, (main, Run(rows, Spread.GRID, GENERAL_THREADS // threads)), main, 1)


def _placing(stage: Stage) -> Axes:
    """The dims along which some computed position changes."""
    accesses: list[Lookup | Write] = [*(r for r in stage.reads if isinstance(r, Lookup)), *stage.writes]
    return NO_AXES.union(*(position.axes for access in accesses for position in access.positions))


def _adds_up(stage: Stage) -> bool:
    return any(write.combine == "add" for write in stage.writes)


def _waits_for_buckets(stage: Stage) -> bool:
    """More warps then hide more of the wait than more vectors for each do."""
    return any(filled.at_random for dim, filled in stage.space.filled.items() if dim in stage.rolled)


def _outgrows_l2(stage: Stage, target: Target) -> bool:
    buffers = {stage.space.buffers[read.tensor] for read in stage.streamed_reads}
    read = sum(stage.space.typical(b.dims) * b.dtype.size for b in buffers if not b.rarely_touched)
    return read > target.profile.l2_kept_bytes


def _packs(stage: Stage, target: Target, threads: int, vector_width: int) -> int:
    """Several vectors in flight per thread, as long as every SM still gets blocks and registers last."""
    vectors = stage.space.typical(stage.order) // vector_width
    wide = [stage.copies(read.axes) for read in stage.reads if stage.order and stage.order[0] in read.axes]
    if _adds_up(stage) and not stage.serial:  # a thread sums those that go to one place
        return max(1, min(2 * GENERAL_PACKS // len(stage.writes), vectors // (threads * target.sms)))
    copies = max(1, sum(wide), stage.copies(stage.serial) * 2 if stage.serial else 0)
    in_flight = 2 * GENERAL_PACKS * more_when_short(stage, vector_width) // copies
    return max(1, min(GENERAL_PACKS, in_flight, vectors // (threads * target.sms * 4)))


def _threads(stage: Stage, target: Target, config: GeneralConfig, vector_width: int) -> int:
    """Threads that each have much to do spread over more SMs in smaller blocks."""
    vectors = stage.space.typical(stage.order) // vector_width
    spread_out = max(WARP, power_of_two_above(vectors // (4 * target.sms)))
    return config.threads or (min(GENERAL_THREADS // 2, spread_out) if stage.serial else GENERAL_THREADS)


def _flat(
    stage: Stage, target: Target, config: GeneralConfig, vector_width: int, ragged: bool = False
) -> Tiling:
    threads = _threads(stage, target, config, vector_width)
    # A block that has the rows of its gathers whole can work in place.
    row = lcm(vector_width, *map(stage.space.typical, short_rows(stage).values())) // vector_width
    threads = threads // row * row or (row if row <= GENERAL_THREADS else threads)
    packs = config.packs or (1 if _waits_for_buckets(stage) else _packs(stage, target, threads, vector_width))
    run = Run(stage.order, Spread.GRID, threads, packs, vector_width)
    return Tiling(stage, FAMILY.name, (run,), run, blocks_per_sm=1, ragged=ragged)


def _rows_in_flight(stage: Stage, target: Target, config: GeneralConfig, vector_width: int) -> int:
    """As many vectors as a thread can have on their way, since it works out less for each."""
    copies = sum(stage.copies(read.axes) for read in stage.streamed_reads)
    enough = stage.space.typical(stage.order) // (
        vector_width * _threads(stage, target, config, vector_width) * target.sms * 4
    )
    shares_a_warp = _waits_for_buckets(stage) and stage.space.typical(stage.order[:1]) < WARP * vector_width
    most = 1 if shares_a_warp else 2 * GENERAL_PACKS // max(copies, 1)
    return config.packs or max(1, min(most, enough))


def _on_columns(stage: Stage, target: Target, config: GeneralConfig, columns: tuple[str, ...]) -> Tiling:
    """A thread stays on its columns, so it works out once what changes only with them."""
    space, vector_width, (rows, *rest) = (
        stage.space,
        vector_width_along(stage, columns),
        stage.order[len(columns) :],
    )
    threads, packs = (
        _threads(stage, target, config, vector_width),
        _rows_in_flight(stage, target, config, vector_width),
    )
    across, count = (
        threads_across(-(-space.typical(columns) // vector_width), threads),
        space.dims[rows].typical,
    )
    down = min(max(1, threads // across), power_of_two_above(-(-count // packs)))
    main = Run((rows,), Spread.GRID, down, min(packs, -(-count // down)))
    runs = [Run(columns, Spread.GRID, across, vector_width=vector_width), main]
    if rest:
        runs.append(Run(tuple(rest), Spread.GRID, max(1, threads // (across * down))))
    return Tiling(stage, FAMILY.name, tuple(runs), main, blocks_per_sm=1)


def _on_planes(stage: Stage, config: GeneralConfig, pixels: tuple[str, ...]) -> Tiling:
    """A thread reads one pixel's bucket for many planes."""
    planes, *rest = stage.order[len(pixels) :]
    main = Run((planes,), Spread.GRID, 1, min(config.packs or PLANES, stage.space.dims[planes].typical))
    runs = Run(pixels, Spread.GRID, config.threads or GENERAL_THREADS // 2), main
    return Tiling(stage, FAMILY.name, (*runs, *([Run(tuple(rest), Spread.GRID)] * bool(rest))), main, 1)


def _in_rows(
    stage: Stage,
    target: Target,
    config: GeneralConfig,
    columns: tuple[str, ...],
    vector_width: int,
    ragged: bool = False,
) -> Tiling:
    """A thread stays in one row, so it works out once what changes only with that."""
    threads, vectors = (
        _threads(stage, target, config, vector_width),
        -(-stage.space.typical(columns) // vector_width) + ragged,
    )
    packs = min(
        _rows_in_flight(stage, target, config, vector_width),
        max(GENERAL_PACKS, stage.max_vector_width // vector_width),
    )
    across = min(threads, power_of_two_above(-(-vectors // packs)))
    main = Run(columns, Spread.GRID, across, min(packs, -(-vectors // across)), vector_width)
    rows = Run(stage.order[len(columns) :], Spread.GRID, threads // across)
    return Tiling(stage, FAMILY.name, (main, rows), main, blocks_per_sm=1, ragged=ragged)


def _crosswise(stage: Stage, config: GeneralConfig) -> Iterator[Tiling]:
    threads = config.threads or GENERAL_THREADS // 2
    for first, main in squares(stage, threads):
        rest = tuple(dim for dim in stage.order if dim not in (*first.dims, *main.dims))
        others = [Run(rest, Spread.GRID, threads // (first.threads * main.threads))] if rest else []
        yield Tiling(stage, FAMILY.name, (first, main, *others), main, blocks_per_sm=1)


def _gathered_rows(stage: Stage, target: Target, config: GeneralConfig) -> Tiling | None:
    """A warp stays on one row, so it finds that row's place once."""
    placing = _placing(stage)
    columns = tuple(takewhile(lambda dim: dim not in placing, stage.order))
    vector_width, rows = vector_width_along(stage, columns), stage.order[len(columns) :]
    vectors = stage.space.typical(columns) // vector_width
    if not rows or vectors < WARP or _adds_up(stage):
        return None
    threads = _threads(stage, target, config, vector_width)
    others = Run(rows, Spread.GRID, threads // WARP)
    # A source row that is gathered twice is still in L2, if the grid goes through one slice at a time.
    sliced = chosen(
        config.sliced,
        sum(isinstance(read, Lookup) for read in stage.streamed_reads) == 1 and not stage.serial,
    )
    if sliced:
        most = (config.line or SLICE_BYTES) * stage.max_vector_width // (VECTOR_BYTES * vector_width * WARP)
    else:
        most = config.packs or _packs(stage, target, threads, vector_width)
    packs = min(range(1, max(most, 1) + 1), key=lambda count: (-vectors % (count * WARP), -count))
    main = Run(columns, Spread.GRID, WARP, packs, vector_width)
    return Tiling(stage, FAMILY.name, (main, others), main, blocks_per_sm=1, sliced=sliced)


def _candidates(tiling: Tiling) -> list[GeneralConfig]:
    shares = [GeneralConfig(threads, packs) for threads, packs in product((128, 256, 512), (1, 2, 4))]
    slices = [GeneralConfig(sliced=sliced, line=line) for sliced, line in product((0, 1), (512, 2048))]
    return shares + slices


FAMILY = Family(
    "General", GeneralConfig, lambda stage: stage.is_pointwise, _tilings, _candidates, is_fallback=True
)
