"""The table as an SVG chart: normgen's and the best peer's time over the copy's, for every cell."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

from benchmarks.reporting.results import BEST_PEER, Cells
from benchmarks.rows.row import BACKWARD, FORWARD
from benchmarks.rows.table import ROWS

_TITLES = {FORWARD: "forward", BACKWARD: "backward"}
_MARKS = {BEST_PEER: ("D", "#c2571a"), "normgen": ("o", "#1769aa")}
# Text stays text, which keeps the file small, and ids are fixed, so equal results give an equal file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "normgen", "font.size": 9, "ytick.left": False}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@matplotlib.rc_context(_STYLE)
def draw(cells: Cells, path: Path) -> None:
    figure = Figure(figsize=(9, 8.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    places = range(len(ROWS))
    for panel, (direction, title) in zip(panels, _TITLES.items(), strict=True):
        ratios = {
            who: [cells[row.name, direction].ratio(who, "copy") or math.nan for row in ROWS] for who in _MARKS
        }
        panel.axvline(1, color="0.4", linewidth=0.8)
        panel.hlines(places, *ratios.values(), color="0.75")
        for who, (marker, colour) in _MARKS.items():
            panel.plot(ratios[who], places, marker, color=colour, markersize=5, label=who)
        panel.set(title=title, xscale="log", xlabel="time over the copy's (less is better)")
        panel.xaxis.set_major_locator(FixedLocator([0.5, 1, 1.5, 2, 3, 4, 6, 8, 16]))
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(color="0.93")
        panel.set_axisbelow(True)
    panels[0].set_yticks(places, [row.name for row in ROWS])
    panels[0].set_ylim(len(ROWS), -1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=len(_MARKS))
    figure.savefig(path, metadata=_NO_METADATA if path.suffix == ".svg" else None)
