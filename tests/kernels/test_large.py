"""Sizes beyond a grid's limits and beyond 32-bit offsets. The largest are checked on slices."""

import re
from typing import NamedTuple

import numpy as np
import pytest

import normgen
from normgen.runtime.inspection import vjp_passes
from tests.kernels import families
from tests.kernels.data import array, indices, normal, positive
from tests.kernels.harness import check, load, same_bits, thorough
from tests.kernels.specs import BATCH_NORM, EMBED, GATHER_LAST, LAYER_NORM, RMS_NORM, STATELESS_BATCH_NORM

pytestmark = pytest.mark.xdist_group("large")  # one at a time, for their memory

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
        device.get(load(GATHER_LAST)(table, device.put(picks))), block[:, picks[0]][np.arange(32769) % 7]
    )


MIX = "op mix(x: [T, L, D]) -> y: [T, D] { y = sum(x * rsqrt(mean(x * x, D) + 1e-5), L) }"
BLUR = """op blur(x: [N, H, W], P: axis = 3, Q: axis = 3) -> y {
    y = mean(x[H = index(H) + index(P) - 1, W = index(W) + index(Q) - 1 else 0], P, Q)
}"""
WARP = "op warp(x: [N, H, W], i: int[N, A], j: int[N, A]) -> y: [N, A] { y = x[H = i, W = j] }"
RUNNING_TOTAL = "op running_total(x: [T]) -> y { y = cumsum(x, T) }"
LEADERS = """op leaders(x: [D], K: axis = 3) -> (top: i64[K], first: i64[]) {
    top = argtop(x, D, K)
    first = argmax(x, D)
}"""
ALL_CODES = """op all_codes(x: [T, D], cache: f4e2m1[S, D]) {
    cache[S = size(T) - 1 - index(T)] <- x * rsqrt(mean(x * x, D))
}"""


class Periodic(NamedTuple):
    """An op whose results repeat along the first axis if its inputs do."""

    spec: str
    blocks: dict[str, tuple[int, ...] | np.ndarray]  # the inputs that repeat; a shape means normal values
    kernel: str  # a regular expression for the source of some kernel
    others: tuple[tuple[str, np.ndarray], ...] = ()


