"""`state[A = i] <- v`, and gathers along several axes."""

import tracemalloc

import numpy as np
import pytest

import normgen
from normgen.ir.dtypes import DType
from normgen.runtime import inspection
from tests.kernels import data
from tests.kernels.harness import cases, check, load, run, same_bits
from tests.runtime.recording import RecordingDevice

STORE = "op store(k: [T, H, D], slot: int[T], cache: [S, H, D]) { cache[S = slot else skip] <- k }"
STRICT = STORE.replace(" else skip", "")
NORMED = """use std
op store(k: [T, H, D], slot: int[T], cache: [S, H, D]) { cache[S = slot else skip] <- rms(k, D) }"""


def distinct(count, stop):
    return np.argsort(data.normal(stop))[:count]


def after(device, spec, *inputs, **keywords):
    """The last input, on the host and on the device."""
    on_host, on_device = [array.copy() for array in inputs], [device.put(array) for array in inputs]
    assert load(spec)(*on_host, **keywords) is None
    assert load(spec)(*on_device, **keywords) is None
    normgen.synchronize()
    return on_host[-1], device.get(on_device[-1])


def test_only_the_named_rows_change(device):
    k, slot, cache = data.normal((5, 2, 8)), np.array([3, -1, 0, 11, 7]), data.any_bits((11, 2, 8), "f32")
    wanted = cache.copy()
    wanted[[3, 0, 7]] = k[[0, 2, 4]]
    assert all(same_bits(found, wanted) for found in after(device, STORE, k, slot, cache))


@cases(
    "dtype, lay_out, width",
    [("bf16", data.dense, 64), ("f32", data.transposed, 5)],
    ["bf16", "f32", "f64"],
    [data.dense, data.transposed, data.padded, data.every_second, data.flipped],
    [5, 128, 5000],
)
def test_a_norm_into_a_cache(device, dtype, lay_out, width):
    cache = lay_out(data.normal((40, 3, width), dtype))
    check(device, NORMED, data.normal((17, 3, width), dtype), distinct(17, 40), cache)


@pytest.mark.parametrize("slots", [0, 1, 9])
def test_a_position_outside_writes_nothing_and_is_reported(device, slots):
    k, slot, cache = data.normal((2, 1, 4)), np.array([slots, -1]), data.normal((slots, 1, 4))
    assert all(same_bits(found, cache) for found in after(device, STORE, k, slot, cache))
    with pytest.raises(normgen.BadIndex):
        run(device, STRICT, k, slot, cache)
    kept = cache.copy()
    with pytest.raises(normgen.BadIndex, match="else skip"):
        load(STRICT)(k, slot, kept)
    assert same_bits(kept, cache)


def test_a_cache_of_one_slot_and_a_call_with_no_tokens(device):
    check(device, STORE, data.normal((2, 2, 4)), np.array([0, 1]), data.normal((1, 2, 4)))
    check(device, STORE, data.normal((0, 2, 4)), np.zeros(0, int), data.normal((3, 2, 4)))


def test_repeated_positions_get_one_of_the_values_or_the_last(device):
    k, slot, cache = data.normal((300, 1, 8)), data.indices(300, 4), data.normal((6, 1, 8))
    found = after(device, STORE, k, slot, cache)[1]
    assert all((found[place] == k[slot == place]).any(0).all() for place in range(4))
    wanted = cache.copy()
    for place, row in zip(slot, k, strict=True):
        wanted[place] = row
    for _ in range(2):
        device.vary_timing()
        assert all(same_bits(one, wanted) for one in after(device, STORE, k, slot, cache, deterministic=True))


def test_the_last_is_by_position_and_not_by_memory(device):
    spec = "op f(v: [B, T], slot: int[B, T], table: [S]) { table[S = slot] <- v }"
    v, slot = data.transposed(data.normal((6, 8))), data.transposed(data.indices((6, 8), 5))
    assert same_bits(*after(device, spec, v, slot, data.normal(5), deterministic=True))


