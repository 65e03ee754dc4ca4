"""The kernels that a search has chosen so far, and the candidates for the next one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Node
from normgen.schedule.costs.bound import at_least, rounds_of, traffic_penalty
from normgen.schedule.costs.kernel import KernelCost, cost_of
from normgen.schedule.costs.workspace import excess_us, zeroed_buffers
from normgen.schedule.families.config import Knobs
from normgen.schedule.families.registry import tilings
from normgen.schedule.families.vectors import vector_width_along
from normgen.schedule.geometry import MAX_VECTOR_WIDTH
from normgen.schedule.int_expr import IntExpr, total
from normgen.schedule.loop_ir.effects import Write, operands_of
from normgen.schedule.loop_ir.in_place import needs_staging
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import Spread, Tiling
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.lowering.segmentation import Segmentation
from normgen.schedule.search.materialize import materialize_partials, materialize_results
from normgen.schedule.search.work import Choice, PendingWork
from normgen.schedule.target import Target

PER_ROUND = 0.2  # untiled work is taken for this share slower than its bytes, for each round of reduction
SHORT_VECTORS = 1.2  # and this much slower again if its vectors are a quarter of the longest, or less
UNUSUAL = 1.03  # a tiling other than a family's usual one must promise this much more, for the model's errors
PER_REGISTER = 0.0002  # and this too with unrolled dims, whose registers are the hardest to foresee
STAGING_PENALTY = (
    1.15  # the price of a tiling with which a call in place, such as a rotary one, needs a temporary
)
SPLIT_RANKING_PENALTY = 2.0  # the price of leaving the end of an `argtop` to one more launch
KERNELS_IN_L2 = 3  # the latest, whose tensors a kernel may find there


@dataclass(frozen=True)
class PlannedKernel:
    choice: Choice
    option: int  # which of the stage's tilings it has
    tiling: Tiling
    cost: KernelCost


class Estimate(NamedTuple):
    """The time that a plan will take once it is whole, in microseconds."""

    likely: float
    best: float

    @staticmethod
    def of(spent: float, rest: float, rounds: int) -> "Estimate":
        return Estimate(spent + rest * (1 + PER_ROUND * rounds), spent + rest)


@dataclass(frozen=True)
class Fallback:
    """What runs in place of a plan for sorted ids, if they are not or if a segment is too long."""

    plan: "PartialPlan"
    launches: int
    segmentation: Segmentation
    longest: IntExpr  # rows

    def microseconds(self, space: Space) -> float:
        """That checking the ids, and launches which leave at once, add to the plan of that space."""
        target = self.plan.target
        profile = target.profile
        reading = space.estimate(self.segmentation.bytes_of_ids, target.sms) / profile.dram_bytes_per_us
        return reading + (1 + self.launches) * (profile.launch_us + profile.load_us)


@dataclass(frozen=True, eq=False)
class PartialPlan:
    """The first kernels of a plan, and the writes that are left for later ones."""

    lowering: Lowering
    target: Target
    space: Space
    pending: list[Write]
    kernels: tuple[PlannedKernel, ...] = ()
    microseconds: float = 0.0  # of those, with the search's penalties
    fallback: Fallback | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(operands_of(self.pending))

    @cached_property
    def estimate(self) -> Estimate:
        rest = at_least(self.space, self.nodes, self.pending, self.target)
        return Estimate.of(self.microseconds, rest, rounds_of(self.nodes))

    def candidates(self) -> Iterator["Candidate"]:
        """The plainest first."""
        for choice, stage in PendingWork(self.space, self.pending).stages():
            pending = [write for write in self.pending if write not in stage.writes]
            whole, loads = materialize_results(stage.in_space(self.space.fork()), pending, recomputes=False)
            yield Candidate(self, choice, whole, loads, pending)
            if stage.sinks and any(value.axes >= stage.domain for value in loads):
                yield Candidate(
                    self,
                    choice,
                    *materialize_results(stage.in_space(self.space.fork()), pending, True),
                    pending,
                )

    @property
    def expected_microseconds(self) -> float:
        """Without the penalty for traffic, which no clock would show."""
        zeroed = {buffer for kernel in self.kernels for buffer in zeroed_buffers(kernel.tiling)}
        moved = total(
            [*map(self.space.bytes_of, zeroed), *(kernel.cost.moved_bytes for kernel in self.kernels)]
        )
        return self.microseconds - traffic_penalty(self.space.estimate(moved, self.target.sms), self.target)

    @property
    def largest(self) -> list[PlannedKernel]:
        """The kernels that a tuner's knobs are for."""
        sizes = [
            0 if k.tiling.stage.finishes_partials else self.space.typical(k.choice.domain)
            for k in self.kernels
        ]
        return [kernel for kernel, size in zip(self.kernels, sizes, strict=True) if size == max(sizes)]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A next stage that has not been tiled yet."""

    after: PartialPlan
    choice: Choice
    stage: Stage
    loads: dict[Node, Node]  # of its results
    pending: list[Write]

    @cached_property
    def estimate(self) -> Estimate:
        stage, target, ends = self.stage, self.after.target, {*self.loads, *self.stage.partial_reductions}
        now = at_least(stage.space, [] if stage.is_overflow_fixup else stage.nodes, stage.writes, target)
        if (
            stage.order
            and vector_width_along(stage, stage.dim_classes(stage.domain)[0]) * 2 < stage.max_vector_width
        ):
            now *= SHORT_VECTORS
        rest = walk(operands_of(self.pending), stop=ends.__contains__)
        rest = [self.loads.get(node, node) for node in rest if node not in stage.partial_reductions]
        later = at_least(stage.space, rest, self.pending, target)
        return Estimate.of(
            self.after.microseconds + now, later, rounds_of(rest) + bool(stage.partial_reductions)
        )

    def plans(self, knobs: Knobs) -> Iterator[PartialPlan]:
        """One for each tiling, the usual one first."""
        before, target = self.after, self.after.target
        touched = touched_lately([kernel.cost for kernel in before.kernels])
        for option, tiling in enumerate(tilings(self.stage, target, knobs)):
            space = self.stage.space.fork()
            tiling = replace(
                tiling, stage=tiling.stage.in_space(space), backwards=_goes_backwards(tiling, before)
            )
            tiling, pending = materialize_partials(tiling, self.loads, self.pending, target)
            cost = cost_of(tiling, target, touched)
            kernels = (*before.kernels, PlannedKernel(self.choice, option, tiling, cost))
            time = before.microseconds + _zeroing(tiling, before)
            time += cost.microseconds * _model_error_penalty(tiling, option, cost)
            time += traffic_penalty(space.estimate(cost.moved_bytes, target.sms), target)
            if not pending:
                time += excess_us(space, [k.tiling for k in kernels], target)
            yield PartialPlan(before.lowering, target, space, pending, kernels, time)


def touched_lately(earlier: Sequence[KernelCost]) -> dict[str, float]:
    """The bytes of each tensor that the kernel after these may find in L2."""
    return {name: size for cost in earlier[-KERNELS_IN_L2:] for name, size in cost.touched.items()}


def _model_error_penalty(tiling: Tiling, option: int, cost: KernelCost) -> float:
    """What its time is multiplied by, so that the plainer of two near equals wins."""
    stage = tiling.stage
    if stage.block_reductions and stage.thread_reductions and not option and _unrolls_vectors(stage):
        penalty = 1.0
    elif stage.unrolled:
        penalty = UNUSUAL + PER_REGISTER * cost.registers
    elif stage.rolled:  # a loop that reduces is as usual as any of its tilings
        penalty = 1 if stage.thread_reductions else UNUSUAL
    else:
        penalty = UNUSUAL if option else 1
    ranks = sum(reduce.kind is Kind.INT for reduce in (*stage.block_reductions, *stage.thread_reductions)) > 1
    if ranks and any(stage.space.buffers[write.tensor].temporary for write in stage.writes):
        penalty *= SPLIT_RANKING_PENALTY
    return penalty * (STAGING_PENALTY if needs_staging(tiling) else 1)


def _unrolls_vectors(stage: Stage) -> bool:
    """Whether the unrolled dims are a block of neighbours, which take registers as any other vectors do."""
    innermost = stage.space.memory_order(stage.domain | stage.serial, stage.streams)[0]
    return stage.unrolled == {innermost} and stage.space.typical(stage.unrolled) > MAX_VECTOR_WIDTH


def _zeroing(tiling: Tiling, before: PartialPlan) -> float:
    earlier = {buffer.name for kernel in before.kernels for buffer in zeroed_buffers(kernel.tiling)}
    new = [buffer for buffer in zeroed_buffers(tiling) if buffer.name not in earlier]
    size = sum(tiling.space.estimate(tiling.space.bytes_of(buffer), before.target.sms) for buffer in new)
    profile = before.target.profile
    launch = profile.launch_us * bool(new and not earlier)
    return size / profile.dram_bytes_per_us + launch + traffic_penalty(size, before.target)


def _goes_backwards(tiling: Tiling, before: PartialPlan) -> bool:
    """If it reads again much that the last large kernel, going forwards, could not leave in L2 whole."""
    kept = before.target.profile.l2_kept_bytes
    large = [kernel for kernel in before.kernels if sum(kernel.cost.touched.values()) > kept]
    if not large or large[-1].tiling.backwards or tiling.spread(Spread.PERSISTENT) or tiling.shared_table:
        return False
    again = sum(large[-1].cost.touched.get(read.tensor, 0) for read in tiling.stage.streamed_reads)
    return again > kept / 2
