"""Lays a block of the team family over its group: rows, and columns where statistics lie side by side."""

from dataclasses import dataclass
from itertools import takewhile
from math import gcd, lcm, prod

from normgen.schedule.families.config import Config
from normgen.schedule.families.vectors import more_when_short, suits_ragged, vector_width_along
from normgen.schedule.loop_ir.stage import Read, Stage, domain_of
from normgen.schedule.loop_ir.tiling import MOST_PACKS, SECTOR, Run, Spread, power_of_two_above
from normgen.schedule.target import Target

SOLO_BYTES = 160 * 1024  # one block gets through this much in about the time of a grid-wide reduction
SHORT_PIECE_BYTES = 256  # a contiguous piece of a group below this is read together with its neighbours
COLUMN_LINES = (128, 256)  # bytes; narrow tiles let more of a group stay on chip, and wide ones suit memory


@dataclass(frozen=True)
class LayoutConfig(Config):
    threads: int | None = None
    packs: int | None = None
    vector_width: int | None = None
    line: int | None = None  # bytes of the columns in a tile


def solo_bytes(groups: int, target: Target) -> int:
    return SOLO_BYTES if groups >= target.sms // 2 else SOLO_BYTES // 3


def writes_back(stage: Stage) -> bool:
    return any(write.domain >= stage.domain for write in stage.writes)


def read_twice(stage: Stage) -> set[Read]:
    later = (sink for sink in stage.sinks if stage.phase(sink) and domain_of(sink) & stage.reduced_dims)
    return stage.read_by(stage.block_reductions).intersection(stage.read_by(later), stage.streamed_reads)


