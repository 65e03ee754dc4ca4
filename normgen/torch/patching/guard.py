"""Writes the function that tells whether all that a `forward` read is as it was, and fetches its tensors."""

import enum
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from normgen.runtime.code import PythonCode, as_tuple
from normgen.torch.patching.allowed import SINGLETONS, is_constant, is_written_in_c
from normgen.torch.patching.originals import unpatched

# Takes a module with the arguments and keywords of its call, and gives tensors or None.
Operands = Callable[[Any, Sequence[Any], dict[str, Any]], tuple[Any, ...] | None]
ROOT = "module0"  # the guard's variable for the module


def same(value: Any, expected: Any) -> bool:
    """Whether a value equals a constant. `==` would take 2 for 2.0, and 0.0 for -0.0."""
    if type(value) is not type(expected):
        return False
    if isinstance(value, tuple):
        return len(value) == len(expected) and all(map(same, value, expected))
    return bool(value == expected) and (bool(value) or repr(value) == repr(expected))


def is_importable(kind: type) -> bool:
    """Whether a class, or the one that it is a patch of, lives as long as its Python module."""
    if is_written_in_c(kind):
        return True
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is unpatched(kind)


def is_top_level(value: Any) -> bool:
    """Whether it is a function that a Python module defines once, and that so holds no model."""
    if type(value) is not FunctionType or "<" in value.__code__.co_qualname:  # as in `f.<locals>.g`
        return False
    home = sys.modules.get(value.__globals__.get("__name__", ""))
    return getattr(home, "__dict__", None) is value.__globals__


class Guard:
    """The lines of one guard.

    It finds each object by its path from the module or the arguments, and holds only constants, code and
    what a library defines. So it serves all modules of a class, and keeps no model alive.
    """

    def __init__(self) -> None:
        self._code = PythonCode(f"{ROOT}, args, kwargs", 0)
        self._names: dict[int, str] = {}  # by the id of an object
        self._members: dict[int, str] = {}  # by the id of a class
        self.strings: set[str] = set()  # that its lines hold: keys and constants
        self._variables: dict[str, str] = {}  # by expression
        self._lines: dict[str, bool] = {}  # whether each is a test

    def name(self, value: object) -> str:
        """An expression for this very object."""
        if type(value) is str:
            self.strings.add(value)
        if id(value) not in self._names:
            is_local = isinstance(value, type) and not is_importable(value)
            name = self._code.name(weakref.ref(value) if is_local else value)
            self._names[id(value)] = f"{name}()" if is_local else name
        return self._names[id(value)]

    def variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"found{len(self._variables)}"
            self._lines[f"{self._variables[expression]} = {expression}"] = False
        return self._variables[expression]

    def entry(self, table: str, key: Any) -> str:
        return f"{table}[{self.name(key)}]"

    def call(self, function: Any, *arguments: Any) -> str:
        return f"{self.name(function)}{as_tuple(map(self.name, arguments))}"

    def members(self, kind: type) -> str:
        """An expression for a class's `__dict__`."""
        if not is_importable(kind):
            return self.variable(f"{self.name(kind)}.__dict__")
        if id(kind) not in self._members:
            self._members[id(kind)] = self.name(vars(kind))
        return self._members[id(kind)]

    def fail_if(self, condition: str) -> None:
        self._lines[f"if {condition}: return None"] = True

    def expect_missing(self, table: str, key: Any) -> None:
        self.fail_if(f"{self.name(key)} in {table}")

    def expect(self, expression: str, value: Any) -> None:
        """Tests that an expression gives this value: an equal one if it is a constant, or else itself."""
        expected, kind = self.name(value), type(value)
        if expected.endswith("()"):  # a weak reference, which gives None once its class is gone
            self.fail_if(f"(value := {expression}) is not {expected} or value is None")
            return
        if kind in SINGLETONS or isinstance(value, enum.Enum) or not is_constant(value):
            self.fail_if(f"{expression} is not {expected}")
            return
        differs = f"not {self.name(same)}(value, {expected})"
        if kind in (int, str) or (kind is float and value):
            differs = f"(type(value) is not {kind.__name__} or value != {expected})"
        self.fail_if(f"(value := {expression}) is not {expected} and {differs}")

    def define(self, results: Sequence[str], with_tests: bool = True) -> Operands:
        """The guard as a function that returns `results`. Without its tests, it only fetches them."""
        lines = [line for line, is_test in self._lines.items() if with_tests or not is_test]
        self._code.body = [
            "try:",
            *(f"    {line}" for line in [*lines, f"return {as_tuple(results)}"]),
            "except (AttributeError, LookupError, TypeError, ValueError): return None",
        ]
        return self._code.define()
