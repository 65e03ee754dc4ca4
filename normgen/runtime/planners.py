"""Processes that plan programs side by side, which threads cannot: the scheduler is all Python.

They only ever save time. Where one cannot start, dies or raises, the caller plans by itself.
"""

import io
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import fields
from queue import SimpleQueue
from typing import IO, Any

from normgen import pipeline
from normgen.codegen.plan import Plan
from normgen.forks import usable_cores
from normgen.ir.graph import walk
from normgen.ir.nodes import Node
from normgen.ir.program import Program
from normgen.schedule.pattern import Pattern
from normgen.schedule.target import Target
from normgen.store import results

MOST = 8  # more would only wait for NVRTC
_LEAST_CORES = 4
_PLANNED_MEANWHILE, _PLANS_EACH = 8, 2  # while a process starts; to make one more worth its start
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_HEADER = b"a plan from normgen"


class Planners:
    """A context in which threads may call `build`. The processes start on demand, and end with it."""

    def __init__(self, count: int | None = None) -> None:
        spare = usable_cores() - 1 if usable_cores() >= _LEAST_CORES else 0
        self.count = min(spare, MOST) if count is None else count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._expected = 0
        self._starting = threading.Lock()

    def __enter__(self) -> "Planners":
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self.count = 0
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(OSError), process:  # which closes its pipes and waits
                pass

    def expect(self, plans: int) -> None:
        """A process takes half a second to start, so a caller says early that so many more are coming."""
        with self._starting:
            self._expected += plans
            wanted = (self._expected - _PLANNED_MEANWHILE) // _PLANS_EACH
            is_python = sys.executable and not getattr(sys, "frozen", False)
            while is_python and len(self._processes) < min(wanted, self.count):
                pipes: Any = {
                    "stdin": subprocess.PIPE,
                    "stdout": subprocess.PIPE,
                    "stderr": subprocess.DEVNULL,
                }
                environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                try:
                    process = subprocess.Popen(
                        [sys.executable, "-c", _START, *sys.path], env=environment, **pipes
                    )
                except OSError:
                    self.count = len(self._processes)
                else:
                    self._processes.append(process)
                    self._idle.put(process)

    def build(self, program: Program, pattern: Pattern, target: Target, knobs: pipeline.Knobs | None) -> Plan:
        """As `pipeline.build`. If every process is busy, this one plans."""
        self.expect(1)
        with suppress(Exception):
            process = self._idle.get_nowait()
            assert process.stdin is not None and process.stdout is not None
            # Operands first, so that a deep formula needs no deep recursion.
            _send((walk(program.stores.values()), (program, pattern, target, knobs)), process.stdin)
            plan = _answer(process.stdout)
            self._idle.put(process)
            if plan is not None:
                return plan
        return pipeline.build(program, pattern, target, knobs)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Nodes are made anew, since equal ones must be the same object."""
        if not isinstance(value, Node):
            return NotImplemented
        node: Any = value
        return type(node), tuple(getattr(node, field.name) for field in fields(node))


def _send(message: object, pipe: IO[bytes]) -> None:
    _Pickler(content := io.BytesIO()).dump(message)
    pipe.write(content.getvalue())
    pipe.flush()


def _answer(pipe: IO[bytes]) -> Plan | None:
    """Skips what else the process printed, as Python's start-up files may."""
    header = next(line for line in pipe if line.startswith(_HEADER))
    if header.split()[-1].decode() != results.EDITION:
        raise ImportError("the process has loaded another normgen")
    return pickle.load(pipe)


def serve() -> None:
    """Answers each request on standard input with its plan, or with None, until that closes."""
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            _, arguments = pickle.load(sys.stdin.buffer)
            try:
                plan = pipeline.build(*arguments)
            except Exception:  # the caller will meet it too, with its own traceback
                plan = None
            sys.stdout.flush()
            sys.stdout.buffer.write(b"\n%s %s\n" % (_HEADER, results.EDITION.encode()))
            _send(plan, sys.stdout.buffer)
