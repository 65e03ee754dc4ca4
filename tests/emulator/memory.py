"""The emulated GPU's memory, and its arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from normgen.binding.view import View
from normgen.device.base import Device
from normgen.ir.dtypes import DTYPE_OF_NUMPY, DType
from normgen.runtime.arrays import ArrayLibrary, Description

POISON = 0xFF  # NaN in every float dtype, -1 in every signed integer
_ALIGNMENT = 256

# By (first address, address past the end). An allocation lasts as long as some view of it.
_allocations: WeakValueDictionary[tuple[int, int], np.ndarray] = WeakValueDictionary()


def allocate(count: int) -> np.ndarray:
    """Poisoned bytes, aligned as on a GPU, that touch no other allocation."""
    owner = np.full(count + 2 * _ALIGNMENT, POISON, np.uint8)
    skipped = _ALIGNMENT - owner.ctypes.data % _ALIGNMENT
    begin = owner.ctypes.data + skipped
    _allocations[begin, begin + count] = owner
    return owner[skipped:][:count]


def allocation_at(address: int) -> tuple[int, int] | None:
    return next(((begin, end) for begin, end in list(_allocations) if begin <= address <= end), None)


@dataclass(frozen=True, eq=False)
class EmulatedArray:
    """Not an ndarray, which an op would hand to the reference evaluator."""

    host: np.ndarray
    device: Device


class EmulatedArrays(ArrayLibrary):
    name = "the emulator"

    def recognises(self, kind: type) -> bool:
        return kind is EmulatedArray

    def describe(self, array: EmulatedArray) -> Description:
        host = array.host
        return Description(
            DTYPE_OF_NUMPY[host.dtype], host.shape, host.strides, host.ctypes.data, array.device
        )

    def storage(self, dtype: DType) -> DType:
        # As in CuPy, so that a test means the same on both.
        return DType.U8 if dtype.is_code else dtype

    def allocator(self, view: View, device: Device | None) -> Callable[[], EmulatedArray]:
        assert device is not None
        dtype = self.storage(view.dtype).numpy
        return lambda: EmulatedArray(
            np.ndarray(view.shape, dtype, allocate(view.bytes), 0, view.byte_strides), device
        )
