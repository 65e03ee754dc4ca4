"""Reductions into segments."""

import numpy as np
import pytest
import torch

import normgen
from tests.kernels import data
from tests.kernels.harness import cases, check, load, run, same_bits

FUNCTIONS = ["sum", "mean", "var", "max", "min", "l2"]


def pooling(function, otherwise=""):
    return f"""op pool(x: [N, C], ids: int[N], G: axis) -> y: [G, C] {{
        y = {function}(x, N, G = ids{otherwise})
    }}"""


def sorted_ids(count, segments, dtype="i64"):
    return np.sort(data.indices(count, segments, dtype))


def by_hand(function, x, ids, segments):
    forms = {
        "sum": lambda rows: rows.sum(0),
        "mean": lambda rows: rows.mean(0),
        "var": lambda rows: (rows - rows.mean(0)).square().mean(0),
        "max": lambda rows: rows.amax(0),
        "min": lambda rows: rows.amin(0),
        "l2": lambda rows: rows.norm(dim=0),
    }
    return torch.stack([forms[function](x[ids == segment]) for segment in range(segments)])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_reference_agrees_with_a_loop_in_pytorch(function):
    x, ids, dy = (
        np.round(data.normal((60, 5), "f64") * 2),
        data.indices(60, 5, start=-1),
        data.normal((4, 5), "f64"),
    )
    y, pullback = load(pooling(function, " else skip")).vjp(x, ids, G=4)
    source = torch.tensor(x, requires_grad=True)
    wanted = by_hand(function, source, torch.tensor(ids), 4)
    np.testing.assert_allclose(y, wanted.detach(), rtol=1e-12, atol=1e-14)
    (gradient,) = torch.autograd.grad(wanted, source, torch.tensor(dy))
    np.testing.assert_allclose(pullback(dy).x, gradient, rtol=1e-12, atol=1e-14)


@cases(
    "function, shape, segments, is_sorted",
    [
        *((function, (700, 24), 9, True) for function in FUNCTIONS),
        ("var", (900, 1), 40, False),
        ("max", (12, 8), 1, True),
    ],
    FUNCTIONS,
    [(5000, 256), (3001, 3), (40_000, 1), (9, 1000)],
    [1, 7, 600],
    [True, False],
)
def test_a_reduction(device, function, shape, segments, is_sorted):
    ids = sorted_ids(shape[0], segments) if is_sorted else data.indices(shape[0], segments, "i32")
    check(device, pooling(function), data.normal(shape, "bf16" if is_sorted else "f32"), ids, G=segments)


@cases(
    "function, dtype, lay_out",
    [("var", "f64", data.transposed), ("min", "f64", data.ragged)],
    FUNCTIONS,
    ["f32", "f64"],
    [data.transposed, data.ragged, data.flipped],
)
def test_any_layout(device, function, dtype, lay_out):
    check(device, pooling(function), lay_out(data.normal((320, 12), dtype)), lay_out(sorted_ids(320, 6)), G=6)


@pytest.mark.parametrize(
    ("function", "nothing"),
    [("sum", 0), ("mean", np.nan), ("var", np.nan), ("max", -np.inf), ("min", np.inf), ("l2", 0)],
)
def test_an_empty_segment_gives_what_no_elements_give(device, function, nothing):
    (y,) = run(device, pooling(function), data.normal((40, 4)), np.repeat([0, 2], 20), G=3)
    np.testing.assert_array_equal(y[1], np.full(4, nothing))
    (y,) = run(device, pooling(function), data.normal((0, 4)), np.zeros(0, int), G=2)
    np.testing.assert_array_equal(y, np.full((2, 4), nothing))


@pytest.mark.parametrize("function", ["mean", "var", "max", "min"])
def test_numbers_that_are_not_finite_stay_in_their_segment(device, function):
    x = data.normal((80, 3))
    x[0], x[45] = [np.inf, -np.inf, np.nan], [np.nan, np.inf, -np.inf]
    check(device, pooling(function), x, np.repeat(np.arange(4), 20), G=4, backward=False)


@pytest.mark.parametrize("outlier", [0, 3e4])
def test_a_variance_does_not_cancel(device, outlier):
    x, ids = data.normal((4000, 4), mean=1e4), np.repeat([0, 1], 2000)
    x[0] += outlier
    (y,) = run(device, pooling("var"), x, ids, G=2)
    np.testing.assert_allclose(y, x.astype(float).reshape(2, 2000, 4).var(1), rtol=2e-5)


