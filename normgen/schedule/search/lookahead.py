"""Has each block prefetch a later block's input into L2, where its own loads leave memory idle."""

from dataclasses import replace

from normgen.ir.nodes import Load
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.loop_ir.positions import is_computed_from_indices, step_along
from normgen.schedule.loop_ir.space import Buffer
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import LOOKAHEAD_BYTES, Spread, Tiling
from normgen.schedule.target import Target

_SHARES = range(2 * 1024, 65 * 1024)  # bytes for a block; fewer are not worth the instructions
_PLENTY = (
    2.7  # times `Profile.bytes_in_flight`, since a block asks for its bytes during only a part of its life
)


def with_lookahead(tiling: Tiling, target: Target) -> Tiling:
    stage, space = tiling.stage, tiling.space
    is_one_tile = not (tiling.spread(Spread.PERSISTENT, Spread.STEPS, Spread.TEAM) or tiling.sliced)
    if not (target.trusts_l2 and is_one_tile):
        return tiling
    counts, buffers = LoopCounts(tiling, target), list[Buffer]()
    for buffer in dict.fromkeys(space.buffers[read.tensor] for read in stage.reads):
        reads = [read for read in stage.reads if read.tensor == buffer.name]
        is_read_whole = sum(space.typical(read.axes) for read in reads) >= space.typical(buffer.dims)
        if _is_one_piece(counts, buffer) and is_read_whole and all(_follows_grid(counts, r) for r in reads):
            buffers.append(buffer)
    size = sum(counts.typical(space.bytes_of(buffer)) for buffer in buffers)
    share = size // max(counts.blocks, 1)
    is_short = share * counts.resident_blocks / target.sms < _PLENTY * target.profile.bytes_in_flight
    pays = is_short and share in _SHARES and size > 2 * LOOKAHEAD_BYTES
    return replace(tiling, lookahead=tuple(buffers)) if pays else tiling


def _is_one_piece(counts: LoopCounts, buffer: Buffer) -> bool:
    """And so large that it is not in L2 anyway."""
    space, dims = counts.space, tuple(buffer.strides)
    if counts.typical(space.bytes_of(buffer)) < LOOKAHEAD_BYTES or buffer.rarely_touched:
        return False
    is_aligned = buffer.alignment % VECTOR_BYTES == 0 and not buffer.dtype.is_packed
    return is_aligned and buffer.strides[dims[0]] == 1 and space.is_dense(buffer, dims)


def _follows_grid(counts: LoopCounts, read: Read) -> bool:
    """Whether blocks go through the tensor from its start to its end, but for steps that L2 bridges."""
    space, buffer = counts.space, counts.space.buffers[read.tensor]
    places = {} if isinstance(read, Load) else dict(zip(read.indexed, read.positions, strict=True))
    along_runs = (
        (run.width - 1, buffer.strides.get(run.dims[0], 0)) for run in counts.tiling.all_runs if run.dims
    )
    reach = sum(count * counts.typical(stride) for count, stride in along_runs)  # of one block
    if 2 * reach * buffer.dtype.size > LOOKAHEAD_BYTES:
        return False
    grid = [dim for run in counts.tiling.spread(Spread.GRID) for dim in run.dims]
    for dim, stride in reversed(buffer.strides.items()):
        if 2 * counts.typical(stride) * space.dims[dim].typical * buffer.dtype.size < LOOKAHEAD_BYTES:
            break
        along, at = grid.pop() if grid else "", places.get(dim)
        if at is None and along != dim:
            return False
        if at is not None and not (
            is_computed_from_indices(at) and along in at.axes and (step_along(at, along) or 0) >= 0
        ):
            return False
    return True
