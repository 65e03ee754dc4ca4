"""Where the tests' tensors live. With no GPU, CPU tensors stand in for CUDA ones on the emulator."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from normgen.interop import tensors, torch_ops
from normgen.runtime import handles
from tests.emulator import device as emulator


@cache
def _emulated_device() -> emulator.EmulatedDevice:
    device = emulator.EmulatedDevice()
    device.ordinal = 0
    return device


def _forget_calls() -> None:
    """Checked calls remember their device, and cannot tell a stand-in from a CPU tensor."""
    torch_ops._checked.clear()
    for operator in list(handles._living.values()):
        operator._prepared.clear()
        operator._tensor_calls.clear()
        operator._repeats.clear()


@contextmanager
def emulated():
    """Inside, CPU tensors take the path of CUDA tensors. Bounds are checked by the tests of the kernels."""
    empty = tensors._guards._empty_strided_cpu
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors.Tensors, "device_of", lambda self, tensor: _emulated_device())
        patch.setattr(tensors, "_guards", SimpleNamespace(_empty_strided_cuda=empty))
        patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0, raising=False)
        patch.setattr(emulator, "allocation_at", lambda address: (0, 2**62))
        _forget_calls()
        try:
            yield
        finally:
            _forget_calls()
