"""What the runtime needs of an array library, and the register of such libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from normgen.ir.dtypes import DType
from normgen.runtime.device import Device
from normgen.runtime.view import View

DTYPE_OF_NUMPY: dict[np.dtype, DType] = {dtype.numpy: dtype for dtype in DType}


@dataclass(frozen=True)
class Description:
    dtype: DType | str  # the library's name for it, if normgen has no such dtype
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    address: int  # of the first element
    device: Device | None  # None is the host, where the reference evaluator runs
    writable: bool = True


@dataclass(frozen=True)
class Shortcuts:
    """Python expressions for what every call asks of its library, and the names in them."""

    elsewhere: str  # whether another device is the current one
    stream: str
    address: str  # of the array `{}`
    names: dict[str, Any]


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
        """Only the default `shortcuts` asks."""
        return 0

    def switch_to(self, device: Device) -> AbstractContextManager[Any] | None:
        """A context in which the device is the current one, or None if it already is."""
        return None

    def shortcuts(self, device: Device) -> Shortcuts:
        names = {"library": self, "device": device}
        return Shortcuts(
            "library.switch_to(device)", "library.current_stream(device)", "library.address({})", names
        )

    def storage(self, dtype: DType) -> DType:
        """The dtype of the arrays that hold `dtype`."""
        return dtype

    def address(self, array: Any) -> int:
        return self.describe(array).address

    def identify(self, array: Any) -> tuple[Hashable, int]:
        """The address, after a key that tells apart all else of a Description, alignment and library."""
        found = self.describe(array)
        layout = found.dtype, found.shape, found.byte_strides, found.address % 16
        return (self, layout, found.device, found.writable), found.address

    def scratch(self, count: int, device: Device, stream: int) -> tuple[Any, int]:
        """An owner and the address of bytes that are private to the work put on `stream` while it lives."""
        array = self.allocator(View.dense(DType.U8, [count]), device)()
        return array, self.address(array)

    def as_numpy(self, array: Any) -> np.ndarray:
        """The same memory, of an array on the host."""
        return np.asarray(array)


_libraries: list[ArrayLibrary] = []


def register(library: ArrayLibrary) -> None:
    """Lets ops take a library's arrays. Of two libraries that recognise a type, the later one gets it."""
    _libraries.insert(0, library)
    IDENTIFIERS.clear()


def library_of(kind: type) -> ArrayLibrary | None:
    return next((library for library in _libraries if library.recognises(kind)), None)


class _Identifiers(dict[type, Callable[[Any], tuple[Hashable, int]]]):
    """`ArrayLibrary.identify` by type. What is no array is identified by its type, and refused later."""

    def __missing__(self, kind: type) -> Callable[[Any], tuple[Hashable, int]]:
        library = library_of(kind)
        self[kind] = library.identify if library else lambda _: (kind, 0)
        return self[kind]


IDENTIFIERS = _Identifiers()