def test_reads_see_the_old_values_and_so_does_the_gradient(device):
    spec = """op f(x: [T, D], old: int[T], new: int[T], table: [S, D]) -> y: [T, D] {
        y = x * table[S = old]
        table[S = new] <- table[S = old] + x - mean(table, S)
    }"""
    order = distinct(50, 50)
    check(device, spec, data.normal((50, 16)), order, np.roll(order, 1), data.normal((50, 16)))


def test_each_sample_writes_at_its_own_position(device):
    spec = "op f(k: [B, D], at: int[B], cache: f8e4m3[B, S, D]) { cache[S = at] <- k }"
    check(device, spec, data.normal((4, 16)), data.indices(4, 7), data.normal((4, 7, 16), "f8e4m3"))


def test_a_constant_at_a_regular_position(device):
    spec = "op f(x: [N, M], counts: i32[N]) { x[M = index(N) else skip] <- 0; counts[N = 0] <- size(N) }"
    state = check(device, spec, data.normal((5, 4)), data.indices(5, 9, "i32")).state
    assert not np.diag(state["x"]).any()
    assert state["counts"][0] == 5


def test_the_state_cannot_be_another_input_too():
    x = data.normal((4, 2, 8))
    with pytest.raises(normgen.CallError, match="written at positions, so it must be apart"):
        load(STORE)(x, np.arange(4), x)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_cost_does_not_grow_with_the_cache(deterministic):
    gpu = RecordingDevice()

    def cost(slots):
        arrays = gpu.array(256, 8, 128), gpu.array(256, dtype=DType.I64), gpu.array(slots, 8, 128)
        return inspection.call_pass(load(NORMED), *arrays, deterministic=deterministic).plan.cost

    small, large = cost(2**12), cost(2**22)
    assert small.launches == large.launches == (3 if deterministic else 1)
    assert large.microseconds < 1.2 * small.microseconds


def test_the_reference_touches_no_other_row():
    cache = np.zeros((2**22, 2, 8), "f")
    tracemalloc.start()
    load(STORE)(np.ones((1, 2, 8), "f"), np.array([2]), cache)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cache.nbytes / 100
    assert cache[:4].sum((1, 2)).tolist() == [0, 0, 16, 0]


WARP = """op warp(image: [C, H, W], row: int[H, W], column: int[H, W]) -> y {
    y = image[H = row, W = column else 0]
}"""


@cases("deterministic", [False, True])
def test_the_positions_of_a_gather_are_taken_together(device, deterministic):
    image, row, column = data.normal((3, 9, 12)), data.indices((9, 12), 10), data.indices((9, 12), 12)
    (y,) = check(device, WARP, image, row, column, deterministic=deterministic).outputs
    assert same_bits(y.copy(), np.pad(image, [(0, 0), (0, 1), (0, 0)])[:, row, column].copy())


def test_any_position_of_a_gather_is_reported(device):
    row, column = np.zeros((2, 2), int), np.array([[0, 1], [2, 0]])
    with pytest.raises(normgen.BadIndex, match="index 2"):
        run(device, WARP.replace(" else 0", ""), data.normal((1, 2, 2)), row, column)


@cases("window, lay_out", [(3, data.dense)], [2, 3, 7], [data.dense, data.channels_last])
def test_a_window_along_two_axes(device, window, lay_out):
    spec = """op f(x: [N, C, H, W], P: axis, Q: axis = 3) -> y {
        near = x[H = index(H) + index(P) - size(P) // 2, W = index(W) + index(Q) - 1 else 0]
        y = x - mean(near, P, Q)
    }"""
    check(device, spec, lay_out(data.normal((2, 4, 6, 8))), P=window)


def test_an_outer_product_that_is_reduced(device):
    spec = """op f(a: [N, D], b: [M, D]) -> (nearest: [N], which: i64[N]) {
        distance = sum((a - b) ** 2, D)
        nearest = min(distance, M)
        which = argmin(distance, M)
    }"""
    a, b = data.normal((20, 8)), data.normal((33, 8))
    _, which = check(device, spec, a, b).outputs
    np.testing.assert_array_equal(which, np.square(a[:, None] - b).sum(2).argmin(1))
