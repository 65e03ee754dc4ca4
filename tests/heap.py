"""Control of the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from normgen.runtime.fastpath import FastPaths

_frozen: list[FastPaths] = []


def freeze() -> None:
    """Spares the collector all that imports have made, which is most of PyTorch and JAX."""
    _frozen[:] = all_fast_paths()  # the collector will no longer find them
    gc.freeze()


def all_fast_paths() -> list[FastPaths]:
    return _frozen + [paths for paths in gc.get_referrers(FastPaths) if type(paths) is FastPaths]


@contextmanager
def without_collections() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
