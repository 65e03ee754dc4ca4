"""The time of a plan at the sizes of one call. The search only knows those typical of its pattern."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

from normgen.ir.nodes import Load
from normgen.schedule.costs.kernel import KernelCost, cost_of
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.costs.traffic import Flow, flows
from normgen.schedule.costs.workspace import zeroed_buffers
from normgen.schedule.int_expr import IntExpr, evaluate
from normgen.schedule.loop_ir.effects import Lookup
from normgen.schedule.loop_ir.space import Buffer, Space
from normgen.schedule.loop_ir.tiling import Tiling
from normgen.schedule.search.launches import share_launches
from normgen.schedule.search.partial_plan import PartialPlan, touched_lately
from normgen.schedule.target import Target


@dataclass(frozen=True)
class TimedKernel:
    counts: LoopCounts
    cost: KernelCost

    @cached_property
    def flows(self) -> list[Flow]:
        return list(flows(self.counts))


class TimedPlan:
    """A plan's kernels, in a space whose typical sizes are the call's."""

    def __init__(self, stages: PartialPlan, symbols: Mapping[str, int], target: Target) -> None:
        self.target, self._symbols = target, symbols
        self.space, self.fallback = _resized(stages, symbols), stages.fallback
        self.kernels: list[TimedKernel] = []
        for planned in stages.kernels:
            touched = touched_lately([kernel.cost for kernel in self.kernels])
            tiling = _moved(planned.tiling, self.space)
            self.kernels.append(TimedKernel(LoopCounts(tiling, target), cost_of(tiling, target, touched)))
        of_stage = dict(zip((planned.tiling.stage for planned in stages.kernels), self.kernels, strict=True))
        launches = share_launches(stages.kernels, stages.target)
        self.launches = [[of_stage[tiling.stage] for tiling in launch] for launch in launches]

    def value(self, expression: IntExpr) -> int:
        return evaluate(expression, self._symbols)

    def bytes_of(self, buffer: Buffer) -> int:
        return self.value(self.space.bytes_of(buffer))

    @cached_property
    def zeroed(self) -> list[Buffer]:
        found = (buffer for kernel in self.kernels for buffer in zeroed_buffers(kernel.counts.tiling))
        return list(dict.fromkeys(found))

    @property
    def microseconds(self) -> float:
        profile = self.target.profile
        zeroing = sum(map(self.bytes_of, self.zeroed)) / profile.dram_bytes_per_us
        zeroing += bool(self.zeroed) * profile.launch_us
        branching = self.fallback.microseconds(self.space) if self.fallback else 0
        return sum(map(_together, self.launches)) + zeroing + branching


def _together(kernels: list[TimedKernel]) -> float:
    """The time of one launch. Kernels whose blocks all find room at once wait side by side."""
    costs = [kernel.cost for kernel in kernels]
    waves = sum(kernel.counts.blocks / kernel.counts.resident_blocks for kernel in kernels)
    if waves > 1:
        return costs[0].launch + sum(cost.microseconds - cost.launch for cost in costs)
    joint = replace(
        max(costs, key=lambda cost: cost.waiting),
        memory=sum(cost.memory for cost in costs),
        caches=sum(cost.caches for cost in costs),
        arithmetic=sum(cost.arithmetic for cost in costs),
    )
    return joint.microseconds


def _resized(stages: PartialPlan, symbols: Mapping[str, int]) -> Space:
    dims = {
        name: replace(dim, typical=max(1, evaluate(dim.size, symbols)))
        for name, dim in stages.space.dims.items()
    }
    typicals = {symbol: abs(value) for symbol, value in symbols.items()}  # a stride may be negative
    space = replace(stages.space, dims=dims, typicals=typicals, filled=dict(stages.space.filled))
    reads = (read for kernel in stages.kernels for read in kernel.tiling.stage.reads)
    sources = {read.tensor: read.axes for read in reads if isinstance(read, Lookup) and read.counts}
    for dim, filled in space.filled.items():
        if isinstance(count := filled.count, Load) and count.tensor in sources:
            usual = space.typical(sources[count.tensor]) / space.typical(count.axes)
            space.filled[dim] = replace(filled, usual=usual)
    return space


def _moved(tiling: Tiling, space: Space) -> Tiling:
    """A copy that keeps what was compiled in, such as the lengths of unrolled loops."""
    moved = copy(tiling)
    vars(moved).update(stage=tiling.stage.in_space(space), serial_runs=tiling.serial_runs)
    return moved
