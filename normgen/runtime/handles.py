"""Names for operators, for the graphs of other frameworks, which hold text but no Python objects."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import normgen
from normgen.errors import CallError
from normgen.ir.op import Op
from normgen.runtime import cache

_serial = itertools.count()
_living: WeakValueDictionary[str, Any] = WeakValueDictionary()
_pinned: dict[str, Any] = {}


def new_handle(operator: Any, op: Op) -> str:
    """It changes with the formula and the release, because frameworks keep compiled graphs on disk."""
    handle = f"{op.name}:{cache.digest(op.text, normgen.__version__)[:16]}:{next(_serial)}"
    _living[handle] = operator
    return handle


def pin(handle: str) -> Any:
    """The operator, which from now on is never freed: a graph may call it at any later time."""
    if handle not in _pinned:
        if handle not in _living:
            raise CallError(f"the graph calls `{handle}`, which is no op of this process; trace it again")
        _pinned[handle] = _living[handle]
    return _pinned[handle]
