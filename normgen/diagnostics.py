"""Mistakes in a spec: where they are, what they are called and how they are shown."""

import difflib
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from normgen.errors import SpecError

MAX_ERRORS = 100
_NAMES_COMPARED = 200  # the latest; more would make a huge file slow to refuse
_CALLS_SHOWN = 3  # besides the outermost
_SHOWN_WIDTH = 160  # of a quoted line, in characters


class Code(Enum):
    STRAY_CHARACTER = 1
    SYNTAX = 2
    LIMIT = 3
    BAD_NUMBER = 4
    DUPLICATE = 5
    RESERVED_NAME = 6
    BAD_DTYPE = 7
    BAD_SHAPE = 8
    UNKNOWN_SIZE = 9
    BAD_SIGNATURE = 10
    UNKNOWN_NAME = 11
    UNKNOWN_AXIS = 12
    UNKNOWN_FUNCTION = 13
    BAD_ARGUMENTS = 14
    MISSING_AXIS = 15
    OUTER_PRODUCT = 16
    BAD_INDEX = 17
    BAD_DROPOUT = 18
    UNASSIGNED_OUTPUT = 19
    SHAPE_MISMATCH = 20
    BAD_UPDATE = 21
    UNKNOWN_OPTION = 22
    BAD_OPTION = 23
    UNKNOWN_OP = 24
    BAD_BUILD = 25
    BAD_FUNCTION = 26
    BAD_USE = 27
    NOT_AN_INTEGER = 28

    def __str__(self) -> str:
        return f"E{self.value:03}"


class Span(NamedTuple):
    """The characters `start` up to `end` of a spec. Those of the files that it uses follow its own."""

    start: int
    end: int
    call: "Span | None" = None  # of the function that they lie in, where it is being expanded

    @property
    def calls(self) -> list["Span"]:
        """The innermost first."""
        return [] if self.call is None else [self.call, *self.call.calls]

    @property
    def outermost(self) -> "Span":
        return [self, *self.calls][-1]

    def to(self, last: "Span") -> "Span":
        return Span(self.start, last.end, self.call)


class Mistake(Exception):
    """One error. `note` is shown under the span, and `help` says how to fix it."""

    def __init__(self, code: Code, message: str, span: Span, help: str, note: str = "") -> None:
        super().__init__(message)
        self.code, self.message, self.span, self.help, self.note = code, message, span, help, note


@dataclass
class File:
    """A spec, or a file that it uses."""

    start: int
    text: str
    name: str
    used_at: Span | None = None

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer("\n", self.text)]

    def line_number(self, span: Span) -> int:
        return bisect_left(self._line_ends, span.start - self.start) + 1


class Diagnostics:
    """Collects the mistakes of one spec."""

    def __init__(self, text: str, filename: str) -> None:
        self.files = [File(0, text, filename)]
        self.mistakes: list[Mistake] = []

    def add_file(self, text: str, filename: str, used_at: Span) -> int:
        """Where its spans start."""
        self.files.append(File(self.files[-1].start + len(self.files[-1].text) + 1, text, filename, used_at))
        return self.files[-1].start

    def place_of(self, span: Span) -> str:
        file = self.file_of(span)
        return f"{file.name}:{file.line_number(span)}"

    def line_of(self, span: Span) -> int:
        return self.file_of(span).line_number(span)

    def add(self, mistake: Mistake) -> None:
        if len(self.mistakes) == MAX_ERRORS:
            raise SpecError(f"{self._render()}\n\nstopped after {MAX_ERRORS} errors")
        self.mistakes.append(mistake)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Records a mistake raised in the block, and carries on after it."""
        try:
            yield
        except Mistake as mistake:
            self.add(mistake)

    def raise_if_any(self) -> None:
        if self.mistakes:
            raise SpecError(self._render())

    def file_of(self, span: Span) -> File:
        return next(file for file in reversed(self.files) if file.start <= span.start)

    def nearest_in_spec(self, span: Span) -> Span:
        """Itself or, if it lies in another file, the call or the `use` line that leads there."""
        while (used_at := self.file_of(span).used_at) is not None:
            span = span.call or used_at
        return span

    def in_order(self) -> list[Mistake]:
        return sorted(self.mistakes, key=lambda mistake: mistake.span.outermost.start)

    def _render(self) -> str:
        return "\n\n".join(map(self._render_one, self.in_order()))

    def _render_one(self, mistake: Mistake) -> str:
        span, calls = mistake.span, mistake.span.calls
        lines = [
            f"error[{mistake.code}]: {mistake.message}",
            *_quoted(self.file_of(span), span, mistake.note),
        ]
        for call in calls[:-1][:_CALLS_SHOWN] + calls[-1:]:
            lines += _quoted(self.file_of(call), call, "in this call")
        return "\n".join([*lines, f"help: {mistake.help}"])


def _quoted(file: File, span: Span, note: str) -> list[str]:
    text, start, number = file.text, span.start - file.start, file.line_number(span)
    line_start = text.rfind("\n", 0, start) + 1
    line = text[line_start:].partition("\n")[0]
    column = start - line_start

    first = max(0, column - _SHOWN_WIDTH // 2) if len(line) > _SHOWN_WIDTH else 0
    last = first + _SHOWN_WIDTH
    shown = _printable(line[first:last]).rstrip()
    indent = " " * _columns(line[first:column])
    carets = "^" * max(1, _columns(line[column : min(last, span.end - file.start - line_start)]))
    gutter = " " * len(str(number))
    return [
        f"{gutter}--> {file.name}:{number}:{column + 1}",
        f"{gutter} |",
        f"{number} | {shown}".rstrip(),
        f"{gutter} | {indent}{carets} {note}".rstrip(),
    ]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text.replace("\t", "    "))


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in _printable(text))


def listing(names: Iterable[str], conjunction: str = "and") -> str:
    """`a`, `b` and `c`."""
    quoted = [f"`{name}`" for name in names]
    if len(quoted) < 2:
        return quoted[0] if quoted else "none"
    return f"{', '.join(quoted[:-1])} {conjunction} {quoted[-1]}"


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    """Offers the known name that is closest to a misspelt one, if any is close."""
    by_lowercase = {candidate.lower(): candidate for candidate in list(known)[-_NAMES_COMPARED:]}
    close = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f"did you mean `{by_lowercase[close[0]]}`?" if close else otherwise
