"""CuPy arrays. CuPy is imported only by a program that already has one."""

import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from normgen.ir.dtypes import DType
from normgen.runtime.arrays import DTYPE_OF_NUMPY, ArrayLibrary, Description, Shortcuts
from normgen.runtime.cuda.gpu import Gpu, open_gpu
from normgen.runtime.cuda.graph_memory import GraphMemory
from normgen.runtime.device import Device
from normgen.runtime.view import View

_LEGACY_STREAMS = (0, 1)  # which cannot be captured


class CuPyArrays(ArrayLibrary):
    name = "CuPy"

    def __init__(self) -> None:
        self._graph_memory = GraphMemory()

    @cached_property
    def _cupy(self) -> Any:
        import cupy

        return cupy

    def recognises(self, kind: type) -> bool:
        return "cupy" in sys.modules and issubclass(kind, self._cupy.ndarray)

    def describe(self, array: Any) -> Description:
        dtype = DTYPE_OF_NUMPY.get(array.dtype) or str(array.dtype)
        return Description(dtype, array.shape, array.strides, array.data.ptr, open_gpu(array.data.device_id))

    def identify(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        address = memory.ptr
        layout = array._c_contiguous or array.strides  # the flag is quicker to get, hash and compare
        return (array.shape, layout, array.dtype, memory.device_id, address & 15), address

    address = staticmethod(attrgetter("data.ptr"))  # type: ignore[assignment]

    def allocator(self, view: View, device: Device | None) -> Callable[[], Any]:
        ndarray, alloc = self._cupy.ndarray, self._cupy.cuda.alloc
        shape, dtype, count, strides = view.shape, view.dtype.numpy, view.bytes, view.byte_strides
        if view.lies_like(View.dense(view.dtype, shape)):
            return partial(ndarray.__new__, ndarray, shape, dtype)  # `__init__` only takes time
        return lambda: ndarray(shape, dtype, alloc(count), strides)

    def storage(self, dtype: DType) -> DType:
        return DType.U8 if dtype in (DType.F8E4M3, DType.F8E5M2) else dtype

    def switch_to(self, device: Device) -> AbstractContextManager[Any] | None:
        assert isinstance(device, Gpu)
        cuda = self._cupy.cuda
        return None if cuda.runtime.getDevice() == device.ordinal else cuda.Device(device.ordinal)

    def shortcuts(self, device: Device) -> Shortcuts:
        assert isinstance(device, Gpu)
        cuda = self._cupy.cuda
        names = {"current_device": cuda.runtime.getDevice, "current_stream": cuda.get_current_stream}
        return Shortcuts(
            f"current_device() != {device.ordinal}",
            f"current_stream({device.ordinal}).ptr",
            "{}.data.ptr",
            names,
        )

    def scratch(self, count: int, device: Device, stream: int) -> tuple[Any, int]:
        cuda = self._cupy.cuda
        if stream not in _LEGACY_STREAMS and cuda.runtime.streamIsCapturing(stream):
            # CuPy's pool knows nothing of graphs: it would hand this memory out again between replays.
            memory = self._graph_memory.get(stream, count, cuda.alloc)
        else:
            memory = cuda.alloc(count)
        return memory, memory.ptr
