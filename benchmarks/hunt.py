"""Hunts for cliffs among random formulas or real models' regions, by cost or beside torch.compile."""

import argparse
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from statistics import geometric_mean

from benchmarks.harness import workers
from benchmarks.report import Table, as_text
from benchmarks.reporting import results
from benchmarks.reporting.results import Cells
from benchmarks.rows.plans import H100, plans_of
from benchmarks.rows.random_formulas import random_rows
from benchmarks.rows.row import Row
from normgen.explain.figures import Figures
from normgen.forks import usable_cores

PEER = "compile"
TIMEOUT = 40  # seconds
BEHIND = 1.1  # times the peer, from which a formula is lost

Costs = dict[
    tuple[str, str], tuple[Figures, float]
]  # by row and pass, with the microseconds that are foreseen


def _costs(row: Row) -> Costs:
    return {(row.name, one): (p.figures, p.figures.estimated_us) for one, p in plans_of(row).items()}


def costs_table(costs: Costs) -> Table:
    """The plans that cost most over the least first."""
    lines = []
    for cell, (figures, microseconds) in costs.items():
        least = H100.profile.launch_us + figures.least_bytes / H100.profile.dram_bytes_per_us
        ratios = [figures.moved_bytes / figures.least_bytes, figures.workspace_bytes / figures.least_bytes]
        lines.append((microseconds / least, " ".join(cell), figures.launches, ratios))
    return [
        ["cell", "time / least", "launches", "moved / least", "workspace / least"],
        *(
            [label, f"{time:.2f}", f"{launches}", *(f"{ratio:.2f}" for ratio in ratios)]
            for time, label, launches, ratios in sorted(lines, reverse=True)
        ),
    ]


def _totals(rows: Sequence[Row], cells: Cells) -> dict[str, list[float]]:
    """Forward and backward together, for a copy, normgen and the peer, where all of them ran."""
    totals = {
        row.name: [
            sum(cells[row.name, one].time(who) or math.nan for one in row.passes)
            for who in ("copy", "normgen", PEER)
        ]
        for row in rows
    }
    return {name: times for name, times in totals.items() if not any(map(math.isnan, times))}


def times_table(rows: Sequence[Row], cells: Cells) -> Table:
    """The formulas that do worst against the peer first."""
    ranked = sorted(_totals(rows, cells).items(), key=lambda item: item[1][2] / item[1][1])
    return [
        ["forward and backward, us", "copy", "normgen", PEER, "/ copy", f"/ {PEER}"],
        *(
            [
                name,
                *(f"{time:.1f}" for time in (copy, ours, peer)),
                f"{ours / copy:.2f}",
                f"{ours / peer:.2f}",
            ]
            for name, (copy, ours, peer) in ranked
        ),
    ]


def verdict(rows: Sequence[Row], cells: Cells, costs: Costs) -> list[str]:
    gains = {
        "formulas": [peer / ours for _, ours, peer in _totals(rows, cells).values()],
        "passes": [gain for cell in costs if (gain := cells[cell].ratio(PEER, "normgen"))],
    }
    lines = [
        f"{len(found)} {kind}: {geometric_mean(found):.2f} times as fast as torch.compile; "
        f"{sum(gain * BEHIND < 1 for gain in found)} over {BEHIND - 1:.0%} slower, "
        f"the worst at {1 / min(found):.2f} times its time"
        for kind, found in gains.items()
        if found
    ]
    errors = [
        time / foreseen for cell, (_, foreseen) in costs.items() if (time := cells[cell].time("normgen"))
    ]
    if errors:
        spread = geometric_mean(max(error, 1 / error) for error in errors)
        lines.append(
            f"the clock gave {geometric_mean(errors):.2f} times the costs, "
            f"off by a factor of {spread:.2f} as a rule"
        )
    return lines


def _time(rows: Sequence[Row], count: int, output: Path) -> Cells:
    workers.start_server()
    from benchmarks.harness.contest import Contest  # needs PyTorch and CuPy

    with output.open("w") as lines:
        contest = Contest(count, TIMEOUT, lines)
        contest.run(rows, [PEER], candidates=False)
    return results.collect([contest.records])


def _regions(models: Sequence[str], cores: int) -> Sequence[Row]:
    from benchmarks.models.zoo import ALL_MODELS  # needs PyTorch
    from benchmarks.rows.regions import distinct, region_rows

    if unknown := [model for model in models if model not in ALL_MODELS]:
        sys.exit(f"no model is called {unknown[0]!r}; choose from {', '.join(ALL_MODELS)}")
    with ProcessPoolExecutor(cores) as pool:
        return distinct([row for rows in pool.map(region_rows, models or ALL_MODELS) for row in rows])


def _shown(row: Row) -> str:
    tensors = (
        f"# {name}: {a.dtype}{list(a.shape)}, strides {list(a.strides)}" for name, a in row.inputs.items()
    )
    return "\n".join(filter(None, [f"# {row.name}", row.spec.strip(), getattr(row, "build", ""), *tensors]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hunt", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--count", type=int, default=150, help="of formulas, or of timed regions (default: %(default)s)")
    add("--regions", nargs="*", metavar="MODEL", help="take the backend's regions in these models, or in all")
    add("--worst", type=int, default=20, help="how many to list (default: %(default)s)")
    add("--show", type=int, metavar="NUMBER", help="print that random formula and its tensors")
    add("--specs", type=Path, metavar="FOLDER", help="write each formula to a file there")
    add("--time", action="store_true", help="check and time them on the GPU; exits with 1 if normgen fails")
    add("-o", "--output", type=Path, default="hunt.jsonl", help="the times (default: %(default)s)")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if min(options.count - 1, options.worst, options.show or 0) < 0:
        parser.error("--count must be at least 1, and --worst and --show at least 0")
    if options.show is not None:
        if options.regions is not None:
            parser.error("--show is for random formulas; --specs writes the regions out")
        print(_shown(random_rows(options.seed, options.show + 1)[-1]))
        return 0

    cores = min(usable_cores(), 16)
    if options.regions is None:
        rows: Sequence[Row] = random_rows(options.seed, options.count)
    else:
        rows = _regions(options.regions, cores)
    for row in rows if options.specs else ():
        options.specs.mkdir(parents=True, exist_ok=True)
        (options.specs / f"{row.name.replace(' ', '_')}.norm").write_text(_shown(row) + "\n")
    if options.time:  # without the regions that draw random numbers, or have tensors that are hard to make up
        rows = [row for row in rows if row.pytorch]
        rows = Random(options.seed).sample(rows, options.count) if len(rows) > options.count else rows
    with ProcessPoolExecutor(cores) as pool:
        costs = {cell: cost for found in pool.map(_costs, rows) for cell, cost in found.items()}
    if not options.time:
        print(as_text(costs_table(costs)[: options.worst + 1]))
        return 0
    cells = _time(rows, cores, options.output)
    print(as_text(times_table(rows, cells)[: options.worst + 1]), "", *verdict(rows, cells, costs), sep="\n")
    return int(any(cell.failed for cell in cells.values()))


if __name__ == "__main__":
    sys.exit(main())
