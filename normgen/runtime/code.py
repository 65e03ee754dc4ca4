"""Python functions written for one kind of call: a small kernel is quicker than a loop over its arguments.

Their lines hold only normgen's own text and numbers. All else, as a user's names, comes by `Code.name`.
A call's values are the variables `array0`, `address0` and `parameter0`, and so on, by place.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from normgen.errors import CallError


class PythonCode:
    """The source of one generated Python function, with the objects that it names."""

    def __init__(self, parameters: str, arrays: int) -> None:
        self.free_places = count(arrays)
        self.recursion = f"function({parameters})"
        self.guard: list[str] = []  # returns None for a call of another kind, and changes nothing
        self.body: list[str] = []
        self._scope: dict[str, Any] = {}

    def name(self, value: object) -> str:
        self._scope[name := f"value{len(self._scope)}"] = value
        return name

    def give_up_if(self, *conditions: str) -> None:
        if conditions:
            self.guard.append(f"if {' or '.join(conditions)}: return None")

    def unpack(self, stem: str, length: int, source: str) -> None:
        if length:
            self.guard.append(f"{variables(stem, range(length))} = {source}")

    def define(self) -> Callable[..., Any]:
        source = "\n    ".join([f"def {self.recursion}:", *self.guard, *self.body, "pass"])
        exec(compile(source, "<normgen>", "exec"), self._scope)
        return self._scope["function"]


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def variables(stem: str, places: Iterable[int]) -> str:
    return as_tuple(f"{stem}{place}" for place in places)


def or_none(check: Callable[..., Any]) -> Callable[..., Any]:
    """A check as a guard needs it."""

    def quietly(*arguments: Any) -> Any:
        with suppress(CallError):
            return check(*arguments)

    return quietly
