"""A device that records what it is asked, with arrays that have an address and no memory."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass

from normgen.binding.view import View
from normgen.device.base import Device
from normgen.ir.dtypes import DType
from normgen.runtime.arrays import ArrayLibrary, Description, register
from normgen.schedule.target import Target

_records = []  # never freed, as the interface demands


class RecordingDevice(Device):
    name = "the recorder"

    def __init__(self, arch: int = 90) -> None:
        self.target, self.sms = Target.of(arch), 100
        self.log: list[tuple] = []
        self.stream, self.is_current, self.is_full = 0, True, False
        self._next_address = 0

    def array(self, *shape: int, dtype: DType = DType.F32) -> "Placeholder":
        return self.allocate(View.dense(dtype, shape))

    def allocate(self, view: View) -> "Placeholder":
        if self.is_full:
            raise MemoryError
        self._next_address += 2**36
        return Placeholder(view, self._next_address, self)

    def load(self, kernels, cubins):
        """Needs cubins as a GPU does, but only where nothing may be compiled."""
        if not cubins.jit:
            arch = self.target.arch
            cubins.from_compiler(
                [kernel for kernel in kernels if not cubins.from_package(kernel, arch)], arch
            )
        return [kernel.name for kernel in kernels]

    def launcher(self, function, launch, blocks):
        return lambda stream, arguments: self.log.append((function, stream, blocks, *arguments))

    def bad_index_record(self):
        _records.append((ctypes.c_int64 * 2)())
        return ctypes.addressof(_records[-1])

    def synchronize(self, stream=None):
        self.log.append(("wait", stream))


@dataclass(frozen=True)
class Placeholder:
    view: View
    address: int
    device: RecordingDevice


class Placeholders(ArrayLibrary):
    name = "placeholder"

    def recognises(self, kind):
        return kind is Placeholder

    def describe(self, array):
        return Description(
            array.view.dtype, array.view.shape, array.view.byte_strides, array.address, array.device
        )

    def allocator(self, view, device):
        return lambda: device.allocate(view)

    def current_stream(self, device):
        assert device.is_current
        return device.stream

    def switch_to(self, device):
        return None if device.is_current else _current(device)


@contextmanager
def _current(device: RecordingDevice):
    device.is_current = True
    yield
    device.is_current = False


register(Placeholders())
