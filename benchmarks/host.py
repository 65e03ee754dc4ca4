"""What the table of kernel times does not show: cold starts, host time, allocations and contended ids."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cupy
import torch

import normgen
from benchmarks import report
from benchmarks.harness import gpu
from benchmarks.harness.contestants import NORMGEN, Entry, as_tuple, make_call
from benchmarks.harness.host_time import STACKS, cupy_times, function_times, stack_times
from benchmarks.harness.workers import Failure, Worker, spread
from benchmarks.rows.row import BACKWARD, Array, Row, select
from benchmarks.rows.table import ROWS
from normgen.forks import usable_cores

TIMEOUT = 60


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
    op, arrays = row.operator, [gpu.as_cupy(tensor) for tensor in gpu.make_inputs(row)]

    def call() -> tuple[cupy.ndarray, ...]:
        """On CuPy arrays, since those are what the allocator below sees."""
        if row.trains:
            return as_tuple(op.vjp(*arrays, wrt=row.wrt, **row.keywords)[0])
        return as_tuple(op(*arrays, **row.keywords))

    call()
    requests = []

    def allocate(size: int) -> cupy.cuda.MemoryPointer:
        requests.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(allocate):
        outputs = call()
    return [str(sum(requests)), str(sum(requests) - sum(output.nbytes for output in outputs))]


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

    def attempt(worker: Worker, what: str, task: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        """Empty if it fails."""
        try:
            return worker.call(TIMEOUT, task, *arguments)
        except Failure as failure:
            failures.append(failure)
            print(f"failed: {task.__name__} of {what}: {failure}", file=sys.stderr, flush=True)
            return []

    def line(worker: Worker, task: Callable[[Row], list[str]], row: Row, width: int) -> list[Any]:
        return [row.name, *(attempt(worker, row.name, task, row) or ["failed"] * width)]

    def first_use(worker: Worker, row: Row) -> list[str]:
        try:
            return line(worker, cold_start, row, 2) + line(worker, allocations, row, 2)[1:]
        finally:
            worker.stop()

    def show(header: list[str], lines: list[list[str]]) -> None:
        print(report.as_markdown([header, *lines]), end="\n\n", flush=True)

    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC and the driver keep a cache of their own
    one_per_op = {row.op: row for row in ROWS}.values()
    workers = [Worker() for _ in range(max(usable_cores() * 2 // 3, 1))]
    show(
        ["first use", "read spec, s", "compile and run, s", "forward allocates, bytes", "beyond its outputs"],
        spread(workers, first_use, one_per_op),
    )
    worker = workers[0]
    show(
        ["host time, us", "call", "vjp", "vjp and pullback"],
        [line(worker, cupy_times, row, 3) for row in select(["rms 32x", "add_rms 32x"], ROWS)],
    )
    on_tensors = attempt(worker, "RMS norm", function_times)
    for name in STACKS:
        on_tensors += attempt(worker, name, stack_times, name)
    show(["host time on tensors, us", "PyTorch", "normgen", "ratio"], on_tensors)
    show(["embedding", "backward, us"], [line(worker, scatter_time, row, 1) for row in _embedding_rows()])
    worker.stop()
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
