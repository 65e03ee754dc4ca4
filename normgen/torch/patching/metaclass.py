"""Makes a patched class pass for its original, with all code that compares, changes or walks classes."""

from functools import cache
from typing import Any

from normgen.torch.patching.originals import WRAPPER, unpatched

_SHOWS_ORIGINAL_BASES = "_shows_original_bases"
_MRO, _BASES = vars(type)["__mro__"], vars(type)["__bases__"]


class _Classes(tuple[type, ...]):
    """Dynamo resolves `super()` with `index`, which would take the patched class for the original."""

    def index(self, kind: Any, *bounds: Any) -> int:
        return tuple(map(id, self)).index(id(kind), *bounds)


class _Patched(type):
    """Quantization, Opacus and many a training script look a module's class up in a table."""

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and unpatched(cls) is unpatched(other)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return type.__hash__(unpatched(cls))

    def __setattr__(cls, name: str, value: Any) -> None:
        if (owner := _owner(cls, name)) is cls:
            super().__setattr__(name, value)
        else:
            setattr(owner, name, value)

    def __delattr__(cls, name: str) -> None:
        if (owner := _owner(cls, name)) is cls:
            super().__delattr__(name)
        else:
            delattr(owner, name)


def _mro(kind: type) -> _Classes:
    return _Classes(_MRO.__get__(kind))


def _bases(kind: type) -> tuple[type, ...]:
    return _BASES.__get__(unpatched(kind) if _SHOWS_ORIGINAL_BASES in vars(kind) else kind)


def _owner(kind: type, name: str) -> type:
    """A member belongs to the original, unless the patched class has its own or is still being made."""
    members = vars(kind)
    return kind if name in members or WRAPPER not in members or name.startswith("__") else unpatched(kind)


def metaclass_for(kind: type) -> type:
    return type(kind) if isinstance(kind, _Patched) else _derived_from(type(kind))


@cache
def _derived_from(metaclass: type) -> type:
    members = {"__mro__": property(_mro), "__bases__": property(_bases, _BASES.__set__)}
    return type("Patched", (_Patched, metaclass), members)


def show_bases_of_original(patched: type) -> None:
    """For a patch of a library's derived class. The library finds its way back by the first base."""
    type.__setattr__(patched, _SHOWS_ORIGINAL_BASES, True)
