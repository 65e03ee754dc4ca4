"""Tuning results. They cost GPU time, so every later release must find and open them.

Their names are therefore spelt out here, field by field, and hold neither normgen's version nor anything
that a release chooses for itself, such as what it saves for backward.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from normgen import frontend
from normgen.binding.programs import Recipe
from normgen.ir.op import Op
from normgen.schedule.int_expr import to_c
from normgen.schedule.pattern import Pattern
from normgen.store import cache
from normgen.store.entries import Entry

# Of a file's content. A release that raises it must go on reading the earlier ones.
_FORMAT = 1
_FIRST_LIBRARY = Path(__file__).with_name("library_0_1.norm")


def tuned_knobs(op: Op, arch: int, recipe: Recipe, pattern: Pattern) -> dict[str, int]:
    """Empty if there are none. `pipeline.build` passes over those that it cannot use."""
    names = (_name(text, arch, recipe, pattern) for text in _spellings(op))
    try:
        found = json.loads(next(filter(None, map(cache.read, names)), b""))
        knobs = dict(found["knobs"]) if found["format"] == _FORMAT else {}
    except (KeyError, TypeError, ValueError):
        return {}
    return {name: value for name, value in knobs.items() if isinstance(value, int)}


def store_tuned(op: Op, entry: Entry) -> bool:
    """Makes later calls of this pattern use the entry's knobs. False if the cache cannot be written."""
    content = json.dumps({"format": _FORMAT, "knobs": dict(entry.knobs)})
    return cache.write(_name(op.text, entry.arch, entry.recipe, entry.pattern), content.encode())


def _spellings(op: Op) -> Iterator[str]:
    """Its own text, and that of the first release if it is one of the built-in ops which that had."""
    yield op.text
    if not os.path.isdir(cache.folder() / "tuned"):
        return
    declared = re.search(
        rf"^op {op.name}\(.*?^}}", _FIRST_LIBRARY.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )
    if declared:
        first = frontend.check(declared[0])[op.name]
        if all(
            getattr(first, part) == getattr(op, part)
            for part in ("inputs", "parameters", "outputs", "updates")
        ):
            yield first.text


def _name(op_text: str, arch: int, recipe: Recipe, pattern: Pattern) -> str:
    call = [recipe.variant.inputs, recipe.variant.outputs, recipe.wrt, recipe.cotangents, recipe.accumulate]
    sizes = {dim.name: [isinstance(dim.size, int), dim.limit, dim.multiple_of] for dim in pattern.dims}
    layouts = {
        layout.tensor: [layout.alignment, *([dim, to_c(stride)] for dim, stride in layout.strides)]
        for layout in pattern.layouts
        if not layout.tensor.startswith(("saved.", "old."))  # as the first release spelt them
    }
    facts = [arch, call, recipe.piece, sizes, layouts, pattern.wide, pattern.deterministic]
    text = json.dumps(facts, sort_keys=True, default=lambda dtype: dtype.value)
    return f"tuned/{cache.digest(*op_text.split(), text)}"
