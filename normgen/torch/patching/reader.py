"""The one gate through which a `forward` gets anything from outside, while it is translated.

Each value that passes is guarded. The code gets a constant or a pure function as it is, a fake for a tensor,
a copy of a container or a Python function, and a read-only proxy for an object. Anything else is refused, so
the code can neither read what no guard checks nor change what outlives the call.
"""

import builtins
import copy
import dis
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from normgen.torch.patching import allowed
from normgen.torch.patching.guard import Guard, is_top_level
from normgen.torch.patching.introspection import Introspection
from normgen.torch.patching.namespace_proxies import ClassProxy, NamespaceProxy
from normgen.torch.patching.object_proxies import ModuleProxy, ObjectProxy
from normgen.torch.patching.proxy import FunctionProxy, MissingAttribute, Proxy, Taken
from normgen.torch.translation.recorder import Recorder, TracedInput, is_recordable
from normgen.torch.translation.refusal import Untranslatable

PLAIN = Tensor, nn.Parameter


class Reader:
    """Hands a `forward` what it asks for, and writes the guard for it."""

    def __init__(self, recorder: Recorder) -> None:
        self.guard, self._recorder = Guard(), recorder
        self.proxies: list[Proxy] = []
        self.tensors: dict[TracedInput, Taken] = {}
        self._by_real: dict[int, Taken] = {}
        self._paths: dict[int, str] = {}  # by which each was first reached
        self._by_given: dict[int, Taken] = {}
        self._copies: list[tuple[str, Any, list[Any]]] = []  # of containers: name, copy and contents
        self._scopes: list[_Globals] = []
        self._cells: list[tuple[str, CellType, Any]] = []
        self._settings: list[tuple[Any, ...]] = []  # each a function and its arguments
        self._tensor_attributes: set[str] = set()  # that every fake has
        self._introspection = Introspection(self)
        self._handled = sys.exception()

    def refuse(self, reason: str) -> NoReturn:
        raise self._recorder.refuse(reason)

    def origin(self, given: Any) -> Taken | None:
        return self._by_given.get(id(given))

    def take(self, expression: str, name: str, value: Any) -> Any:
        """What the code gets for a value, which the guard finds by `expression`."""
        if type(value) is tuple and 0 < len(value) <= 2:  # quicker to guard item by item
            return self._container(self._typed(expression, value), name, value)
        if allowed.is_constant(value) or allowed.is_pure(value):
            self.guard.expect(expression, value)
            return value
        if (taken := self._by_real.get(id(value))) is not None:
            if self._paths[id(value)] != expression:
                self.guard.fail_if(f"{expression} is not {taken.variable}")
            return taken.given
        self._paths[id(value)] = expression
        if (given := self._by_identity(name, value)) is not None:
            self.guard.expect(expression, value)
            return self._note(value, self.guard.name(value), given)
        if is_top_level(value):  # quicker to guard than by its path
            self.guard.expect(expression, value)
            return self._function(self.guard.name(value), value)
        return self._by_path(self._typed(expression, value), name, value)

    def check_writes(self, results: list[Tensor]) -> None:
        """Refuses code that has changed a copy, or has put an attribute on a tensor that outlives it."""
        fakes = [*results, *(given.fake for given in self._recorder.inputs)]
        changed = [
            *(name for name, copied, contents in self._copies if not _are_same(_contents(copied), contents)),
            *(name for scope in self._scopes for name in scope if not name.startswith("__")),
            *(name for name, cell, given in self._cells if cell.cell_contents is not given),
            *(name for fake in fakes for name in vars(fake).keys() - self._tensor_attributes),
        ]
        if changed:
            self.refuse(f"its forward changes `{changed[0]}`")

    def guard_settings(self) -> None:
        """Guards the settings that the code asked for. The modes must be the caller's again by now."""
        for function, *arguments in self._settings:
            self.guard.expect(self.guard.call(function, *arguments), function(*arguments))

    def close(self) -> None:
        """Lets go of the real objects, which cycles of references would keep until the next collection."""
        for proxy in self.proxies:
            vars(proxy).clear()
        vars(self).clear()

    def _note(self, real: Any, variable: str, given: Any) -> Any:
        self._by_real[id(real)] = self._by_given[id(given)] = Taken(real, variable, given)
        return given

    def _typed(self, expression: str, value: Any) -> str:
        """A variable for a value. A tensor's type is checked with its other traits."""
        variable = self.guard.variable(expression)
        if type(value) not in PLAIN:
            self.guard.expect(f"type({variable})", type(value))
        return variable

    def _by_identity(self, name: str, value: Any) -> Any:
        """What the code gets for a value that all modules share, such as a class. None for any other."""
        if (replacement := self._introspection.replacement(value)) is not None:
            return replacement
        if allowed.reads_a_setting(value):
            return partial(self._ask, value)
        if isinstance(value, ModuleType):
            return NamespaceProxy(self, value, self.guard.name(value)).handle
        if type(value) in allowed.AUTOCASTS:  # a decorator
            return copy.copy(value)
        if not isinstance(value, type):
            return None
        if value in allowed.AUTOCASTS:
            self._settings += [(torch.get_autocast_dtype, device) for device in ("cpu", "cuda")]
            return value
        if not issubclass(value, BaseException):
            return ClassProxy(self, value, self.guard.name(value)).handle
        return value

    def _check_handler(self, value: Any) -> None:
        """Refuses an `except` clause for an error that the real objects might not have raised."""
        error = sys.exception()
        is_handler = isinstance(value, type) and issubclass(value, BaseException)
        if is_handler and error is not self._handled and not isinstance(error, MissingAttribute | None):
            self.refuse(f"its forward catches a {type(error).__name__}")

    def _ask(self, setting: Callable[..., Any], *arguments: Any) -> Any:
        answer = setting(*arguments)
        self._settings.append((setting, *arguments))
        return answer

    def _by_path(self, variable: str, name: str, value: Any) -> Any:
        """What the code gets for a value of which each module may have its own."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._note(value, variable, self._fake(variable, name, value))
        if kind is FunctionType:
            return self._function(variable, value)
        if kind is MethodType:
            function = self.take(f"{variable}.__func__", name, value.__func__)
            return MethodType(function, self.take(f"{variable}.__self__", name, value.__self__))
        if kind is partial:
            parts = ("func", "args", "keywords")
            function, args, keywords = (
                self.take(f"{variable}.{of}", name, getattr(value, of)) for of in parts
            )
            return partial(function, *args, **keywords)
        if kind in (*allowed.SEQUENCES, *allowed.MAPPINGS, *allowed.SETS):
            return self._note(value, variable, self._container(variable, name, value))
        if not allowed.is_plain_object(value):
            what = "a function that may do more than compute" if callable(value) else f"a {kind.__name__}"
            self.refuse(f"its forward reads `{name}`, which is {what}")
        for other in self._by_real.values():
            if type(other.real) is kind:  # the code may have compared them
                self.guard.fail_if(f"{variable} is {other.variable}")
        proxy = (ModuleProxy if issubclass(kind, nn.Module) else ObjectProxy)(self, value, variable)
        return self._note(value, variable, proxy.handle)

    def _fake(self, variable: str, name: str, tensor: Tensor) -> Tensor:
        if type(tensor) not in PLAIN:
            self.refuse(f"`{name}` is a {type(tensor).__name__}")
        try:
            fake = self._recorder.input(name, tensor)
        except Untranslatable as reason:
            self.guard.expect(f"type({variable})", type(tensor))
            self.guard.fail_if(f"{self.guard.name(is_recordable)}({variable})")
            self.refuse(str(reason))
        self.tensors[self._recorder.inputs[-1]] = Taken(tensor, variable, fake)
        self._tensor_attributes.update(vars(fake))
        return fake

    def _container(self, variable: str, name: str, value: Any) -> Any:
        kind, guard = type(value), self.guard
        if len(value) > allowed.LONGEST_CONTAINER:
            self.refuse(f"its forward reads `{name}`, which has {len(value)} entries")
        if kind in allowed.SEQUENCES:
            guard.fail_if(f"len({variable}) != {len(value)}")
            copied = kind(self.take(f"{variable}[{place}]", name, item) for place, item in enumerate(value))
        elif not allowed.is_constant(keys := tuple(value)):
            self.refuse(f"its forward reads `{name}`, whose keys are not constants")
        else:
            guard.expect(f"tuple({variable})", keys)
            copied = value.copy()
            for key in keys if kind in allowed.MAPPINGS else ():
                copied[key] = self.take(guard.entry(variable, key), str(key), value[key])
        self._copies.append((name, copied, _contents(copied)))
        return copied

    def _function(self, variable: str, function: FunctionType) -> Any:
        """A copy whose globals, closure and defaults come through the gate."""
        code, name, cells = function.__code__, function.__name__, function.__closure__ or ()
        self.guard.expect(f"{variable}.__code__", code)
        if fault := next(_faults(code), None):
            self.refuse(f"`{name}` {fault}")
        proxy = FunctionProxy(self, function, variable)
        handle = self._note(function, variable, proxy.handle)  # first, since it may be in its own closure
        closure = []
        for place, (free, cell) in enumerate(zip(code.co_freevars, cells, strict=True)):
            given = self.take(f"{variable}.__closure__[{place}].cell_contents", free, cell.cell_contents)
            closure.append(CellType(given))
            self._cells.append((free, closure[-1], given))
        home = self.guard.name(function.__globals__) if is_top_level(function) else f"{variable}.__globals__"
        self._scopes.append(scope := _Globals(partial(self._global, home, function.__globals__)))
        scope["__builtins__"] = {"__import__": self._introspection.import_}
        proxy.replacement = FunctionType(code, scope, name, None, tuple(closure))
        for defaults in ("__defaults__", "__kwdefaults__"):
            if values := getattr(function, defaults):
                setattr(proxy.replacement, defaults, self.take(f"{variable}.{defaults}", name, values))
        return handle

    def _global(self, expression: str, scope: dict[str, Any], name: str) -> Any:
        table = self.guard.variable(expression)
        if name not in scope:
            self.guard.expect_missing(table, name)
            table, scope = self.guard.name(vars(builtins)), vars(builtins)
        if name not in scope:
            self.refuse(f"its forward reads `{name}`, which is not defined")
        self._check_handler(scope[name])
        return self.take(self.guard.entry(table, name), name, scope[name])


class _Globals(dict[str, Any]):
    """The globals of a copied function. It holds only what that function has written."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read

    def __missing__(self, name: str) -> Any:
        return self._read(name)


def _faults(code: CodeType) -> Iterator[str]:
    """What would let a function learn of the fakes without passing the gate."""
    if "__dict__" in code.co_names:
        yield "reads a `__dict__`"
    operations = pairwise(instruction.opname for instruction in dis.get_instructions(code))
    if ("PUSH_EXC_INFO", "POP_TOP") in operations:
        yield "catches every error"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _faults(constant)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
