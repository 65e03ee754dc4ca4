"""The built-in library: every op of the `.norm` files in this folder, each file read on first use."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import normgen

if TYPE_CHECKING:
    from normgen.runtime.library import Library

_DECLARATION = re.compile(r"^(?:op|norm|gather)\s+(\w+)", re.MULTILINE)


@cache
def _files() -> dict[str, Path]:
    """The file that declares each op."""
    paths = sorted(Path(__file__).parent.glob("*.norm"))
    return {name: path for path in paths for name in _DECLARATION.findall(path.read_text("utf-8"))}


@cache
def _library(path: Path) -> "Library":
    return normgen.load(path)


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_files())
    if name not in _files():
        raise AttributeError(f"normgen.std has no op {name!r}; dir(normgen.std) lists its ops")
    return globals().setdefault(name, _library(_files()[name])[name])


def __dir__() -> list[str]:
    return list(_files())
