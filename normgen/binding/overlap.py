"""Which arrays of a call share elements, exactly, from their addresses and views."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.program import Program, Role

# The question is NP-hard. Slices and transposes take a few steps; past this many the answer is "yes".
_MAX_WORK: Any = 1_000_000  # NumPy annotates this parameter too narrowly
_SOME_ADDRESS = 2**56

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


def known_as(name: str, role: Role, written: bool) -> str:
    """What the caller knows the tensor as that has this role for an input or output."""
    if role is Role.STATE:
        return f"the state `{name}`"
    if role in (Role.GRADIENT, Role.ACCUMULATOR):
        return f"the {'accumulator' if written else 'gradient'} of `{name}`"
    return f"the `out=` array for `{name}`" if written else f"`{name}`"


class Overlaps:
    """The caller's arrays that are written, each against all the others."""

    def __init__(
        self, op: str, views: Mapping[str, View], places: Mapping[str, int], program: Program
    ) -> None:
        self._op, self._views, self._program = op, views, program
        tensors = [name for name in places if views[name].bytes]
        written = [name for name in tensors if name in program.stores]
        for name in written:
            if overlaps_itself(views[name]):
                raise CallError(
                    f"{op}: {self._known_as(name)} is written, but has elements that share memory "
                    f"(shape {list(views[name].shape)}, strides {list(views[name].strides)}); pass a copy"
                )
        # By (written, other): their places, and the distances between which their ranges of bytes meet.
        self.ranges: dict[tuple[str, str], tuple[int, int, int, int]] = {}
        for number, name in enumerate(written, 1):
            for other in (other for other in tensors if other not in written[:number]):
                (begin, end), (other_begin, other_end) = views[name].span, views[other].span
                self.ranges[name, other] = places[name], places[other], other_begin - end, other_end - begin

    def aliases(self, addresses: Mapping[int, int]) -> Aliases:
        """Refuses every other way of sharing an element."""
        found = set()
        for (name, other), (place, other_place, low, high) in self.ranges.items():
            if not low < (distance := addresses[place] - addresses[other_place]) < high:
                continue
            view, other_view, both = self._views[name], self._views[other], other in self._program.stores
            put = self._program.tensors[name].owner if name in self._program.puts else None
            if distance == 0 and view.lies_like(other_view) and not both and put in (None, other):
                found.add((name, other))
            elif share_bytes(view, other_view, distance):
                apart = "both are written, so they must be apart"
                fix = apart if both else "pass the very same view, or one apart"
                fix = "it is written at positions, so it must be apart" if put and not both else fix
                raise CallError(f"{self._op}: {self._known_as(name)} overlaps {self._known_as(other)}; {fix}")
        return frozenset(found)

    def _known_as(self, name: str) -> str:
        if (tensor := self._program.tensors.get(name)) is None:
            return f"`{name}`"
        written = name in self._program.stores or tensor.role is Role.ACCUMULATOR
        return known_as(tensor.owner or name, tensor.role, written)
