"""A GPU, in its primary context: the one that CuPy and PyTorch use."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from normgen.codegen.plan import Kernel, Launch
from normgen.device import driver
from normgen.device.attributes import target_of
from normgen.device.base import Device, Launcher, argument_formats
from normgen.device.cubins import Cubins, start
from normgen.errors import DeviceError
from normgen.forks import new_lock
from normgen.schedule.target import PLAIN_SHARED_BYTES

_EARLY_ARCH = 90
_EARLY_DRIVER = 12_030  # the first whose graphs can record an early start
_MAX_BLOCKS = 2**31 - 1
_PAGE_BYTES, _RECORD_BYTES = 4096, 16


@dataclass
class _Function:
    handle: c_void_p
    shared_bytes: int = PLAIN_SHARED_BYTES


class Gpu(Device):
    """Modules and records are never freed, because a CUDA graph may use them at any later time."""

    def __init__(self, ordinal: int) -> None:
        handle = driver.fetch(c_int, "cuDeviceGet", ordinal)
        model = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", model, len(model), handle)
        self.ordinal = ordinal
        self.name = f"GPU {ordinal} ({model.value.decode()})"
        self.target = target_of(handle)
        self.sms = self.target.sms
        self._driver = driver.library()
        self._driver_version = driver.fetch(c_int, "cuDriverGetVersion")
        self._context = driver.fetch(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self._functions: dict[Kernel, _Function] = {}
        self._free_records: list[int] = []
        self._lock = new_lock()

    def load(self, kernels: Sequence[Kernel], cubins: Cubins) -> list[Any]:
        for kernel in kernels:
            if kernel not in self._functions and (cubin := cubins.from_package(kernel, self.target.arch)):
                with suppress(DeviceError):  # built by a newer CUDA than this driver's: compile it again
                    self._load(kernel, cubin)
        missing = [kernel for kernel in kernels if kernel not in self._functions]
        for kernel, cubin in zip(missing, cubins.from_compiler(missing, self.target.arch), strict=True):
            self._load(kernel, cubin)
        return [self._functions[kernel] for kernel in kernels]

    def compile_ahead(self, kernels: Sequence[Kernel]) -> list[Future[Any]]:
        return [start(kernel, self.target.arch) for kernel in kernels if kernel not in self._functions]

    def _load(self, kernel: Kernel, cubin: bytes) -> None:
        with self._lock, self._unrecorded():
            module = driver.fetch(c_void_p, "cuModuleLoadData", cubin)
            handle = driver.fetch(c_void_p, "cuModuleGetFunction", module, kernel.name.encode())
            self._functions.setdefault(kernel, _Function(c_void_p(handle)))

    def launcher(self, function: _Function, launch: Launch, blocks: int) -> Launcher:
        if blocks > _MAX_BLOCKS:
            raise DeviceError(
                f"`{launch.kernel.name}` needs more blocks than a GPU can launch; split the call"
            )
        self._allow_shared(function, launch.shared_bytes)
        launch_kernel = self._driver.cuLaunchKernelEx
        # The driver reads a packet while other threads run, so each launch under way has its own.
        idle = [self._packet(function, launch, blocks)]

        def run(stream: int, numbers: Sequence[int | float]) -> None:
            try:
                config, pack, arguments = packet = idle.pop()
            except IndexError:
                config, pack, arguments = packet = self._packet(function, launch, blocks)
            config.stream = stream
            pack(*numbers)
            if status := launch_kernel(*arguments):
                self._retry(status, launch, arguments)
            idle.append(packet)

        return run

    def _packet(self, function: _Function, launch: Launch, blocks: int) -> tuple[Any, Any, Any]:
        """A launch's config, what fills in its numbers, and the arguments of `cuLaunchKernelEx`."""
        config, formats = self._config(launch, blocks), argument_formats(launch)
        values = (ctypes.c_uint64 * len(formats))()
        pack = partial(struct.Struct(formats).pack_into, memoryview(values).cast("B"), 0)
        offsets = [struct.calcsize(formats[:at] + "0" + letter) for at, letter in enumerate(formats)]
        pointers = (c_void_p * len(formats))(*(ctypes.addressof(values) + offset for offset in offsets))
        # In the form that ctypes passes on without converting.
        handle = c_void_p.from_param(function.handle.value)
        return config, pack, (byref(config), handle, byref(pointers), None)

    def clustered_sms(self, function: _Function, launch: Launch) -> int:
        # A cluster lies within one group of SMs, and the sizes of those differ from card to card.
        alone = replace(launch, shared_bytes=self.target.shared_per_block(1))
        self._allow_shared(function, alone.shared_bytes)
        config = self._config(alone, launch.cluster)
        with self._lock, self._unrecorded():
            clusters = driver.fetch(c_int, "cuOccupancyMaxActiveClusters", function.handle, byref(config))
        return min(clusters * launch.cluster, self.sms)

    def _allow_shared(self, function: _Function, count: int) -> None:
        with self._lock, self._unrecorded():
            if count > function.shared_bytes:
                attribute = driver.FUNCTION_MAX_DYNAMIC_SHARED_BYTES
                driver.call("cuFuncSetAttribute", function.handle, attribute, count)
                function.shared_bytes = count

    def _config(self, launch: Launch, blocks: int) -> driver.LaunchConfig:
        wanted: dict[int, tuple[int, ...]] = {}
        if launch.cluster > 1:
            wanted[driver.LAUNCH_CLUSTER_DIMENSION] = (launch.cluster, 1, 1)
        if self.target.arch >= _EARLY_ARCH and self._driver_version >= _EARLY_DRIVER:
            wanted[driver.LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION] = (1,)
        chosen = [driver.LaunchAttribute(id=id_, value=value) for id_, value in wanted.items()]
        attributes = (driver.LaunchAttribute * len(chosen))(*chosen)
        grid, block = (blocks, 1, 1), (launch.threads, 1, 1)
        return driver.LaunchConfig(grid, block, launch.shared_bytes, None, attributes, len(chosen))

    def _retry(self, status: int, launch: Launch, arguments: Any) -> None:
        """A thread that has done no CUDA work has no context. Asking only after a failure costs no time."""
        if driver.fetch(c_void_p, "cuCtxGetCurrent") is None:
            driver.call("cuCtxSetCurrent", self._context)
            status = self._driver.cuLaunchKernelEx(*arguments)
        if status:
            raise driver.failure(f"the launch of `{launch.kernel.name}` on {self.name}", status)

    def bad_index_record(self) -> int:
        with self._lock, self._unrecorded():
            if not self._free_records:
                # With unified addressing, kernels see mapped memory at the host's address.
                page = driver.fetch(
                    c_void_p, "cuMemHostAlloc", _PAGE_BYTES, driver.HOST_PORTABLE | driver.HOST_MAPPED
                )
                ctypes.memset(page, 0, _PAGE_BYTES)
                self._free_records = list(range(page, page + _PAGE_BYTES, _RECORD_BYTES))
            return self._free_records.pop()

    def synchronize(self, stream: int | None = None) -> None:
        with self._unrecorded():
            if stream is None:
                driver.call("cuCtxSynchronize")
                return
            capturing = c_int()
            driver.call("cuStreamIsCapturing", stream, byref(capturing))
            if not capturing.value:
                driver.call("cuStreamSynchronize", stream)

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        """For work that no graph records. A strict capture on any thread would forbid it."""
        mode = c_int(driver.CAPTURE_MODE_RELAXED)
        driver.call("cuCtxPushCurrent_v2", self._context)
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._driver.cuThreadExchangeStreamCaptureMode(byref(mode))
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))


_gpus: dict[int, Gpu] = {}


def open_gpu(ordinal: int = 0) -> Gpu:
    """Raises DeviceError if there is none."""
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, Gpu(ordinal))
