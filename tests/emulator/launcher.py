"""Loads a kernel built for the emulated machine, and launches it."""

import ctypes
import struct
import subprocess
import weakref
from _ctypes import dlclose
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path

from tests.emulator.compiler import KernelFault, build_kernel, build_machine

_MOST_LOADED = 1000  # libraries; each takes five of the 65,530 mappings that Linux allows a process


class Region(ctypes.Structure):
    """Global memory that a launch may touch."""

    _fields_ = (("begin", ctypes.c_void_p), ("end", ctypes.c_void_p), ("name", ctypes.c_char_p))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("thread", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("regions", ctypes.POINTER(Region)),
        ("region_count", ctypes.c_int),
        ("blocks", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("resident", ctypes.c_int),
        ("early", ctypes.c_int),
        ("backwards", ctypes.c_int),
        ("cluster", ctypes.c_int),
    )


class _Fault(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 512), ("callers", ctypes.c_uint64 * 16))


@cache
def _machine() -> ctypes.PyDLL:
    # A PyDLL keeps the interpreter's lock during a call, so launches from several threads take turns.
    return ctypes.PyDLL(str(build_machine()), mode=ctypes.RTLD_GLOBAL)


@lru_cache(_MOST_LOADED)
def _load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    weakref.finalize(library, dlclose, library._handle)
    return library


class EmulatedKernel:
    def __init__(self, name: str, source: str, headers: Mapping[str, str]) -> None:
        _machine()
        self._text = (name, source, headers)
        self._path = build_kernel(*self._text)
        library = _load(self._path)
        library.emulated_formats.restype = ctypes.c_char_p
        self._max_threads = ctypes.c_int.in_dll(library, "emulated_max_threads").value
        self.formats: str = library.emulated_formats().decode()  # of the parameters, as in `struct`

    def launch(
        self,
        blocks: int,
        threads: int,
        arguments: Sequence[int | float],
        regions: Sequence[Region],
        shared_bytes: int = 0,
        resident: int = 1,
        early: bool = False,
        backwards: bool = False,
        cluster: int = 1,
    ) -> None:
        """Runs the grid to its end. `backwards` reverses the order in which blocks and threads run."""
        where = f"{self._path.with_name('kernel.cu')} <<<{blocks}, {threads}, {shared_bytes}>>>"
        if blocks % cluster or not (0 < blocks < 2**31 and 0 < threads <= min(self._max_threads, 1024)):
            raise KernelFault(f"invalid launch of {where}, which is bounded to {self._max_threads} threads")
        slots = b"".join(
            struct.pack(letter, value).ljust(8, b"\0")
            for letter, value in zip(self.formats, arguments, strict=True)
        )
        table = (Region * len(regions))(*regions)
        shape = (blocks, threads, shared_bytes, resident, early, backwards, cluster)
        fault, library = _Fault(), _load(self._path)
        thread = ctypes.cast(library.emulated_thread, ctypes.c_void_p).value
        _machine().emulate(
            ctypes.byref(_Launch(thread, slots, table, len(table), *shape)), ctypes.byref(fault)
        )
        if fault.message:
            raise KernelFault(f"{fault.message.decode()}\nin {where}\n{self._source_lines(fault.callers)}")

    def _source_lines(self, callers: Sequence[int]) -> str:
        """The faulting thread's stack, read from a twin of the library that has line numbers."""
        mappings = [
            line for line in Path("/proc/self/maps").read_text().splitlines() if str(self._path) in line
        ]
        begin, end = int(mappings[0].split("-")[0], 16), int(mappings[-1].split()[0].split("-")[1], 16)
        offsets = [hex(caller - begin) for caller in callers if begin <= caller < end]
        twin = build_kernel(*self._text, line_numbers=True)
        found = subprocess.run(
            ["addr2line", "-se", twin], input="\n".join(offsets), capture_output=True, text=True
        )
        lines = []
        for place in found.stdout.splitlines():
            file, _, number = place.split()[0].partition(":")
            if file.endswith((".cu", ".cuh")) and number.isdigit():
                text = twin.with_name(file).read_text(encoding="utf-8").splitlines()[int(number) - 1]
                lines.append(f"  {file}:{number}: {text.strip()}")
        return "\n".join(lines)
