"""Worker processes. A CUDA fault or a hang costs one call, and the next call gets a new process."""

import multiprocessing.forkserver
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

# Workers fork from a server that has paid for the slow imports and never touches the GPU.
_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["cupy", "torch", "torch.fx.experimental.symbolic_shapes"]
_context.set_forkserver_preload(_PRELOADED)
_process_table = threading.Lock()  # starting one process polls all the others


class Failure(Exception):
    """A call raised, crashed its process or did not return."""

    @property
    def is_out_of_memory(self) -> bool:
        return "out of memory" in str(self)


def start_server(modules: Sequence[str] = ()) -> None:
    """Returns at once, so that the server's imports, with these modules, run beside the caller's own."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
        "1"  # or a library that looks for a GPU would spoil the forks
    )
    _context.set_forkserver_preload([*_PRELOADED, *modules])
    multiprocessing.forkserver.ensure_running()


def _serve(pipe: Connection) -> None:
    import torch

    from benchmarks.harness import gpu

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers fill the cores already
    while True:
        function, arguments = pipe.recv()
        try:
            gpu.share_stream()
            result = function(*arguments)
            torch.cuda.synchronize()
            pipe.send((result, None, True))
        except Exception as error:
            message = " ".join(f"{type(error).__name__}: {error}".split())
            pipe.send((None, message[:400], gpu.works()))


class Worker:
    def __init__(self) -> None:
        self._link: tuple[Any, Connection] | None = None

    @property
    def running(self) -> bool:
        return self._link is not None

    def call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        pipe = self._pipe()
        try:
            pipe.send((function, arguments))
            if pipe.poll(seconds):
                result, error, healthy = pipe.recv()
            else:
                result, error, healthy = None, f"no answer in {seconds:g} s", False
        except (EOFError, OSError):
            result, error, healthy = None, "the worker process died", False
        if not healthy:
            self.stop()
        if error:
            raise Failure(error)
        return result

    def stop(self) -> None:
        if self._link:
            process, pipe = self._link
            self._link = None
            with _process_table:
                process.kill()
            wait([process.sentinel], 10)
            with _process_table:
                process.join(0)
            pipe.close()

    def _pipe(self) -> Connection:
        if not self._link:
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs,), daemon=True)
            with _process_table:
                process.start()
            theirs.close()
            self._link = process, ours
        return self._link[1]


def stop_all(workers: Sequence[Worker]) -> None:
    """Side by side, because the driver is slow to close a context."""
    with ThreadPoolExecutor(len(workers) or 1) as threads:
        list(threads.map(Worker.stop, workers))


def spread(
    workers: Sequence[Worker], work: Callable[[Worker, Job], Result], jobs: Iterable[Job]
) -> list[Result]:
    """Gives each job to the next idle worker."""
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> Result:
        worker = idle.get()
        try:
            return work(worker, job)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(run, jobs))


def side_by_side(work: Callable[[Job], None], jobs: Sequence[Job], at_once: int) -> dict[Job, Failure]:
    """Gives the jobs that failed. One that runs out of memory beside the others runs again later, alone."""

    def attempt(job: Job) -> Failure | None:
        try:
            work(job)
        except Failure as failure:
            return failure
        return None

    with ThreadPoolExecutor(at_once) as threads:
        outcomes = dict(zip(jobs, threads.map(attempt, jobs), strict=True))
    outcomes |= {
        job: attempt(job) for job, failure in outcomes.items() if failure and failure.is_out_of_memory
    }
    return {job: failure for job, failure in outcomes.items() if failure}
