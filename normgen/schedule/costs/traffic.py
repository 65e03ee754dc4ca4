"""The bytes that a kernel reads and writes, and how many of them have to pass the memory's bus."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from normgen.ir.nodes import Axes, Load
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.int_expr import IntExpr, floor_div, least, most, plus, times, total
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.nest import STEP, TILE
from normgen.schedule.loop_ir.positions import is_computed_from_indices, is_regular
from normgen.schedule.loop_ir.space import Buffer
from normgen.schedule.loop_ir.stage import Read

_BESIDE_STREAMS = 2.5  # times the room in L2 for a table, since the kernel's other tensors pass through too


@dataclass(frozen=True)
class Flow:
    tensor: str
    moved: IntExpr
    through_bus: float  # at typical sizes


def flows(counts: LoopCounts) -> Iterator[Flow]:
    stage, space = counts.stage, counts.space
    by_tensor: dict[str, list[Read]] = {}
    for read in stage.reads:
        if not space.buffers[read.tensor].rarely_touched and not (
            stage.is_overflow_fixup and isinstance(read, Lookup)
        ):
            by_tensor.setdefault(read.tensor, []).append(read)
    for tensor, reads in by_tensor.items():
        yield _first_read(counts, space.buffers[tensor], reads)
        yield from (
            _later_reads(counts, read)
            for read in reads
            if counts.sweeps(read) > 1 and not stage.is_overflow_fixup
        )
    writes = (*stage.writes, *counts.tiling.partials)
    for write in {write.tensor if write.disjoint else write: write for write in writes}.values():
        buffer = space.buffers[write.tensor]
        if buffer.rarely_touched:
            continue
        if write.indexed and not (write.in_runs or write.disjoint or write is counts.tiling.shared_table):
            volume = _volume(counts, buffer, write.domain)
            yield Flow(
                write.tensor,
                volume,
                2 * _at_random(counts, buffer, write, volume) / (1 if write.alone else 2),
            )
        else:
            yield Flow(write.tensor, space.bytes_of(buffer), counts.typical(space.bytes_of(buffer)))


def _volume(counts: LoopCounts, buffer: Buffer, dims: Axes) -> IntExpr:
    return times(counts.space.size(dims), buffer.dtype.size)


def _miss_rate(counts: LoopCounts, working_set: float) -> float:
    """Of L2, for so many bytes that are used again and again."""
    return max(0.0, 1 - counts.profile.l2_kept_bytes / max(working_set, 1))


def _first_read(counts: LoopCounts, buffer: Buffer, reads: list[Read]) -> Flow:
    """Reads that follow a rule find each other's bytes in the cache, and so do those of one table."""
    space, whole = counts.space, counts.space.bytes_of(buffer)
    if any(isinstance(read, Load) or read is counts.tiling.shared_table for read in reads):
        return Flow(buffer.name, whole, counts.typical(whole))
    volume = total(_volume(counts, buffer, read.axes) for read in reads)
    lookups = [read for read in reads if isinstance(read, Lookup)]
    for read in lookups:
        for slot in read.axes.intersection(space.filled):  # once for each source that shares a row
            asked = space.typical(read.axes - {slot}) * space.filled[slot].usual * buffer.dtype.size
            once, sharing = counts.typical(whole), len(counts.stage.streamed_reads)
            is_near = counts.tiling.sliced or not space.paces.keys().isdisjoint(read.positions)
            is_near |= not space.filled[slot].at_random
            missed = 0 if is_near else _miss_rate(counts, once * sharing)
            return Flow(buffer.name, whole, once + max(0, asked - once) * missed)
    positions = (position for read in lookups for position in read.positions)
    if all(is_regular(at) or is_computed_from_indices(at) or at in space.in_runs for at in positions):
        return Flow(buffer.name, least(volume, whole), counts.typical(least(volume, whole)))
    return Flow(buffer.name, volume, _at_random(counts, buffer, lookups[0], volume))


def _at_random(counts: LoopCounts, buffer: Buffer, access: Lookup | Write, volume: IntExpr) -> float:
    space, item = counts.space, buffer.dtype.size
    strides = {dim: counts.typical(buffer.strides[dim]) * item for dim in access.indexed}
    span = max(stride * space.dims[dim].typical for dim, stride in strides.items())
    bursts = counts.typical(volume) * max(
        1, counts.profile.dram_burst_bytes / max(min(strides.values()), item)
    )
    missed = 0 if counts.tiling.sliced else _miss_rate(counts, span * _BESIDE_STREAMS)
    return max(min(bursts, counts.typical(space.bytes_of(buffer))), bursts * missed)


def _later_reads(counts: LoopCounts, read: Read) -> Flow:
    """Of what no thread holds from one sweep to the next."""
    tiling, stage, space = counts.tiling, counts.stage, counts.space
    buffer, again = space.buffers[read.tensor], counts.sweeps(read) - 1
    moved = least(_volume(counts, buffer, read.axes), space.bytes_of(buffer))
    if read in tiling.prefetched:
        moved = floor_div(times(moved, most(plus(counts.steps, -tiling.depth), 0)), counts.steps)
    # L2 has to keep the reduction groups that are being worked on.
    at_once = min(1.0, counts.resident_blocks / counts.blocks) / counts.trips[TILE]
    if not counts.passes[STEP][1][read] > 1:
        at_once /= counts.trips[STEP]
    waiting = counts.typical(moved) * at_once * len(stage.streamed_reads)
    missed = _miss_rate(counts, waiting)
    return Flow(read.tensor, times(moved, again), counts.typical(moved) * again * missed)


def found_in_l2(counts: LoopCounts, now: list[Flow], before: Mapping[str, float]) -> float:
    """Bytes that the kernel before has left there, given what that one moved of each tensor."""
    earlier = sum(before.values())
    shared = sum(min(flow.through_bus, before[flow.tensor]) for flow in now if flow.tensor in before)
    if earlier <= counts.profile.l2_kept_bytes:
        return shared
    return shared * counts.profile.l2_kept_bytes / earlier / (1 if counts.tiling.backwards else 4)
