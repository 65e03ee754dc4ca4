"""Which arrays of a call share elements, exactly, from their addresses and views."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from normgen.errors import CallError
from normgen.runtime.view import View

# The question is NP-hard. Slices and transposes take a few steps; past this many the answer is "yes".
_MAX_WORK: Any = 1_000_000  # NumPy annotates this parameter too narrowly
_SOME_ADDRESS = 2**56

Contacts = tuple[tuple[int, int], ...]  # (which pair, the distance between its addresses)
Aliases = frozenset[tuple[str, str]]  # (written, read) tensors that are the very same view


def _stand_in(view: View, offset: int) -> np.ndarray:
    """An array that NumPy can reason about, and that must never be read."""
    interface = {
        "version": 3,
        "typestr": f"|V{view.dtype.size}",
        "shape": view.shape,
        "strides": view.byte_strides,
        "data": (_SOME_ADDRESS + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_bytes(first: View, second: View, distance: int) -> bool:
    """For a first view whose address is `distance` bytes after the second's."""
    try:
        return bool(np.shares_memory(_stand_in(first, distance), _stand_in(second, 0), _MAX_WORK))
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    # Two positions first differ along some dimension: compare its first slice with its later ones.
    for dim, size in enumerate(view.shape if view.bytes else ()):
        head = View(view.dtype, (1, *view.shape[dim + 1 :]), view.strides[dim:])
        tail = replace(head, shape=(size - 1, *head.shape[1:]))
        if size > 1 and share_bytes(tail, head, view.byte_strides[dim]):
            return True
    return False


def role(tensor: str, written: bool) -> str:
    """What the caller knows a tensor as."""
    prefix, _, name = tensor.rpartition(".")
    if prefix == "new":
        return f"the state `{name}`"
    if prefix == "acc" or (prefix == "d" and written):
        return f"the accumulator of `{name}`"
    if prefix == "d":
        return f"the gradient of `{name}`"
    return f"the `out=` array for `{name}`" if written else f"`{tensor}`"


class Overlaps:
    """The caller's arrays that are written, each against all the others."""

    def __init__(
        self, op: str, views: Mapping[str, View], places: Mapping[str, int], stored: Collection[str]
    ) -> None:
        self._op, self._views = op, views
        tensors = [name for name in places if views[name].bytes]
        self._written = [name for name in tensors if name in stored]
        for name in self._written:
            if overlaps_itself(views[name]):
                raise CallError(
                    f"{op}: {role(name, True)} is written, but has elements that share memory "
                    f"(shape {list(views[name].shape)}, strides {list(views[name].strides)}); pass a copy"
                )
        self._pairs = [
            (name, other)
            for number, name in enumerate(self._written)
            for other in tensors
            if other not in self._written[: number + 1]
        ]
        self.possible = bool(self._pairs)
        self._ranges = []
        for number, (name, other) in enumerate(self._pairs):
            (begin, end), (other_begin, other_end) = views[name].span, views[other].span
            self._ranges.append((number, places[name], places[other], other_begin - end, other_end - begin))

    def contacts(self, addresses: Sequence[int]) -> Contacts:
        """All that `aliases` depends on: the pairs whose ranges of bytes meet. Every call asks."""
        found: Contacts = ()
        for number, place, other_place, low, high in self._ranges:
            distance = addresses[place] - addresses[other_place]
            if low < distance < high:
                found += ((number, distance),)
        return found

    def aliases(self, contacts: Contacts) -> Aliases:
        """Refuses every other way of sharing an element."""
        found = set()
        for number, distance in contacts:
            name, other = self._pairs[number]
            view, other_view, both_written = self._views[name], self._views[other], other in self._written
            if distance == 0 and view.lies_like(other_view) and not both_written:
                found.add((name, other))
            elif share_bytes(view, other_view, distance):
                fix = (
                    "both are written, so they must be apart"
                    if both_written
                    else "pass the very same view, or one apart"
                )
                raise CallError(f"{self._op}: {role(name, True)} overlaps {role(other, both_written)}; {fix}")
        return frozenset(found)
