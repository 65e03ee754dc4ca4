"""Read-only proxies for the objects that a `forward` reaches: modules, classes, functions and the like.

A proxy looks attributes up as Python would, guards each step, and passes what it finds through the reader.
The code itself holds only the proxy's `handle`.
"""

from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn, Protocol

from normgen.torch.patching.allowed import is_written_in_c
from normgen.torch.patching.guard import Guard
from normgen.torch.patching.originals import WRAPPER, is_patched

MISSING: Any = object()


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
    """The base of all proxies. It allows no read. `variable` is the guard's expression for the object."""

    shows_class = False  # or else the handle has its own `__class__`, which any `isinstance` asks for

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
    """The proxy of a Python function. It can only be called, and then calls `replacement`."""

    replacement: Callable[..., Any]

    def special(self, name: str) -> Any:
        return self.replacement if name == "__call__" else super().special(name)


class Handle:
    """What the code holds in place of an object. An operator that is not defined here raises a TypeError."""

    __slots__ = ("proxy",)

    def __init__(self, proxy: Proxy) -> None:
        object.__setattr__(self, "proxy", proxy)

    def __getattribute__(self, name: str) -> Any:
        proxy = proxy_of(self)
        return Handle if name == "__class__" and not proxy.shows_class else proxy.attribute(name)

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
