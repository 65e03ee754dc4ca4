"""Behind CuPy's own guard, a warm call launches and refuses what a cold one does."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import normgen
from normgen.runtime import inspection
from tests.runtime.recording import RecordingDevice

cupy = pytest.importorskip("cupy")
adapter = pytest.importorskip("normgen.adapters.cupy")


class Machine:
    """Real CuPy arrays at made-up addresses, on a device that records."""

    def __init__(self) -> None:
        self.device = RecordingDevice()
        self.device.ordinal = self.current = 0
        self.restart()

    def restart(self) -> None:
        self._addresses = itertools.count(2**44, 2**32)

    def allocate(self, count: int):
        if self.device.is_full:
            raise MemoryError
        return pointer(next(self._addresses))

    def __enter__(self) -> None:
        self.device.log.append("switch")
        self._before, self.current = self.current, 0

    def __exit__(self, *_) -> None:
        self.current = self._before

    def launches(self, op, *inputs, **keywords):
        self.restart()
        self.device.log.clear()
        results = op(*inputs, **keywords)
        results = results if isinstance(results, tuple) else (results,)
        return self.device.log.copy(), [(y.shape, y.strides, y.dtype, y.data.ptr) for y in results]


def pointer(address: int):
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 2**30, None, 0), 0)


def array(place: int, *shape: int, dtype=np.float32, offset=0, strides=None):
    return cupy.ndarray(shape, dtype, pointer(place * 2**32 + offset), strides)


def fresh(name: str):
    return inspection.with_knobs(getattr(normgen.std, name))


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(adapter, "open_gpu", lambda ordinal: machine.device)
    monkeypatch.setattr(cupy.cuda, "Device", lambda ordinal: machine)
    monkeypatch.setattr(
        cupy.cuda, "get_current_stream", lambda *_: SimpleNamespace(ptr=machine.device.stream)
    )
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: machine.current)
    with cupy.cuda.using_allocator(machine.allocate):
        yield machine


def test_warm_calls_launch_what_first_calls_do(machine):
    x, weight = array(1, 8, 64), array(2, 64)
    calls = [
        ((x, weight), {}),
        ((array(3, 8, 64), array(4, 64)), {}),
        ((x,), {}),
        ((x, None, weight), {}),
        ((x,), {"bias": weight}),
        ((x, weight), {"eps": 0.5}),
        ((x, weight), {"eps": 0.25}),
        ((array(1, 9, 64), weight), {}),
        ((array(1, 8, 64, offset=4), weight), {}),
        ((array(1, 8, 64, strides=(512, 4)), weight), {}),
        ((array(1, 8, 64, dtype=np.float16), weight), {}),
    ]
    wanted = [machine.launches(fresh("layer_norm"), *inputs, **keywords) for inputs, keywords in calls]
    op = fresh("layer_norm")
    for _ in range(3):
        assert [machine.launches(op, *inputs, **keywords) for inputs, keywords in calls] == wanted


def test_a_warm_call_tells_the_sizes_of_axes_apart(machine):
    op, x = fresh("group_norm"), array(1, 2, 64, 4, 4)
    wanted = {groups: machine.launches(fresh("group_norm"), x, groups=groups) for groups in (2, 4)}
    for groups in (2, 2, 2, 4, 4):
        assert machine.launches(op, x, groups=groups) == wanted[groups]


@pytest.fixture
def repeated(machine):
    op, inputs = fresh("rms_norm"), (array(1, 8, 64), array(2, 64))
    for _ in range(3):
        op(*inputs)
    return op, inputs


def test_a_warm_call_follows_the_stream_and_the_device(machine, repeated):
    op, inputs = repeated
    machine.device.stream, machine.current = 1, 1
    (switch, launch), _ = machine.launches(op, *inputs)
    assert (switch, launch[1], machine.current) == ("switch", 1, 1)
    machine.device.stream, machine.current = 7, 0
    (launch,), _ = machine.launches(op, *inputs)
    assert launch[1] == 7


def test_a_warm_call_refuses_what_a_first_call_does(machine, repeated):
    op, (x, weight) = repeated
    machine.device.log.clear()
    for inputs, keywords in [
        ((x, array(2, 63)), {}),
        ((x, np.ones(64, np.float32)), {}),
        ((x, weight, weight), {}),
        ((), {}),
        ((x, weight), {"eps": True}),
        ((x, weight), {"deterministic": 0}),
    ]:
        with pytest.raises(normgen.CallError):
            op(*inputs, **keywords)
    machine.device.is_full = True
    with pytest.raises(normgen.DeviceError, match="out of memory"):
        op(x, weight)
    assert not machine.device.log


def test_a_pullback_of_no_rows(machine):
    y, pullback = fresh("layer_norm").vjp(array(1, 0, 4096), array(2, 4096))
    assert pullback(y).weight.shape == (4096,)
