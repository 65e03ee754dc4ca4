"""CUDA text to machine code. It needs CuPy and NVRTC, but no GPU, driver or toolkit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from normgen.codegen.plan import Kernel
from normgen.errors import DeviceError
from normgen.forks import import_module, new_lock
from normgen.schedule.target import OLDEST_ARCH

HARMLESS_SPILL = 63  # bytes for a thread; past it, a third fewer blocks on an SM are up to 2.7 times as fast

OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
OLDEST = (12, 1)  # the first with `st.async`, and with 32 KB of arguments
_FP4_ARCH = 100  # from here, code for exactly one architecture can convert to FP4
_INSTALL = 'install normgen with its extra for your CUDA version, "normgen[cu12]" or "normgen[cu13]"'
_loading = new_lock()  # threads that race to load NVRTC leave it without its built-ins


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str  # what ptxas reported

    @property
    def registers(self) -> int | None:
        """Per thread."""
        return self._reported(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int | None:
        return self._reported(r"(\d+) bytes spill stores")

    def _reported(self, pattern: str) -> int | None:
        return max(map(int, re.findall(pattern, self.log)), default=None)


def _bindings() -> Any:
    with _loading:
        return _load()


@cache
def _load() -> Any:
    try:
        nvrtc = import_module("cupy.cuda").nvrtc
    except Exception as error:  # beside the bindings of another CUDA version, a TypeError
        raise DeviceError(
            f"compiling kernels needs CuPy, which cannot be imported ({error}); {_INSTALL}"
        ) from error
    try:
        found = tuple(nvrtc.getVersion())
    except Exception as error:  # the type depends on how this CuPy looks for libraries
        raise DeviceError(
            f"compiling kernels needs NVRTC, which cannot be loaded ({error}); {_INSTALL}"
        ) from error
    if found < OLDEST:
        raise DeviceError(
            f"compiling kernels needs NVRTC {OLDEST[0]}.{OLDEST[1]} or later, and this is "
            f"{found[0]}.{found[1]}; {_INSTALL}"
        )
    return nvrtc


def version() -> str:
    return "{}.{}".format(*_bindings().getVersion())


def check_arch(arch: int) -> None:
    if arch < OLDEST_ARCH:
        raise DeviceError(f"sm_{arch} is too old: normgen needs sm_{OLDEST_ARCH} or later")
    supported = [known for known in _bindings().getSupportedArchs() if known >= OLDEST_ARCH]
    if arch not in supported:
        raise DeviceError(
            f"NVRTC {version()} cannot compile for sm_{arch}; install a newer NVRTC, as with "
            '"normgen[cu13]", or choose among ' + ", ".join(f"sm_{known}" for known in supported)
        )


def _log(program: int) -> str:
    return _bindings().getProgramLog(program).replace("\0", "")


def compile_kernel(kernel: Kernel, headers: Mapping[str, str], arch: int) -> Binary:
    """Other threads run meanwhile."""
    check_arch(arch)
    binary = _compile(kernel, headers, arch)
    if kernel.register_capped and (binary.spilled_bytes or 0) > HARMLESS_SPILL:
        return _compile(kernel, headers, arch, "-DNG_MORE_REGISTERS")
    return binary


def _compile(kernel: Kernel, headers: Mapping[str, str], arch: int, *options: str) -> Binary:
    nvrtc = _bindings()
    # NVRTC is handed pointers into these bytes, so they need a name that keeps them alive.
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    # A hit in NVRTC's own cache would skip ptxas, and so its report.
    no_cache = ["--no-cache"] if tuple(nvrtc.getVersion()) >= (12, 9) else []
    machine = f"sm_{arch}{'a' if arch >= _FP4_ARCH else ''}"
    program = nvrtc.createProgram(kernel.source, f"{kernel.name}.cu", texts, names)
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={machine}", *options, *no_cache])
        # CuPy drops the last byte, a zero, as if the cubin were text. Tools refuse a file without it.
        return Binary(nvrtc.getCUBIN(program) + b"\0", _log(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(
            f"NVRTC {version()} failed on the kernel `{kernel.name}` for sm_{arch}: {error}\n" + _log(program)
        ) from None
    finally:
        nvrtc.destroyProgram(program)
