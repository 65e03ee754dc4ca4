"""A program cut into kernels, in whole or in part, and the ways to take it one kernel further."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Node
from normgen.schedule.costs.bound import at_least, rounds_of
from normgen.schedule.costs.kernel import KernelCost, cost_of
from normgen.schedule.costs.workspace import excess_bytes, zeroed_buffers
from normgen.schedule.families.config import Knobs
from normgen.schedule.families.registry import tilings
from normgen.schedule.families.vectors import lanes_along
from normgen.schedule.geometry import MAX_LANES
from normgen.schedule.loop_ir.effects import Write, operands_of
from normgen.schedule.loop_ir.in_place import needs_a_detour
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import Spread, Tiling
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.search.materialize import hand_over, with_results
from normgen.schedule.search.work import Choice, Work
from normgen.schedule.target import Target

PER_ROUND = 0.2  # untiled work is taken for this share slower than its bytes, for each round of reduction
SHORT_VECTORS = 1.2  # and this much slower again if its vectors are a quarter of the longest, or less
UNUSUAL = 1.03  # a tiling other than a family's usual one must promise this much more, for the model's errors
PER_REGISTER = 0.0002  # and this too with unrolled dims, whose registers are the hardest to foresee
DETOUR = 1.15  # the price of a tiling with which a call in place, such as a rotary one, needs a temporary
PLACES_HANDED_OVER = 2.0  # the price of leaving the end of an `argtop` to one more launch
EXCESS_BYTES_PER_US = 100_000  # the price of a workspace that is larger than the op's tensors


@dataclass(frozen=True)
class Placed:
    choice: Choice
    option: int  # which of the stage's tilings it has
    tiling: Tiling
    cost: KernelCost


class Outlook(NamedTuple):
    """Times of a whole plan."""

    likely: float
    best: float

    @staticmethod
    def of(spent: float, rest: float, rounds: int) -> "Outlook":
        return Outlook(spent + rest * (1 + PER_ROUND * rounds), spent + rest)


@dataclass(frozen=True, eq=False)
class Cut:
    lowering: Lowering
    target: Target
    space: Space
    pending: list[Write]
    kernels: tuple[Placed, ...] = ()
    microseconds: float = 0.0  # of those

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(operands_of(self.pending))

    @cached_property
    def outlook(self) -> Outlook:
        rest = at_least(self.space, self.nodes, self.pending, self.target)
        return Outlook.of(self.microseconds, rest, rounds_of(self.nodes))

    def proposals(self) -> Iterator["Proposal"]:
        """The plainest first."""
        for choice, stage in Work(self.space, self.pending).stages():
            pending = [write for write in self.pending if write not in stage.writes]
            whole, loads = with_results(stage.in_space(self.space.fork()), pending, recomputes=False)
            yield Proposal(self, choice, whole, loads, pending)
            if stage.sinks and any(value.axes >= stage.domain for value in loads):
                yield Proposal(
                    self, choice, *with_results(stage.in_space(self.space.fork()), pending, True), pending
                )

    @property
    def largest(self) -> list[Placed]:
        """The kernels that a tuner's knobs are for."""
        sizes = [0 if k.tiling.stage.finishes else self.space.typical(k.choice.domain) for k in self.kernels]
        return [kernel for kernel, size in zip(self.kernels, sizes, strict=True) if size == max(sizes)]


@dataclass(frozen=True, eq=False)
class Proposal:
    """A next stage that has not been tiled yet."""

    after: Cut
    choice: Choice
    stage: Stage
    loads: dict[Node, Node]  # of its results
    pending: list[Write]

    @cached_property
    def outlook(self) -> Outlook:
        stage, target, ends = self.stage, self.after.target, {*self.loads, *self.stage.side}
        now = at_least(stage.space, [] if stage.mends else stage.nodes, stage.writes, target)
        if stage.order and lanes_along(stage, stage.alike(stage.domain)[0]) * 2 < stage.full_lanes:
            now *= SHORT_VECTORS
        rest = walk(operands_of(self.pending), stop=ends.__contains__)
        rest = [self.loads.get(node, node) for node in rest if node not in stage.side]
        later = at_least(stage.space, rest, self.pending, target)
        return Outlook.of(self.after.microseconds + now, later, rounds_of(rest) + bool(stage.side))

    def cuts(self, knobs: Knobs) -> Iterator[Cut]:
        """One for each tiling, the usual one first."""
        before, target = self.after, self.after.target
        touched = {name: size for kernel in before.kernels[-3:] for name, size in kernel.cost.touched.items()}
        for option, tiling in enumerate(tilings(self.stage, target, knobs)):
            space = self.stage.space.fork()
            tiling = replace(
                tiling, stage=tiling.stage.in_space(space), backwards=_goes_backwards(tiling, before)
            )
            tiling, pending = hand_over(tiling, self.loads, self.pending, target)
            cost = cost_of(tiling, target, touched)
            kernels = (*before.kernels, Placed(self.choice, option, tiling, cost))
            time = before.microseconds + _zeroing(tiling, before)
            time += cost.microseconds * _reluctance(tiling, option, cost)
            if not pending:
                time += excess_bytes(space, [k.tiling for k in kernels], target) / EXCESS_BYTES_PER_US
            yield Cut(before.lowering, target, space, pending, kernels, time)


def _reluctance(tiling: Tiling, option: int, cost: KernelCost) -> float:
    """What its time is multiplied by, so that the plainer of two near equals wins."""
    stage = tiling.stage
    if stage.inner and stage.own and not option and _unrolls_vectors(stage):
        doubt = 1.0
    elif stage.unrolled:
        doubt = UNUSUAL + PER_REGISTER * cost.registers
    elif stage.rolled:  # a loop that reduces is as usual as any of its tilings
        doubt = 1 if stage.own else UNUSUAL
    else:
        doubt = UNUSUAL if option else 1
    ranks = sum(reduce.kind is Kind.INT for reduce in (*stage.inner, *stage.own)) > 1
    if ranks and any(stage.space.buffers[write.tensor].temporary for write in stage.writes):
        doubt *= PLACES_HANDED_OVER
    return doubt * (DETOUR if needs_a_detour(tiling) else 1)


def _unrolls_vectors(stage: Stage) -> bool:
    """Whether the unrolled dims are a block of neighbours, which take registers as any other vectors do."""
    innermost = stage.space.memory_order(stage.domain | stage.serial, stage.streams)[0]
    return stage.unrolled == {innermost} and stage.space.typical(stage.unrolled) > MAX_LANES


def _zeroing(tiling: Tiling, before: Cut) -> float:
    earlier = {buffer.name for kernel in before.kernels for buffer in zeroed_buffers(kernel.tiling)}
    new = [buffer for buffer in zeroed_buffers(tiling) if buffer.name not in earlier]
    size = sum(tiling.space.estimate(tiling.space.bytes_of(buffer), before.target.sms) for buffer in new)
    profile = before.target.profile
    return size / profile.dram_bytes_per_us + profile.launch_us * bool(new and not earlier)


def _goes_backwards(tiling: Tiling, before: Cut) -> bool:
    """If it reads again much that the last large kernel, going forwards, could not leave in L2 whole."""
    kept = before.target.profile.l2_kept_bytes
    large = [kernel for kernel in before.kernels if sum(kernel.cost.touched.values()) > kept]
    if not large or large[-1].tiling.backwards or tiling.spread(Spread.PERSISTENT) or tiling.tabled:
        return False
    again = sum(large[-1].cost.touched.get(read.tensor, 0) for read in tiling.stage.streamed_reads)
    return again > kept / 2
