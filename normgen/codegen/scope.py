"""Nested blocks of C, in which every definition lands as far out as it can."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import Flag, auto


class Loop(Flag):
    """The loops of a kernel, outermost first."""

    NONE = 0
    TILE = auto()
    STEP = auto()
    PACK = auto()
    LANE = auto()


UNROLLED = Loop.PACK | Loop.LANE

_HEADS = {Loop.PACK: "for (int i = 0; i < PACKS; i++)", Loop.LANE: "for (int j = 0; j < LANES; j++)"}


class Scope:
    def __init__(self, parent: Scope | None = None, loop: Loop = Loop.NONE) -> None:
        self.parent = parent
        self.loops: Loop = loop | (parent.loops if parent else Loop.NONE)
        self.lines: list[str] = []
        self._known: dict[Hashable, str] = {}

    def emit(self, *lines: str) -> None:
        self.lines += lines

    def take(self) -> list[str]:
        """The lines so far. What they define stays known."""
        lines, self.lines = self.lines, []
        return lines

    def outermost(self, needs: Loop) -> Scope:
        assert needs in self.loops, f"{needs} is needed inside {self.loops}"
        scope = self
        while scope.parent is not None and needs in scope.parent.loops:
            scope = scope.parent
        return scope

    def find(self, key: Hashable) -> str | None:
        scope: Scope | None = self
        while scope is not None and key not in scope._known:
            scope = scope.parent
        return scope._known[key] if scope else None

    def once(self, key: Hashable, needs: Loop, make: Callable[[Scope], str]) -> str:
        """The C for `key`. The first time, `make` gives it, emitting what it must where that belongs."""
        text = self.find(key)
        if text is None:
            home = self.outermost(needs)
            text = home._known[key] = make(home)
        return text

    @contextmanager
    def inside(self, loops: Loop) -> Iterator[Scope]:
        """Unrolled loops over the packs, the lanes or both, unless this scope is in them already."""
        loop = next((loop for loop in _HEADS if loop in loops and loop not in self.loops), None)
        if loop is None:
            yield self
            return
        body = Scope(self, loop)
        with body.inside(loops) as innermost:
            yield innermost
        if len(body.lines) == 1 and not body.lines[0].startswith("//"):
            self.emit("#pragma unroll", f"{_HEADS[loop]} {body.lines[0]}")
        elif body.lines:
            self.emit("#pragma unroll", f"{_HEADS[loop]} {{", *(f"  {line}" for line in body.lines), "}")
