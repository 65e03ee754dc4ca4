"""Read-only proxies for the objects that a `forward` reaches: modules, classes, functions and the like.

A proxy looks attributes up as Python would, guards each step, and passes what it finds through the reader.
The code itself holds only the proxy's `handle`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import nn

from normgen.torch.patching import private
from normgen.torch.patching.allowed import is_constant, is_written_in_c
from normgen.torch.patching.guard import Guard
from normgen.torch.patching.originals import WRAPPER, is_patched, unpatched

MISSING: Any = object()
MODULE_GETATTR = nn.Module.__getattr__  # torch.fx replaces it while it traces
_MODULE_CALL = nn.Module.__call__


class Taken(NamedTuple):
    """An object that has passed the gate."""

    real: Any
    variable: str  # the guard's expression for it
    given: Any  # what the code has in its place


class Gate(Protocol):
    """The reader, as far as proxies and built-ins need it."""

    guard: Guard
    proxies: list["Proxy"]

    def take(self, expression: str, name: str, value: Any) -> Any: ...

    def origin(self, given: Any) -> Taken | None: ...

    def refuse(self, reason: str) -> NoReturn: ...


class MissingAttribute(AttributeError):
    """An attribute that the real object lacks too."""


class Proxy:
    """Allows no read. `variable` is the guard's expression for the real object."""

    def __init__(self, gate: Gate, real: Any, variable: str) -> None:
        self.gate, self.guard, self.real, self.variable = gate, gate.guard, real, variable
        self.handle: Any = Handle(self)
        gate.proxies.append(self)

    def attribute(self, name: str) -> Any:
        self.gate.refuse(f"its forward reads `{name}` of a {type(self.real).__name__}")

    def assign(self, name: str, given: Any) -> None:
        self.gate.refuse(f"its forward changes `{name}`")

    def special(self, name: str) -> Any:
        """The method that an operator such as `len` or a call uses, or MISSING."""
        return MethodType(getattr(object, name), self.handle) if name in ("__eq__", "__hash__") else MISSING

    def _entry(self, table: str, entries: Any, name: str) -> Any:
        """What the code gets for an entry of a dictionary, or MISSING."""
        if name not in entries:
            self.guard.expect_missing(table, name)
            return MISSING
        return self.gate.take(self.guard.entry(table, name), name, entries[name])

    def _member(self, bases: Sequence[type], name: str, is_exact: bool = True) -> tuple[str, Any]:
        """The path and value of the first member of this name in `bases`, or MISSING for the value.

        Unless `is_exact`, one count of a class's members guards all the names that it lacks.
        """
        for base in bases:
            members = vars(base)
            table = "" if is_written_in_c(base) else self.guard.members(base)
            if is_patched(base) and (name != "forward" or members[name] is members[WRAPPER]):
                if name == "forward":  # all else that is set on a patched class goes to its original
                    entries = (self.guard.entry(table, each) for each in (name, WRAPPER))
                    self.guard.fail_if(" is not ".join(entries))
                continue
            if name in members:
                return self.guard.entry(table, name) if table else "", members[name]
            if table and is_exact:
                self.guard.expect_missing(table, name)
            elif table:
                self.guard.fail_if(f"len({table}) != {len(members)}")
        return "", MISSING

    def _bound(self, path: str, name: str, member: Any, instance: Any, kind: type) -> Any:
        """What the code gets for a member of the class `kind`, through an instance's handle or None."""
        gate, sort = self.gate, type(member)
        if path and (sort in (staticmethod, classmethod) or (sort is property and instance is not None)):
            self.guard.expect(f"type({path})", sort)
            part = "fget" if sort is property else "__func__"
            function = gate.take(f"{path}.{part}", name, getattr(member, part))
            if sort is classmethod:
                return MethodType(function, gate.take(self.guard.name(kind), name, kind))
            return function(instance) if sort is property else function
        if not path or (sort is not FunctionType and hasattr(sort, "__get__")):
            gate.refuse(f"its forward reads `{name}` of a {kind.__name__}")
        found = gate.take(path, name, member)
        return MethodType(found, instance) if sort is FunctionType and instance is not None else found


class FunctionProxy(Proxy):
    """Can only be called, and then calls `replacement`."""

    replacement: Callable[..., Any]

    def special(self, name: str) -> Any:
        return self.replacement if name == "__call__" else super().special(name)


