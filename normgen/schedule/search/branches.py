"""Gives a plan a second branch, for ids that turn out on the device to be sorted."""

from dataclasses import replace

from normgen.ir.program import Program
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.int_expr import IntExpr, most, plus, times
from normgen.schedule.loop_ir.nest import STEP
from normgen.schedule.loop_ir.space import MEMBER
from normgen.schedule.lowering.sorted_segments import Segmentation, segmentation_of, sorted_lowerings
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
    branched = with_fallback(plans[0], usual, segmentation)
    gains = _saved(plans[0].microseconds, usual.microseconds) > branched.microseconds - plans[0].microseconds
    return branched if gains or forced else usual


def _saved(own_us: float, usual_us: float) -> float:
    return usual_us - own_us * (1 - OVERESTIMATED)


def with_fallback(plan: PartialPlan, usual: PartialPlan, segmentation: Segmentation) -> PartialPlan:
    saved_us = _saved(plan.expected_microseconds, usual.expected_microseconds)
    longest = _longest(plan, saved_us, segmentation)
    fallback = Fallback(usual, len(share_launches(usual.kernels, usual.target)), segmentation, longest)
    return replace(
        plan, fallback=fallback, microseconds=plan.microseconds + fallback.microseconds(plan.space)
    )


def _longest(plan: PartialPlan, saved_us: float, segmentation: Segmentation) -> IntExpr:
    """The rows that one owner gets through, waiting for each step, in the time that the branch saves."""
    tilings = (kernel.tiling for kernel in plan.kernels if MEMBER in kernel.tiling.stage.domain)
    sweeps = sum(LoopCounts(each, plan.target).passes[STEP][0] / each.main.width for each in tilings)
    rows = saved_us / (sweeps * plan.target.profile.load_us) if sweeps else segmentation.rows.typical
    return most(plus(times(segmentation.members.size, 2), BY_CHANCE), int(rows))
