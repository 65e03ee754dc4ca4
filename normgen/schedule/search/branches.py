"""Gives a plan a second branch, for ids that turn out on the device to be sorted."""

from dataclasses import replace

from normgen.ir.program import Program
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.int_expr import most, plus, times
from normgen.schedule.loop_ir.nest import STEP
from normgen.schedule.loop_ir.space import MEMBER
from normgen.schedule.lowering.segmentation import Segmentation, segmentation_of
from normgen.schedule.lowering.sorted_segments import sorted_lowerings
from normgen.schedule.pattern import Pattern
from normgen.schedule.search.best_first import Search
from normgen.schedule.search.launches import share_launches
from normgen.schedule.search.partial_plan import Fallback, PartialPlan

# Beside the model's time for atomics, that for owners was too long by about this much on an H100.
OVERESTIMATED = 0.15
BY_CHANCE = 32  # rows beyond twice the average, which a segment may always have
SHORTEST_BRANCHED = 25.0  # microseconds; a plan that takes less would not win back the host's two launches


def with_sorted_branch(program: Program, pattern: Pattern, usual: PartialPlan, forced: bool) -> PartialPlan:
    """The plan for sorted ids, with the usual one as its fallback, or else the usual one alone."""
    segmentation = segmentation_of(program, pattern)
    if not segmentation or not (forced or usual.expected_microseconds > SHORTEST_BRANCHED):
        return usual
    plans = Search(usual.target).plans(sorted_lowerings(program, pattern, segmentation))
    if not plans:
        return usual
    (plan,) = plans
    branched = with_fallback(plan, usual, segmentation)
    gains = _saved(plan.microseconds, usual.microseconds) > branched.microseconds - plan.microseconds
    # A few long segments would leave most of the GPU idle.
    is_shared_out = _row_us(plan) * 2 * segmentation.members.typical < usual.expected_microseconds
    return branched if forced or (gains and is_shared_out) else usual


def _saved(own_us: float, usual_us: float) -> float:
    return usual_us - own_us * (1 - OVERESTIMATED)


def with_fallback(plan: PartialPlan, usual: PartialPlan, segmentation: Segmentation) -> PartialPlan:
    """Which also runs if one owner would need more time for a segment than the plan saves."""
    saved_us = _saved(plan.expected_microseconds, usual.expected_microseconds)
    rows = int(saved_us / row_us) if (row_us := _row_us(plan)) else segmentation.rows.size
    longest = most(plus(times(segmentation.members.size, 2), BY_CHANCE), rows)
    fallback = Fallback(usual, len(share_launches(usual.kernels, usual.target)), segmentation, longest)
    return replace(
        plan, fallback=fallback, microseconds=plan.microseconds + fallback.microseconds(plan.space)
    )


def _row_us(plan: PartialPlan) -> float:
    """What each row of a segment takes its owner, which waits for every step."""
    tilings = (kernel.tiling for kernel in plan.kernels if MEMBER in kernel.tiling.stage.domain)
    sweeps = sum(LoopCounts(each, plan.target).passes[STEP][0] / each.main.width for each in tilings)
    return sweeps * plan.target.profile.load_us
