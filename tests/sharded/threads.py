"""Ranks as threads that take turns, so that sharded calls also run on NumPy arrays and on the emulator."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from normgen.binding.view import View
from normgen.runtime.groups import Group
from tests.emulator.memory import EmulatedArray
from tests.sharded.cases import Arrays, Sharded

_PATIENCE_SECONDS = 300


class Host:
    """As the `device` fixture, for the reference evaluator."""

    put = get = staticmethod(np.copy)


@dataclass(eq=False)
class World:
    size: int
    host: Any
    exchanges: int = 0
    tables: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.turn = threading.Lock()
        self.barrier = threading.Barrier(self.size, self._add_up, _PATIENCE_SECONDS)

    def run(self, work: Callable[[Group], Any]) -> list[Any]:
        def as_rank(rank: int) -> Any:
            try:
                with self.turn:
                    return work(ThreadGroup(self, rank))
            except BaseException:
                self.barrier.abort()
                raise

        with ThreadPoolExecutor(self.size) as pool:
            futures = [pool.submit(as_rank, rank) for rank in range(self.size)]
        futures_by_blame = sorted(
            futures, key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError)
        )
        for future in futures_by_blame:
            future.result()
        return [future.result() for future in futures]

    def _add_up(self) -> None:
        self.exchanges += 1
        total = sum(map(_memory, self.tables.values()))
        for table in self.tables.values():
            _memory(table)[...] = total


def _memory(array: Any) -> Any:
    return array.host if isinstance(array, EmulatedArray) else array


@dataclass(frozen=True)
class ThreadGroup(Group):
    world: World
    place: int

    @property
    def rank(self) -> int:
        return self.place

    @property
    def size(self) -> int:
        return self.world.size

    def refusal(self, array: Any) -> None:
        return None

    def table(self, beside: Any, columns: int, count: int) -> Any:
        table = np.zeros((self.size, columns), np.int64)
        table[self.rank :, 0] = count
        return self.world.host.put(table)

    def window(self, table: Any, view: View, offset: int) -> Any:
        memory = _memory(table)
        if not isinstance(memory, np.ndarray):
            return type(memory)(view.shape, view.dtype.numpy, memory.data + offset, view.byte_strides)
        window = np.ndarray(view.shape, view.dtype.numpy, memory, offset, view.byte_strides)
        return window if memory is table else replace(table, host=window)

    def add_up(self, table: Any) -> None:
        self.world.tables[self.rank] = table
        self.world.turn.release()
        try:
            self.world.barrier.wait()
        finally:
            self.world.turn.acquire()


def train(case: Sharded, world: World) -> list[Arrays]:
    """Each rank's results of `vjp` and its pullback."""
    host, op = world.host, case.case.op

    def work(group: Group) -> Arrays:
        inputs = {name: host.put(array) for name, array in case.inputs(group.rank).items()}
        keywords = case.keywords(group.rank) | {"sharded": {case.axis: group}}
        outputs, pullback = case.op.vjp(**inputs, **keywords)
        gradients = pullback(*(None if dy is None else host.put(dy) for dy in case.cotangents(group.rank)))
        outputs = [outputs] if len(op.outputs) == 1 else outputs or ()
        results = dict(zip((o.name for o in op.outputs), outputs, strict=True))
        results |= {f"new.{name}": inputs[name] for name in op.updates}
        results |= {f"d.{name}": gradients[name] for name in case.wrt}
        return {name: host.get(array) for name, array in results.items()}

    return world.run(work)
