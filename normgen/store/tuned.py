"""Tuning results. They cost GPU time, so every later release must find and open them.

Their names are therefore spelt out here, field by field, and hold neither normgen's version nor anything
that a release chooses for itself, such as what it saves for backward.
"""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

from normgen import frontend
from normgen.binding.programs import Recipe
from normgen.ir.op import Op
from normgen.resources import STD_FUNCTIONS
from normgen.schedule.int_expr import to_c
from normgen.schedule.pattern import Pattern
from normgen.store import cache
from normgen.store.entries import Entry

# Of a file's content. A release that raises it must go on reading the earlier ones.
_FORMAT = 1
_EARLIER_LIBRARIES = [Path(__file__).with_name(f"library_{release}.norm") for release in ("0_2", "0_1")]


def tuned_knobs(op: Op, arch: int, recipe: Recipe, pattern: Pattern) -> dict[str, int]:
    """Empty if there are none. `pipeline.build` passes over those that it cannot use."""
    names = (_name(each, arch, recipe, pattern) for each in chain([op], _earlier_spellings(op)))
    try:
        found = json.loads(next(filter(None, map(cache.read, names)), b""))
        knobs = dict(found["knobs"]) if found["format"] == _FORMAT else {}
    except (KeyError, TypeError, ValueError):
        return {}
    return {name: value for name, value in knobs.items() if isinstance(value, int)}


def store_tuned(op: Op, entry: Entry) -> bool:
    """Makes later calls of this pattern use the entry's knobs. False if the cache cannot be written."""
    content = json.dumps({"format": _FORMAT, "knobs": dict(entry.knobs)})
    return cache.write(_name(op, entry.arch, entry.recipe, entry.pattern), content.encode())


def _earlier_spellings(op: Op) -> Iterator[Op]:
    """A built-in op as earlier releases had it, the latest first."""
    if not os.path.isdir(cache.folder() / "tuned"):
        return
    found = [declared[0] for path in _EARLIER_LIBRARIES if (declared := _declaration(op.name, path))]
    if found and op.text == _built_in_text(op.name):
        yield from (frontend.check(text)[op.name] for text in found)


def _declaration(name: str, path: Path) -> re.Match[str] | None:
    return re.search(rf"^op {name}\(.*?^}}", path.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@lru_cache
def _built_in_text(name: str) -> str:
    (path,) = (path for path in STD_FUNCTIONS.parent.glob("*.norm") if _declaration(name, path))
    return frontend.check(frontend.read_spec(path), str(path))[name].text


def _name(op: Op, arch: int, recipe: Recipe, pattern: Pattern) -> str:
    declared = {each.name for each in op.inputs}  # an earlier spelling may lack optional ones
    inputs = [(name, dtype) for name, dtype in recipe.variant.inputs if dtype or name in declared]
    repeated = [f"d.{name}" for name in recipe.repeated]  # they share the results of the pass without them
    call = [inputs, recipe.variant.outputs, recipe.wrt, recipe.cotangents, recipe.accumulate]
    sizes = {dim.name: [isinstance(dim.size, int), dim.limit, dim.multiple_of] for dim in pattern.dims}
    layouts = {
        layout.tensor: [layout.alignment, *([dim, to_c(stride)] for dim, stride in layout.strides)]
        for layout in pattern.layouts
        if not layout.tensor.startswith(("saved.", "old."))  # as the first release spelt them
        and layout.tensor not in repeated
    }
    layouts |= {f"d.{name}": layouts[f"d.{output}"] for name, output in recipe.passed}  # as if it were stored
    facts = [arch, call, recipe.piece, sizes, layouts, pattern.wide, pattern.deterministic]
    text = json.dumps(facts, sort_keys=True, default=lambda dtype: dtype.value)
    return f"tuned/{cache.digest(*op.text.split(), text)}"
