"""Tables from result records. `python -m benchmarks.report FILE...` prints them as Markdown."""

import argparse
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.rows import BACKWARD, FORWARD, GROUPS, ROWS, Row

Record = dict[str, Any]
Table = list[list[str]]  # the first line is the header


@dataclass
class Cell:
    """The times of one row's forward or backward pass, in microseconds. None is a failure."""

    times: dict[str, float | None] = field(default_factory=dict)  # by contestant
    candidates: dict[str, float | None] = field(default_factory=dict)  # by knobs

    @property
    def best_peer(self) -> str | None:
        peers = {who: time for who, time in self.times.items() if time and who not in ("normgen", "copy")}
        return min(peers, key=peers.__getitem__, default=None)

    def time(self, who: str) -> float | None:
        return self.times.get(self.best_peer or "") if who == "best peer" else self.times.get(who)

    def ratio(self, who: str, to: str) -> float | None:
        time, base = self.time(who), self.time(to)
        return time / base if time and base else None


Cells = dict[tuple[str, str], Cell]


def collect(records: Iterable[Record]) -> Cells:
    """Where two records are of the same thing, the later one counts."""
    cells: Cells = {}
    for record in records:
        cell = cells.setdefault((record["row"], record["pass"]), Cell())
        if "knobs" in record:
            knobs = " ".join(f"{name}={value}" for name, value in record["knobs"].items())
            cell.candidates[knobs] = record.get("us")
        else:
            cell.times[record["who"]] = record.get("us")
    return cells


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _normgen_time(cell: Cell) -> str:
    return _number(cell.time("normgen"), 1) or ("failed" if "normgen" in cell.times else "")


def times_table(cells: Cells) -> Table:
    table = [["row"]]
    for direction in (FORWARD, BACKWARD):
        table[0] += [f"{direction} us", "/ copy", "/ peer", "best peer"]
    for row in ROWS:
        line = []
        for direction in (FORWARD, BACKWARD):
            cell = cells.get((row.name, direction), Cell())
            line += [
                _normgen_time(cell),
                _number(cell.ratio("normgen", "copy"), 2),
                _number(cell.ratio("normgen", "best peer"), 2),
                f"{cell.time('best peer'):.1f} {cell.best_peer}" if cell.best_peer else "",
            ]
        if any(line):
            table.append([row.name, *line])
    return table


def means_table(cells: Cells) -> Table:
    """Geometric means of the time over the copy's. One that lacks cells says how many it has."""
    columns = ["normgen", "best peer", "compile", "eager"]

    def line(label: str, rows: Sequence[Row], directions: Sequence[str]) -> list[str]:
        group = [
            cells.get((row.name, one), Cell()) for row in rows for one in row.passes if one in directions
        ]
        texts = [label]
        for who in columns:
            ratios = [ratio for cell in group if (ratio := cell.ratio(who, "copy"))]
            share = "" if len(ratios) == len(group) else f" ({len(ratios)} of {len(group)})"
            texts.append(f"{geometric_mean(ratios):.3f}{share}" if ratios else "")
        return texts

    lines = [
        line(f"{name}, {one}", rows, [one]) for name, rows in GROUPS.items() for one in (FORWARD, BACKWARD)
    ]
    lines.append(line("all", ROWS, [FORWARD, BACKWARD]))
    return [["geometric mean of time / copy", *columns], *(texts for texts in lines if any(texts[1:]))]


def candidates_table(cells: Cells) -> Table:
    """Each cell's default schedule, and the three fastest of the others."""
    table = [["cell", "us", "/ copy", "knobs"]]
    for row in ROWS:
        for direction in row.passes:
            cell = cells.get((row.name, direction), Cell())
            if not cell.candidates:
                continue
            timed = sorted((time, knobs) for knobs, time in cell.candidates.items() if time)
            note = f"default; {len(timed)} others timed, {len(cell.candidates) - len(timed)} failed"
            default_ratio = _number(cell.ratio("normgen", "copy"), 2)
            table.append([f"{row.name} {direction}", _normgen_time(cell), default_ratio, note])
            copy = cell.time("copy")
            table += [
                ["", f"{time:.1f}", _number(copy and time / copy, 2), knobs] for time, knobs in timed[:3]
            ]
    return table


def tables(records: Iterable[Record]) -> list[Table]:
    """The tables that have any lines, without their empty columns."""
    cells = collect(records)
    filled = []
    for table in (candidates_table(cells), times_table(cells), means_table(cells)):
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        if columns:
            filled.append([list(line) for line in zip(*columns, strict=True)])
    return filled


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def as_markdown(table: Table) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report", description="Prints results as Markdown."
    )
    parser.add_argument("files", nargs="+", type=Path, help="result files; later ones override earlier ones")
    records = [
        json.loads(line) for path in parser.parse_args().files for line in path.read_text().splitlines()
    ]
    gpus = sorted({record["gpu"] for record in records if "gpu" in record})
    print(f"Measured on: {', '.join(gpus)}", *map(as_markdown, tables(records)), sep="\n\n")


if __name__ == "__main__":
    main()
