"""Memory for calls that are captured in a CUDA graph, kept for as long as the graph lives."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from normgen.device import driver
from normgen.forks import new_lock

_SEMAPHORE_BYTES = 64  # more than any libc's sem_t


@dataclass(frozen=True, eq=False)
class _Block:
    capture: tuple[int, int]  # the capture's id, and the stream
    shared_bytes: int  # how many later calls may use as scratch
    memory: Any
    released: int  # a semaphore that the driver posts when it destroys the last copy of the graph


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = (c_size_t,), c_void_p
    libc.sem_init.argtypes = (c_void_p, c_int, c_uint)
    libc.sem_trywait.argtypes = libc.free.argtypes = (c_void_p,)
    return libc


class GraphMemory:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._lock = new_lock()

    def get(self, stream: int, count: int, allocate: Callable[[int], Any]) -> Any:
        """Scratch. Calls on one stream of one capture run in turn, so they share it. No two graphs do."""
        capture, _ = _capture_of(stream)
        for block in list(self._blocks):
            if block.capture == capture and block.shared_bytes >= count:
                return block.memory
        return self.keep(stream, count, allocate, shared=True)

    def keep(self, stream: int, count: int, allocate: Callable[[int], Any], shared: bool = False) -> Any:
        capture, graph = _capture_of(stream)
        with self._lock:
            self._drop_released()
        memory = allocate(count)
        self._blocks.append(_Block(capture, count if shared else 0, memory, _watch(graph)))
        return memory

    def _drop_released(self) -> None:
        for block in list(self._blocks):
            if _libc().sem_trywait(block.released) == 0:
                self._blocks.remove(block)
                _libc().free(block.released)


def _capture_of(stream: int) -> tuple[tuple[int, int], c_void_p]:
    status, number, graph = c_int(), c_uint64(), c_void_p()
    driver.call("cuStreamGetCaptureInfo_v2", stream, byref(status), byref(number), byref(graph), None, None)
    return (number.value, stream), graph


def _watch(graph: c_void_p) -> int:
    # The driver calls the destructor on a thread of its own, perhaps as Python exits, so it is plain C.
    semaphore: int = _libc().malloc(_SEMAPHORE_BYTES)
    _libc().sem_init(semaphore, 0, 0)
    post = ctypes.cast(_libc().sem_post, c_void_p)
    watcher = driver.fetch(
        c_void_p, "cuUserObjectCreate", semaphore, post, 1, driver.USER_OBJECT_NO_DESTRUCTOR_SYNC
    )
    driver.call("cuGraphRetainUserObject", graph, watcher, 1, driver.USER_OBJECT_MOVE)
    return semaphore
