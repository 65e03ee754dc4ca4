"""Converts between places in a checked spec and an editor's positions."""

import re
from bisect import bisect_right
from itertools import accumulate

from lsprotocol import types

_MARK = "\ufeff"  # of byte order, which the front end drops
_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


class Positions:
    """For one text as the editor has it. Offsets count in the text that the front end makes of it.

    pygls has its own conversion, but also ends a line at a form feed or U+2028, which editors do not.
    """

    def __init__(self, text: str, encoding: str) -> None:
        self._lines = re.split(r"\r\n|\r|\n", text)
        self._starts = [0, *accumulate(len(line) - line.count(_MARK) + 1 for line in self._lines[:-1])]
        self._codec, self._unit_bytes = _CODECS[encoding]

    def range(self, start: int, end: int) -> types.Range:
        return types.Range(self._position(start), self._position(end))

    def offset(self, position: types.Position) -> int:
        number = min(position.line, len(self._lines) - 1)
        encoded = self._encoded(self._lines[number])[: position.character * self._unit_bytes]
        return self._starts[number] + len(encoded.decode(self._codec, "ignore").replace(_MARK, ""))

    def _position(self, offset: int) -> types.Position:
        number = bisect_right(self._starts, offset) - 1
        line, column = self._lines[number], offset - self._starts[number]
        for mark in re.finditer(_MARK, line):
            if mark.start() > column:
                break
            column += 1
        return types.Position(number, len(self._encoded(line[:column])) // self._unit_bytes)

    def _encoded(self, text: str) -> bytes:
        return text.encode(self._codec, "replace")
