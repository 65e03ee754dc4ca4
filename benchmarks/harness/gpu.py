"""PyTorch and CuPy on one stream and one set of tensors, and the timing loop."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import cupy
import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from benchmarks.rows.row import Array, Row

TORCH_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
CUPY_DTYPES = {
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    torch.float16: np.dtype(np.float16),
    torch.float32: np.dtype(np.float32),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
    torch.uint8: np.dtype(np.uint8),
}
WORKING_SET_BYTES = 800_000_000  # many times any L2 cache
WARM_UP_REPLAYS, REPLAYS = 3, 9
ALIGNMENT = 512  # bytes, as in both libraries' pools


@functools.cache
def share_stream() -> cupy.cuda.Stream:
    """Makes one side stream current in both libraries; the default stream cannot be captured."""
    torch.cuda.init()
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream.ptr))
    return stream


def works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def free_memory() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def half_full() -> bool:
    free, total = torch.cuda.mem_get_info()
    return free < total / 2


def as_cupy(tensor: Tensor) -> cupy.ndarray:
    """A view of a dense tensor, in any memory order."""
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.device.index)
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    pointer = cupy.cuda.MemoryPointer(memory, 0)
    return cupy.ndarray(tuple(tensor.shape), CUPY_DTYPES[tensor.dtype], pointer, strides)


def as_torch(array: cupy.ndarray | Tensor) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    dtype = next(ours for ours, theirs in CUPY_DTYPES.items() if theirs == array.dtype)
    # The array interface has no name for bf16, so the bits cross as integers.
    return torch.as_tensor(array.view(f"i{array.itemsize}"), device="cuda").view(dtype)


def _spaced(count: int, length: int, dtype: torch.dtype) -> Tensor:
    """`count` rows in one allocation, each as well aligned as an allocation of its own."""
    step = ALIGNMENT // dtype.itemsize
    return torch.empty(count, math.ceil(length / step) * step, dtype=dtype, device="cuda")


def _make_many(array: Array, count: int) -> list[Tensor]:
    length = math.prod(array.shape)
    if array.fill == "ids":
        return [torch.randint(array.limit, array.shape, device="cuda") for _ in range(count)]
    if array.fill == "even_ids":
        return [torch.randperm(length, device="cuda").view(array.shape) % array.limit for _ in range(count)]
    if array.fill == "sorted_ids":
        return [torch.randint(array.limit, array.shape, device="cuda").sort().values for _ in range(count)]
    if array.fill == "distinct_ids":
        return [
            torch.randperm(array.limit, device="cuda")[:length].view(array.shape).clone()
            for _ in range(count)
        ]
    if array.dtype not in TORCH_DTYPES:  # codes, which CuPy holds as bytes
        return [torch.zeros(array.shape, dtype=torch.uint8, device="cuda") for _ in range(count)]
    block = _spaced(count, length, TORCH_DTYPES[array.dtype])
    if array.fill == "near":
        positions = torch.arange(block.shape[1], device="cuda") // array.strides[array.limit]
        whole = positions % array.shape[array.limit] + torch.randint_like(block, -2, 2)
        block.uniform_(0.1, 0.9).add_(whole)  # away from the kinks at whole numbers
    elif array.fill == "fraction":
        block.uniform_(0.05, 0.95)
    else:
        block = block.uniform_(0.5, 1.5) if array.fill == "state" else block.normal_()
    # Not views: those share a version counter, so updating one's running statistics would outdate all.
    storage, spacing = block.untyped_storage(), block.stride(0)
    return [block.new_empty(0).set_(storage, at * spacing, array.shape, array.strides) for at in range(count)]


def make(array: Array) -> Tensor:
    return _make_many(array, 1)[0]


def make_input_sets(row: Row, count: int) -> list[list[Tensor]]:
    columns = [
        [tensor.requires_grad_(row.trains and name in row.wrt) for tensor in _make_many(array, count)]
        for name, array in row.inputs.items()
    ]
    return [list(inputs) for inputs in zip(*columns, strict=True)]


def make_inputs(row: Row) -> list[Tensor]:
    return make_input_sets(row, 1)[0]


def set_count(bytes_per_call: int) -> int:
    """How many distinct sets of tensors keep a call from finding its data in L2."""
    return min(max(WORKING_SET_BYTES // bytes_per_call, 4), 64)


def microseconds(
    calls: Sequence[Callable[[], object]],
    replays: int = REPLAYS,
    during: Callable[[], AbstractContextManager] = nullcontext,
) -> float:
    """The median time of one call, when all of them are replayed as a CUDA graph, inside `during()`."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")  # lets CuPy's pool grow
    try:
        results = [call() for call in calls]  # held, so that no two calls write the same memory
    finally:
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(WARM_UP_REPLAYS + replays)]
    with during():
        for mark in marks:
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    spans = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return statistics.median(spans[-replays:]) * 1000 / len(results)


def copy_microseconds(bytes_moved: int) -> float:
    """The time of an elementwise kernel that reads half of these bytes and writes the other half."""
    count, length = set_count(bytes_moved), bytes_moved // 8
    buffers = _spaced(2 * count, length, torch.float32).normal_()[:, :length].unbind()
    pairs = zip(buffers[:count], buffers[count:], strict=True)
    return microseconds([functools.partial(torch.neg, source, out=result) for source, result in pairs])
