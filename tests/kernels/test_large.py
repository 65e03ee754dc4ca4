"""Sizes beyond a grid's limits and beyond 32-bit offsets. The largest are checked on slices."""

import numpy as np
import pytest

import normgen
from tests.kernels.data import array, normal, positive
from tests.kernels.harness import check, load, same_bits, thorough
from tests.kernels.specs import BATCH_NORM, EMBED, LAYER_NORM, PICK_LAST, RMS_NORM, STATELESS_BATCH_NORM

# One bf16 step, which two right results may differ by.
BF16_STEP = 2.0**-7


@thorough
def test_many_short_rows(device):
    check(device, LAYER_NORM, normal((65536, 8)), normal(8), normal(8))


def test_one_long_channel(device):
    check(device, BATCH_NORM, normal((131072, 1)), normal(1), normal(1), normal(1), positive(1))


def test_a_hundred_thousand_equal_ids(device):
    _, pullback = load(EMBED).vjp(device.put(normal((6000, 16))), device.put(np.full(100_000, 7)))
    gradient = device.get(pullback(device.put(np.ones((100_000, 16), np.float32))).table)
    assert (gradient[7] == 100_000).all() and np.count_nonzero(gradient) == 16


@pytest.mark.gpu
def test_out_of_memory_is_a_clear_error_and_the_next_call_works(device):
    row = device.put(normal((1, 4096)))
    terabytes = device.cupy.broadcast_to(row, (2**28, 4096))
    with pytest.raises(normgen.DeviceError, match=r"out of memory.*needs 4,398,[\d,]+ bytes"):
        load(RMS_NORM)(terabytes)
    check(device, RMS_NORM, normal((3, 4096)))


@pytest.fixture
def cupy(device):
    """For tests that take up to 30 GB."""
    pool = device.cupy.get_default_memory_pool()
    pool.free_all_blocks()
    if device.cupy.cuda.runtime.memGetInfo()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    yield device.cupy
    pool.free_all_blocks()


def repeated(device, block: np.ndarray, count: int):
    """`count` entries along the first axis, entry i being `block[i % len(block)]`."""
    runtime, whole = device.cupy.cuda.runtime, device.cupy.empty((count, *block.shape[1:]), block.dtype)
    runtime.memcpy(whole.data.ptr, block.ctypes.data, block.nbytes, runtime.memcpyHostToDevice)
    done = block.nbytes
    while done < whole.nbytes:
        step = min(done, whole.nbytes - done)
        runtime.memcpy(whole.data.ptr + done, whole.data.ptr, step, runtime.memcpyDeviceToDevice)
        done += step
    return whole


def assert_close(found: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(array(found), array(expected), rtol=BF16_STEP, atol=1e-4, equal_nan=False)


@pytest.mark.gpu
def test_rows_past_2_to_the_32_elements(device, cupy):
    rows, period = 1048641, 3
    x, weight = normal((period, 4096), "bf16"), normal(4096)
    y, pullback = load(RMS_NORM).vjp(whole := repeated(device, x, rows), device.put(weight))
    gradients = pullback(whole)
    small_y, small_pullback = load(RMS_NORM).vjp(x, weight)
    small = small_pullback(x)
    for start in [0, 2**19 // period * period, 2**20 // period * period, rows - period]:
        assert_close(device.get(y[start : start + period]), small_y)
        assert_close(device.get(gradients.x[start : start + period]), small.x)
    # Every term of this sum is positive, so a relative tolerance means something.
    np.testing.assert_allclose(device.get(gradients.weight), small.weight * (rows // period), rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm_past_2_to_the_31_elements(device, cupy, channels_last):
    order = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)
    x, dy = normal((3, 64, 64, 64), "bf16"), normal((3, 64, 64, 64), "bf16")
    y, pullback = load(STATELESS_BATCH_NORM).vjp(repeated(device, x, 8196).transpose(order))
    dx = pullback(repeated(device, dy, 8196).transpose(order)).x
    small_y, small_pullback = load(STATELESS_BATCH_NORM).vjp(x.transpose(order))
    for part in [slice(3), slice(-3, None)]:
        assert_close(device.get(y[part]), small_y)
        assert_close(device.get(dx[part]), small_pullback(dy.transpose(order)).x)


@pytest.mark.gpu
def test_a_row_stride_of_2_to_the_31(device, cupy):
    values, weight = normal((2, 128), "bf16"), normal(128)
    buffer = cupy.empty(2**31 + 128, values.dtype)
    for row, start in zip(values, [0, 2**31], strict=True):
        (buffer.data + 2 * start).copy_from_host(row.ctypes.data, row.nbytes)
    x = cupy.ndarray((2, 128), values.dtype, buffer.data, (2**32, 2))
    y, pullback = load(RMS_NORM).vjp(x, device.put(weight))
    small_y, small_pullback = load(RMS_NORM).vjp(values, weight)
    assert_close(device.get(y), small_y)
    assert_close(device.get(pullback(x).x), small_pullback(values).x)


@pytest.mark.gpu
def test_gathers_past_2_to_the_31_elements(device, cupy):
    block = np.random.default_rng(0).integers(0, 256, (7, 65536), np.uint8)
    table = repeated(device, block, 32769)
    ids = np.array([32768, 0, 32767], np.int32)
    assert same_bits(device.get(load(EMBED)(table, device.put(ids))), block[ids % 7])
    picks = np.tile(np.array([65535, 0, 77], np.int32), (32769, 1))
    assert same_bits(
        device.get(load(PICK_LAST)(table, device.put(picks))), block[:, picks[0]][np.arange(32769) % 7]
    )
