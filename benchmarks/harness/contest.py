"""A whole run: workers compile and check side by side, then time one at a time."""

import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TextIO

from benchmarks.harness import tasks
from benchmarks.harness.contestants import COPY, NORMGEN, Entry
from benchmarks.harness.workers import Failure, Worker, spread, stop_all
from benchmarks.peers.libraries import PEERS
from benchmarks.rows.row import FORWARD, Row

Job = list[Entry]  # the worker that compiles them also times them

CHECKS_AT_ONCE = 6  # the f32 reference of the largest rows takes about 6 GB
PEER_PATIENCE = 4  # peers compile and tune for much longer than normgen


class Contest:
    def __init__(self, workers: int, timeout: float, output: TextIO) -> None:
        self.records: list[dict[str, Any]] = []
        self.seconds: dict[str, float] = {}  # by phase
        self._estimates: dict[Entry, dict[str, Any]] = {}
        self._workers = [Worker() for _ in range(workers)]
        self._timeout = timeout
        self._output = output
        self._writing = threading.Lock()
        self._checking = threading.Semaphore(CHECKS_AT_ONCE)

    def run(self, rows: Sequence[Row], peers: Sequence[str], candidates: bool) -> None:
        # Largest first: the workers finish together, and each row fits in memory that is already pooled.
        rows = sorted(rows, key=lambda row: -row.bytes_moved(FORWARD))
        try:
            with self._phase("compiling and checking"):
                jobs = [job for name in peers for row in rows if (job := _peer_job(name, row))]
                jobs += self._candidate_jobs(rows) if candidates else [_entries(row, NORMGEN) for row in rows]
                prepared = spread(self._workers, self._prepare, jobs)
            with self._phase("timing"):
                self._time(self._workers[0], [[entry for row in rows for entry in _entries(row, COPY)]])
                for worker in self._workers:
                    own = [job for owner, job in prepared if owner is worker and job]
                    self._time(worker, sorted(own, key=lambda job: rows.index(job[0].row)))
        finally:
            with self._phase("stopping"):
                stop_all(self._workers)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[name] = time.monotonic() - start

    def _candidate_jobs(self, rows: Sequence[Row]) -> list[Job]:
        def listed(worker: Worker, row: Row) -> list[Job]:
            cells = [
                [
                    replace(default, knobs=json.dumps(choice)) if choice else default
                    for choice in self._attempt(worker, tasks.candidates, default) or []
                ]
                for default in _entries(row, NORMGEN)
            ]
            self._release(worker)
            return cells

        cells = [cell for of_row in spread(self._workers, listed, rows) for cell in of_row]
        size = max(math.ceil(sum(map(len, cells)) / (3 * len(self._workers))), 1)
        return [cell[start : start + size] for cell in cells for start in range(0, len(cell), size)]

    def _prepare(self, worker: Worker, job: Job) -> tuple[Worker, Job]:
        job = [entry for entry in job if self._attempt(worker, tasks.compile_kernels, entry)]
        for entry in job:
            if entry.contestant == NORMGEN and not entry.knobs:
                self._estimates[entry] = self._attempt(worker, tasks.explain, entry) or {}
        with self._checking:
            job = [entry for entry in job if self._attempt(worker, tasks.check, entry)]
            self._release(worker)
        return worker, job

    def _time(self, worker: Worker, jobs: Sequence[Job]) -> None:
        """One worker's turn. It has the GPU to itself, so it keeps its pools of memory until the end."""
        if jobs:
            try:
                worker.call(self._timeout, tasks.await_quiet)
            except Failure:
                worker.stop()
        for job in jobs:
            for entry in job:
                if measured := self._attempt(worker, tasks.measure, entry):
                    self._record(entry, measured | self._estimates.get(entry, {}))
                else:
                    worker.stop()  # a capture that failed leaves its allocator in doubt
            self._release(worker, always=job is jobs[-1])

    def _attempt(self, worker: Worker, task: Callable[[Entry], Any], entry: Entry) -> Any:
        """The task's result, or True if it has none. A failure is recorded and gives False."""
        try:
            result = worker.call(
                self._timeout * (PEER_PATIENCE if entry.contestant in PEERS else 1), task, entry
            )
        except Failure as failure:
            self._record(entry, {"error": f"{task.__name__}: {failure}"})
            who = " ".join(filter(None, (entry.row.name, entry.direction, entry.contestant, entry.knobs)))
            print(f"failed: {who}: {failure}", file=sys.stderr, flush=True)
            return False
        return True if result is None else result

    def _release(self, worker: Worker, always: bool = True) -> None:
        try:
            if worker.running:
                worker.call(self._timeout, tasks.release, always)
        except Failure:
            worker.stop()

    def _record(self, entry: Entry, outcome: dict[str, Any]) -> None:
        record: dict[str, Any] = {"row": entry.row.name, "pass": entry.direction, "who": entry.contestant}
        if entry.knobs:
            record["knobs"] = json.loads(entry.knobs)
        record |= outcome
        with self._writing:
            self.records.append(record)
            print(json.dumps(record), file=self._output, flush=True)


def _entries(row: Row, contestant: str) -> Job:
    return [Entry(row, direction, contestant) for direction in row.passes]


def _peer_job(name: str, row: Row) -> Job:
    return [entry for entry in _entries(row, name) if PEERS[name].covers(row, entry.direction)]
