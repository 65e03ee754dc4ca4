"""Logs which bytes calls write, for as long as some pullback may read them."""

import weakref
from collections.abc import Callable, Iterable
from itertools import count, takewhile

from normgen.binding.overlap import share_bytes
from normgen.binding.view import View
from normgen.forks import new_lock


class Extent:
    """The bytes of a view, from its address. It is a quicker key than the view."""

    def __init__(self, view: View) -> None:
        self.view, (self.begin, self.end) = view, view.span


Placed = tuple[Extent, int]  # with the address


class Log:
    """A pullback keeps its arrays alive, so a later write to their bytes is to those arrays."""

    def __init__(self) -> None:
        self.now = 0
        self._times: dict[Placed, int] = {}  # of the latest write to each, the oldest first
        self._clock, self._lock = count(1), new_lock()

    def note(self, written: Iterable[Placed]) -> None:
        with self._lock:
            now = next(self._clock)
            for placed in written:
                self._times.pop(placed, None)
                self._times[placed] = now
            self.now = now

    def was_written(self, array: Placed, since: int) -> bool:
        extent, address = array
        begin, end = address + extent.begin, address + extent.end
        with self._lock:
            return any(
                at + other.begin < end
                and begin < at + other.end
                and share_bytes(extent.view, other.view, address - at)
                for (other, at), _ in takewhile(lambda write: write[1] > since, reversed(self._times.items()))
            )


_current: Callable[[], Log | None] = lambda: None  # noqa: E731
_starting = new_lock()


def log() -> Log:
    """The one that all living pullbacks hold."""
    global _current
    with _starting:
        if (found := _current()) is None:
            _current = weakref.ref(found := Log())
    return found


def note(*written: Placed) -> None:
    if (found := _current()) is not None:
        found.note(written)
