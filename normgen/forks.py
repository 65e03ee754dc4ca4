"""How many threads to start, and how a forked process, such as a `DataLoader`'s worker, does without them."""

import importlib
import os
import sys
import threading
from functools import cached_property
from types import ModuleType
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()
_imports: dict[Any, int] = {}  # for each import that is under way, a lock and the thread that holds it


def usable_cores() -> int:
    """Those that this process may run on, which a launcher or a container may have narrowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def new_lock() -> Any:
    """A reentrant lock that is free in a forked child, whichever thread held it in the parent."""
    _locks.add(lock := threading.RLock())
    return lock


def import_module(name: str) -> ModuleType:
    """A fork waits for it, since the child could neither finish nor repeat half an import."""
    with (lock := threading.Lock()):
        _imports[lock] = threading.get_ident()
        try:
            return importlib.import_module(name)
        finally:
            del _imports[lock]


def _wait_for_imports() -> None:
    while locks := [lock for lock, thread in _imports.copy().items() if thread != threading.get_ident()]:
        with locks[0]:
            pass


def _free_locks() -> None:
    for lock in [*_locks, *_locks_of_properties()]:
        lock._at_fork_reinit()


def _locks_of_properties() -> list[Any]:
    """Before Python 3.12, a `cached_property` holds one lock for all instances while it computes."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("normgen."))
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    members = (member for each in classes for member in vars(each).values())
    return [each.lock for each in members if type(each) is cached_property and hasattr(each, "lock")]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_imports, after_in_child=_free_locks)
