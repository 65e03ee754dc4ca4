"""The table of the training benchmark: all models prepare side by side, then one row at a time is timed."""

import threading
import time
from contextlib import nullcontext

import torch

from benchmarks.harness.workers import Failure, Worker, side_by_side, stop_all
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
    turns = {model: threading.Lock() for model in workers}

    def prepare(row: Row) -> None:
        with turns[row.model], _large_turns if row.batch >= LARGE_BATCH else nullcontext():
            notes = workers[row.model].call(patience, model_row.warm_up, row)
        print(f"{row}: ready after {time.perf_counter() - start:.0f} s, {notes}", flush=True)

    faults = side_by_side(prepare, rows, len(rows))
    prepared = time.perf_counter()

    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, milliseconds per step\n")
    print("| model | input | norms swapped | PyTorch | normgen | speed-up | host time of each | target |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    met = sum(_time(row, workers[row.model], seconds, faults.get(row)) for row in rows)
    print(
        f"\n{met} of {len(rows)} rows met their targets; {prepared - start:.0f} s to prepare, "
        f"{time.perf_counter() - prepared:.0f} s to time",
        flush=True,
    )
    if profile:  # last, since a process that has been profiled launches kernels more slowly
        for row in rows:
            if row not in faults:
                _profile(row, workers[row.model])
    stop_all(list(workers.values()))
    return met == len(rows)


def _time(row: Row, worker: Worker, seconds: float, fault: Failure | None) -> bool:
    if not fault:
        try:
            return _show(row, worker.call(CALL_SECONDS + seconds, model_row.compare, row, seconds))
        except Failure as failure:
            fault = failure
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
