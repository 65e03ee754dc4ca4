"""The table of the training benchmark: all models prepare side by side, then one row at a time is timed."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

from benchmarks.harness.workers import Failure, Worker, stop_all
from benchmarks.models import row as model_row
from benchmarks.models.row import Result, Row

CALL_SECONDS = 30
LARGE_BATCH = 256

# The activations of all large batches would not fit at once.
_large_turns = threading.Semaphore(2)


def run(rows: list[Row], seconds: float, patience: float, profile: bool) -> bool:
    """Whether every row meets its target."""
    start = time.perf_counter()
    workers = {model: Worker() for model in dict.fromkeys(row.model for row in rows)}

    def prepare_all(model: str) -> dict[Row, str | None]:
        return {row: _prepare(row, workers[model], patience, start) for row in rows if row.model == model}

    with ThreadPoolExecutor(len(workers)) as threads:
        faults = {row: fault for some in threads.map(prepare_all, workers) for row, fault in some.items()}
    prepared = time.perf_counter()

    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, milliseconds per step\n")
    print("| model | input | norms swapped | PyTorch | normgen | speed-up | host time of each | target |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    met = sum(_time(row, workers[row.model], seconds, faults[row]) for row in rows)
    print(
        f"\n{met} of {len(rows)} rows met their targets; {prepared - start:.0f} s to prepare, "
        f"{time.perf_counter() - prepared:.0f} s to time",
        flush=True,
    )
    if profile:  # last, since a process that has been profiled launches kernels more slowly
        for row in rows:
            if not faults[row]:
                _profile(row, workers[row.model])
    stop_all(list(workers.values()))
    return met == len(rows)


def _prepare(row: Row, worker: Worker, patience: float, start: float) -> str | None:
    """Gives the fault that rules the row out, if any."""
    try:
        with _large_turns if row.batch >= LARGE_BATCH else nullcontext():
            notes = worker.call(patience, model_row.warm_up, row)
    except Failure as failure:
        if "out of memory" not in str(failure):
            print(f"{row}: FAILED, {failure}", flush=True)
            return str(failure)
        notes = "but out of memory beside the others, so it will warm up alone"
    print(f"{row}: ready after {time.perf_counter() - start:.0f} s, {notes}", flush=True)
    return None


def _time(row: Row, worker: Worker, seconds: float, fault: str | None) -> bool:
    if not fault:
        try:
            return _show(row, worker.call(CALL_SECONDS + seconds, model_row.compare, row, seconds))
        except Failure as failure:
            fault = str(failure)
    print(f"| {row.model} | {row.batch} | | | | | | FAILED: {fault} |", flush=True)
    return False


def _show(row: Row, result: Result) -> bool:
    """A row in which nothing was swapped measures nothing, so it misses."""
    met = result.swapped > 0 and result.speedup >= row.target
    cells = [
        row.model,
        " x ".join(map(str, result.shape)),
        f"{result.swapped} of {result.swapped + result.left}",
        f"{result.plain.step_ms:.2f}",
        f"{result.ours.step_ms:.2f}",
        f"{result.speedup:.3f} ± {result.error:.3f}",
        f"{result.plain.host_ms:.1f}, {result.ours.host_ms:.1f}",
        f"{row.target:.2f} {'met' if met else 'MISSED'}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def _profile(row: Row, worker: Worker) -> None:
    try:
        print(f"\n{worker.call(CALL_SECONDS, model_row.slowest_kernels, row)}", flush=True)
    except Failure as failure:
        print(f"\n{row}: no profile, {failure}", flush=True)
