"""Turns a bad index or a failed `Check` in a kernel into one exception, without waiting for the kernel."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
from contextlib import suppress

from normgen.device.base import Device
from normgen.errors import BadIndex, CallError, DeviceError, Error
from normgen.forks import new_lock
from normgen.ir.checks import Check

_lock = new_lock()
_devices: set[Device] = set()
_records: list["Record"] = []


class Record:
    """The two words that the kernels of one op write on one device."""

    def __init__(self, op: str, device: Device) -> None:
        self._op, self.device = op, device
        self.address = device.bad_index_record()
        self.words = (ctypes.c_int64 * 2).from_address(self.address)  # the index, and the size + 1
        if not _records:
            _report_at_exit()
        _records.append(self)

    def take(self) -> Error | None:
        """Clears the record."""
        with _lock:
            if not self.words[1]:
                return None
            index, code = self.words
            self.words[1] = 0
        when = f"in an earlier call on {self.device.name}"
        if code < 0:
            return CallError(f"{self._op}: {when}, {Check(code).fault}")
        return BadIndex(
            f"{self._op}: index {index} is outside an axis of size {code - 1}, {when}; "
            "`v[K = i else 0]` gives such indices a value, and `else skip` leaves them out of a write or a "
            "segment"
        )

    def raise_pending(self, device: Device, stream: int) -> None:
        """For a call on this stream that has seen the record set."""
        if device is self.device:
            device.synchronize(stream)  # or the kernel's other threads would report the same call again
        if error := self.take():
            raise error


def watch(device: Device) -> None:
    """Makes `synchronize` wait for a device."""
    _devices.add(device)


def synchronize() -> None:
    """Waits for every GPU that an op has run on, then raises any fault that has not been raised yet."""
    for device in list(_devices):
        device.synchronize()
    if errors := [error for record in list(_records) if (error := record.take())]:
        raise type(errors[0])("\n".join(map(str, errors)))


def _report_at_exit() -> None:
    atexit.register(_fail_process)
    if multiprocessing.parent_process() is not None:  # which may end without `atexit`
        multiprocessing.util.Finalize(None, lambda: _print_pending() and os._exit(1), exitpriority=-100)


def _fail_process() -> None:
    """No exit handler of Python's can set the status. One of C's does, after all of those have run."""
    if _print_pending():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def _print_pending() -> bool:
    try:
        with suppress(DeviceError):  # a GPU that is lost has raised already
            synchronize()
    except Error as error:
        sys.stdout.flush()
        print(f"normgen.{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return True
    return False


def _forget_devices() -> None:
    _devices.clear()
    _records.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
