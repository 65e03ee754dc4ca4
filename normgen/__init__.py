"""Compiles normalization and gather formulas into CUDA, forward and backward."""

from typing import TYPE_CHECKING, Any

from normgen import std
from normgen.errors import BadIndex, CallError, DeviceError, Error, SpecError
from normgen.forks import import_module

if TYPE_CHECKING:
    from normgen.device.faults import synchronize
    from normgen.runtime.library import Library, load, loads
    from normgen.runtime.operator import Operator
    from normgen.runtime.pullback import Gradients, Pullback

__version__ = "0.3.0"
__all__ = [
    "BadIndex",
    "CallError",
    "DeviceError",
    "Error",
    "Gradients",
    "Library",
    "Operator",
    "Pullback",
    "SpecError",
    "load",
    "loads",
    "std",
    "synchronize",
]

# Imported on first use, so that importing one stage of the compiler does not import all the others.
_HOMES = {
    "Gradients": "runtime.pullback",
    "Library": "runtime.library",
    "Operator": "runtime.operator",
    "Pullback": "runtime.pullback",
    "load": "runtime.library",
    "loads": "runtime.library",
    "synchronize": "device.faults",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'normgen' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"normgen.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
