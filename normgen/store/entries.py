"""The patterns that were compiled, in a form that outlives the process."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import normgen
from normgen.binding.programs import Recipe
from normgen.ir.dtypes import DType
from normgen.ir.op import Op
from normgen.passes.specialize import Variant
from normgen.schedule.int_expr import Operation
from normgen.schedule.pattern import Dim, Layout, Pattern
from normgen.schedule.profiles.profile import Profile
from normgen.store import cache

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """The arguments of one `pipeline.build`."""

    op: str
    arch: int
    profile: Profile  # that it was planned with. Its kernels run on every card of the architecture.
    recipe: Recipe
    pattern: Pattern
    knobs: tuple[tuple[str, int], ...] = ()


_CLASSES: dict[str, Any] = {
    kind.__name__: kind for kind in (Entry, Profile, Recipe, Variant, Pattern, Dim, Layout, Operation)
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


def _built_folder(op: Op) -> str:
    """Another format or release has another folder, so it never reads these files."""
    return f"built/{cache.digest(str(FORMAT), normgen.__version__, op.text)}"


def built_entries(op: Op) -> tuple[Entry, ...]:
    """Those of the latest `store_built` first."""
    entries: list[Entry] = []
    for name in cache.names(_built_folder(op)):
        with suppress(KeyError, TypeError, ValueError):
            entries += decode(json.loads(cache.read(name) or b""))
    return tuple(dict.fromkeys(entries))


def store_built(op: Op, entries: Sequence[Entry]) -> bool:
    """Tells `load(spec, jit=False)` which patterns of an op were compiled into the disk cache."""
    # A file for each list, so that processes which compile at once keep each other's.
    text = json.dumps(encode(list(entries)))
    return cache.write(f"{_built_folder(op)}/{cache.digest(text)}", text.encode())
