"""Writes regions out as `.norm` files, for the option `normgen.specs`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from normgen.binding.call_text import call_text_of
from normgen.store.cache import digest
from normgen.torch.compiling.sites import CallSite


def write_specs(folder: Path, sites: Iterable[CallSite]) -> None:
    """One file for each distinct formula, with a `build` line for each kind of call."""
    lines = defaultdict[Path, dict[str, None]](dict)
    for site in sites:
        op, text = site.call.definition.op, site.formula.text
        path = folder / f"{op.name}_{digest(text)[:8]}.norm"
        if path not in lines:  # another graph may have the same formula
            earlier = path.read_text("utf-8").removeprefix(text).split("\n") if path.is_file() else []
            lines[path] = dict.fromkeys([text, *filter(None, earlier)])
        lines[path][f"build {call_text_of(op, site.prepared.views, site.formula.keywords)}"] = None
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in lines.items():
        path.write_text("\n".join(content) + "\n", "utf-8")
