"""Notices an op updating state that an earlier call's pullback has yet to read."""

import itertools

from normgen.runtime.memo import remember

now = itertools.count().__next__
# By address. A pullback keeps its arrays alive, so a later write to one of its addresses is to that array.
_last_written: dict[int, int] = {}


def note(address: int) -> None:
    remember(_last_written, address, now())


def written_since(address: int, time: int) -> bool:
    return _last_written.get(address, time) > time
