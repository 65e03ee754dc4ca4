"""Turns what a kernel wrote about a bad index into one exception, without ever waiting for it."""

import ctypes

from normgen.device.base import Device
from normgen.errors import BadIndex
from normgen.forks import new_lock

_lock = new_lock()
_devices: set[Device] = set()
_records: list["Record"] = []


class Record:
    """The two words that the kernels of one op write on one device."""

    def __init__(self, op: str, device: Device) -> None:
        self._op, self.device = op, device
        self.address = device.bad_index_record()
        self.words = (ctypes.c_int64 * 2).from_address(self.address)  # the index, and the size + 1
        _records.append(self)

    def take(self) -> str | None:
        """Clears the record."""
        with _lock:
            if not self.words[1]:
                return None
            index, size = self.words[0], self.words[1] - 1
            self.words[1] = 0
        return (
            f"{self._op}: index {index} is outside an axis of size {size}, in an earlier call on "
            f"{self.device.name}; `v[K = i else 0]` gives such indices a value, and "
            "`else skip` leaves them out of a write or a segment"
        )

    def raise_pending(self, device: Device, stream: int) -> None:
        """For a call on this stream that has seen the record set."""
        if device is self.device:
            device.synchronize(stream)  # or the kernel's other threads would report the same call again
        if message := self.take():
            raise BadIndex(message)


def watch(device: Device) -> None:
    """Makes `synchronize` wait for a device."""
    _devices.add(device)


def synchronize() -> None:
    """Waits for every GPU that an op has run on, then raises a `BadIndex` that has not been raised yet."""
    for device in list(_devices):
        device.synchronize()
    messages = [message for record in list(_records) if (message := record.take())]
    if messages:
        raise BadIndex("\n".join(messages))
