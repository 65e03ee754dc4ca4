"""The adapters as attributes, such as `plugins.torch`, each imported on first use.

A compiler that traces a call evaluates an attribute, where it would stumble over an import.
"""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from normgen.forks import import_module

_FOLDER = "normgen.adapters"


def __getattr__(package: str) -> Any:
    if not _exists(package):
        raise AttributeError(f"normgen has no adapter for {package!r}")
    return globals().setdefault(package, import_module(f"{_FOLDER}.{package}"))


@lru_cache
def adapters_for(kind: type) -> list[Any]:
    """Those of the packages that a class and its bases come from."""
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return [__getattr__(package) for package in packages if _exists(package)]


def _exists(package: str) -> bool:
    return package[:1].isalpha() and find_spec(f"{_FOLDER}.{package}") is not None
