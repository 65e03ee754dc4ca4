"""CuPy arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import cupy
from cupy import cuda

from normgen.binding.view import View
from normgen.device.base import Device
from normgen.device.gpu import open_gpu
from normgen.device.graph_memory import GraphMemory
from normgen.ir.dtypes import DTYPE_OF_NUMPY, DType
from normgen.runtime.arrays import ArrayLibrary, Description, other_alignments, register
from normgen.runtime.code import PythonCode

_LAST_LEGACY_STREAM = 1  # those cannot be captured


class CuPyArrays(ArrayLibrary):
    name = "CuPy"

    def __init__(self) -> None:
        self._graph_memory, self._plain_pool = GraphMemory(), cuda.MemoryPool()

    def recognises(self, kind: type) -> bool:
        return issubclass(kind, cupy.ndarray)

    def describe(self, array: Any) -> Description:
        dtype = DTYPE_OF_NUMPY.get(array.dtype) or str(array.dtype)
        return Description(dtype, array.shape, array.strides, array.data.ptr, open_gpu(array.data.device_id))

    def allocator(self, view: View, device: Device | None) -> Callable[[], Any]:
        shape, dtype, count, strides = view.shape, view.dtype.numpy, view.bytes, view.byte_strides
        if view.lies_like(View.dense(view.dtype, shape)):
            return partial(cupy.ndarray.__new__, cupy.ndarray, shape, dtype)  # `__init__` only takes time
        return lambda: cupy.ndarray(shape, dtype, cuda.alloc(count), strides)

    def storage(self, dtype: DType) -> DType:
        return DType.U8 if dtype.is_code else dtype

    def address_of(self, code: PythonCode, array: str) -> str:
        return f"{array}.data.ptr"

    def scratch_line(self, code: PythonCode, count: int, device: Device | None) -> str:
        # CuPy's pool knows nothing of graphs: it would hand this memory out again between replays.
        kept, new = code.name(self._graph_memory.get), code.name(cuda.alloc)
        memory = f"{kept}(stream, {count}, {new}) if {code.name(_captures)}(stream) else {new}({count})"
        return f"scratch = (owner := {memory}).ptr"

    @contextmanager
    def switch_to(self, device: Any) -> Iterator[None]:
        with cuda.Device(device.ordinal):
            stream = cuda.get_current_stream(device.ordinal).ptr
            allocate = partial(self._graph_memory.keep, stream, allocate=self._plain_pool.malloc)
            with cuda.using_allocator(allocate) if _would_capture_allocations(stream) else nullcontext():
                yield

    def stream_expressions(self, code: PythonCode, device: Any) -> tuple[str, str]:
        elsewhere = f"{code.name(cuda.runtime.getDevice)}() != {device.ordinal}"
        stream = f"(stream := {code.name(cuda.get_current_stream)}({device.ordinal}).ptr)"
        captured = f"{stream} > {_LAST_LEGACY_STREAM} and {code.name(_would_capture_allocations)}(stream)"
        return f"{elsewhere} or {captured}", "stream"

    def write_guard(self, code: PythonCode, arrays: Mapping[int, Any]) -> None:
        for place, array in arrays.items():
            name = f"array{place}"
            code.give_up_if(f"type({name}) is not {code.name(type(array))}", f"{name}.shape != {array.shape}")
            code.guard += [f"memory = {name}.data", f"address{place} = memory.ptr"]
            code.give_up_if(
                # The flag is quicker to get and compare than the strides.
                f"not {name}._c_contiguous" if array._c_contiguous else f"{name}.strides != {array.strides}",
                f"({name}.dtype is not {(dtype := code.name(array.dtype))} and {name}.dtype != {dtype})",
                f"memory.device_id != {array.data.device_id}",
            )
        code.give_up_if(*other_alignments({place: array.data.ptr for place, array in arrays.items()}))


def _captures(stream: int) -> bool:
    return stream > _LAST_LEGACY_STREAM and cuda.runtime.streamIsCapturing(stream)


def _would_capture_allocations(stream: int) -> bool:
    """A graph that allocates what it does not free can be launched only once."""
    allocator = cuda.get_allocator()
    pool = getattr(allocator, "__self__", None)
    return (allocator is cuda.malloc_async or isinstance(pool, cuda.MemoryAsyncPool)) and _captures(stream)


register(CuPyArrays())
