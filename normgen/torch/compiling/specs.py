"""Writes regions out as `.norm` files, for the option `normgen.specs`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from normgen.binding.view import View
from normgen.store.cache import digest
from normgen.torch.compiling.sites import CallSite


def write_specs(folder: Path, sites: Iterable[CallSite]) -> None:
    """One file for each distinct formula, with a `build` line for each kind of call."""
    lines = defaultdict[Path, dict[str, None]](dict)
    for site in sites:
        name, text = site.call.definition.op.name, site.formula.text
        path = folder / f"{name}_{digest(text)[:8]}.norm"
        if path not in lines:  # another graph may have the same formula
            earlier = path.read_text("utf-8").removeprefix(text).split("\n") if path.is_file() else []
            lines[path] = dict.fromkeys([text, *filter(None, earlier)])
        lines[path][build_line(name, site.prepared.views, site.formula.keywords)] = None
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in lines.items():
        path.write_text("\n".join(content) + "\n", "utf-8")


def build_line(name: str, views: Mapping[str, View], keywords: Mapping[str, float]) -> str:
    arguments = [f"{input}: {_spelt(view)}" for input, view in views.items()]
    arguments += [f"{keyword} = {value!r}" for keyword, value in keywords.items()]
    return f"build {name}({', '.join(arguments)})"


def _spelt(view: View) -> str:
    is_row_major = view.lies_like(View.dense(view.dtype, view.shape))
    is_channels_last = len(view.shape) > 2 and view.lies_like(View.channels_last(view.dtype, view.shape))
    return f"{view} channels_last" if is_channels_last and not is_row_major else str(view)
