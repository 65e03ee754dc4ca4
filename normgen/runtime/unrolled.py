"""Python functions written for one call. A small kernel takes less time than a loop over its arguments."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def define(parameters: str, body: Iterable[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """The lines are normgen's own, with only numbers filled in: no text of a user's gets here."""
    scope = dict(names)
    source = "\n    ".join([f"def unrolled({parameters}):", *body, "pass"])
    exec(compile(source, "<normgen>", "exec"), scope)
    return scope.pop("unrolled")


def listed(items: Iterable[str]) -> str:
    """As a tuple."""
    return f"({''.join(f'{item}, ' for item in items)})"
