"""Finds the cheapest cut of a program into kernels, among its lowerings, stages and tilings.

It dives from the most promising start to a whole plan, taking the best next kernel each time, and then from
the most promising turn that it has passed, for as long as one could do better and its effort lasts.
"""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import inf

from normgen.schedule.families.config import Knobs
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.search.partial_plan import Cut, Outlook, Proposal
from normgen.schedule.search.work import Choice
from normgen.schedule.target import Target

# In visits of a node, about 25 us each. The limits keep the time for a huge formula in step with its size.
_EFFORT = 40_000
_PATIENCE = 7_000  # after this much, another lowering has to promise half the time
_MOST_NODES = 1500
_TILING_VISITS = 3
_MOST_TILED = 6  # proposals in one step of a dive


def plainest(lowering: Lowering, target: Target) -> Cut:
    cut = Cut(lowering, target, lowering.space, lowering.writes)
    while cut.pending:
        cut = _first_step(cut)
    return cut


def _first_step(cut: Cut) -> Cut:
    return next(tiled for proposal in cut.proposals() for tiled in proposal.cuts({}))


@dataclass(eq=False)
class Search:
    target: Target
    wanted: int = 1  # of the cheapest cuts
    # The stages that a tuner's knobs are for, each with the tiling that it has without them.
    tuned: Mapping[Choice, int] = field(default_factory=dict)
    knobs: Knobs = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._found: list[Cut] = []
        self._passed: list[tuple[Outlook, int, Cut | Proposal]] = []
        self._tickets = count()
        self._effort = 0

    def cuts(self, lowerings: Iterable[Lowering]) -> list[Cut]:
        """Whole ones, the cheapest first."""
        starts = [Cut(lowering, self.target, lowering.space, lowering.writes) for lowering in lowerings]
        for start in sorted(starts, key=lambda start: start.outlook):
            if start.outlook.best * (1 + self._effort / (_PATIENCE * self.wanted**2)) < self._bar:
                self._dive(start)
        # A program with many lowerings has many kernels to compile too, which leaves less time.
        while self._passed and self._effort * max(len(starts) - 1, 1) < _EFFORT * self.wanted:
            _, _, turn = heapq.heappop(self._passed)
            if turn.outlook.best < self._bar:
                self._dive(turn if isinstance(turn, Cut) else self._best_of(turn))
        return self._found[: self.wanted]

    @property
    def _bar(self) -> float:
        return self._found[self.wanted - 1].microseconds if len(self._found) >= self.wanted else inf

    def _pass(self, *turns: Cut | Proposal) -> None:
        for turn in turns:
            heapq.heappush(self._passed, (turn.outlook, next(self._tickets), turn))

    def _dive(self, cut: Cut | None) -> None:
        while cut and cut.pending and cut.outlook.best < self._bar:
            cut = (
                _first_step(cut)
                if len(cut.nodes) > _MOST_NODES or self._effort > _EFFORT * self.wanted
                else self._best_step(cut)
            )
        if cut and not cut.pending:
            self._found = sorted([*self._found, cut], key=lambda cut: cut.microseconds)

    def _best_step(self, cut: Cut) -> Cut | None:
        proposals = list(cut.proposals())
        proposals = sorted(
            [p for p in proposals if p.choice in self.tuned] or proposals, key=lambda p: p.outlook
        )
        self._effort += len(cut.nodes) * len(proposals)
        tiled: list[Cut] = []
        while proposals and len(tiled) < _MOST_TILED and all(proposals[0].outlook < t.outlook for t in tiled):
            tiled += filter(None, [self._best_of(proposals.pop(0))])
        if not tiled:
            return None
        best, *others = sorted(tiled, key=lambda cut: cut.outlook)
        # The ways to finish some partial results lead to the same work afterwards.
        if not best.kernels[-1].tiling.stage.finishes:
            self._pass(*others, *proposals)
        return best

    def _best_of(self, proposal: Proposal) -> Cut | None:
        is_tuned = proposal.choice in self.tuned
        cuts = list(proposal.cuts(self.knobs if is_tuned else {}))
        self._effort += _TILING_VISITS * len(proposal.stage.nodes) * len(cuts)
        if is_tuned:
            return next(iter(cuts[self.tuned[proposal.choice] :] or cuts), None)
        cuts.sort(key=lambda cut: cut.outlook)
        if self.wanted > 1 and not proposal.stage.finishes:
            self._pass(*cuts[1:])
        return next(iter(cuts), None)
