"""Where the tests' tensors live. With no GPU, CPU tensors stand in for CUDA ones on the emulator."""

from contextlib import contextmanager
from functools import cache

import pytest

from normgen.adapters.torch import private, tensors
from tests import heap
from tests.emulator import device as emulator


@cache
def _emulated_device() -> emulator.EmulatedDevice:
    device = emulator.EmulatedDevice()
    device.ordinal = 0
    return device


def forget_calls() -> None:
    """Fast paths remember their device, and cannot tell a stand-in from a CPU tensor."""
    for paths in heap.all_fast_paths():
        paths.__init__()


@contextmanager
def emulated():
    """Inside, CPU tensors take the path of CUDA tensors. Bounds are checked by the tests of the kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors.Tensors, "device_of", lambda self, tensor: _emulated_device())
        patch.setattr(private, "empty_on_gpu", private.empty_on_cpu)
        patch.setattr(private, "current_device", lambda: 0)
        patch.setattr(private, "current_stream", lambda ordinal: 0)
        patch.setattr(private, "is_capturing", lambda: False)
        patch.setattr(emulator, "allocation_at", lambda address: (0, 2**62))
        forget_calls()
        try:
            yield
        finally:
            forget_calls()
