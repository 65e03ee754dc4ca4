"""NumPy arrays, which run the reference evaluator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from normgen.binding.view import View
from normgen.device.base import Device
from normgen.ir.dtypes import DTYPE_OF_NUMPY
from normgen.runtime.arrays import ArrayLibrary, Description, register


class NumPyArrays(ArrayLibrary):
    name = "NumPy"

    def recognises(self, kind: type) -> bool:
        # A masked array's mask would be ignored without a word.
        return issubclass(kind, np.ndarray) and not hasattr(kind, "mask")

    def describe(self, array: np.ndarray) -> Description:
        dtype = DTYPE_OF_NUMPY.get(array.dtype) or str(array.dtype)
        return Description(dtype, array.shape, array.strides, array.ctypes.data, None, array.flags.writeable)

    def allocator(self, view: View, device: Device | None) -> Callable[[], Any]:
        return lambda: np.ndarray(
            view.shape, view.dtype.numpy, strides=view.byte_strides if view.bytes else None
        )


register(NumPyArrays())
