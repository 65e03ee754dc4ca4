"""Results of normgen's slow steps, such as translations and plans, in memory and in the disk cache."""

import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from normgen.resources import STD_FUNCTIONS, TEMPLATES
from normgen.store import cache

Result = TypeVar("Result")
_MOST_IN_MEMORY = 1 << 14

_in_memory: dict[str, Any] = {}


def _edition() -> str:
    """Any change to normgen's own files makes all earlier results a miss."""
    package, total = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *TEMPLATES.rglob("*.cu*"), STD_FUNCTIONS]):
        total.update(path.read_bytes())
    return total.hexdigest()[:16]


EDITION = _edition()  # now, since an upgrade may replace the files under a running process


def remembered(kind: str, key: str, compute: Callable[[], Result]) -> Result:
    """What `compute` gives, which must follow from `key` alone."""
    name = f"{kind}/{EDITION}/{cache.digest(key)}"
    if name in _in_memory:
        return _in_memory[name]
    stored = cache.read(name)
    result = compute() if stored is None else pickle.loads(stored)
    if stored is None:
        cache.write(name, pickle.dumps(result))
    if len(_in_memory) >= _MOST_IN_MEMORY:
        _in_memory.clear()
    _in_memory[name] = result
    return result
