"""Prints result files as Markdown, and draws them."""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.reporting import estimates
from benchmarks.reporting.results import BEST_PEER, Cell, Cells, collect
from benchmarks.rows.library import LIBRARY_ROWS
from benchmarks.rows.row import BACKWARD, FORWARD, Row
from benchmarks.rows.second import SECOND_ROWS
from benchmarks.rows.sequences import SEQUENCE_ROWS
from benchmarks.rows.serving import SERVING_ROWS
from benchmarks.rows.table import GROUPS, ROWS, SWEEP
from benchmarks.rows.users import FURTHER_ROWS, USER_ROWS

Table = list[list[str]]  # the first line is the header

PASSES = (FORWARD, BACKWARD)
LARGE_BYTES = 32_000_000  # a cell that moves less is bound by its launches
OTHER_RUN = "†"


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _time(cell: Cell, who: str) -> str:
    if who == "normgen" and cell.failed:
        return "failed"
    text = _number(cell.time(who), 1)
    return text + OTHER_RUN if text and cell.run_of(who) is not cell.run_of("normgen") else text


def _best_peer(cell: Cell) -> str:
    return f"{_time(cell, peer)} {peer}" if (peer := cell.best_peer) else ""


def _labelled(cells: Cells, rows: Iterable[Row], directions: Sequence[str] = PASSES) -> dict[str, Cell]:
    return {
        f"{row.name} {one}": cells[row.name, one] for row in rows for one in row.passes if one in directions
    }


def _columns(cell: Cell) -> list[str]:
    ratios = [_number(cell.ratio("normgen", to), 2) for to in ("copy", BEST_PEER)]
    return [_time(cell, "copy"), _time(cell, "normgen"), _best_peer(cell), *ratios]


_COLUMNS = ["copy", "normgen", BEST_PEER, "/ copy", "/ peer"]


def times_table(cells: Cells, direction: str) -> Table:
    lines = [[row.name, *_columns(cells[row.name, direction])] for row in ROWS]
    return [[f"{direction}, us", *_COLUMNS], *lines]


def users_table(cells: Cells) -> Table:
    lines = [[label, *_columns(cell)] for label, cell in _labelled(cells, USER_ROWS + FURTHER_ROWS).items()]
    return [["users' formulas, us", *_COLUMNS], *lines]


def library_table(cells: Cells) -> Table:
    lines = [
        [label.removeprefix("std "), *_columns(cell)]
        for label, cell in _labelled(cells, LIBRARY_ROWS + SEQUENCE_ROWS + SERVING_ROWS).items()
    ]
    return [["built-in op, us", *_COLUMNS], *lines]


def second_table(cells: Cells) -> Table:
    lines = [[row.name.removeprefix("second "), *_columns(cells[row.name, BACKWARD])] for row in SECOND_ROWS]
    return [["double backward, us", *_COLUMNS], *lines]


def losses_table(cells: Cells) -> Table:
    """The cells that a peer wins, the worst first."""
    ratios = [
        (math.inf if cell.failed else cell.ratio("normgen", BEST_PEER) or 0, label, cell)
        for label, cell in _labelled(
            cells, ROWS + USER_ROWS + LIBRARY_ROWS + SEQUENCE_ROWS + SERVING_ROWS + SECOND_ROWS
        ).items()
    ]
    lines = [[label, *_columns(cell)] for ratio, label, cell in sorted(ratios, reverse=True) if ratio > 1]
    return [["cell, us", *_COLUMNS], *lines]


def means_table(cells: Cells) -> Table:
    """Geometric means. One that lacks cells says how many it has."""
    quotients = [(who, "copy") for who in ("normgen", BEST_PEER, "compile", "eager")]
    quotients.append((BEST_PEER, "normgen"))

    def line(label: str, rows: Sequence[Row], directions: Sequence[str]) -> list[str]:
        group = _labelled(cells, rows, directions).values()
        texts = [label]
        for who, to in quotients:
            ratios = [ratio for cell in group if (ratio := cell.ratio(who, to))]
            share = "" if len(ratios) == len(group) else f" ({len(ratios)} of {len(group)})"
            texts.append(f"{geometric_mean(ratios):.3f}{share}" if ratios else "")
        return texts

    lines = [line(f"{name}, {one}", rows, [one]) for name, rows in GROUPS.items() for one in PASSES]
    header = ["geometric mean", *(f"{who} / {to}" for who, to in quotients)]
    wholes = {"the whole table": ROWS, "users' formulas": USER_ROWS, "other built-in ops": LIBRARY_ROWS}
    wholes["rotaries, losses and scans"] = SEQUENCE_ROWS
    wholes["serving libraries' ops"] = SERVING_ROWS
    return [header, *lines, *(line(label, rows, PASSES) for label, rows in wholes.items())]