def _packs(stage: Stage, has_columns: bool, vector_width: int) -> int:
    reads = stage.read_by(stage.block_reductions).intersection(stage.streamed_reads)
    copies = max((stage.copies(read.axes) for read in reads), default=1)
    if not writes_back(stage):  # nothing is prefetched, and only loads in flight keep memory busy
        packs = max(2, min(8, 16 // max(1, len(reads))))
    else:
        packs = max(2, 4 // max(1, len(reads))) if has_columns else 2
    return max(1, min(packs * more_when_short(stage, vector_width), MOST_PACKS) // copies)


def runs_of(stage: Stage, target: Target, threads: int, config: LayoutConfig) -> tuple[Run, ...] | None:
    space, order, reduced_dims = stage.space, stage.order, stage.reduced_dims
    columns = _columns(stage, target, threads, config)
    outer = reduced_dims.difference(columns.dims if columns else ())
    rows = tuple(dim for dim in order if dim in outer and stage.crossed_by_every_partial((dim,)))
    # Reduced dims that a partial reduction keeps (a group's channels): each thread must stay at one place.
    bands = [
        Run(dims, Spread.WHOLE, space.limit(dims) or threads + 1)
        for dims in stage.dim_classes(outer - set(rows))
    ]
    leads = columns is None and rows[:1] == order[:1]
    spare = threads // prod(run.threads for run in [*bands, *filter(None, [columns])])
    if spare < (4 if bands else 1) or (bands and not (columns or leads)):
        return None
    vector_width = (
        stage.max_vector_width
        if leads and suits_ragged(stage, rows)
        else vector_width_along(stage, rows)
        if leads
        else 1
    )
    if columns is None:
        spare = 1 << spare.bit_length() - 1
    vectors = -(-space.typical(rows) // vector_width)
    row_threads = min(spare, power_of_two_above(vectors))
    each, most = (
        max(1, -(-vectors // row_threads)),
        _packs(stage, bool(columns), columns.vector_width if columns else vector_width),
    )
    packs = config.packs or -(-each // -(-each // most))  # the last step is nearly as full as the others
    main = Run(rows, Spread.STEPS, row_threads, packs, vector_width)
    kept = stage.dim_classes(stage.domain - reduced_dims - set(columns.dims if columns else ()))
    return (*filter(None, [columns]), main, *bands, *(Run(dims, Spread.PERSISTENT) for dims in kept))


def _columns(stage: Stage, target: Target, threads: int, config: LayoutConfig) -> Run | None:
    """Where statistics lie side by side in memory, the run that keeps each thread on its own."""
    space, order = stage.space, stage.order
    piece = tuple(takewhile(stage.reduced_dims.__contains__, order))
    if len(piece) == len(order):
        return None
    item = 16 // stage.max_vector_width
    segment = space.size(piece)
    dims = order[: len(piece) + 1] if piece else stage.dim_classes(stage.domain - stage.reduced_dims)[0]
    if not isinstance(segment, int) or len(piece) > 1 or (piece and stage.reduced_dims == set(piece)):
        return None
    if segment * item >= SHORT_PIECE_BYTES and segment % stage.max_vector_width == 0:
        return None
    # Segments are merged as arrays over the columns alone.
    if piece and any(
        reduce.axes & stage.serial for reduce in (*stage.block_reductions, *stage.partial_reductions)
    ):
        return None
    # Within a run, a reduction can cross everything, nothing, or each segment.
    if piece and any(
        dims[1] in reduce.over and dims[0] not in reduce.over for reduce in stage.partial_reductions
    ):
        return None
    # Segments are merged once for the whole block, so a sum over them must cross all of the reduction group.
    if piece and any(
        dims[0] in r.over and dims[1] not in r.over and stage.reduced_dims - r.over
        for r in stage.partial_reductions
    ):
        return None
    vector_width = min(vector_width_along(stage, dims), config.vector_width or stage.max_vector_width)
    unit = lcm(segment, vector_width) // vector_width
    if unit > threads:
        return None
    vectors = -(-space.typical(dims) // vector_width)
    others = space.typical(stage.domain - stage.reduced_dims - set(dims))
    rows = space.typical(stage.reduced_dims - set(piece))

    def widen(line_bytes: int) -> int:
        units = min(
            max(1, -(-line_bytes // (unit * vector_width * item))), threads // unit, -(-vectors // unit)
        )
        whole = vectors // unit  # a count that divides it leaves no ragged last tile
        return unit * next(
            (n for n in range(units, 2 * units) if gcd(n, whole) == n and n * unit <= threads), units
        )

    if config.line:
        return Run(dims, Spread.PERSISTENT, widen(config.line), vector_width=vector_width)
    if (
        not (piece or stage.finishes_partials)
        and vectors * vector_width * item % SECTOR
        and vectors <= threads // 2
    ):
        return Run(
            dims, Spread.PERSISTENT, vectors, vector_width=vector_width
        )  # narrower tiles would share their sectors
    row_threads = power_of_two_above(-(-rows // _packs(stage, True, stage.max_vector_width)))
    # Narrow tiles let more of a group stay on chip. Wide ones suit memory, and cost a longer exchange.
    twice = len(read_twice(stage))
    little_stays = rows * COLUMN_LINES[0] * min(twice, 2) > 3 * target.sms * target.shared_bytes
    little_stays |= 0 < twice < len(stage.streamed_reads)
    usual = COLUMN_LINES[segment > 1 or little_stays] * (
        2 if COLUMN_LINES[0] % (unit * vector_width * item) else 1
    )
    line_bytes = max(usual, threads // row_threads * vector_width * item)
    # Small problems: narrower tiles give more SMs a group of their own, and spare the grid-wide reduction.
    most_bytes = solo_bytes(others * -(-vectors // widen(SECTOR)), target)
    narrowest = SECTOR if rows * widen(SECTOR) * vector_width * item <= most_bytes else usual
    while line_bytes > narrowest and others * -(-vectors // widen(line_bytes)) < target.sms // 2:
        line_bytes //= 2
    across = widen(line_bytes)
    return Run(dims, Spread.PERSISTENT, across, vector_width=vector_width)