class AttributesProxy(Proxy):
    """For an object's `__dict__`, which may be read key by key. `find` gives an entry or MISSING."""

    def __init__(self, gate: Gate, find: Callable[[str], Any]) -> None:
        super().__init__(gate, {}, "")
        self._find = find

    def attribute(self, name: str) -> Any:
        return self._get if name == "get" else super().attribute(name)

    def special(self, name: str) -> Any:
        if name == "__contains__":
            return lambda key: self._find(key) is not MISSING
        if name != "__getitem__":
            self.gate.refuse("its forward reads a whole `__dict__`")
        return self._item

    def _get(self, key: str, default: Any = None) -> Any:
        return default if (found := self._find(key)) is MISSING else found

    def _item(self, key: str) -> Any:
        if (found := self._find(key)) is MISSING:
            raise KeyError(key)
        return found


class ObjectProxy(Proxy):
    """For an object whose state is all in its `__dict__`."""

    def attribute(self, name: str) -> Any:
        try:
            return self.special("__getattribute__")(name)
        except MissingAttribute:
            if (fallback := self.special("__getattr__")) is MISSING:
                raise
        return fallback(name)

    def special(self, name: str) -> Any:
        return self.inherited(type(self.real).__mro__, name, is_exact=False)

    def inherited(self, bases: Sequence[type], name: str, is_exact: bool = True) -> Any:
        """The first member of this name in `bases`, bound to the object, or MISSING."""
        path, member = self._member(bases, name, is_exact)
        if member is MISSING:
            return member
        if (modelled := self._model(name, member)) is None:
            return self._bound(path, name, member, self.handle, type(self.real))
        if path:
            self.guard.expect(path, member)
        return modelled

    def _model(self, name: str, member: Any) -> Callable[..., Any] | None:
        """What takes the place of a method that cannot run on a handle."""
        if member is object.__eq__ or member is object.__hash__:
            return MethodType(member, self.handle)
        if member is dict.__getitem__:
            return self._item
        is_usual = name == "__getattribute__" and type(member) is WrapperDescriptorType
        return self.usual_attribute if is_usual else None

    def _item(self, key: Any) -> Any:
        """Of a subclass of `dict`, such as a registry of activations."""
        if not (is_constant(key) and dict.__contains__(self.real, key)):
            self.gate.refuse(f"its forward looks in vain in a {type(self.real).__name__}")
        path = f"{self.guard.name(dict.get)}({self.variable}, {self.guard.name(key)})"
        return self.gate.take(path, str(key), dict.get(self.real, key))

    def usual_attribute(self, name: str) -> Any:
        """`object.__getattribute__`."""
        kind = type(self.real)
        if name == "__class__":
            return self.gate.take(self.guard.name(unpatched(kind)), name, unpatched(kind))
        if name == "__dict__":
            return AttributesProxy(self.gate, self._own).handle
        _, member = self._member(kind.__mro__, name, is_exact=False)
        is_data = hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
        if not is_data and kind is not object and (found := self._own(name)) is not MISSING:
            return found
        if member is MISSING:
            self._missing(name)
        return self.inherited(kind.__mro__, name)

    def _table(self) -> str:
        return self.guard.variable(f"{self.variable}.__dict__")

    def _own(self, name: str) -> Any:
        return self._entry(self._table(), vars(self.real), name)

    def _missing(self, name: str) -> NoReturn:
        raise MissingAttribute(f"{type(self.real).__name__!r} object has no attribute {name!r}")


class ModuleProxy(ObjectProxy):
    """For an `nn.Module`, which also has parameters, buffers and children, and hooks when it is called."""

    def _model(self, name: str, member: Any) -> Callable[..., Any] | None:
        if member is MODULE_GETATTR:
            return self._registered
        return self._call if member is _MODULE_CALL else super()._model(name, member)

    def _registered(self, name: str) -> Any:
        """`nn.Module.__getattr__`. A module keeps a name in one registry at most."""
        own = vars(self.real)
        for registry in [each for each in private.REGISTRIES if name in own[each]] or private.REGISTRIES:
            table = self.guard.variable(self.guard.entry(self._table(), registry))
            if (found := self._entry(table, own[registry], name)) is not MISSING:
                return found
        self._member(type(self.real).__mro__, name)
        self._missing(name)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        hooks = self._hooks() | {self.guard.name(of): of for of in private.GLOBAL_HOOKS}
        hooked = " or ".join(hooks)
        if any(hooks.values()):
            self.guard.fail_if(f"not ({hooked})")
            self.gate.refuse(f"its child {type(self.real).__name__} has hooks")
        self.guard.fail_if(hooked)
        return self.attribute("forward")(*args, **kwargs)

    def _hooks(self) -> dict[str, Any]:
        """The module's own dictionaries of hooks, by their paths."""
        return {self.guard.entry(self._table(), name): vars(self.real)[name] for name in private.HOOKS}


