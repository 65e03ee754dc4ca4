"""Result records, sorted into cells. Times of different runs meet only as ratios to normgen in their own."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Record = dict[str, Any]

BEST_PEER = "best peer"


class Estimate(NamedTuple):
    """What `normgen explain` says of a cell."""

    estimated_us: float
    floor_us: float
    warnings: list[str]


@dataclass
class Run:
    """The microseconds that one run measured in one cell. None is a failure."""

    times: dict[str, float | None] = field(default_factory=dict)  # by contestant
    candidates: dict[str, float | None] = field(default_factory=dict)  # by knobs
    estimate: Estimate | None = None


@dataclass
class Cell:
    """One row's forward or backward pass."""

    runs: list[Run] = field(default_factory=list)  # oldest first

    def run_of(self, who: str) -> Run:
        """The last run that tried both the contestant and normgen, or an empty one."""
        return next((run for run in reversed(self.runs) if {who, "normgen"} <= run.times.keys()), Run())

    @property
    def failed(self) -> bool:
        return self.run_of("normgen").times.get("normgen", 0) is None

    @property
    def best_peer(self) -> str | None:
        peers = {who for run in self.runs for who in run.times} - {"normgen", "copy"}
        ratios = [(ratio, who) for who in peers if (ratio := self._over_normgen(who))]
        return min(ratios)[1] if ratios else None

    def time(self, who: str) -> float | None:
        return self.run_of(who).times.get(who)

    def ratio(self, who: str, to: str) -> float | None:
        """Either may be BEST_PEER."""
        above, below = self._over_normgen(who), self._over_normgen(to)
        return above / below if above and below else None

    def _over_normgen(self, who: str) -> float | None:
        if who == BEST_PEER:
            return self._over_normgen(peer) if (peer := self.best_peer) else None
        times = self.run_of(who).times
        time, base = times.get(who), times.get("normgen")
        return time / base if time and base and not self.failed else None


Cells = defaultdict[tuple[str, str], Cell]  # by the row's name and the pass


def collect(runs: Iterable[Iterable[Record]]) -> Cells:
    cells: Cells = defaultdict(Cell)
    for records in runs:
        measured: dict[tuple[str, str], Run] = defaultdict(Run)
        for record in records:
            run = measured[record["row"], record["pass"]]
            if "knobs" in record:
                knobs = " ".join(f"{name}={value}" for name, value in record["knobs"].items())
                run.candidates[knobs] = record.get("us")
            else:
                run.times[record["who"]] = record.get("us")
            if "estimated_us" in record:
                run.estimate = Estimate(*(record[field] for field in Estimate._fields))
        for key, run in measured.items():
            cells[key].runs.append(run)
    return cells
