"""A result that fits its dtype is found, and the evaluator foretells where a kernel's does not."""

import numpy as np
import pytest

import normgen
from normgen import std
from tests.kernels import data
from tests.kernels.data import array
from tests.kernels.harness import cases, check, load, run

SHAPES = [((2, 4096), data.dense), ((2, 70_000), data.dense), ((40, 600), data.transposed)]
MORE = [(300, 6), (1, 2_000_000), (3, 30_002)], [data.dense, data.transposed]


def alternating(shape, size, dtype="f32"):
    return array(np.broadcast_to(size * (-1.0) ** np.arange(shape[1]), shape), dtype)


@cases("shape, lay_out", SHAPES, *MORE)
def test_statistics_of_huge_values(device, shape, lay_out):
    spec = """op huge(x: [N, D], z: [N, D]) -> (v: [N], squares: [N], m: [N], total: [N], y) {
        v = var(x, D); squares = mean(x * x, D); m = mean(z, D); total = sum(z * sign(x), D)
        y = (x - mean(x, D)) * rsqrt(v)
    }"""
    x, z = alternating(shape, 1e18), np.full(shape, 2.0**127, np.float32)
    v, squares, m, total, y = run(device, spec, lay_out(x), lay_out(z))
    np.testing.assert_allclose([v, squares], 1e36, rtol=1e-5)
    assert (m == 2.0**127).all() and not total.any()
    np.testing.assert_allclose(y, np.sign(x), rtol=1e-5)


def test_one_outlier_whose_square_is_out_of_range(device):
    x = np.zeros((1, 4096), np.float32)
    x[0, 77] = 1e20
    (v,) = run(device, "op spread(x: [N, D]) -> v: [N] { v = var(x, D) }", x)
    np.testing.assert_allclose(v, x.astype(float).var(), rtol=1e-5)


LENGTH = "op length(x: [N, D]) -> y: [N] { y = l2(x, D) }"


@pytest.mark.parametrize(("dtype", "units"), [("f32", [1e19, 5e37, 1e-25, 1e-38]), ("f64", [1e200, 1e-200])])
def test_a_length_near_the_ends_of_the_range(device, dtype, units):
    x = array(np.outer([*units, 1, 0], [3, 4]), dtype)
    for y in run(device, LENGTH, x)[0], load(LENGTH)(x):
        np.testing.assert_allclose(y, np.multiply([*units, 1, 0], 5), rtol=1e-6)


@cases("shape, lay_out", SHAPES, *MORE)
def test_a_length_of_values_of_all_sizes(device, shape, lay_out):
    for lowest, highest in (-30, -20), (-30, 0), (-13, -11), (-30, 30), (11, 13):
        x = array(data.normal(shape) * 10.0 ** data.indices(shape, highest, start=lowest))
        x[0, : shape[1] // 2] = 0
        check(device, LENGTH, lay_out(x), backward=False)


def test_a_length_keeps_nan_and_infinity(device):
    x = array([[1e30, np.nan, 1e-30], [1e-30, np.inf, 1], [np.inf, 0, np.nan]])
    np.testing.assert_array_equal(run(device, LENGTH, x)[0], [np.nan, np.inf, np.nan])


@cases("deterministic", [False], [True])
def test_segments_of_huge_values(device, deterministic):
    spec = """op huge(x: [N], ids: int[N], G: axis = 2) -> (v: [G], m: [G], length: [G]) {
        v = var(x, N, G = ids); m = mean(abs(x) * 3e20, N, G = ids); length = l2(x * 100, N, G = ids)
    }"""
    x, ids = alternating((1, 800), 1e18)[0], np.arange(800) // 400
    found = run(device, spec, x, ids, deterministic=deterministic)
    np.testing.assert_allclose(np.transpose(found), [[1e36, 3e38, 2e21]] * 2, rtol=1e-5)


@cases(
    "rows, width, is_sorted", [(300_000, 1, False), (40_000, 8, False)], [4_000_000], [1, 8], [False, True]
)
def test_long_segments_have_the_error_of_a_plain_mean(device, rows, width, is_sorted):
    spec = "op pool(x: [N, C], ids: int[N], G: axis = 2) -> y: [G, C] { y = mean(x, N, G = ids) }"
    ids = data.indices(rows, 2)
    (y,) = run(device, spec, np.full((rows, width), 0.1, np.float32), np.sort(ids) if is_sorted else ids)
    np.testing.assert_allclose(y, 0.1, rtol=1e-6)


@pytest.mark.gpu
def test_two_segments_of_twenty_million(device):
    test_long_segments_have_the_error_of_a_plain_mean(device, 40_000_000, 1, is_sorted=True)


def test_the_gradient_of_a_row_that_is_gathered_very_often(device):
    ids = np.arange(600_000) % 20
    _, pullback = std.embedding.vjp(device.put(data.normal((20, 1))), device.put(ids))
    gradient = pullback(device.put(np.full((len(ids), 1), 0.1, np.float32))).table
    np.testing.assert_allclose(device.get(gradient), 3000, rtol=1e-6)


LOSSES = [
    "logsumexp(v, V) - v[V = i]",
    "-(v[V = i] - logsumexp(v, V))",
    "log(sum(exp(v - max(v, V)), V)) + max(v, V) - v[V = i]",
    "logsumexp(v, V) - logsumexp(where(index(V) == i, v, -inf), V)",
    "logsumexp(v, V) - 0.5 * v[V = i] - 0.5 * v[V = i]",
]


@cases("loss", LOSSES[:3], LOSSES)
def test_a_small_loss_of_large_logits(device, loss):
    spec = f"op loss(v: [N, V], i: int[N]) -> y: [N] {{ y = {loss} }}"
    v, i = array([[3e7, 3e7], [80, 67.5]]), np.zeros(2, np.int64)
    for y in check(device, spec, v, i).outputs[0], load(spec)(v, i):
        np.testing.assert_allclose(y, [np.log(2), 3.7266e-6], rtol=1e-6, atol=6e-8)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_of_large_logits(device, smoothing):
    logits, labels = np.full((1, 1000), 3e7 + 2, np.float32), np.zeros(1, np.int64)
    loss = std.cross_entropy(device.put(logits), device.put(labels), smoothing=smoothing)
    np.testing.assert_allclose(device.get(loss), np.log(1000), rtol=1e-6)


FORETOLD = [
    "exp(x) / sum(exp(x), D)",
    "exp(-2 * x) / sum(exp(-2 * x), D)",
    "x == 0.1",
    "x == limit",
    "x * 3 <= 0.3",
    "x * 1e37 * x / 1e37",
    "(index(D) + 16777216) == 16777216.0",
    "floor(x * 10)",
]


def test_the_evaluator_foretells_a_kernel(device):
    outputs = ", ".join(f"y{number}: f32[N, D]" for number in range(len(FORETOLD)))
    body = "; ".join(f"y{number} = {text}" for number, text in enumerate(FORETOLD))
    spec = f"op f(x: [N, D], limit = 0.1) -> ({outputs}) {{ {body} }}"
    x = array([[100, 99], [0.1, 0.7]])
    found = normgen.loads(spec).f(x)
    for formula, on_cpu, in_kernel in zip(FORETOLD, found, run(device, spec, x), strict=True):
        np.testing.assert_allclose(on_cpu, in_kernel, rtol=1e-6, err_msg=formula)
    assert np.isnan(found[0][0]).all() and found[2][1, 0] == 1
