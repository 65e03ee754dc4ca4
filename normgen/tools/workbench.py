"""A GPU to check and time kernels on. It uses none of CuPy's own kernels, which need CUDA's headers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import numpy as np

from normgen.binding.view import byte_span
from normgen.codegen.plan import Address, Kernel, Launch, Number
from normgen.device import nvrtc
from normgen.device.base import Device
from normgen.device.cubins import Cubins
from normgen.device.gpu import open_gpu
from normgen.errors import DeviceError
from normgen.ir.dtypes import DTYPE_OF_NUMPY
from normgen.runtime import plugins
from normgen.schedule.geometry import VECTOR_BYTES

_REPLAYS, _WARM_REPLAYS = 9, 2
_COPY_THREADS = 256


class Workbench(Protocol):
    @property
    def device(self) -> Device: ...

    def to_device(self, array: np.ndarray) -> Any:
        """A copy with the same strides and alignment."""

    def to_host(self, array: Any) -> np.ndarray: ...

    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        """Microseconds per call, when they run one after another with no work for the host."""

    def copier(self, count: int) -> Callable[[], object]:
        """A call that copies `count` bytes between two buffers of its own."""


class GpuWorkbench:
    """Raises DeviceError if there is no GPU, or nothing to compile for it."""

    def __init__(self) -> None:
        self.device = open_gpu()
        nvrtc.check_arch(self.device.target.arch)
        import cupy

        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._storage = plugins.cupy.CuPyArrays().storage
        self._copy = Kernel("plain_copy", Path(__file__).with_name("copy.cu").read_text("utf-8"))
        with self._reporting():
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def to_device(self, array: np.ndarray) -> Any:
        dtype = self._storage(DTYPE_OF_NUMPY[array.dtype]).numpy
        with self._reporting():
            if array.size == 0:
                return self._cupy.ndarray(array.shape, dtype)
            begin, end = byte_span(array.shape, array.strides, array.itemsize)
            start, count = array.ctypes.data + begin, end - begin
            memory = self._cupy.cuda.alloc(count + VECTOR_BYTES) + start % VECTOR_BYTES
            self._transfer(memory.ptr, start, count, self._runtime.memcpyHostToDevice)
            return self._cupy.ndarray(array.shape, dtype, memory - begin, array.strides)

    def to_host(self, array: Any) -> np.ndarray:
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        begin, end = byte_span(array.shape, array.strides, array.itemsize)
        memory = np.empty(end - begin, np.uint8)
        with self._reporting():
            self._transfer(
                memory.ctypes.data, array.data.ptr + begin, memory.size, self._runtime.memcpyDeviceToHost
            )
        return np.ndarray(array.shape, array.dtype, memory, -begin, array.strides)

    def time(self, calls: Sequence[Callable[[], object]]) -> float:
        cuda, stream = self._cupy.cuda, self._stream
        with self._reporting(), stream:
            self.device.synchronize()
            for call in calls:  # compiles and loads, outside the capture
                call()
            stream.synchronize()
            stream.begin_capture(self._runtime.streamCaptureModeRelaxed)  # which lets the pool grow
            try:
                results = [call() for call in calls]  # held, so that each call writes memory of its own
            finally:
                graph = stream.end_capture()
            start, end, milliseconds = cuda.Event(), cuda.Event(), []
            for _ in range(_WARM_REPLAYS + _REPLAYS):
                graph.launch(stream)  # keeps the GPU busy while the timed replay is submitted
                start.record(stream)
                graph.launch(stream)
                end.record(stream)
                end.synchronize()
                milliseconds.append(cuda.get_elapsed_time(start, end))
        return 1000 * median(milliseconds[_WARM_REPLAYS:]) / len(results)

    def copier(self, count: int) -> Callable[[], object]:
        vectors = max(count // VECTOR_BYTES, 1)
        blocks = -(-vectors // _COPY_THREADS)
        arguments = (Address("from"), Address("to"), Number(vectors, "q"))
        launch = Launch(self._copy, blocks, _COPY_THREADS, 0, arguments, "a plain copy")
        (function,) = self.device.load([self._copy], Cubins())
        launcher = self.device.launcher(function, launch, blocks)
        source, destination = (self._cupy.cuda.alloc(vectors * VECTOR_BYTES) for _ in range(2))
        return lambda: launcher(self._stream.ptr, (source.ptr, destination.ptr, vectors))

    def _transfer(self, destination: int, source: int, count: int, direction: int) -> None:
        # The default stream, which the copy is on, waits for no non-blocking stream, nor they for it.
        self.device.synchronize()
        self._runtime.memcpy(destination, source, count, direction)
        self.device.synchronize()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._runtime.CUDARuntimeError as error:
            raise DeviceError(f"CuPy failed on {self.device.name}: {error}") from error
