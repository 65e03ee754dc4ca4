"""Finds each kernel's machine code: in a compiled package, in the disk cache, or by compiling it."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache as once
from pathlib import Path
from typing import TypeVar

from normgen.codegen.plan import Kernel
from normgen.codegen.render import headers
from normgen.device import nvrtc
from normgen.device.nvrtc import Binary
from normgen.errors import DeviceError
from normgen.forks import usable_cores
from normgen.store import cache

Result = TypeVar("Result")
_HEARS_WITHIN_S = 0.1


class NotCompiled(Exception):
    """A kernel would have to be compiled, and that is switched off."""


def kernel_key(kernel: Kernel, arch: int) -> str:
    """Names all that goes into a cubin but the compiler."""
    included = [part for header in sorted(headers().items()) for part in header]
    return cache.digest(kernel.source, str(kernel.register_capped), *included, *nvrtc.OPTIONS, str(arch))


def _cache_name(kernel: Kernel, arch: int) -> str:
    return f"kernels/{kernel_key(kernel, arch)}-nvrtc{nvrtc.version()}"


def _cached(kernel: Kernel, arch: int) -> Binary | None:
    stored = cache.read(_cache_name(kernel, arch))
    if stored is None:
        return None
    log, _, cubin = stored.partition(b"\0")
    return Binary(cubin, log.decode())


def _is_cached(kernel: Kernel, arch: int) -> bool:
    try:
        return _cached(kernel, arch) is not None
    except DeviceError:  # there is no NVRTC, whose version the name holds
        return False


def binary(kernel: Kernel, arch: int) -> Binary:
    """From the disk cache, or compiled and put there."""
    found = _cached(kernel, arch)
    if found is None:
        found = nvrtc.compile_kernel(kernel, headers(), arch)
        cache.write(_cache_name(kernel, arch), found.log.encode() + b"\0" + found.cubin)
    return found


_under_way: dict[tuple[Kernel, int], Future[Binary]] = {}


@once
def _compilers() -> ThreadPoolExecutor:
    """NVRTC runs without the interpreter's lock."""
    return ThreadPoolExecutor(usable_cores(), "normgen-compiler")


def _forget_threads() -> None:
    _compilers.cache_clear()
    _under_way.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def start(kernel: Kernel, arch: int) -> Future[Binary]:
    """As `binary`, in the background. Whoever asks meanwhile shares the work."""
    if (future := _under_way.get(key := (kernel, arch))) is None:
        future = _under_way[key] = _compilers().submit(binary, kernel, arch)
        future.add_done_callback(lambda _: _under_way.pop(key, None))
    return future


def awaited(future: Future[Result]) -> Result:
    """NVRTC makes waits resume after SIGINT, so one without a timeout would not hear Ctrl-C."""
    while not future.done():
        wait([future], _HEARS_WITHIN_S)
    return future.result()


def binaries(kernels: Sequence[Kernel], arch: int) -> list[Binary]:
    """As `binary`, side by side."""
    return [awaited(future) for future in [start(kernel, arch) for kernel in kernels]]


@dataclass(frozen=True)
class Cubins:
    """Where the ops of one library get their cubins."""

    jit: bool = True
    packaged: Mapping[str, tuple[Path, str]] = field(default_factory=dict)  # kernel_key -> file, checksum

    def from_package(self, kernel: Kernel, arch: int) -> bytes | None:
        try:
            path, expected = self.packaged[kernel_key(kernel, arch)]
            cubin = path.read_bytes()
        except (KeyError, OSError):
            return None
        # The driver trusts a cubin's own idea of its length, so it must never see a damaged one.
        return cubin if cache.checksum(cubin) == expected else None

    def from_compiler(self, kernels: Sequence[Kernel], arch: int) -> list[bytes]:
        if not self.jit and not all(_is_cached(kernel, arch) for kernel in kernels):
            raise NotCompiled
        return [found.cubin for found in binaries(kernels, arch)]
