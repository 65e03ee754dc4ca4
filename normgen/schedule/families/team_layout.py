"""Lays a block of the team family over its slab: rows, and columns where statistics lie side by side."""

from dataclasses import dataclass
from itertools import takewhile
from math import gcd, lcm, prod

from normgen.schedule.families.config import Config
from normgen.schedule.families.vectors import lanes_along, more_when_short, suits_ragged
from normgen.schedule.loop_ir.stage import Read, Stage, domain_of
from normgen.schedule.loop_ir.tiling import MOST_PACKS, SECTOR, Run, Spread, power_of_two_above
from normgen.schedule.target import Target

SOLO_BYTES = 160 * 1024  # one block gets through this much in about the time that a team needs to meet
SHORT_PIECE_BYTES = 256  # a contiguous piece of a slab below this is read together with its neighbours
COLUMN_LINES = (128, 256)  # bytes; narrow tiles let more of a slab stay on chip, and wide ones suit memory


@dataclass(frozen=True)
class LayoutConfig(Config):
    threads: int | None = None
    packs: int | None = None
    lanes: int | None = None
    line: int | None = None  # bytes of the columns in a tile


def solo_bytes(slabs: int, target: Target) -> int:
    return SOLO_BYTES if slabs >= target.sms // 2 else SOLO_BYTES // 3


def writes_back(stage: Stage) -> bool:
    return any(write.domain >= stage.domain for write in stage.writes)


def read_twice(stage: Stage) -> set[Read]:
    later = (sink for sink in stage.sinks if stage.phase(sink) and domain_of(sink) & stage.slab)
    return stage.read_by(stage.inner).intersection(stage.read_by(later), stage.streamed_reads)


def _packs(stage: Stage, has_columns: bool, lanes: int) -> int:
    reads = stage.read_by(stage.inner).intersection(stage.streamed_reads)
    copies = max((stage.copies(read.axes) for read in reads), default=1)
    if not writes_back(stage):  # nothing is held, and only loads in flight keep memory busy
        packs = max(2, min(8, 16 // max(1, len(reads))))
    else:
        packs = max(2, 4 // max(1, len(reads))) if has_columns else 2
    return max(1, min(packs * more_when_short(stage, lanes), MOST_PACKS) // copies)


def runs_of(stage: Stage, target: Target, threads: int, config: LayoutConfig) -> tuple[Run, ...] | None:
    space, order, slab = stage.space, stage.order, stage.slab
    columns = _columns(stage, target, threads, config)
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
    lanes = (
        stage.full_lanes if leads and suits_ragged(stage, rows) else lanes_along(stage, rows) if leads else 1
    )
    if columns is None:
        spare = 1 << spare.bit_length() - 1
    vectors = -(-space.typical(rows) // lanes)
    row_threads = min(spare, power_of_two_above(vectors))
    each, most = (
        max(1, -(-vectors // row_threads)),
        _packs(stage, bool(columns), columns.lanes if columns else lanes),
    )
    packs = config.packs or -(-each // -(-each // most))  # the last step is nearly as full as the others
    main = Run(rows, Spread.STEPS, row_threads, packs, lanes)
    kept = stage.alike(stage.domain - slab - set(columns.dims if columns else ()))
    return (*filter(None, [columns]), main, *bands, *(Run(dims, Spread.PERSISTENT) for dims in kept))


def _columns(stage: Stage, target: Target, threads: int, config: LayoutConfig) -> Run | None:
    """Where statistics lie side by side in memory, the run that keeps each thread on its own."""
    space, order = stage.space, stage.order
    piece = tuple(takewhile(stage.slab.__contains__, order))
    if len(piece) == len(order):
        return None
    item = 16 // stage.full_lanes
    segment = space.size(piece)
    dims = order[: len(piece) + 1] if piece else stage.alike(stage.domain - stage.slab)[0]
    if not isinstance(segment, int) or len(piece) > 1 or (piece and stage.slab == set(piece)):
        return None
    if segment * item >= SHORT_PIECE_BYTES and segment % stage.full_lanes == 0:
        return None
    # Segments are merged as arrays over the columns alone.
    if piece and any(reduce.axes & stage.serial for reduce in (*stage.inner, *stage.side)):
        return None
    # Within a run, a reduction can cross everything, nothing, or each segment.
    if piece and any(dims[1] in reduce.over and dims[0] not in reduce.over for reduce in stage.side):
        return None
    # Segments are merged once for the whole block, so a sum over them must cross all of the slab.
    if piece and any(dims[0] in r.over and dims[1] not in r.over and stage.slab - r.over for r in stage.side):
        return None
    lanes = min(lanes_along(stage, dims), config.lanes or stage.full_lanes)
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

    if config.line:
        return Run(dims, Spread.PERSISTENT, widen(config.line), lanes=lanes)
    if not (piece or stage.finishes) and vectors * lanes * item % SECTOR and vectors <= threads // 2:
        return Run(dims, Spread.PERSISTENT, vectors, lanes=lanes)  # narrower tiles would share their sectors
    row_threads = power_of_two_above(-(-rows // _packs(stage, True, stage.full_lanes)))
    # Narrow tiles let more of a slab stay on chip. Wide ones suit memory, and cost a longer exchange.
    twice = len(read_twice(stage))
    little_stays = rows * COLUMN_LINES[0] * min(twice, 2) > 3 * target.sms * target.shared_bytes
    little_stays |= 0 < twice < len(stage.streamed_reads)
    usual = COLUMN_LINES[segment > 1 or little_stays] * (2 if COLUMN_LINES[0] % (unit * lanes * item) else 1)
    line_bytes = max(usual, threads // row_threads * lanes * item)
    # Small problems: narrower tiles give more SMs a slab of their own, and no team has to meet.
    most_bytes = solo_bytes(others * -(-vectors // widen(SECTOR)), target)
    narrowest = SECTOR if rows * widen(SECTOR) * lanes * item <= most_bytes else usual
    while line_bytes > narrowest and others * -(-vectors // widen(line_bytes)) < target.sms // 2:
        line_bytes //= 2
    across = widen(line_bytes)
    return Run(dims, Spread.PERSISTENT, across, lanes=lanes)
