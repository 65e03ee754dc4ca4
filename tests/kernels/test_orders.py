"""What goes by the order of values or of positions: `argtop` and its kin, and `cumsum`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import normgen
from normgen.frontend import calls
from normgen.ir.dtypes import DType
from normgen.ir.scans import SCANS
from normgen.runtime.inspection import call_pass
from normgen.schedule.target import OLDEST_ARCH
from tests.kernels import data
from tests.kernels.harness import cases, check, load, run
from tests.runtime.recording import RecordingDevice

TOP = """op top(x: [T, E], K: axis = 4) -> (values: [T, K], places: i64[T, K]) {
    places = argtop(x, E, K)
    values = x[E = places]
}"""
EXTREMES = """op f(x: {}[T, E]) -> (most: i64[T], least: i32[T]) {{
    most = argmax(x, E)
    least = argmin(x, E)
}}"""


def running(axis, dtype=""):
    return f"op f(x: {dtype}[N, T]) -> y: {dtype and 'i64'}[N, T] {{ y = cumsum(x, {axis}) }}"


@cases(
    "shape, places, dtype",
    [
        ((33, 64), 8, "bf16"),
        ((5, 7), 7, "f64"),
        ((2, 20_000), 2, "f32"),
        ((9, 1), 1, "f32"),
        ((3, 70), 20, "f32"),
        ((2, 5003), 50, "bf16"),
        ((1, 3001), 7, "f64"),
    ],
    [(300, 64), (3, 50_257)],
    [1, 6, 17, 64],
    ["bf16", "f64"],
)
def test_the_largest_come_first_and_the_earlier_among_ties(device, shape, places, dtype):
    x = data.array(np.round(data.normal(shape) * 4), dtype)
    _, found = check(device, TOP, x, K=places).outputs
    wanted = torch.tensor(x.astype(float)).sort(descending=True, stable=True).indices[:, :places]
    np.testing.assert_array_equal(found, wanted)


@cases("length, places", [(5, 5), (21, 5), (101, 3)], [16, 65, 259, 1100], [3, 16])
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_counting_rivals_finds_the_same_among_ties_and_infinities(device, monkeypatch, length, places, dtype):
    monkeypatch.setattr("normgen.schedule.lowering.ranking.MOST_RANKED_VISITS", 0)
    x = data.array([np.full(length, -np.inf), np.arange(length), np.round(data.normal(length))], dtype)
    x[2, -1] = np.nan
    _, found = normgen.loads(TOP).top(device.put(x), K=places)
    wanted = torch.tensor(x).sort(descending=True, stable=True).indices[:, :places]
    np.testing.assert_array_equal(device.get(found), wanted)


@cases("lay_out", [data.transposed], [data.transposed, data.ragged, data.flipped, data.every_second])
def test_argtop_in_any_layout(device, lay_out):
    check(device, TOP, lay_out(data.normal((40, 24))))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_nan_wins_and_both_zeros_tie(device, dtype):
    inf, nan = np.inf, np.nan
    x = data.array([[1, -nan, inf, nan], [-inf] * 4, [-0.0, 0, -0.0, 0], [0, -0.0, -1, -inf]], dtype)
    most, least = check(device, EXTREMES.format(""), x).outputs
    np.testing.assert_array_equal(most, torch.tensor(x).argmax(1))
    np.testing.assert_array_equal(least, torch.tensor(x).argmin(1))
    assert run(device, TOP, x)[1].tolist() == [[1, 3, 2, 0], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3]]


def test_integers_are_compared_exactly(device):
    x = np.array([[2**62, 2**62 + 1, -(2**63) + 1, -(2**63)], [-(2**63)] * 4])
    assert [found.tolist() for found in check(device, EXTREMES.format("int"), x).outputs] == [[1, 0], [3, 0]]


def test_the_places_of_computed_values_differ(device):
    spec = """op f(x: [T, E], bias: [E], K: axis = 6) -> (gates: [T, K], places: i64[T, K]) {
        p = softmax(x, E)
        places = argtop(p * 1.3 + bias, E, K)
        gates = p[E = places] / sum(p[E = places], K)
    }"""
    _, places = check(device, spec, data.normal((50, 32)), data.normal(32) / 50).outputs
    assert all(len(set(row)) == 6 for row in places.tolist())


@pytest.mark.parametrize(("width", "places", "cause"), [(3, 4, "which is 3"), (99, 65, "at most 64")])
def test_too_many_places_are_refused(width, places, cause):
    with pytest.raises(normgen.CallError, match=cause):
        load(TOP)(np.zeros((2, width)), K=places)


def test_an_empty_axis_has_no_extreme(device):
    with pytest.raises(normgen.CallError, match="`E` is empty"):
        load(EXTREMES.format(""))(np.zeros((2, 0)))
    check(device, TOP, data.normal((0, 8)))


@cases(
    "shape, axis, dtype",
    [
        ((5, 3000), "T", "f32"),
        ((700, 12), "N", "bf16"),
        ((37, 33), "T", "f64"),
        ((2, 70_001), "T", "f32"),
        ((4, 1), "T", "f32"),
        ((0, 3), "N", "f32"),
    ],
    [(3000, 512), (100_001, 3), (3, 300_000), (64, 1001), (9, 40_000)],
    ["N", "T"],
    ["bf16", "f32", "f64"],
)
def test_a_running_sum(device, shape, axis, dtype):
    x = data.normal(shape, dtype)
    check(device, running(axis), x)
    np.testing.assert_allclose(
        load(running(axis))(x.astype(float)), x.astype(float).cumsum("NT".index(axis)), atol=1e-6
    )


@cases("lay_out, axis", [(data.flipped, "T")], [data.transposed, data.ragged, data.flipped], ["N", "T"])
def test_a_running_sum_in_any_layout(device, lay_out, axis):
    check(device, running(axis), lay_out(data.normal((70, 300))), lay_dy=data.broadcast)


@pytest.mark.parametrize(
    ("dtype", "x"), [("int", 2**53 + data.indices((3, 500), 9)), ("bool", np.eye(40, dtype=bool))]
)
def test_running_sums_of_integers_are_exact(device, dtype, x):
    np.testing.assert_array_equal(check(device, running("T", dtype), x).outputs[0], x.cumsum(1))


def test_what_is_not_finite_reaches_only_later_sums(device):
    x = data.normal((2, 3000))
    x[0, 1000], x[0, 2500], x[1, 7] = np.inf, -np.inf, np.nan
    check(device, running("T"), x, backward=False)


def test_the_gradient_of_a_running_sum_runs_from_the_end():
    dy = data.normal((2, 9), "f64")
    np.testing.assert_allclose(load(running("T")).vjp(dy)[1](dy).x, dy[:, ::-1].cumsum(1)[:, ::-1])


def test_running_sums_among_reductions_and_gathers(device):
    spec = """op f(x: [N, T], w: [T]) -> (y, z: [N]) {
        c = cumsum(softmax(x, T), T)
        y = where(c < 0.9, cumsum(c * w, T), c[T = index(T) - 1 else 0]) + cumsum(x, N)
        z = sum(c, T)
    }"""
    check(device, spec, data.normal((6, 100)), data.normal(100))


@pytest.mark.parametrize("shape, axis", [((3, 700), 1), ((300, 40), 0), ((1, 70_001), 1)])
def test_another_scan_is_one_entry_of_the_table(device, monkeypatch, shape, axis):
    greatest = {"primitive": "maximum", "identity": -np.inf, "cuda": "Greatest", "numpy": np.maximum}
    monkeypatch.setitem(SCANS, "cummax", replace(SCANS["cumsum"], **greatest))
    monkeypatch.setitem(calls._CHECKS, "cummax", calls._CHECKS["cumsum"])
    op = normgen.loads(f"op peak(x: [N, T]) -> y {{ y = cummax(x, {'NT'[axis]}) }}").peak
    x = data.normal(shape) - 9
    np.testing.assert_array_equal(device.get(op(device.put(x))), np.maximum.accumulate(x, axis))


def test_a_running_sum_in_place(device):
    x = data.normal((3, 5000))
    on_device = device.put(x)
    load(running("T"))(on_device, out=on_device)
    np.testing.assert_allclose(device.get(on_device), x.astype(float).cumsum(1), atol=1e-3)


def test_long_columns_of_running_sums_fit_the_shared_memory_of_the_oldest_gpu():
    gpu = RecordingDevice(OLDEST_ARCH)
    (launch,) = call_pass(load(running("N")), gpu.array(30_000, 64, dtype=DType.BF16)).plan.steps
    assert launch.shared_bytes <= gpu.target.shared_per_block(1)


@pytest.mark.parametrize(("arch", "launches"), [(OLDEST_ARCH, 2), (90, 1)])
def test_running_sums_share_a_launch_only_where_its_wider_blocks_fit(arch, launches):
    spec = """op f(a: [T], b: [N, C]) -> (y: [T], z: [N, C]) {
        y = cumsum(a, T)
        z = linear_scan(0.5, b, N)
    }"""
    gpu = RecordingDevice(arch)
    inputs = gpu.array(8191, dtype=DType.F64), gpu.array(128, 64, dtype=DType.BF16)
    steps = call_pass(load(spec), *inputs).plan.steps
    assert len(steps) == launches
    assert all(launch.shared_bytes <= gpu.target.shared_per_block(1) for launch in steps)


CAUTIOUS = """op step(g: [R, C], p: f32[R, C], m: f32[R, C], v: f32[R, C]) -> w {
    new_m = 0.9 * m + 0.1 * g
    new_v = 0.95 * v + 0.05 * g * g
    w = p - new_m * rsqrt(new_v + 1) / mean(exp(new_m * g * 0.01), R, C)
    p <- w
    m <- new_m
    v <- new_v
}"""


def test_a_first_pass_reads_only_what_its_sum_needs():
    gpu = RecordingDevice(90)
    inputs = gpu.array(8192, 4096, dtype=DType.BF16), *(gpu.array(8192, 4096) for _ in "pmv")
    first = call_pass(load(CAUTIOUS), *inputs).plan.kernels[0].source
    assert "m_ptr" in first and "v_ptr" not in first
