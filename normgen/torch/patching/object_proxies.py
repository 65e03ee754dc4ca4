"""Proxies of instances: PyTorch modules, configurations and other objects written in Python."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType, WrapperDescriptorType
from typing import Any, NoReturn

from torch import nn

from normgen.torch.patching import private
from normgen.torch.patching.allowed import is_constant
from normgen.torch.patching.originals import unpatched
from normgen.torch.patching.proxy import MISSING, Gate, MissingAttribute, Proxy

MODULE_GETATTR = nn.Module.__getattr__  # torch.fx replaces it while it traces
_MODULE_CALL = nn.Module.__call__


class AttributesProxy(Proxy):
    """The proxy of a `__dict__`, which may be read key by key. `find` gives an entry or MISSING."""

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
    """The proxy of an object whose state is all in its `__dict__`."""

    shows_class = True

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
        """Reads an item of a subclass of `dict`, such as a registry of activations."""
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
    """The proxy of an `nn.Module`, which also has parameters, buffers, children and hooks."""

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
    """The proxy of an object that the call itself makes, such as an activation. It may be written."""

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
    """The proxy of `super(kind, instance)`."""

    def __init__(self, kind: type, instance: ObjectProxy) -> None:
        super().__init__(instance.gate, super(kind, instance.real), instance.variable)
        bases = type(instance.real).__mro__
        self._instance, self._bases = instance, bases[list(map(id, bases)).index(id(kind)) + 1 :]

    def attribute(self, name: str) -> Any:
        if (found := self._instance.inherited(self._bases, name)) is MISSING:
            raise MissingAttribute(f"'super' object has no attribute {name!r}")
        return found
