"""Builds an exported folder into a shared library, and calls it knowing only what its headers say."""

import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_double, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path

from normgen.runtime.arrays import library_of
from tests.emulator import compiler, launcher, memory

OK, BAD_SIZE, BAD_POINTER, OVERLAP, SMALL_WORKSPACE, WRONG_GPU, CUDA_ERROR, BAD_PARAMETER, BAD_STRIDE = range(
    9
)

_SCALARS = {"double": c_double, "int64_t": c_int64, "size_t": c_size_t}
_ALLOCATE = CFUNCTYPE(c_void_p, c_size_t)
_LAUNCH = CFUNCTYPE(c_int, c_void_p, c_void_p, *[c_int] * 5)


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}{result.stderr[:5000]}"
    return result.stdout


def address(array) -> int:
    return library_of(type(array)).describe(array).address


class Library:
    def __init__(self, folder: Path, path: Path) -> None:
        self.code = ctypes.PyDLL(str(path))
        self.header = "".join(header.read_text() for header in folder.glob("*.h"))

    def declaration(self, function: str) -> str:
        return re.search(rf"^normgen_status {function}\((.*?)\);", self.header, re.M | re.S)[1]

    def parameters(self, function: str) -> dict[str, type]:
        declared = re.sub("//.*", "", self.declaration(function))
        pairs = (part.strip().rpartition(" ") for part in declared.split(","))
        return {name: _SCALARS.get(kind, c_void_p) for kind, _, name in pairs}

    def call(self, function: str, **arguments) -> int:
        """Arguments that the function does not take are left out."""
        values = [kind(arguments[name]) for name, kind in self.parameters(function).items()]
        return getattr(self.code, function)(*values)

    def workspace_size(self, function: str, **sizes) -> tuple[int, int]:
        """The status, and the bytes."""
        count = c_size_t()
        return self.call(f"{function}_workspace_size", **sizes, bytes=ctypes.addressof(count)), count.value


def build_with_nvcc(folder: Path, arch: int) -> Library:
    path = folder / "library.so"
    objects = {source: source.with_suffix(".o") for source in folder.glob("*.cu")}
    compile_ = partial(run, "nvcc", f"-arch=sm_{arch}", "-Xcompiler", "-fPIC")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda source: compile_("-c", source, "-o", objects[source]), objects))
    compile_("-shared", *objects.values(), "-o", path)
    return Library(folder, path)


class _MockGpu(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("arch", "ptx_version", "sms", "driver_version")),
        ("allocate", _ALLOCATE),
        ("launch", _LAUNCH),
    )


class EmulatedLibrary(Library):
    """Built by g++, with the emulator's hardware.cuh and the cuda_runtime.h of this folder."""

    def __init__(self, folder: Path, *more: object) -> None:
        for name in ("hardware.cuh", "machine.h"):
            shutil.copy(compiler.HERE / name, folder / "include")
        path = folder / "library.so"
        options = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-gnu-unique"]
        includes = [f"-I{Path(__file__).parent}", f"-I{folder}"]
        run(
            "g++", *options, *includes, "-x", "c++", *folder.glob("*.cu"), *more, "-Wl,-Bsymbolic", "-o", path
        )
        self._machine = launcher._machine()
        super().__init__(folder, path)
        self.steps: list[str] = []
        self.faults: list[str] = []
        self._allocations: list[object] = []
        self.gpu = _MockGpu.in_dll(self.code, "mock_gpu")
        self.gpu.arch, self.gpu.ptx_version, self.gpu.sms, self.gpu.driver_version = 90, 90, 4, 13000
        self.gpu.allocate, self.gpu.launch = _ALLOCATE(self._allocate), _LAUNCH(self._launch)

    def call(self, function: str, **arguments) -> int:
        self.steps.clear()
        self.faults.clear()
        status = super().call(function, **arguments)
        assert not self.faults
        return status

    def _allocate(self, count: int) -> int:
        self._allocations.append(memory.allocate(count))
        return self._allocations[-1].ctypes.data

    def _launch(self, thread, slots, count, blocks, threads, shared_bytes, early) -> int:
        self.steps.append("launch" + " early" * early)
        spans = filter(None, map(memory.allocation_at, (c_int64 * count).from_address(slots)))
        regions = [launcher.Region(*span, b"an argument") for span in spans]
        table, fault = (launcher.Region * len(regions))(*regions), launcher._Fault()
        grid = blocks, threads, shared_bytes, self.gpu.sms, early, False, 1
        launch = launcher._Launch(thread, ctypes.cast(slots, ctypes.c_char_p), table, len(table), *grid)
        self._machine.emulate(ctypes.byref(launch), ctypes.byref(fault))
        if fault.message:
            self.faults.append(fault.message.decode())
        return len(self.faults)