@pytest.mark.parametrize("period", [2, 16, 32])
def test_a_variance_does_not_cancel_when_ids_have_a_period_and_each_segment_ends_far_out(device, period):
    x, ids = data.normal((32_000, 2), mean=1e4), np.arange(32_000) % period
    x[-period:] += 3e4
    (y,) = run(device, pooling("var"), x, ids, G=period)
    np.testing.assert_allclose(y, x.astype(float).reshape(-1, period, 2).var(0), rtol=1e-4)


def test_a_variance_does_not_cancel_in_segments_that_are_shorter_than_the_others(device):
    ids = np.repeat(np.arange(41), [*[3] * 40, 900])
    x = data.normal((len(ids), 4), mean=1e4)
    (y,) = run(device, pooling("var"), x, ids, G=41)
    np.testing.assert_allclose(y, [x[ids == each].astype(float).var(0) for each in range(41)], rtol=2e-5)


@pytest.mark.parametrize(("segments", "rows"), [(5, 100), (1, 100), (5, 8)])
def test_a_position_outside_is_left_out_and_reported(device, segments, rows):
    x, ids = data.normal((rows, 8)), sorted_ids(rows, segments)
    ids[3], ids[-1] = -1, -1
    check(device, pooling("mean", " else skip"), x, ids, G=segments)
    with pytest.raises(normgen.BadIndex, match="index -1"):
        run(device, pooling("mean"), x, ids, G=segments)
    with pytest.raises(normgen.BadIndex, match="else skip"):
        load(pooling("mean"))(x, ids, G=segments)


@cases("function", ["var"], FUNCTIONS)
def test_deterministic_results_do_not_depend_on_timing(device, function):
    x, ids = data.normal((600, 8)), data.indices(600, 3)
    first = check(device, pooling(function), x, ids, G=3, deterministic=True)
    device.vary_timing()
    second = check(device, pooling(function), x, ids, G=3, deterministic=True)
    assert same_bits(first.outputs[0], second.outputs[0])
    assert same_bits(first.gradients["x"], second.gradients["x"])


def test_a_zero_among_the_terms_of_a_deterministic_sum(device):
    x, ids = np.array([[0.0], [1.5], [0.0], [0.0]], "f"), np.array([0, 0, 1, 1])
    (y,) = run(device, pooling("sum"), x, ids, G=2, deterministic=True)
    np.testing.assert_array_equal(y, [[1.5], [0.0]])


@cases("function, segments", [("var", 1), ("var", 2), ("min", 90)], FUNCTIONS, [1, 2, 90])
def test_other_axes_are_reduced_too(device, function, segments):
    spec = f"op f(x: [N, C, K], ids: int[N], G: axis) -> y: [G, C] {{ y = {function}(x, N, K, G = ids) }}"
    check(device, spec, data.normal((200, 3, 8)), sorted_ids(200, segments), G=segments)


def test_each_sample_has_its_own_segments(device):
    spec = """op f(x: [B, N, C], ids: int[B, N], G: axis) -> y {
        y = x - mean(x, N, G = ids)[G = ids]
    }"""
    check(device, spec, data.normal((3, 50, 8)), np.sort(data.indices((3, 50), 4)), G=4)


def test_segments_along_two_axes_and_at_regular_positions(device):
    spec = """op f(x: [N, C], row: int[N], H: axis = 3, W: axis = 20) -> y: [H, W, C] {
        y = sum(x, N, H = row, W = index(N) // 4 else skip)
    }"""
    check(device, spec, data.normal((90, 4)), data.indices(90, 3))


def test_the_maximum_under_a_softmax_takes_no_gradient(device):
    spec = """op f(x: [N, H], ids: int[N], G: axis) -> y {{
        e = exp(x - {}(max(x, N, G = ids))[G = ids])
        y = e / sum(e, N, G = ids)[G = ids]
    }}"""
    x, ids = data.normal((100, 4), "f64"), sorted_ids(100, 7)
    plain, detached = (load(spec.format(word)).vjp(x, ids, G=7)[1](x).x for word in ("", "detach"))
    assert same_bits(plain, detached)
    check(device, spec.format(""), x.astype("f"), ids, G=7)
