"""JAX programs run ops on the evaluator, and as kernels: on the GPU, or else on the emulator."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from normgen.jax import custom_call
from tests.devices import Emulator
from tests.emulator.memory import POISON

# Other test processes share the GPU. JAX reads this when it first needs a device.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

_DLPACK_CPU = 1


@pytest.fixture
def evaluator():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def kernels(request, device, monkeypatch):
    if isinstance(device, Emulator):
        request.getfixturevalue("evaluator")
        thread = ThreadPoolExecutor(1)
        request.addfinalizer(thread.shutdown)
        _run_cpu_programs_on(device.device, thread, monkeypatch)
    elif jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")


@pytest.fixture(params=["evaluator", "kernels"])
def either(request):
    request.getfixturevalue(request.param)


def _run_cpu_programs_on(emulated, thread, monkeypatch):
    """The emulator gets the buffers of XLA's CPU backend, from the code that gives a GPU its buffers."""
    launch, spans = custom_call._Callback._launch, []
    # XLA's threads flush subnormal numbers to zero, as would any that they start. A GPU does not.
    thread.submit(spans.clear).result()

    def lend_and_launch(callback, device, stream, buffers, workspace):
        spans.clear()
        for buffer in (*buffers, workspace):
            memory = np.asarray(buffer).reshape(-1).view(np.uint8)
            span = memory.ctypes.data, memory.ctypes.data + memory.size
            if buffer.writeable and span not in spans:  # else it holds the old state
                memory[:] = POISON
            spans.append(span)
        launch(callback, device, stream, buffers, workspace)

    def span_at(address):
        records = [(record.ctypes.data, record.ctypes.data + record.size) for record in emulated._records]
        return next(((begin, end) for begin, end in spans + records if begin <= address < end), None)

    monkeypatch.setattr(custom_call, "kernel_devices", lambda: {(_DLPACK_CPU, 0): emulated})
    monkeypatch.setattr(custom_call, "stream_of", lambda _context: 0)
    monkeypatch.setattr(
        custom_call._Callback, "_launch", lambda *each: thread.submit(lend_and_launch, *each).result()
    )
    monkeypatch.setattr("tests.emulator.device.allocation_at", span_at)
