"""Proxies of classes and of Python modules."""

from types import ModuleType
from typing import Any

import torch

from normgen.torch.patching.object_proxies import TemporaryProxy
from normgen.torch.patching.proxy import MISSING, MissingAttribute, Proxy


class ClassProxy(Proxy):
    """The proxy of a class. Calling it makes a temporary object."""

    def attribute(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return self.gate.take(f"{self.variable}.{name}", name, getattr(self.real, name))
        if issubclass(self.real, torch.autograd.Function):
            self.gate.refuse(f"it runs `{self.real.__name__}`, which has a gradient of its own")
        if name in (members := getattr(self.real, "__members__", {})):  # of an enumeration
            return self.gate.take(f"getattr({self.variable}, {self.guard.name(name)})", name, members[name])
        path, member = self._member(self.real.__mro__, name)
        if member is not MISSING:
            return self._bound(path, name, member, None, self.real)
        if hasattr(type(self.real), name) or hasattr(type(self.real), "__getattr__"):
            super().attribute(name)
        raise MissingAttribute(f"type object {self.real.__name__!r} has no attribute {name!r}")

    def special(self, name: str) -> Any:
        return self._make if name == "__call__" else super().special(name)

    def _make(self, *args: Any, **kwargs: Any) -> Any:
        made = TemporaryProxy(self.gate, self.real)
        made.special("__init__")(*args, **kwargs)
        return made.handle


class NamespaceProxy(Proxy):
    """The proxy of a Python module, such as `torch`."""

    def attribute(self, name: str) -> Any:
        entries, is_pytorchs = vars(self.real), self.real.__name__.partition(".")[0] == "torch"
        is_computed = hasattr(type(self.real), name) or (
            name not in entries and ("__getattr__" in entries or type(self.real) is not ModuleType)
        )
        if is_computed and not is_pytorchs:
            super().attribute(name)
        if is_computed and hasattr(self.real, name):  # such as `torch.backends.cudnn.enabled`
            path = self.guard.call(getattr, self.real, name)
            return self.gate.take(path, name, getattr(self.real, name))
        if (found := self._entry(self.guard.name(entries), entries, name)) is MISSING:
            raise MissingAttribute(f"module {self.real.__name__!r} has no attribute {name!r}")
        return found
