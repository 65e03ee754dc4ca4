"""Counts the calls that write an array, for as long as some pullback may read it."""

from collections.abc import Iterable
from weakref import WeakValueDictionary


class Counter:
    writes = 0


# By address. A pullback keeps its arrays alive, so a later write to one of its addresses is to that array.
_counters: WeakValueDictionary[int, Counter] = WeakValueDictionary()


def counter(address: int) -> Counter:
    return _counters.setdefault(address, Counter())


def note(addresses: Iterable[int]) -> None:
    for address in addresses:
        if found := _counters.get(address):
            found.writes += 1
