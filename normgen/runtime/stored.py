"""What outlives a process besides cubins: the patterns that were compiled, and tuning results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import normgen
from normgen.ir.dtypes import DType
from normgen.ir.op import Op
from normgen.passes.specialize import Variant
from normgen.runtime import cache
from normgen.runtime.programs import Recipe
from normgen.schedule.formula import Operation
from normgen.schedule.pattern import Dim, Layout, Pattern

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """The arguments of one `pipeline.build`."""

    op: str
    arch: int
    recipe: Recipe
    pattern: Pattern
    knobs: tuple[tuple[str, int], ...] = ()


_CLASSES: dict[str, Any] = {
    kind.__name__: kind for kind in (Entry, Recipe, Variant, Pattern, Dim, Layout, Operation)
}


def encode(value: Any) -> Any:
    """For JSON."""
    if isinstance(value, DType):
        return {"DType": value.value}
    if type(value).__name__ in _CLASSES:
        return {type(value).__name__: [encode(getattr(value, field.name)) for field in fields(value)]}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def decode(value: Any) -> Any:
    """Raises KeyError, TypeError or ValueError for what `encode` did not write."""
    if isinstance(value, dict):
        ((name, content),) = value.items()
        return DType(content) if name == "DType" else _CLASSES[name](*decode(content))
    return tuple(decode(item) for item in value) if isinstance(value, list) else value


def _name(kind: str, op: Op, *parts: Any) -> str:
    """Another format or release has other names, so it never reads these files."""
    return f"{kind}/{cache.digest(str(FORMAT), normgen.__version__, op.text, json.dumps(encode(parts)))}"


def _read(name: str) -> Any:
    content = cache.read(name)
    try:
        return decode(json.loads(content)) if content else ()
    except (KeyError, TypeError, ValueError):
        return ()


def _write(name: str, value: Any) -> bool:
    return cache.write(name, json.dumps(encode(value)).encode())


def tuned_knobs(op: Op, arch: int, recipe: Recipe, pattern: Pattern) -> dict[str, int]:
    """Empty if there are none."""
    return dict(_read(_name("tuned", op, arch, recipe, pattern)))


def store_tuned(op: Op, entry: Entry) -> bool:
    """Makes later calls of this pattern use the entry's knobs. False if the cache cannot be written."""
    return _write(_name("tuned", op, entry.arch, entry.recipe, entry.pattern), entry.knobs)


def built_entries(op: Op) -> tuple[Entry, ...]:
    return _read(_name("built", op))


def store_built(op: Op, entries: Sequence[Entry]) -> bool:
    """Tells `load(spec, jit=False)` which patterns of an op were compiled into the disk cache."""
    earlier = [entry for entry in built_entries(op) if entry not in entries]
    return _write(_name("built", op), [*entries, *earlier])