class TemporaryProxy(ModuleProxy):
    """For an object or module that the call itself makes, such as an activation. It may be written."""

    def __init__(self, gate: Gate, kind: type) -> None:
        is_usual = type(kind).__call__ is type.__call__ and kind.__new__ is object.__new__
        if not is_usual or hasattr(kind, "__del__"):
            gate.refuse(f"its forward makes a {kind.__name__}")
        super().__init__(gate, object.__new__(kind), "")
        self._attributes: dict[str, Any] = {}

    def assign(self, name: str, given: Any) -> None:
        kind = type(self.real)
        is_usual = kind.__setattr__ in (object.__setattr__, nn.Module.__setattr__)
        if not is_usual or hasattr(self._member(kind.__mro__, name)[1], "__set__"):
            super().assign(name, given)
        self._attributes[name] = given

    def _model(self, name: str, member: Any) -> Callable[..., Any] | None:
        if member is nn.Module.__init__:
            return partial(self.assign, "training", True)
        return (lambda: None) if member is object.__init__ else super()._model(name, member)

    def _own(self, name: str) -> Any:
        return self._attributes.get(name, MISSING)

    def _registered(self, name: str) -> Any:
        self._missing(name)

    def _hooks(self) -> dict[str, Any]:
        return {}


class SuperProxy(Proxy):
    """`super(kind, instance)`."""

    def __init__(self, kind: type, instance: ObjectProxy) -> None:
        super().__init__(instance.gate, super(kind, instance.real), instance.variable)
        bases = type(instance.real).__mro__
        self._instance, self._bases = instance, bases[list(map(id, bases)).index(id(kind)) + 1 :]

    def attribute(self, name: str) -> Any:
        if (found := self._instance.inherited(self._bases, name)) is MISSING:
            raise MissingAttribute(f"'super' object has no attribute {name!r}")
        return found


class ClassProxy(Proxy):
    """For a class."""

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
    """For a Python module."""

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


class Handle:
    """What the code holds in place of an object. An operator that is not defined here raises a TypeError."""

    __slots__ = ("proxy",)

    def __init__(self, proxy: Proxy) -> None:
        object.__setattr__(self, "proxy", proxy)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__" and not isinstance(proxy_of(self), ObjectProxy):  # `isinstance` asks
            return Handle
        return proxy_of(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        proxy_of(self).assign(name, value)

    def __delattr__(self, name: str) -> None:
        Proxy.assign(proxy_of(self), name, MISSING)

    def __repr__(self) -> str:
        proxy: Proxy = proxy_of(self)
        proxy.gate.refuse(f"its forward formats a {type(proxy.real).__name__}")

    def __bool__(self) -> bool:
        methods = map(proxy_of(self).special, ("__bool__", "__len__"))
        return next((bool(method()) for method in methods if method is not MISSING), True)

    def __eq__(self, other: object) -> Any:
        return _operate(self, "__eq__")(other)

    def __hash__(self) -> int:
        return _operate(self, "__hash__")()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _operate(self, "__call__")(*args, **kwargs)

    def __len__(self) -> int:
        return _operate(self, "__len__")()

    def __iter__(self) -> Iterator[Any]:
        return _operate(self, "__iter__")()

    def __contains__(self, key: Any) -> bool:
        return _operate(self, "__contains__")(key)

    def __getitem__(self, key: Any) -> Any:
        return _operate(self, "__getitem__")(key)


proxy_of: Callable[[Handle], Any] = vars(Handle)["proxy"].__get__


def _operate(handle: Handle, name: str) -> Any:
    if (method := proxy_of(handle).special(name)) is MISSING:
        raise TypeError(f"a {type(proxy_of(handle).real).__name__} has no {name}")
    return method
