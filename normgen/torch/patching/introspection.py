"""Python's built-ins that look into an object, made to answer for the real one and not its fake or proxy."""

import builtins
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normgen.torch.patching import allowed
from normgen.torch.patching.object_proxies import ObjectProxy, SuperProxy
from normgen.torch.patching.proxy import MISSING, Gate, Handle, MissingAttribute, Proxy, proxy_of

_NUMBERS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Introspection:
    """`isinstance`, `getattr`, `super` and their kin, as the code under one reader gets them."""

    def __init__(self, reader: Gate) -> None:
        self._reader, self._any_tensor = reader, torch.empty(0, device="cpu")

    def replacement(self, function: Any) -> Callable[..., Any] | None:
        names = "isinstance", "issubclass", "type", "callable", "getattr", "hasattr", "super"
        name = next((name for name in names if getattr(builtins, name) is function), None)
        return None if name is None else getattr(self, f"_{name}")

    def import_(
        self, name: str, scope: Any = None, own: Any = None, names: Any = None, level: int = 0
    ) -> Any:
        if type(names) is list:  # not an import statement, but a library in C
            return builtins.__import__(name, None, None, names, level)
        if level or name not in sys.modules:
            self._reader.refuse(f"its forward imports `{name}`")
        name, guard = name if names else name.partition(".")[0], self._reader.guard
        return self._reader.take(guard.entry(guard.name(sys.modules), name), name, sys.modules[name])

    def _real(self, given: Any) -> Any:
        """The object that the plain model would have, or one of the same type."""
        if origin := _proxy(given) or self._reader.origin(given):
            return origin.real
        if type(given) is tuple:
            return tuple(map(self._real, given))
        return self._any_tensor if issubclass(type(given), Tensor) else _NUMBERS.get(type(given), given)

    def _isinstance(self, given: Any, kinds: Any) -> bool:
        return isinstance(self._real(given), self._real(kinds))

    def _issubclass(self, kind: Any, kinds: Any) -> bool:
        return issubclass(self._real(kind), self._real(kinds))

    def _callable(self, given: Any) -> bool:
        return callable(self._real(given))

    def _type(self, given: Any) -> Any:
        if isinstance(proxy := _proxy(given), ObjectProxy):
            return proxy.usual_attribute("__class__")
        kind = type(self._real(given))
        return self._reader.take(self._reader.guard.name(kind), "type", kind)

    def _hasattr(self, given: Any, name: str) -> bool:
        return self._getattr(given, name, absent := object()) is not absent

    def _getattr(self, given: Any, name: str, default: Any = MISSING) -> Any:
        try:
            return getattr(given, name) if _proxy(given) else self._attribute(given, name)
        except MissingAttribute:  # and no other, since a property may have asked a fake in vain
            if default is MISSING:
                raise
        return default

    def _attribute(self, given: Any, name: str) -> Any:
        """Reads an attribute of a tensor or a constant. A library may have put one on a parameter."""
        reader, real, is_tensor = self._reader, self._real(given), issubclass(type(given), Tensor)
        if name.startswith("__") or not (is_tensor or allowed.is_constant(given)):
            reader.refuse(f"its forward looks for `{name}` in a {type(real).__name__}")
        if hasattr(type(real), name):
            return getattr(given, name)
        if is_tensor:
            guard = reader.guard
            guard.fail_if(guard.call(hasattr, type(real), name))
            if taken := reader.origin(given):
                table = f"{taken.variable}.__dict__"
                if name in vars(real):
                    return reader.take(guard.entry(table, name), name, vars(real)[name])
                guard.expect_missing(table, name)
        raise MissingAttribute(f"{type(real).__name__!r} object has no attribute {name!r}")

    def _super(self, *arguments: Any) -> Any:
        if not arguments:
            frame = sys._getframe(1)
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        kind, instance = arguments
        if not isinstance(proxy := _proxy(instance), ObjectProxy):
            self._reader.refuse("its forward calls `super` for a class")
        return SuperProxy(self._real(kind), proxy).handle


def _proxy(given: Any) -> Proxy | None:
    return proxy_of(given) if type(given) is Handle else None
