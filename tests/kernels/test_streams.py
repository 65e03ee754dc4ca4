"""Kernels whose blocks wait for each other, on several streams, in graphs and from other threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normgen
from tests.kernels import data
from tests.kernels.data import normal
from tests.kernels.harness import load, same_bits
from tests.kernels.specs import STATELESS_BATCH_NORM

pytestmark = pytest.mark.gpu

# Few channels, so that each is shared by a team of blocks.
SHAPE = (16, 8, 128, 128)
LAYOUTS = pytest.mark.parametrize("lay_out", [data.dense, data.channels_last])


def arguments(device, lay_out) -> list:
    """x, the weight and dy."""
    return [device.put(values) for values in (lay_out(normal(SHAPE)), normal(8), lay_out(normal(SHAPE)))]


def step(x, weight, dy, spec: str = STATELESS_BATCH_NORM) -> list:
    y, pullback = load(spec).vjp(x, weight)
    gradients = pullback(dy)
    return [y, gradients.x, gradients.weight]


def agree(device, found: list, expected: list[np.ndarray]) -> bool:
    return all(same_bits(device.get(one), other) for one, other in zip(found, expected, strict=True))


@LAYOUTS
def test_two_streams_at_once(device, lay_out):
    streams = [device.cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    inputs = [arguments(device, lay_out) for _ in streams]
    expected = [[device.get(result) for result in step(*given)] for given in inputs]
    busy = device.cupy.zeros(2**26, np.uint8)
    device.cupy.cuda.runtime.deviceSynchronize()
    found = []
    for turn in range(40):
        with streams[turn % 2] as stream:
            # Keeps the GPU behind the host, so that the two queues really overlap.
            for _ in range(20):
                busy.data.memset_async(0, busy.nbytes, stream)
            found.append(step(*inputs[turn % 2]))
    assert all(agree(device, results, expected[turn % 2]) for turn, results in enumerate(found))


def capture(device, stream, work):
    """The graph of `work`, its results, and the pool that must outlive the graph."""
    pool = device.cupy.cuda.MemoryPool()
    with stream, device.cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        try:
            results = work()
        finally:
            graph = stream.end_capture()
    return graph, results, pool


@LAYOUTS
def test_a_thousand_replays_beside_eager_calls(device, lay_out):
    given, other = arguments(device, lay_out), arguments(device, lay_out)
    expected = [device.get(result) for result in step(*other)]
    stream = device.cupy.cuda.Stream(non_blocking=True)
    graph, results, _pool = capture(device, stream, lambda: step(*given))
    # A replay must read what the inputs hold now.
    for old, new in zip(given, other, strict=True):
        old.data.copy_from_device(new.data, new.nbytes)
    device.cupy.cuda.runtime.deviceSynchronize()
    for replay in range(1000):
        graph.launch(stream)
        if replay % 100 == 99:
            eager = step(*other)
    assert agree(device, results, expected)
    assert agree(device, eager, expected)


def test_a_first_call_inside_a_capture_works_or_asks_for_a_warm_up(device):
    spec = STATELESS_BATCH_NORM.replace("batch_norm", "first_captured")
    given = arguments(device, data.dense)
    stream = device.cupy.cuda.Stream(non_blocking=True)
    try:
        graph, results, _pool = capture(device, stream, lambda: step(*given, spec))
    except normgen.Error as error:
        assert "captur" in str(error)
    else:
        graph.launch(stream)
        stream.synchronize()
        assert agree(device, results, [device.get(result) for result in step(*given, spec)])


def test_a_launch_is_the_first_cuda_work_of_its_thread(device):
    x, weight, _ = arguments(device, data.dense)
    op, out = load(STATELESS_BATCH_NORM), device.cupy.empty_like(x)
    expected = device.get(op(x, weight))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(op, x, weight, out=out).result()
    assert same_bits(device.get(out), expected)


def test_arrays_on_a_gpu_that_is_not_the_current_one(device):
    if device.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    values = normal(SHAPE)
    op = load(STATELESS_BATCH_NORM)
    with device.cupy.cuda.Device(1):
        x = device.put(values)
    y = op(x)
    assert y.device.id == 1
    with y.device:
        np.testing.assert_allclose(device.get(y), op(values), atol=1e-5)


def test_a_graph_that_was_captured_under_the_async_pool_replays(device):
    cuda, given = device.cupy.cuda, arguments(device, data.dense)
    expected = [device.get(result) for result in step(*given)]
    stream, pool = cuda.Stream(non_blocking=True), cuda.MemoryAsyncPool()
    with stream, cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        results = step(*given)
        graph = stream.end_capture()
        for _ in range(3):
            results[0].data.memset_async(0, results[0].nbytes, stream)
            graph.launch(stream)
            stream.synchronize()
            assert agree(device, results, expected)


def test_a_bad_index_is_raised_while_another_thread_captures(device):
    cuda, embedding = device.cupy.cuda, normgen.std.embedding
    table, good, bad = device.put(normal((5, 8))), *(device.put(np.array([at])) for at in (1, 5))
    own, captured, out = (
        cuda.Stream(non_blocking=True),
        cuda.Stream(non_blocking=True),
        embedding(table, good),
    )
    with own:
        embedding(table, bad, out=out)
    cuda.runtime.deviceSynchronize()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(captured.begin_capture, cuda.runtime.streamCaptureModeGlobal).result()
        try:
            with own, pytest.raises(normgen.BadIndex):
                embedding(table, good, out=out)
            thread.submit(out.data.memset_async, 0, out.nbytes, captured).result()
        finally:
            graph = thread.submit(captured.end_capture).result()
    graph.launch(captured)
    assert not device.get(out).any()
