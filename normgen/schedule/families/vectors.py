"""How wide a stage's vectors can be, and how many threads lie across them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from math import gcd

from normgen.ir.nodes import Load
from normgen.schedule.geometry import MAX_VECTOR_WIDTH, VECTOR_BYTES
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import WARP, Run, Spread, power_of_two_above, round_up

SHORTEST_RAGGED = 16  # vectors in a row, so that its two partial ones are a small part
GENERAL_THREADS = 256  # of a block, unless a family has a reason for others
SQUARES = (32, 64)  # elements for a thread that transposes in its registers
HEAVY_BYTES = 160  # that a thread loads and stores for one vector of the domain
BUSY_THREADS = 1024  # on an SM, which then keep memory busy


def vector_width_along(stage: Stage, dims: tuple[str, ...]) -> int:
    """The longest vector that divides a run, crossing from one dim into the next only if that is free."""
    space = stage.space
    if not dims:
        return 1
    dense = all(space.is_dense(stream, dims) for stream in stage.streams)
    return _widest(stage, dims if dense else dims[:1])


def with_fitting_vectors(stage: Stage, wanted: int | None) -> Stage:
    """A thread with very many streams takes shorter vectors, so that more warps fit an SM.

    So does one that mostly stores words, since each of two stores would fill half of every sector.
    """
    writes = (write for write in stage.writes if write.domain >= stage.domain)
    stores = [(stage.space.buffers[w.tensor].dtype.size, stage.copies(w.domain)) for w in writes]
    each = sum(map(stage.item_bytes, stage.streamed_reads)) + sum(item * copies for item, copies in stores)
    in_halves = sum(item * copies for item, copies in stores if item * MAX_VECTOR_WIDTH > VECTOR_BYTES)
    is_short = each * MAX_VECTOR_WIDTH > HEAVY_BYTES or 3 * in_halves > each
    width = wanted or (MAX_VECTOR_WIDTH // 2 if is_short else MAX_VECTOR_WIDTH)
    return replace(stage, longest_vector=width) if width < stage.max_vector_width else stage


def more_when_short(stage: Stage, vector_width: int) -> int:
    """How many vectors of that length take the registers of a full one, and so its place in flight."""
    return (
        min(stage.max_vector_width // vector_width, VECTOR_BYTES // 4)
        if vector_width * 2 < stage.max_vector_width
        else 1
    )


def suits_ragged(stage: Stage, dims: tuple[str, ...]) -> bool:
    """Whether rows of odd width lie alike in all streams, and are long enough to be read in whole vectors."""
    space, vector_width = stage.space, stage.max_vector_width
    if stage.serial or space.deterministic or not stage.streams or dims[:1] != stage.order[:1] or not dims:
        return False
    return (
        vector_width_along(stage, dims) * 2 < vector_width
        and space.dims[dims[0]].typical >= SHORTEST_RAGGED * vector_width
        and all(write.is_plain for write in stage.writes)
        and all(isinstance(read, Load) or dims[0] not in read.axes for read in stage.reads)
        and all(
            stream.alignment == VECTOR_BYTES
            and not stream.dtype.is_packed
            and stream.strides[dims[0]] == 1
            and space.is_dense(stream, stage.order)
            for stream in stage.streams
        )
    )


def threads_across(vectors: int, most: int) -> int:
    """For columns that blocks share out: all if they fit, and otherwise whole warps with little padding."""
    if vectors <= most:
        return vectors
    return min(
        range(WARP, max(most, WARP) + 1, WARP),
        key=lambda count: (round_up(vectors, count) // (vectors // 16 + 1), -count),
    )


def squares(stage: Stage, threads: int) -> Iterator[tuple[Run, Run]]:
    """Where streams are contiguous along two dims: runs in which a thread has vectors along both."""
    if (other := stage.crosswise_dim) is None:
        return
    space, rows = stage.space, _side(stage, other, stage.order[:1])
    columns = _side(stage, stage.order[0], rows)
    vector_width, longest = (_widest(stage, side) for side in (columns, rows))
    item = max(2, min(4, *(stream.dtype.size for stream in stage.streams)))
    for width in dict.fromkeys(min(longest, max(1, each // vector_width)) for each in SQUARES):
        # A warp has whole sectors along each dim, and so more threads along the one with shorter vectors.
        most = item * width if 2 * width < vector_width else WARP // (2 if 2 * vector_width < width else 4)
        across = min(most, power_of_two_above(space.typical(columns) // vector_width))
        down = min(threads // across, power_of_two_above(space.typical(rows) // width))
        packs = max(1, VECTOR_BYTES // (vector_width * width))
        yield (
            Run(columns, Spread.GRID, across, 1, vector_width),
            Run(rows, Spread.GRID, down, packs, width),
        )


def _side(stage: Stage, dim: str, taken: tuple[str, ...]) -> tuple[str, ...]:
    """The dim, with the next one in memory if that makes vectors longer, as a group's channels need."""
    space, streams = stage.space, [stream for stream in stage.streams if stream.strides.get(dim) == 1]
    for outer in stage.order:
        both = dim, outer
        is_next = outer not in (dim, *taken) and all(space.is_dense(stream, both) for stream in streams)
        if streams and is_next and _widest(stage, both) > _widest(stage, (dim,)):
            return both
    return (dim,)


def _widest(stage: Stage, dims: tuple[str, ...]) -> int:
    return gcd(stage.max_vector_width, stage.space.divisor(stage.space.size(dims)))


def dims_around(stage: Stage, rows: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The other dims of the domain: those that lie inside the rows in memory, and the rest."""
    columns = tuple(takewhile(lambda dim: dim not in rows, stage.order))
    return columns, tuple(dim for dim in stage.order if dim not in (*columns, *rows))