def _large_sweep_cells(cells: Cells) -> list[tuple[float, str, Cell]]:
    """With their time over the copy's, the worst first."""
    found = [
        (ratio, f"{row.name} {one}", cell)
        for row in SWEEP
        for one in row.passes
        if row.bytes_moved(one) > LARGE_BYTES
        and (ratio := (cell := cells[row.name, one]).ratio("normgen", "copy"))
    ]
    return sorted(found, reverse=True)


def sweep_table(cells: Cells) -> Table:
    """Every failure, then the large cells."""
    failed = [[label, "failed", "", ""] for label, cell in _labelled(cells, SWEEP).items() if cell.failed]
    timed = [
        [label, f"{ratio:.2f}", _time(cell, "normgen"), _best_peer(cell)]
        for ratio, label, cell in _large_sweep_cells(cells)
    ]
    return [[f"cell of over {LARGE_BYTES // 10**6} MB", "/ copy", "us", BEST_PEER], *failed, *timed]


def sweep_means_table(cells: Cells) -> Table:
    table = [["sweep", "large cells", "geometric mean / copy", "worst", "over twice the copy"]]
    large = _large_sweep_cells(cells)
    for op in dict.fromkeys(row.op for row in SWEEP):
        labels = _labelled(cells, [row for row in SWEEP if row.op == op])
        if ratios := [ratio for ratio, label, _ in large if label in labels]:
            slow = sum(ratio > 2 for ratio in ratios)
            table.append(
                [op, f"{len(ratios)}", f"{geometric_mean(ratios):.3f}", f"{ratios[0]:.2f}", f"{slow}"]
            )
    return table


def candidates_table(cells: Cells) -> Table:
    """Each cell's default schedule, and the three fastest of the others, all from one run."""
    table = [["cell", "us", "/ copy", "knobs"]]
    for label, cell in _labelled(
        cells, ROWS + SWEEP + USER_ROWS + LIBRARY_ROWS + SEQUENCE_ROWS + SERVING_ROWS + SECOND_ROWS
    ).items():
        run = next((run for run in reversed(cell.runs) if run.candidates), None)
        if run is None:
            continue
        timed = sorted((time, knobs) for knobs, time in run.candidates.items() if time)
        note = f"default; {len(timed)} others timed, {len(run.candidates) - len(timed)} failed"
        copy = run.times.get("copy")
        for time, knobs in [(run.times.get("normgen"), note), *timed[:3]]:
            ratio = _number(time and copy and time / copy, 2)
            table.append([label if knobs is note else "", _number(time, 1) or "failed", ratio, knobs])
    return table


def _trimmed(table: Table) -> Table:
    """Without its empty lines and columns. Nothing is left of a table that has no lines."""
    lines = [table[0], *(line for line in table[1:] if any(line[1:]))]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*columns, strict=True)]


def summary(cells: Cells) -> list[Table]:
    """What a run prints."""
    tables = [candidates_table(cells), *(times_table(cells, one) for one in PASSES), users_table(cells)]
    tables += [
        library_table(cells),
        second_table(cells),
        means_table(cells),
        sweep_table(cells),
        sweep_means_table(cells),
        estimates.misses_table(cells),
        estimates.scores_table(cells),
    ]
    return list(filter(None, map(_trimmed, tables)))


def page(cells: Cells) -> dict[str, Table]:
    """The tables of the performance page, by heading."""
    tables = {
        "Geometric means": means_table(cells),
        "Forward": times_table(cells, FORWARD),
        "Backward": times_table(cells, BACKWARD),
        "Formulas that users bring": users_table(cells),
        "Other built-in ops": library_table(cells),
        "Second derivatives": second_table(cells),
        "Where normgen loses": losses_table(cells),
        "The sweep": sweep_means_table(cells),
        "The sweep's ten worst cells": sweep_table(cells)[:11],
        "Estimates and warnings": estimates.scores_table(cells),
        "The cells that `explain` misses": estimates.misses_table(cells),
    }
    return {heading: trimmed for heading, table in tables.items() if (trimmed := _trimmed(table))}


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def as_markdown(table: Table) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="one for each run, the oldest first")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the table here; needs matplotlib")
    parser.add_argument("--text", action="store_true", help="print what a run prints, in place of Markdown")
    options = parser.parse_args()
    try:
        runs = [[json.loads(line) for line in path.read_text().splitlines()] for path in options.files]
        cells = collect(runs)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected files that `python -m benchmarks` wrote: {error}")

    if options.text:
        blocks = [as_text(table) for table in summary(cells)]
    else:
        blocks = [f"## {heading}\n\n{as_markdown(table)}" for heading, table in page(cells).items()]
    if any(OTHER_RUN in block for block in blocks):
        blocks.append(f"{OTHER_RUN} From an earlier run. Its ratio is to normgen's time in that run.")
    gpus = sorted({record["gpu"] for run in runs for record in run if "gpu" in record})
    print(f"Measured on: {', '.join(gpus)}", *blocks, sep="\n\n")
    if options.chart:
        from benchmarks.reporting import chart

        chart.draw(cells, options.chart)


if __name__ == "__main__":
    main()
