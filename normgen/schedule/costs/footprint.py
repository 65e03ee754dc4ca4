"""How many cache lines and sectors an access touches, from the way that threads lie over a buffer."""

from collections.abc import Hashable, Iterator
from math import ceil

from normgen.ir.graph import walk
from normgen.ir.nodes import Load
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.nest import Access
from normgen.schedule.loop_ir.positions import is_regular, is_smooth
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import WARP, Run

# How far apart neighbouring positions are taken to be that come from ids, and from coordinates.
_SCATTERED, _SMOOTH = 8, 2

Steps = list[tuple[float, float]]  # (bytes from one to the next, how many)


class Footprint:
    """The cache lines or sectors that one read or write touches, for a warp and for a block."""

    def __init__(self, counts: LoopCounts, target: Read | Write) -> None:
        self._counts, self._target = counts, target
        self.access: Access = counts.nest.access(target)

    @property
    def origin(self) -> Hashable:
        """Reads with the same one lie near each other, as the corners of an interpolation do."""
        target = self._target
        return target.tensor, frozenset(node for node in walk(target.operands) if isinstance(node, Load))

    def of_warp(self, granule: int) -> float:
        """In one instruction."""
        if self._target in self._counts.nest.transposed_stores:
            return WARP * self.access.alignment / granule
        threads = self._counts.tiling.in_a_warp
        steps = [step for run, count in threads for step in self._along(run, count, run.vector_width)]
        return min(_granules(self.access.alignment, steps, granule), WARP)

    def of_block(self, granule: int) -> float:
        """In one tile, step or turn, within which L1 serves what is asked for again."""
        steps = [step for run in self._counts.tiling.all_runs for step in self._along(run, run.width, 1)]
        return _granules(self.access.buffer.dtype.size, steps, granule)

    def _along(self, run: Run, count: float, apart: float) -> Iterator[tuple[float, float]]:
        """For `count` elements of the run, `apart` from each other."""
        for dim in run.dims:
            size = self._counts.space.dims[dim].typical
            if apart < size and count > 1:
                yield self._stride(dim) * apart, ceil(min(count, ceil(size / apart)) / self._crowding(dim))
                count /= ceil(size / apart)
            apart = max(1.0, apart / size)

    def _stride(self, dim: str) -> float:
        buffer, target = self.access.buffer, self._target
        places = {} if isinstance(target, Load) else dict(zip(target.indexed, target.positions, strict=True))
        space = self._counts.space
        strides = {name: self._counts.typical(stride) for name, stride in buffer.strides.items()}
        moving = {indexed: at for indexed, at in places.items() if dim in at.axes and at not in space.paces}
        smooth = [strides[indexed] for indexed, at in moving.items() if is_smooth(at)]
        total: float = _SMOOTH * min(smooth, default=0)  # a path through an image goes along its rows
        total += sum(strides[indexed] * space.paces.get(at, {}).get(dim, 0) for indexed, at in places.items())
        total += strides[dim] if dim in buffer.dims and dim not in places else 0
        for indexed, at in moving.items():
            if not is_smooth(at):
                total += strides[indexed] * (1 if is_regular(at) or at in space.in_runs else _SCATTERED)
        return buffer.dtype.size * total

    def _crowding(self, dim: str) -> float:
        """How many neighbours along the dim go to one place."""
        space, target = self._counts.space, self._target
        if isinstance(target, Load) or not any(
            dim in at.axes and at in space.in_runs for at in target.positions
        ):
            return 1
        return max(1.0, space.dims[dim].typical / space.typical(target.indexed))


def _granules(extent: float, steps: Steps, granule: int) -> float:
    pieces = 1.0
    for stride, count in sorted(steps):
        if stride <= max(extent, granule):
            extent += stride * (count - 1)
        else:
            pieces *= count
    return pieces * ceil(extent / granule)
