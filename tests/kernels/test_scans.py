"""Products, running extremes and linear recurrences, on each way through a long axis."""

import numpy as np
import pytest

from normgen.binding.view import View
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import call_pass, vjp_passes
from normgen.schedule.lowering.context import LoweringOption
from tests.kernels import data
from tests.kernels.harness import cases, check, insist, load, run, same_bits
from tests.runtime.recording import RecordingDevice

BODIES = {
    "cumprod": "cumprod(1 + x / 512, T) * a",
    "cummax": "cummax(x + a, T)",
    "cummin": "cummin(x, T) * a",
    "recurrence": "linear_scan(sigmoid(a), x, T)",
    "average": "linear_scan(0.99, x, T) + a",
    "prod": "prod(1 + x / 512, T) * a",
}


def scan(body):
    return f"op scanned(x: [N, T, C], a: [N, T, C]) -> y {{ y = {body} }}"


@cases(
    "name, shape, dtype",
    [
        ("recurrence", (2, 700, 24), "bf16"),
        ("recurrence", (3, 2100, 1), "f32"),
        ("recurrence", (1, 70_001, 1), "f32"),
        ("cummax", (2, 300, 5), "f16"),
        ("cumprod", (5, 1031, 1), "f64"),
        ("prod", (3, 500, 8), "f32"),
    ],
    BODIES,
    [(1, 1, 3), (7, 33, 1), (2, 1500, 72), (3, 9000, 1), (1, 70_001, 2), (0, 4, 2), (2, 0, 2)],
    ["f64", "f32", "bf16"],
)
def test_against_the_reference(device, name, shape, dtype):
    check(device, scan(BODIES[name]), data.normal(shape, dtype, mean=0), data.normal(shape, dtype))


@pytest.mark.parametrize("scale", [0, 1e-38, 1, 1e37])
def test_the_gradient_of_a_bf16_recurrence_has_the_digits_that_its_output_lacks(device, scale):
    x, gate = (data.normal((2, 300, 8), "bf16", mean=0) for _ in range(2))
    check(device, scan("linear_scan(a / 2, x, T)"), (x * scale).astype(x.dtype), gate)


def test_a_recurrence_forgets_a_product_of_factors_that_overflowed(device):
    gate, x = np.full((1, 600, 1), 1e10, np.float32), np.zeros((1, 600, 1), np.float32)
    gate[0, 590:], x[0, 590] = 0.5, 4
    (y,) = run(device, scan("linear_scan(a, x, T)"), x, gate)
    assert y.ravel().tolist() == [0] * 590 + [4 / 2**step for step in range(10)]


@pytest.mark.parametrize("place", [0, 7, 8, 300])
def test_a_nan_factor_spoils_all_that_follows_even_past_a_zero(device, place):
    gate = np.zeros((1, 600, 1), np.float32)
    gate[0, place] = np.nan
    (y,) = run(device, scan("linear_scan(a, x, T)"), np.ones_like(gate), gate)
    assert np.isnan(y.ravel()).tolist() == [False] * place + [True] * (600 - place)


