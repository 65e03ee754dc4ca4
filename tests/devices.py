"""Moves NumPy arrays to where kernels run, and back, with their strides and alignment."""

import platform
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np

from normgen.binding.view import byte_span
from normgen.ir.dtypes import DType
from normgen.runtime import arrays
from tests.emulator.device import EmulatedDevice
from tests.emulator.memory import POISON, EmulatedArray, EmulatedArrays, allocate


@cache
def has_gpu() -> bool:
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def can_emulate() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64") and bool(shutil.which("g++"))


def buffer_of(view: np.ndarray) -> np.ndarray:
    """All the bytes of the array that a view was cut from."""
    owner = link = view
    while (link := getattr(link, "base", None)) is not None:
        owner = link if isinstance(link, np.ndarray) else owner
    return owner.ravel("K").view(np.uint8)


def _span(array: Any) -> tuple[int, int]:
    """How many bytes lie before the first element, and how many from the lowest to the highest."""
    begin, end = byte_span(array.shape, array.strides, array.itemsize) if array.size else (0, 0)
    return -begin, end - begin


class KernelHost(ABC):
    """What the `device` fixture gives. On it fp8 is held as uint8, and fresh memory is poisoned."""

    arch: int

    def put(self, values: np.ndarray) -> Any:
        """A copy of the whole buffer behind `values`, seen as `values` sees it."""
        buffer = buffer_of(values)
        offset = values.ctypes.data - buffer.ctypes.data if values.size else 0
        is_fp8 = values.dtype in (DType.F8E4M3.numpy, DType.F8E5M2.numpy, DType.F8E8M0.numpy)
        return self._upload(buffer, offset, values.view(np.uint8) if is_fp8 else values)

    @abstractmethod
    def get(self, array: Any) -> np.ndarray:
        """A copy with the same strides, and the same bytes in its gaps."""

    @abstractmethod
    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds one test."""

    @abstractmethod
    def vary_timing(self) -> None:
        """Changes the order in which threads run, where that does not happen by itself."""

    @abstractmethod
    def _upload(self, buffer: np.ndarray, offset: int, like: np.ndarray) -> Any: ...


class Emulator(KernelHost):
    def __init__(self) -> None:
        self.device = EmulatedDevice()
        self.arch = self.device.target.arch
        arrays.register(EmulatedArrays())

    def get(self, array: EmulatedArray) -> np.ndarray:
        host = array.host
        before, count = _span(host)
        buffer = buffer_of(host)
        copy = buffer[host.ctypes.data - before - buffer.ctypes.data :][:count].copy()
        return np.ndarray(host.shape, host.dtype, copy, before, host.strides)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.device.backwards, self.device.most_resident = False, None
        yield

    def vary_timing(self) -> None:
        self.device.backwards = not self.device.backwards

    def _upload(self, buffer: np.ndarray, offset: int, like: np.ndarray) -> EmulatedArray:
        copy = allocate(buffer.size)
        copy[:] = buffer
        return EmulatedArray(np.ndarray(like.shape, like.dtype, copy, offset, like.strides), self.device)


class Gpu(KernelHost):
    def __init__(self) -> None:
        import cupy

        self.cupy, self.arch = cupy, int(cupy.cuda.Device().compute_capability)

    def get(self, array: Any) -> np.ndarray:
        runtime = self.cupy.cuda.runtime
        before, count = _span(array)
        copy = np.empty(count, np.uint8)
        runtime.deviceSynchronize()
        if count:
            runtime.memcpy(copy.ctypes.data, array.data.ptr - before, count, runtime.memcpyDeviceToHost)
        return np.ndarray(array.shape, array.dtype, copy, before, array.strides)

    def in_use(self) -> AbstractContextManager[None]:
        return self.cupy.cuda.using_allocator(self._allocate_poisoned)

    def vary_timing(self) -> None:
        pass

    def _allocate_poisoned(self, count: int) -> Any:
        # The pool would otherwise hand a kernel the right answer of the call before.
        memory = self.cupy.get_default_memory_pool().malloc(count)
        memory.memset_async(POISON, count)
        return memory

    def _upload(self, buffer: np.ndarray, offset: int, like: np.ndarray) -> Any:
        if like.size == 0:
            return self.cupy.empty(like.shape, like.dtype)
        copy = self.cupy.asarray(buffer)
        self.cupy.cuda.runtime.deviceSynchronize()  # the test may go on to use another stream
        return self.cupy.ndarray(like.shape, like.dtype, copy.data + offset, like.strides)
