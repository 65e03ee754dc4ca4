"""Reads the `key: value` lines of a short form."""

import math
from collections.abc import Callable
from typing import Any

from normgen.diagnostics import Code, Diagnostics, Mistake, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.limits import MAX_POSITION

Reader = Callable[[syntax.Option], Any]


def read_options(
    form: syntax.ShortForm, readers: dict[str, Reader], diagnostics: Diagnostics
) -> dict[str, Any]:
    """The value of each key that is given without a mistake."""
    values: dict[str, Any] = {}
    for option in form.options:
        key = option.key.text.lower()
        with diagnostics.collecting():
            if key not in readers:
                fix = suggestion(key, readers, f"a {form.keyword} takes {listing(readers)}")
                raise Mistake(Code.UNKNOWN_OPTION, f"unknown key `{option.key.text}`", option.key.span, fix)
            if key in values:
                raise Mistake(Code.DUPLICATE, f"`{key}` is given twice", option.key.span, "remove one")
            values[key] = readers[key](option)
    return values


def _bad(option: syntax.Option, value: syntax.Literal, fix: str) -> Mistake:
    shown = value.text if isinstance(value, syntax.Name) else value.value
    return Mistake(Code.BAD_OPTION, f"`{option.key.text}` cannot be `{shown}`", value.span, fix)


def _only(option: syntax.Option) -> syntax.Literal:
    if len(option.values) > 1:
        extra = option.values[1].span.to(option.values[-1].span)
        fix = "remove the rest; a decimal point is `.`"
        raise Mistake(Code.BAD_OPTION, f"`{option.key.text}` takes one value", extra, fix)
    return option.values[0]


def _word(option: syntax.Option, value: syntax.Literal, words: tuple[str, ...]) -> str:
    fix = f"choose {listing(words, 'or')}"
    if isinstance(value, syntax.Number):
        raise _bad(option, value, fix)
    if value.text.lower() not in words:
        raise _bad(option, value, suggestion(value.text, words, fix))
    return value.text.lower()


def one_of(*words: str) -> Reader:
    return lambda option: _word(option, _only(option), words)


def flag(option: syntax.Option) -> bool:
    return _word(option, _only(option), ("true", "false")) == "true"


def number(low: float = -math.inf, high: float = math.inf, wanted: str = "a finite number") -> Reader:
    def read(option: syntax.Option) -> int | float:
        value = _only(option)
        if isinstance(value, syntax.Name) or math.isinf(value.value) or not low <= value.value <= high:
            raise _bad(option, value, f"give {wanted}")
        return value.value

    return read


def count(option: syntax.Option) -> int:
    value = _only(option)
    if isinstance(value, syntax.Name) or not isinstance(value.value, int) or value.value < 1:
        raise _bad(option, value, "give an integer, 1 or more")
    return value.value


def _position(option: syntax.Option, value: syntax.Literal) -> int:
    if isinstance(value, syntax.Name) or not isinstance(value.value, int):
        raise _bad(option, value, "give a position: 0 is the first axis and -1 the last")
    if not -MAX_POSITION <= value.value < MAX_POSITION:
        raise _bad(option, value, f"give a position, not a size, from {-MAX_POSITION} to {MAX_POSITION - 1}")
    return value.value


def position(option: syntax.Option) -> int:
    return _position(option, _only(option))


def positions(option: syntax.Option) -> frozenset[int]:
    found: set[int] = set()
    for value in option.values:
        if (place := _position(option, value)) in found:
            raise Mistake(Code.DUPLICATE, f"position {place} is given twice", value.span, "remove one")
        found.add(place)
    return frozenset(found)


def affine(option: syntax.Option) -> frozenset[str]:
    words = ("weight", "bias", "both", "none") if len(option.values) == 1 else ("weight", "bias")
    chosen = frozenset(_word(option, value, words) for value in option.values)
    return frozenset({"weight", "bias"}) if "both" in chosen else chosen - {"none"}
