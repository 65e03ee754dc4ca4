"""Finds the cheapest division of a program into kernels, among its lowerings, stages and tilings.

It completes a plan greedily, taking the best next kernel each time. It then backtracks to the most promising
candidate that it skipped, for as long as one could do better and its budget of effort lasts.
"""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import inf

from normgen.schedule.costs.bound import UNTRUSTED_BYTE
from normgen.schedule.families.config import Knobs
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.search.partial_plan import Candidate, Estimate, PartialPlan
from normgen.schedule.search.work import Choice
from normgen.schedule.target import Target

# In visits of a node, about 25 us each. The limits keep the time for a huge formula in step with its size.
_EFFORT = 40_000
_PATIENCE = 7_000  # after this much, another lowering has to promise half the time
_MOST_NODES = 1500
_TILING_VISITS = 3
_MOST_TILED = 6  # candidates in one greedy step


def plainest(lowering: Lowering, target: Target) -> PartialPlan:
    partial = PartialPlan(lowering, target, lowering.space, lowering.writes)
    while partial.pending:
        following = _first_step(partial)
        assert following is not None, "the plainest lowering always has a plan"
        partial = following
    return partial


def _first_step(partial: PartialPlan) -> PartialPlan | None:
    return next((tiled for candidate in partial.candidates() for tiled in candidate.plans({})), None)


@dataclass(eq=False)
class Search:
    """A best-first search for the cheapest plans, within a budget of effort."""

    target: Target
    wanted: int = 1  # of the cheapest plans
    # The stages that a tuner's knobs are for, each with the tiling that it has without them.
    tuned: Mapping[Choice, int] = field(default_factory=dict)
    knobs: Knobs = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._found: list[PartialPlan] = []
        self._skipped: list[tuple[Estimate, int, PartialPlan | Candidate]] = []
        self._order = count()
        self._effort = 0

    def plans(self, lowerings: Iterable[Lowering]) -> list[PartialPlan]:
        """Whole ones, the cheapest first. Only the plainest lowering is sure to have one."""
        starts = [
            PartialPlan(lowering, self.target, lowering.space, lowering.writes) for lowering in lowerings
        ]
        # Where traffic has a penalty, a lowering that moves a little less is worth a try.
        patience = _PATIENCE * self.wanted**2 * (1 if self.target.trusts_l2 else UNTRUSTED_BYTE)
        for start in sorted(starts, key=lambda start: start.estimate):
            if start.estimate.best * (1 + self._effort / patience) < self._best_cost:
                self._complete(start)
        # A program with many lowerings has many kernels to compile too, which leaves less time.
        while self._skipped and self._effort * max(len(starts) - 1, 1) < _EFFORT * self.wanted:
            _, _, skipped = heapq.heappop(self._skipped)
            if skipped.estimate.best < self._best_cost:
                self._complete(skipped if isinstance(skipped, PartialPlan) else self._best_of(skipped))
        return self._found[: self.wanted]

    @property
    def _best_cost(self) -> float:
        return self._found[self.wanted - 1].microseconds if len(self._found) >= self.wanted else inf

    def _skip(self, *choices: PartialPlan | Candidate) -> None:
        for skipped in choices:
            heapq.heappush(self._skipped, (skipped.estimate, next(self._order), skipped))

    def _complete(self, partial: PartialPlan | None) -> None:
        while partial and partial.pending and partial.estimate.best < self._best_cost:
            partial = (
                _first_step(partial)
                if len(partial.nodes) > _MOST_NODES or self._effort > _EFFORT * self.wanted
                else self._best_step(partial)
            )
        if partial and not partial.pending:
            self._found = sorted([*self._found, partial], key=lambda partial: partial.microseconds)

    def _best_step(self, partial: PartialPlan) -> PartialPlan | None:
        candidates = list(partial.candidates())
        candidates = sorted(
            [p for p in candidates if p.choice in self.tuned] or candidates, key=lambda p: p.estimate
        )
        self._effort += len(partial.nodes) * len(candidates)
        tiled: list[PartialPlan] = []
        while (
            candidates
            and len(tiled) < _MOST_TILED
            and all(candidates[0].estimate < t.estimate for t in tiled)
        ):
            tiled += filter(None, [self._best_of(candidates.pop(0))])
        if not tiled:
            return None
        best, *others = sorted(tiled, key=lambda partial: partial.estimate)
        # The ways to finish some partial results lead to the same work afterwards.
        if not best.kernels[-1].tiling.stage.finishes_partials:
            self._skip(*others, *candidates)
        return best

    def _best_of(self, candidate: Candidate) -> PartialPlan | None:
        is_tuned = candidate.choice in self.tuned
        plans = list(candidate.plans(self.knobs if is_tuned else {}))
        self._effort += _TILING_VISITS * len(candidate.stage.nodes) * len(plans)
        if is_tuned:
            return next(iter(plans[self.tuned[candidate.choice] :] or plans), None)
        plans.sort(key=lambda partial: partial.estimate)
        if self.wanted > 1 and not candidate.stage.finishes_partials:
            self._skip(*plans[1:])
        return next(iter(plans), None)