def _balanced(count: int) -> np.ndarray:
    """Small integers that add up to zero, so that every running sum is exact."""
    half = indices(count // 2, 5)
    return array(np.concatenate([half, -half]), "bf16")


PERIODIC = {
    "loop over gathered rows": Periodic(
        families.BAG,
        {"ids": indices((3, 2), 900), "gates": (3, 2)},
        "for all of K",
        (("table", normal((900, 1024), "bf16")),),
    ),
    "loop with merges": Periodic(MIX, {"x": (3, 6, 512)}, "Row family"),
    "sums": Periodic(families.CENTRE, {"x": (3, 4096)}, "Sums family", (("w", normal(4096)),)),
    "exponentials of odd width": Periodic(
        families.CROSS_ENTROPY, {"x": (3, 50257), "labels": indices(3, 50257)}, "Exponentials"
    ),
    "transposed stores": Periodic(RMS_NORM, {"x": (7, 3)}, "TransposedStore"),
    "shared launch": Periodic(families.BOTH_NORMS, {"q": (3, 8, 128), "k": (3, 2, 128)}, "Beside it"),
    "gathers within a row": Periodic(families.MIRROR, {"x": (3, 96)}, "All of a row"),
    "running sums along rows": Periodic(families.RUNNING, {"x": (3, 2001, 1)}, "Scan family"),
    "running sums down columns": Periodic(families.RUNNING, {"x": (3, 101, 40)}, "Scan family"),
    "the best of a row": Periodic(families.BEST, {"x": (3, 160)}, "Leaders4"),
    "windows": Periodic(BLUR, {"x": (3, 56, 56)}, "General family"),
    "gathers along two axes": Periodic(
        WARP, {"x": (3, 256, 256), "i": indices((3, 999), 256), "j": indices((3, 999), 256)}, "scatter"
    ),
}
ELEMENTS = 2**31


def _as_tuple(outputs) -> tuple:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_repeats(device, whole, block: np.ndarray) -> None:
    """At both ends, and on both sides of the middle, where a byte offset passes 2^31."""
    count = len(whole) // len(block)
    for turn in (0, count // 2 - 1, count // 2 + 1, count - 1):
        found = device.get(whole[turn * len(block) : (turn + 1) * len(block)])
        np.testing.assert_allclose(array(found), array(block), rtol=BF16_STEP, atol=1e-3, equal_nan=False)


def check_periodic(device, spec: str, blocks: dict, kernel: str, others=(), segments: bool = False) -> None:
    """With `segments`, each turn of the blocks is one."""
    op, others = load(spec), dict(others)
    blocks = {name: normal(b, "bf16") if isinstance(b, tuple) else b for name, b in blocks.items()}
    period = len(next(iter(blocks.values())))
    wrt = [name for name, block in blocks.items() if block.dtype.kind != "i"]
    small_ids = {"ids": np.zeros(period, np.int32), "G": 1} if segments else {}
    small_outputs, small_pullback = op.vjp(**blocks, **others, **small_ids, wrt=wrt)
    small_outputs = _as_tuple(small_outputs)
    turns = ELEMENTS // max(block.size for block in (*blocks.values(), *small_outputs)) + 2

    inputs = {name: repeated(device, block, turns * period) for name, block in blocks.items()}
    inputs |= {name: device.put(values) for name, values in others.items()}
    if segments:
        inputs |= {"ids": device.put(np.arange(turns, dtype=np.int32).repeat(period)), "G": turns}
    plans = [found.plan for found in vjp_passes(op, **inputs, wrt=wrt)]
    assert any(re.search(kernel, each.source) for plan in plans for each in plan.kernels)
    outputs, pullback = op.vjp(**inputs, wrt=wrt)
    for whole, block in zip(_as_tuple(outputs), small_outputs, strict=True):
        assert_repeats(device, whole, block)

    cotangents = [_balanced(y.size + 1)[: y.size].reshape(y.shape) for y in small_outputs]
    gradients = pullback(*(repeated(device, dy, turns * period) for dy in cotangents))
    for name in wrt:
        assert_repeats(device, gradients[name], small_pullback(*cotangents)[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", PERIODIC)
def test_each_kind_of_kernel_past_2_to_the_31_elements(device, cupy, name):
    check_periodic(device, *PERIODIC[name])


@pytest.mark.gpu
def test_one_running_sum_of_2_to_the_31_elements(device, cupy):
    check_periodic(device, RUNNING_TOTAL, {"x": _balanced(1002)}, "Scan family")


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "kernel"), [((67, 128), "Runs family"), ((2001, 8), "add_rows")])
def test_segments_past_2_to_the_31_elements(device, cupy, shape, kernel):
    check_periodic(device, families.POOLED_NORM, {"x": shape}, kernel, segments=True)


@pytest.mark.gpu
def test_buckets_past_2_to_the_31_elements(device, cupy):
    rows, dy = ELEMENTS // 1024 + 3, normal((3, 1024), "bf16")
    ids = np.append(np.arange(0, rows - 2, 4), [rows - 1, rows - 1])
    inputs = repeated(device, dy, rows), device.put(ids)
    assert any("bucket" in each.source for each in vjp_passes(load(EMBED), *inputs)[1].plan.kernels)
    gradient = load(EMBED).vjp(*inputs)[1](repeated(device, dy, len(ids))).table
    for row in (0, 1, int(ids[len(ids) // 2 + 1]), rows - 3, rows - 2, rows - 1):
        assert_close(device.get(gradient[row]), array(dy)[np.flatnonzero(ids == row) % 3].sum(0))


@pytest.mark.gpu
def test_a_write_of_2_to_the_32_codes(device, cupy):
    x, codes = normal((3, 4096), "bf16"), np.zeros((3, 2048), np.uint8)
    rows = (2 * ELEMENTS // x.size + 2) * 3
    load(ALL_CODES)(repeated(device, x, rows), cache := repeated(device, codes, rows))
    load(ALL_CODES)(x, codes)
    assert_repeats(device, cache, codes)


@pytest.mark.gpu
def test_the_best_of_a_row_of_2_to_the_31_elements(device, cupy):
    x, places = repeated(device, np.zeros(64, np.float16), ELEMENTS + 99), [ELEMENTS + 7, 5, ELEMENTS + 98]
    for place, value in zip(places, (3, 2, 2), strict=True):
        x[place] = value
    top, first = map(device.get, load(LEADERS)(x))
    assert (top.tolist(), first.item()) == (places, places[0])
