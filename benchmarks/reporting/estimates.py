"""How well `normgen explain` foresees the clock."""

from typing import NamedTuple

from benchmarks.reporting.results import Cells, Estimate

TOLERANCE = 0.3  # of the clock
SLOW, FAST = 2.5, 1.3  # times the floor: a slower cell should get a warning, and a faster one none


class Judged(NamedTuple):
    label: str
    clock: float
    estimate: Estimate

    @property
    def is_close(self) -> bool:
        return abs(self.estimate.estimated_us - self.clock) <= TOLERANCE * self.clock

    @property
    def is_slow(self) -> bool:
        return self.clock > SLOW * self.estimate.floor_us

    @property
    def is_fast(self) -> bool:
        return self.clock < FAST * self.estimate.floor_us

    @property
    def faults(self) -> list[str]:
        found = {
            "estimate": not self.is_close,
            "no warning": self.is_slow and not self.estimate.warnings,
            "false warning": self.is_fast and bool(self.estimate.warnings),
        }
        return [fault for fault, holds in found.items() if holds]


def _judged(cells: Cells) -> list[Judged]:
    runs = {" ".join(key): cell.run_of("normgen") for key, cell in cells.items()}
    return [
        Judged(label, clock, run.estimate)
        for label, run in runs.items()
        if run.estimate and (clock := run.times["normgen"])
    ]


def scores_table(cells: Cells) -> list[list[str]]:
    judged = _judged(cells)
    counts = {
        f"estimate within {TOLERANCE:.0%} of the clock": [each.is_close for each in judged],
        f"warned, over {SLOW} times the floor": [each.estimate.warnings for each in judged if each.is_slow],
        f"warned, under {FAST} times the floor": [each.estimate.warnings for each in judged if each.is_fast],
    }
    lines = [[label, f"{sum(map(bool, of))}", f"{len(of)}"] for label, of in counts.items() if of]
    return [["`explain`", "cells", "of"], *lines]


def misses_table(cells: Cells) -> list[list[str]]:
    """The cells that `explain` gets wrong, the lowest estimate for its clock first."""
    missed = [each for each in _judged(cells) if each.faults]
    missed.sort(key=lambda each: each.estimate.estimated_us / each.clock)
    lines = [
        [each.label, *(f"{time:.1f}" for time in (each.clock, *each.estimate[:2])), ", ".join(each.faults)]
        for each in missed
    ]
    return [["missed by `explain`, us", "clock", "estimated", "floor", "fault"], *lines]
