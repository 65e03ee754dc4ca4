"""How many cache lines and sectors an access touches, from the way that threads lie over a buffer."""

from collections.abc import Hashable, Iterator
from math import ceil

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Load, Node
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.effects import Write
from normgen.schedule.nest import Access
from normgen.schedule.positions import is_regular
from normgen.schedule.stage import Read
from normgen.schedule.tiling import WARP, Run

# How far apart neighbouring positions are taken to be that come from ids, and from coordinates.
_SCATTERED, _SMOOTH = 8, 2

Steps = list[tuple[float, float]]  # (bytes from one to the next, how many)


class Footprint:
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
        if self._target in self._counts.nest.traded:
            return WARP * self.access.alignment / granule
        threads = self._counts.tiling.in_a_warp
        steps = [step for run, count in threads for step in self._along(run, count, run.lanes)]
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
                yield self._stride(dim) * apart, min(count, ceil(size / apart))
                count /= ceil(size / apart)
            apart = max(1.0, apart / size)

    def _stride(self, dim: str) -> float:
        buffer, target = self.access.buffer, self._target
        places = {} if isinstance(target, Load) else dict(zip(target.picked, target.positions, strict=True))
        moving = {picked: _apart(p) for picked, p in places.items() if dim in p.axes}
        if dim in buffer.dims and dim not in places:
            moving[dim] = 1
        return buffer.dtype.size * sum(
            self._counts.typical(buffer.strides[d]) * by for d, by in moving.items()
        )


def _apart(position: Node) -> int:
    if is_regular(position):
        return 1
    return _SMOOTH if any(node.kind is Kind.REAL for node in walk([position])) else _SCATTERED


def _granules(extent: float, steps: Steps, granule: int) -> float:
    pieces = 1.0
    for stride, count in sorted(steps):
        if stride <= max(extent, granule):
            extent += stride * (count - 1)
        else:
            pieces *= count
    return pieces * ceil(extent / granule)
