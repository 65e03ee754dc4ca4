"""The bytes that a kernel reads and writes, and how many of them have to pass the memory's bus."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from normgen.ir.nodes import Axes, Load
from normgen.schedule.costs.repeats import Repeats
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.formula import Formula, floor_div, least, most, plus, times, total
from normgen.schedule.measured import L2_KEEPS_BYTES, SHORTEST_BURST
from normgen.schedule.nest import STEP, TILE
from normgen.schedule.positions import is_regular
from normgen.schedule.space import Buffer
from normgen.schedule.stage import Read


@dataclass(frozen=True)
class Flow:
    tensor: str
    moved: Formula
    through_bus: float  # at typical sizes


def flows(repeats: Repeats) -> Iterator[Flow]:
    stage, space = repeats.stage, repeats.space
    by_tensor: dict[str, list[Read]] = {}
    for read in stage.reads:
        if not space.buffers[read.tensor].seldom and not (stage.mends and isinstance(read, Lookup)):
            by_tensor.setdefault(read.tensor, []).append(read)
    for tensor, reads in by_tensor.items():
        yield _first_read(repeats, space.buffers[tensor], reads)
        yield from (
            _later_reads(repeats, read) for read in reads if repeats.sweeps(read) > 1 and not stage.mends
        )
    for write in (*stage.writes, *repeats.tiling.partials):
        buffer = space.buffers[write.tensor]
        if buffer.seldom:
            continue
        if write.picked and write is not repeats.tiling.tabled:
            volume = _volume(repeats, buffer, write.domain)
            yield Flow(
                write.tensor,
                volume,
                2 * _at_random(repeats, buffer, write, volume) / (1 if write.alone else 2),
            )
        else:
            yield Flow(write.tensor, space.bytes_of(buffer), repeats.typical(space.bytes_of(buffer)))


def _volume(repeats: Repeats, buffer: Buffer, dims: Axes) -> Formula:
    return times(repeats.space.size(dims), buffer.dtype.size)


def _first_read(repeats: Repeats, buffer: Buffer, reads: list[Read]) -> Flow:
    """Reads that follow a rule find each other's bytes in the cache, and so do those of one table."""
    space, whole = repeats.space, repeats.space.bytes_of(buffer)
    if any(isinstance(read, Load) or read is repeats.tiling.tabled for read in reads):
        return Flow(buffer.name, whole, repeats.typical(whole))
    volume = total(_volume(repeats, buffer, read.axes) for read in reads)
    lookups = [read for read in reads if isinstance(read, Lookup)]
    if any(not read.axes.isdisjoint(space.filled) for read in lookups):  # each source is read once
        return Flow(buffer.name, whole, repeats.typical(whole))
    if all(is_regular(position) for read in lookups for position in read.positions):
        return Flow(buffer.name, least(volume, whole), repeats.typical(least(volume, whole)))
    return Flow(buffer.name, volume, _at_random(repeats, buffer, lookups[0], volume))


def _at_random(repeats: Repeats, buffer: Buffer, access: Lookup | Write, volume: Formula) -> float:
    space, item = repeats.space, buffer.dtype.size
    strides = {dim: repeats.typical(buffer.strides[dim]) * item for dim in access.picked}
    span = max(stride * space.dims[dim].typical for dim, stride in strides.items())
    bursts = repeats.typical(volume) * max(1, SHORTEST_BURST / max(min(strides.values()), item))
    missed = 0 if repeats.tiling.sliced else max(0, 1 - L2_KEEPS_BYTES / max(span, 1))
    return max(min(bursts, repeats.typical(space.bytes_of(buffer))), bursts * missed)


def _later_reads(repeats: Repeats, read: Read) -> Flow:
    """Of what no thread holds from one sweep to the next."""
    tiling, stage, space = repeats.tiling, repeats.stage, repeats.space
    buffer, again = space.buffers[read.tensor], repeats.sweeps(read) - 1
    moved = least(_volume(repeats, buffer, read.axes), space.bytes_of(buffer))
    if read in tiling.held:
        moved = floor_div(times(moved, most(plus(repeats.steps, -tiling.depth), 0)), repeats.steps)
    # L2 has to keep the slabs that are being worked on.
    at_once = min(1.0, repeats.resident_blocks / repeats.blocks) / repeats.trips[TILE]
    if not repeats.passes[STEP][1][read] > 1:
        at_once /= repeats.trips[STEP]
    waiting = repeats.typical(moved) * at_once * len(stage.streamed_reads)
    missed = max(0.0, 1 - L2_KEEPS_BYTES / max(waiting, 1))
    return Flow(read.tensor, times(moved, again), repeats.typical(moved) * again * missed)


def found_in_l2(now: list[Flow], before: Mapping[str, float], backwards: bool) -> float:
    """Bytes that the kernel before has left there, given what that one moved of each tensor."""
    earlier = sum(before.values())
    shared = sum(min(flow.through_bus, before[flow.tensor]) for flow in now if flow.tensor in before)
    if earlier <= L2_KEEPS_BYTES:
        return shared
    return shared * L2_KEEPS_BYTES / earlier / (1 if backwards else 4)
