"""Nested blocks of C, in which every definition lands as far out as it can."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from normgen.schedule.loop_ir.nest import NO_LOOPS, ROLLED, Loop, Loops

# Copies of a longer body would outgrow the instruction cache, and ptxas takes quadratic time over them.
_MOST_UNROLLED_LINES = 256


class Counter(NamedTuple):
    """The variable of an unrolled loop, and its bound."""

    name: str
    bound: str


class Scope:
    """A block of C inside some loops, with the definitions that it can see."""

    def __init__(
        self, counters: Mapping[Loop, Counter], parent: Scope | None = None, loops: Iterable[Loop] = ()
    ) -> None:
        self.parent, self._counters = parent, counters
        self.loops: Loops = (parent.loops if parent else NO_LOOPS).union(loops)
        self.lines: list[str] = []
        self._known: dict[Hashable, str] = {}

    def child(self, *loops: Loop) -> Scope:
        return Scope(self._counters, self, loops)

    def emit(self, *lines: str) -> None:
        self.lines += lines

    def take(self) -> list[str]:
        """The lines so far. What they define stays known."""
        lines, self.lines = self.lines, []
        return lines

    def outermost(self, needs: Loops) -> Scope:
        assert needs <= self.loops, f"{needs} is needed inside {self.loops}"
        scope = self
        while scope.parent is not None and needs <= scope.parent.loops:
            scope = scope.parent
        return scope

    def find(self, key: Hashable) -> str | None:
        scope: Scope | None = self
        while scope is not None and key not in scope._known:
            scope = scope.parent
        return scope._known[key] if scope else None

    def define(self, key: Hashable, text: str) -> None:
        self._known[key] = text

    def once(self, key: Hashable, needs: Loops, make: Callable[[Scope], str]) -> str:
        """The C for `key`. The first time, `make` gives it, emitting what it must where that belongs."""
        text = self.find(key)
        if text is None:
            home = self.outermost(needs)
            text = home._known[key] = make(home)
        return text

    @contextmanager
    def inside(self, loops: Iterable[Loop]) -> Iterator[Scope]:
        """Opens those of the unrolled loops that this scope is not in already."""
        missing = frozenset(loops) - self.loops - ROLLED
        if not missing:
            yield self
            return
        body, (name, bound) = self.child(min(missing)), self._counters[min(missing)]
        with body.inside(missing) as innermost:
            yield innermost
        if body.lines:
            self.emit("#pragma unroll" if len(body.lines) <= _MOST_UNROLLED_LINES else "#pragma unroll 1")
            self.emit_block(f"for (int {name} = 0; {name} < {bound}; {name}++)", body.lines)

    @contextmanager
    def at_first(self, loops: tuple[Loop, ...]) -> Iterator[Scope]:
        """The first turn of some unrolled loops."""
        yield (body := self.child(*loops))
        counters = ", ".join(f"{self._counters[loop].name} = 0" for loop in loops)
        self.emit(
            "{", *(f"  {line}" for line in (f"[[maybe_unused]] constexpr int {counters};", *body.lines)), "}"
        )

    def emit_block(self, head: str, lines: list[str]) -> None:
        if len(lines) == 1 and not lines[0].startswith("//"):
            self.emit(f"{head} {lines[0]}")
        else:
            self.emit(f"{head} {{", *(f"  {line}" for line in lines), "}")
