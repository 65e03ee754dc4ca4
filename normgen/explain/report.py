"""The figures of a call's passes, as records and as a table."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from textwrap import fill
from typing import Any

from normgen.explain.figures import Figures
from normgen.explain.wording import in_bytes, in_time

FORWARD, TRAINING_FORWARD, BACKWARD = "forward", "training forward", "backward"
_WIDTH = 100

Record = dict[str, Any]


class Explanation(list[Record]):
    """What `op.explain` returns: a dict for each pass. It prints as a table, followed by any warnings."""

    text = ""

    def __repr__(self) -> str:
        return self.text or super().__repr__()


def records(
    op: str, build: str, arch: int, passes: Mapping[str, Figures | None], trains: bool
) -> list[Record]:
    """Forward is the plain call, unless it `trains`. A pass has no figures if a size is unknown."""
    forward = TRAINING_FORWARD if trains and TRAINING_FORWARD in passes else FORWARD
    return [
        {"op": op, "pass": direction, **_as_record(passes[name]), "build": build, "arch": f"sm_{arch}"}
        for direction, name in ((FORWARD, forward), (BACKWARD, BACKWARD))
        if name in passes
    ]


def _as_record(figures: Figures | None) -> Record:
    if figures is None:
        return {field.name: None for field in fields(Figures)} | {"warnings": []}
    return asdict(figures)


def summary(build: str, passes_by_arch: Mapping[int, Mapping[str, Figures]], stand_in: str = "") -> str:
    """`stand_in` is the call that the figures are for, if the build leaves sizes open."""
    lines = [f"build {build}"]
    if stand_in:
        lines.append(f"  (for {stand_in})")
    for arch, passes in passes_by_arch.items():
        lines += [*_table(arch, passes), *_warnings(passes)]
    return "\n".join(lines)


def _table(arch: int, passes: Mapping[str, Figures]) -> Iterator[str]:
    table = [
        [f"on sm_{arch}", "estimated", "floor", "ratio", "launches", "least", "moved", "workspace", "saved"]
    ]
    for name, of in passes.items():
        times = map(in_time, (of.estimated_us, of.floor_us))
        ratio = f"{of.estimated_us / of.floor_us:,.1f}" if of.floor_us else ""
        sizes = map(in_bytes, (of.least_bytes, of.moved_bytes, of.workspace_bytes, of.saved_bytes))
        table.append([name, *times, ratio, str(of.launches), *sizes])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for label, *cells in table:
        yield "  " + "  ".join([label.ljust(first), *map(str.rjust, cells, widths)])


def _warnings(passes: Mapping[str, Figures]) -> Iterator[str]:
    """Each once, however many passes have it."""
    having: dict[str, list[str]] = {}
    for name, figures in passes.items():
        for warning in figures.warnings:
            having.setdefault(warning, []).append(name)
    for warning, names in having.items():
        text = f"warning ({', '.join(names)}): {warning}"
        yield fill(text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