def test_the_last_of_equal_extremes_takes_the_gradient(device):
    x = data.array([1, 1, 0, 2, 2, 1]).reshape(1, 6, 1)
    found = check(device, scan("cummax(x, T) + 0 * a"), x, x, lay_dy=np.ones_like)
    assert found.gradients["x"].ravel().tolist() == [1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(
    ("factors", "gradient"), [([2, 3, 4], [12, 8, 6]), ([2, 0, 4], [0, 8, 0]), ([0, 0, 4], [0, 0, 0])]
)
@pytest.mark.parametrize(
    "body", ["prod(x, T)", "cumprod(x, T)[T = 2]", "prod(x, T, G = 0 * index(T))[G = 0]"]
)
def test_the_gradient_of_a_product_with_zeros(device, body, factors, gradient):
    spec = f"op product(x: [T], G: axis = 2) -> y: [] {{ y = {body} }}"
    assert check(device, spec, data.array(factors), lay_dy=np.ones_like).gradients["x"].tolist() == gradient


@pytest.mark.parametrize(
    ("factors", "gradient"),
    [([2, -np.inf, 3], [-np.inf, 6, -np.inf]), ([np.inf, -np.inf, 3], [-np.inf, np.inf, -np.inf])],
)
@pytest.mark.parametrize("body", ["prod(x, T)", "prod(x, T, G = 0 * index(T))[G = 0]"])
def test_the_gradient_of_a_product_with_infinities(device, body, factors, gradient):
    spec = f"op product(x: [T], G: axis = 2) -> y: [] {{ y = {body} }}"
    assert check(device, spec, data.array(factors), lay_dy=np.ones_like).gradients["x"].tolist() == gradient


def test_integers_stay_exact(device):
    spec = """op whole(x: int[T], ids: int[T], G: axis = 3) -> (a: i64, b: i64, c: i64[], d: i64[G]) {
        a = cumprod(x, T); b = cummax(x, T) - cummin(x, T); c = prod(x, T); d = prod(x, T, G = ids)
    }"""
    x, ids = np.array([2**31 + 1, -3, 2**20 + 1, 5]), np.array([0, 2, 0, 2])
    a, b, c, d = run(device, spec, x, ids)
    assert a.tolist() == x.cumprod().tolist() and c == x.prod()
    assert b.tolist() == [0, *[2**31 + 4] * 3]
    assert d.tolist() == [(2**31 + 1) * (2**20 + 1), 1, -15]


@pytest.mark.parametrize("deterministic", [False, True])
def test_products_of_segments(device, deterministic):
    spec = "op segments(x: [N, C], ids: int[N], G: axis) -> y: [G, C] { y = prod(x, N, G = ids else skip) }"
    x, ids = data.positive((300, 12)), data.indices(300, 41, start=-1)
    check(device, spec, x, ids, G=40, deterministic=deterministic)


def test_each_draw_is_uniform_and_its_own_whatever_the_memory_order(device):
    spec = """op noise(x: [N, D], seed: int) -> (a: like(x), b: like(x), c: like(x)) {
        a = uniform(seed, N, D); b = uniform(seed, D, N); c = uniform(seed, D) + 0 * x
    }"""
    x = data.normal((200, 160))
    a, b, c = run(device, spec, x, seed=1)
    assert 0 <= a.min() < a.max() < 1
    assert np.abs(np.histogram(a, 8, (0, 1))[0] / a.size * 8 - 1).max() < 0.06
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03 and (c == c[0]).all()
    assert same_bits(a, np.ascontiguousarray(run(device, spec, data.transposed(x), seed=1)[0]))
    assert not same_bits(a, run(device, spec, x, seed=2)[0])


@pytest.mark.parametrize(
    ("lag", "fill", "launches"), [(1, 0, 1), (3, 0, 1), (-1, 0, 2), (1, 5, 1), (2, 5, 2)]
)
def test_an_exclusive_sum_is_one_scan(device, lag, fill, launches):
    spec = scan(f"cumsum(x, T)[T = index(T) - {lag} else {fill}] * a")
    x = data.array(np.arange(600) % 7).reshape(2, 300, 1)
    (y,) = check(device, spec, x, np.ones_like(x)).outputs
    padded = np.pad(x.cumsum(1), [(0, 0), (3, 3), (0, 0)], constant_values=fill)
    np.testing.assert_array_equal(y, padded[:, 3 - lag : 303 - lag])
    assert len(call_pass(load(spec), device.put(x), device.put(x)).plan.steps) == launches


FUSED = {
    "both ways": "y = exp(cumsum(-x * x / 64, T)) * a",
    "exclusive": "y = cumprod(1 + x / 64, T)[T = index(T) - 1 else 1] * a",
    "recurrence of a scan": "y = linear_scan(sigmoid(a), cummax(x, T), T)",
    "normalized": "h = cumsum(x * x, T); y = h / mean(h, T) + a",
    "summed over a short axis": "y = a * sum(cumsum(x * sum(a, C), T), T)",
    "summed over the batch": "y = a * mean(cumsum(x, T) * a, N, T)",
}


@cases(
    "name, shape",
    [
        ("both ways", (5, 61, 1)),
        ("exclusive", (3, 70, 8)),
        ("recurrence of a scan", (2, 300, 1)),
        ("normalized", (2, 2100, 1)),
        ("summed over a short axis", (9, 48, 3)),
        ("summed over the batch", (6, 33, 16)),
    ],
    FUSED,
    [(1, 2, 1), (7, 33, 1), (4, 64, 3), (2, 500, 24), (3, 9000, 1)],
)
def test_scans_run_inside_the_kernels_that_need_them(device, monkeypatch, name, shape):
    insist(monkeypatch, LoweringOption.FUSED_SCANS)
    spec = f"op fused(x: [N, T, C], a: [N, T, C]) -> y {{ {FUSED[name]} }}"
    check(device, spec, data.normal(shape, mean=0), data.normal(shape))


DECAYS = {
    "inner": "op f(x: [N, T, H, D], rate: [H], bias: [H, D]) -> y { y = cumsum(rate * silu(x + bias), T) }",
    "outer": "op f(x: [N, H, D, T], rate: [H], bias: [H, D]) -> y { y = cumsum(rate * silu(x + bias), T) }",
    "recurrence": """op f(x: [N, H, D, T], rate: [H], bias: [H, D]) -> y {
        y = linear_scan(sigmoid(rate), x * where(index(T) == 0, 1, bias), T)
    }""",
}


@cases(
    "name, shape",
    [("inner", (3, 64, 5, 12)), ("outer", (3, 5, 2, 300)), ("recurrence", (2, 3, 2, 77))],
    DECAYS,
    [(1, 2, 3, 2), (7, 33, 4, 64), (2, 9, 3, 2100)],
)
def test_a_scan_leaves_partial_sums_that_cross_some_of_its_columns(device, monkeypatch, name, shape):
    insist(monkeypatch, LoweringOption.FUSED_SCANS)
    heads = shape[2:] if name == "inner" else shape[1:3]
    check(device, DECAYS[name], data.normal(shape), data.normal(heads[0]), data.normal(heads))


def test_the_gradients_of_a_scan_and_its_weights_take_one_pass():
    gpu = RecordingDevice(90)
    inputs = gpu.array(128, 64, 32, 128), gpu.array(32), gpu.array(32, 128)
    *_, backward = load(DECAYS["inner"]).explain(*inputs, arch=90)
    assert backward["moved_bytes"] < 1.1 * backward["least_bytes"]


def test_the_gradient_of_a_short_scan_is_one_kernel():
    rows = RecordingDevice(90).allocate(View.dense(DType.F32, (65536, 64)))
    backward = vjp_passes(load("op short(x: [N, T]) -> y { y = exp(cumsum(x, T)) }"), rows)[1]
    assert len(backward.plan.steps) == 1
