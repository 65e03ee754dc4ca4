"""Other frameworks. Each is imported only when one of its arrays reaches an op."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normgen.interop import eager, registered, traced

__all__ = ["eager", "registered", "traced"]


# Unlike an import statement in a function, this costs nothing after its first use.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'normgen.interop' has no attribute {name!r}")
    return import_module(f"normgen.interop.{name}")
