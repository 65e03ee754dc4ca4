"""What the table of kernel times does not show: cold starts, host time, allocations and contended ids."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cupy
import torch

import normgen
from benchmarks import gpu, report
from benchmarks.contestants import NORMGEN, Entry, make_call
from benchmarks.rows import BACKWARD, FORWARD, Array, Row, select
from benchmarks.table import ROWS
from benchmarks.workers import Failure, Worker, spread

TIMEOUT = 60
HOST_ROUNDS = 15
HOST_CALLS = 200  # few enough that the launch queue never fills


def cold_start(row: Row) -> list[str]:
    """In a new process with empty caches: reading the spec, then the first forward and backward calls."""
    inputs = gpu.make_inputs(row)
    cotangents = [gpu.make(output) for output in row.outputs if row.trains]
    entry = Entry(row, row.passes[-1], NORMGEN)
    torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NORMGEN_CACHE_DIR"] = cache
        start = time.perf_counter()
        getattr(normgen.std, row.op)
        loaded = time.perf_counter()
        make_call(entry, inputs, cotangents)()
        torch.cuda.synchronize()
        return [f"{loaded - start:.2f}", f"{time.perf_counter() - loaded:.2f}"]


def allocations(row: Row) -> list[str]:
    """The bytes that a forward call asks for, and how many of them are not its outputs."""
    call = make_call(Entry(row, FORWARD, NORMGEN), gpu.make_inputs(row), [])
    call()
    requests = []

    def allocate(size: int) -> cupy.cuda.MemoryPointer:
        requests.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(allocate):
        outputs = call()
    return [str(sum(requests)), str(sum(requests) - sum(output.nbytes for output in outputs))]


def _host_microseconds(calls: list[Callable[[], object]]) -> list[str]:
    """The calls take turns, because a machine's speed drifts."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(HOST_ROUNDS):
        for call, taken in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            taken.append((time.perf_counter() - start) * 1e6 / HOST_CALLS)
    return [f"{statistics.median(taken):.1f}" for taken in samples]


def host_time(row: Row) -> list[str]:
    """How long a repeated call keeps Python busy, on a row so small that the GPU keeps up."""
    op = getattr(normgen.std, row.op)
    arrays = [gpu.as_cupy(tensor) for tensor in gpu.make_inputs(row)]
    seeds = [gpu.as_cupy(gpu.make(output)) for output in row.outputs]
    return _host_microseconds(
        [lambda: op(*arrays), lambda: op.vjp(*arrays), lambda: op.vjp(*arrays)[1](*seeds)]
    )


def pytorch_host_time(row: Row) -> list[str]:
    """An RMS norm of tensors, by each function: forward with no gradient, then forward and backward."""
    from normgen.torch import rms_norm  # only here, because it takes seconds to import

    x, weight = (tensor.detach() for tensor in gpu.make_inputs(row))
    shape, cotangent = tuple(weight.shape), torch.ones_like(x)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]

    def calls(function: Callable[..., torch.Tensor]) -> list[Callable[[], object]]:
        return [
            lambda: function(x, weight),
            lambda: torch.autograd.grad(function(*leaves), leaves, cotangent),
        ]

    return _host_microseconds(
        calls(lambda x, weight: normgen.std.rms_norm(x, weight, eps=1e-6))
        + calls(lambda x, weight: rms_norm(x, shape, weight, 1e-6))
        + calls(lambda x, weight: torch.nn.functional.rms_norm(x, shape, weight, 1e-6))
    )


def scatter_time(row: Row) -> list[str]:
    cotangents = [gpu.make(output) for output in row.outputs]
    entry = Entry(row, BACKWARD, NORMGEN)
    count = gpu.set_count(row.bytes_moved(BACKWARD))
    calls = [make_call(entry, gpu.make_inputs(row), cotangents) for _ in range(count)]
    return [f"{gpu.microseconds(calls):.1f}"]


def _embedding_rows() -> list[Row]:
    rows = []
    for dtype in ("f32", "bf16"):
        spread_ids = Array((100_000,), "i64", "ids", limit=6000)
        for label, ids in (("spread", spread_ids), ("equal", replace(spread_ids, limit=1))):
            inputs = {"table": Array((6000, 16), dtype), "ids": ids}
            name = f"100000 {label} ids into 6000x16 {dtype}"
            rows.append(Row(name, "gather", "embedding", inputs, (Array((100_000, 16), dtype),)))
    return rows


def main() -> int:
    failures = []

    def line(worker: Worker, task: Callable[[Row], list[str]], row: Row, width: int) -> list[Any]:
        try:
            return [row.name, *worker.call(TIMEOUT, task, row)]
        except Failure as failure:
            failures.append(failure)
            print(f"failed: {task.__name__} of {row.name}: {failure}", file=sys.stderr, flush=True)
            return [row.name, *["failed"] * width]

    def first_use(worker: Worker, row: Row) -> list[str]:
        try:
            return line(worker, cold_start, row, 2) + line(worker, allocations, row, 2)[1:]
        finally:
            worker.stop()

    def show(header: list[str], lines: list[list[str]]) -> None:
        print(report.as_markdown([header, *lines]), end="\n\n", flush=True)

    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC and the driver keep a cache of their own
    one_per_op = {row.op: row for row in ROWS}.values()
    workers = [Worker() for _ in range(max(len(os.sched_getaffinity(0)) * 2 // 3, 1))]
    show(
        ["first use", "read spec, s", "compile and run, s", "forward allocates, bytes", "beyond its outputs"],
        spread(workers, first_use, one_per_op),
    )
    worker = workers[0]
    show(
        ["host time, us", "call", "vjp", "vjp and pullback"],
        [line(worker, host_time, row, 3) for row in select(["rms 32x", "add_rms 32x"], ROWS)],
    )
    functions = ("std.rms_norm", "normgen.torch.rms_norm", "F.rms_norm")
    show(
        [
            "host time on tensors, us",
            *(f"{name}{more}" for name in functions for more in ("", " and backward")),
        ],
        [line(worker, pytorch_host_time, row, 6) for row in select(["rms 32x"], ROWS)],
    )
    show(["embedding", "backward, us"], [line(worker, scatter_time, row, 1) for row in _embedding_rows()])
    worker.stop()
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
