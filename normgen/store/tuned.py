"""Tuning results. They cost GPU time, so every later release must find and open them.

Their names are therefore spelt out here, field by field, and hold neither normgen's version nor anything
that a release chooses for itself, such as what it saves for backward.
"""

import json

from normgen.binding.programs import Recipe
from normgen.ir.op import Op
from normgen.schedule.int_expr import to_c
from normgen.schedule.pattern import Pattern
from normgen.store import cache
from normgen.store.entries import Entry

# Of a file's content. A release that raises it must go on reading the earlier ones.
_FORMAT = 1


def tuned_knobs(op: Op, arch: int, recipe: Recipe, pattern: Pattern) -> dict[str, int]:
    """Empty if there are none. `pipeline.build` passes over those that it cannot use."""
    try:
        found = json.loads(cache.read(_name(op, arch, recipe, pattern)) or b"")
        knobs = dict(found["knobs"]) if found["format"] == _FORMAT else {}
    except (KeyError, TypeError, ValueError):
        return {}
    return {name: value for name, value in knobs.items() if isinstance(value, int)}


def store_tuned(op: Op, entry: Entry) -> bool:
    """Makes later calls of this pattern use the entry's knobs. False if the cache cannot be written."""
    content = json.dumps({"format": _FORMAT, "knobs": dict(entry.knobs)})
    return cache.write(_name(op, entry.arch, entry.recipe, entry.pattern), content.encode())


def _name(op: Op, arch: int, recipe: Recipe, pattern: Pattern) -> str:
    call = [recipe.variant.inputs, recipe.variant.outputs, recipe.wrt, recipe.cotangents, recipe.accumulate]
    sizes = {dim.name: [isinstance(dim.size, int), dim.limit, dim.multiple_of] for dim in pattern.dims}
    layouts = {
        layout.tensor: [layout.alignment, *([dim, to_c(stride)] for dim, stride in layout.strides)]
        for layout in pattern.layouts
        if not layout.tensor.startswith(("saved.", "old."))  # as the first release spelt them
    }
    facts = [arch, call, recipe.piece, sizes, layouts, pattern.wide, pattern.deterministic]
    text = json.dumps(facts, sort_keys=True, default=lambda dtype: dtype.value)
    return f"tuned/{cache.digest(*op.text.split(), text)}"
