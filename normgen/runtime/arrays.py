"""What the runtime needs of an array library, and the register of such libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from normgen.binding.view import View, alignment_of
from normgen.device.base import Device
from normgen.ir.dtypes import DType, numpy_storage
from normgen.runtime import plugins, writes
from normgen.runtime.code import PythonCode, as_tuple
from normgen.schedule.geometry import VECTOR_BYTES


class Description(NamedTuple):
    dtype: DType | str  # the library's name for it, if normgen has no such dtype
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    address: int  # of the first element
    device: Device | None  # None is the host, where the reference evaluator runs
    writable: bool = True


class ArrayLibrary(ABC):
    """A library needs only the abstract methods. The others are there to be specialised or sped up."""

    name: str  # for messages

    @abstractmethod
    def recognises(self, kind: type) -> bool:
        """Whether objects of this type are this library's arrays."""

    @abstractmethod
    def describe(self, array: Any) -> Description: ...

    @abstractmethod
    def allocator(self, view: View, device: Device | None) -> Callable[[], Any]:
        """A function that makes a new array like a view with no gaps; on a device, aligned to 256 bytes.

        It raises MemoryError when there is no room.
        """

    def current_stream(self, device: Device) -> int:
        """Only the default `stream_expressions` asks."""
        return 0

    def switch_to(self, device: Device) -> AbstractContextManager[Any] | None:
        """A context in which a call can allocate and launch on the device, or None if it can already."""
        return None

    def storage(self, dtype: DType) -> DType:
        """The dtype of the arrays that hold `dtype`."""
        return numpy_storage(dtype)

    def as_numpy(self, array: Any) -> np.ndarray:
        """The same memory, of an array on the host."""
        return np.asarray(array)

    def stream_expressions(self, code: PythonCode, device: Device) -> tuple[str, str]:
        """Whether `switch_to` is needed; and if it is not, the current stream."""
        library, on = code.name(self), code.name(device)
        return f"{library}.switch_to({on})", f"{library}.current_stream({on})"

    def address_of(self, code: PythonCode, array: str) -> str:
        return f"{code.name(self.describe)}({array}).address"

    def scratch_line(self, code: PythonCode, count: int, device: Device | None) -> str:
        """Points `scratch` at bytes that only the work on `stream` uses, while `owner` lives."""
        allocate = code.name(self.allocator(View.dense(DType.U8, [count]), device))
        return f"scratch = {self.address_of(code, f'(owner := {allocate}())')}"

    def write_guard(self, code: PythonCode, arrays: Mapping[int, Any]) -> None:
        """Gives up unless the variables are described as these arrays are, and finds their addresses."""
        for place, array in arrays.items():
            code.give_up_if(f"type(array{place}) is not {code.name(type(array))}")
            code.guard.append(f"address{place}, traits = {code.name(self._traits)}(array{place})")
            code.give_up_if(f"traits != {code.name(self._traits(array)[1])}")

    def write_notice(self, code: PythonCode, views: Mapping[int, View]) -> None:
        """Lets a backward pass that still needs the arrays at these places learn that they were written."""
        placed = (f"({code.name(writes.Extent(view))}, address{place})" for place, view in views.items())
        code.body.append(f"{code.name(writes.note)}{as_tuple(placed)}")

    def _traits(self, array: Any) -> tuple[int, Hashable]:
        found = self.describe(array)
        return found.address, found._replace(address=alignment_of(found.address))


def other_alignments(addresses: Mapping[int, int]) -> list[str]:
    """Conditions of which one holds unless the variables are aligned as these addresses are."""
    alignments = {f"address{place}": alignment_of(address) for place, address in addresses.items()}
    whole = " | ".join(name for name, size in alignments.items() if size == VECTOR_BYTES)
    others = [f"{name} % {2 * size} != {size}" for name, size in alignments.items() if size < VECTOR_BYTES]
    return [*others, f"({whole}) % {VECTOR_BYTES}"] if whole else others


_libraries: list[ArrayLibrary] = []


def register(library: ArrayLibrary) -> None:
    """Lets ops take a library's arrays. Of two libraries that recognise a type, the later one gets it."""
    _libraries.insert(0, library)
    library_of.cache_clear()


@lru_cache
def library_of(kind: type) -> ArrayLibrary | None:
    plugins.adapters_for(kind)  # each registers its library
    return next((library for library in _libraries if library.recognises(kind)), None)
