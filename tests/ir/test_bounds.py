"""The bounds must pass correct f32 arithmetic and catch small, realistic faults."""

import numpy as np
import pytest

from normgen.ir.bounds import expected
from normgen.ir.dtypes import DType
from normgen.ir.numerics import round_to
from tests.passes.helpers import LAYER_NORM, Case, formula

DTYPES = [DType.F32, DType.F16, DType.BF16]
ROWS, WIDTH = 256, 768


def moments(x, fault=None):
    """Centred values and variance as a kernel forms them, in f32."""
    x = x.astype(np.float32)
    count = np.float32(x.shape[1])

    def mean(values):
        if fault == "dropped tail":
            values = values[:, :-1]
        if fault == "bf16 accumulation":
            total = np.add.accumulate(values.astype(DType.BF16.numpy), axis=1)[:, -1:]
            return total.astype(np.float32) / count
        return values.sum(axis=1, keepdims=True) / count

    shifted = x - (x[:, :1] + mean(x - x[:, :1]))
    offset = mean(shifted)
    variance = mean(shifted * shifted) - offset * offset
    if fault == "n - 1":
        variance *= count / (count - 1)
    if fault == "raw squares":
        variance = mean(x * x) - mean(x) ** 2
    return shifted - offset, 1 / np.sqrt(variance + np.float32(1e-5))


def layer_norm(dtype, mean=0.0):
    case = Case(LAYER_NORM, dtype, {"...": ROWS, "D": WIDTH})
    arrays = case.arrays()
    arrays["x"] = round_to(arrays["x"].astype(np.float64) + mean, dtype)
    return case, arrays, {name: array.astype(np.float32) for name, array in arrays.items()}


def forward_mismatch(dtype, mean, fault=None):
    case, arrays, f32 = layer_norm(dtype, mean)
    centered, rstd = moments(f32["x"], fault)
    y = centered * rstd * f32["weight"] + f32["bias"]
    return expected(case.forward, arrays, case.sizes, case.parameters)["y"].mismatch(y.astype(dtype.numpy))


def bounds(text, dtype=DType.F32, **arrays):
    case = Case(text, dtype, dict(zip(["...", "D"], np.shape(arrays["x"]), strict=True)))
    arrays = {name: np.asarray(array, case.dtypes[name].numpy) for name, array in arrays.items()}
    return expected(case.forward, arrays, case.sizes, case.parameters)["y"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mean", [0.0, 100.0, 10_000.0])
def test_a_correct_forward_passes(dtype, mean):
    assert forward_mismatch(dtype, mean) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fault", "mean"), [("dropped tail", 0), ("n - 1", 0), ("raw squares", 100), ("bf16 accumulation", 0)]
)
def test_a_planted_fault_is_caught(dtype, fault, mean):
    assert "elements are wrong" in forward_mismatch(dtype, mean, fault)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_backward_passes_and_a_lost_row_is_caught(dtype):
    case, arrays, f32 = layer_norm(dtype)
    wanted = expected(case.reference, arrays, case.sizes, case.parameters)
    centered, rstd = moments(f32["x"])
    normal, g = centered * rstd, f32["d.y"] * f32["weight"]
    dx = rstd * (g - g.mean(1, keepdims=True) - normal * (g * normal).mean(1, keepdims=True))
    per_row = f32["d.y"] * normal

    assert wanted["d.x"].mismatch(dx.astype(dtype.numpy)) is None
    assert wanted["d.weight"].mismatch(per_row.sum(0).astype(dtype.numpy)) is None
    assert "wrong" in wanted["d.weight"].mismatch(per_row[1:].sum(0).astype(dtype.numpy))


def test_centring_keeps_its_accuracy_at_a_large_mean():
    y = bounds(formula("y = x - mean(x, D)"), x=[[40000, 40001, 40002, 40003]])
    assert y.value.tolist() == [[-1.5, -0.5, 0.5, 1.5]]
    assert y.error.max() < 3e-6


def test_a_constant_row_must_give_exact_zeros():
    y = bounds(formula("y = (x - mean(x, D)) * rsqrt(var(x, D) + 1e-5)"), x=np.full((1, 768), 1234.567))
    assert not y.value.any() and not y.error.any()


def test_a_cast_may_go_either_way_only_near_a_tie():
    tie = 1 + 2.0**-8
    y = bounds(formula("y = bf16(exp(x))"), x=[[np.log(tie), 0.001]])
    assert y.mismatch(np.float32([[1, 1]])) is None
    assert y.mismatch(np.float32([[1 + 2.0**-7, 1]])) is None
    assert "at [0, 1]" in y.mismatch(np.float32([[1, 1 + 2.0**-7]]))


@pytest.mark.parametrize("goes_on", [">", ">="])
def test_a_sum_may_restart_or_go_on_only_at_a_close_comparison(goes_on):
    y = bounds(formula(f"y = linear_scan(log2(x) {goes_on} 2, x, D)"), x=[[100, 4, 5, 3, 5]])
    assert y.mismatch(np.float32([[100, 104, 109, 3, 8]])) is None
    assert y.mismatch(np.float32([[100, 4, 9, 3, 8]])) is None
    assert "at [0, 3]" in y.mismatch(np.float32([[100, 4, 9, 12, 8]]))
    assert "at [0, 4]" in y.mismatch(np.float32([[100, 4, 9, 3, 5]]))


def test_a_close_comparison_allows_both_branches():
    y = bounds(formula("y = where(log2(x) > 2, 10, 20)"), x=[[4, 5]])
    assert y.mismatch(np.float32([[10, 10]])) is None
    assert y.mismatch(np.float32([[20, 10]])) is None
    assert y.mismatch(np.float32([[20, 20]])) is not None


@pytest.mark.parametrize(
    "step, dividend, divisor, right, by_reciprocal",
    [("floor({})", 41, 41, 1, 0), ("ceil({})", 21, 7, 3, 4), ("where({} >= 1, 1, 0)", 41, 41, 1, 0)],
)
def test_a_step_of_a_quotient_allows_only_the_true_one(step, dividend, divisor, right, by_reciprocal):
    y = bounds(formula(f"y = {step.format('x / max(x, D)')} + 0 * x"), x=[[divisor]])
    assert y.mismatch(np.float32([[0]])) is not None
    y = bounds(formula(f"y = {step.format(f'x / {divisor}')}"), x=[[dividend]])
    assert y.mismatch(np.float32([[right]])) is None
    assert y.mismatch(np.float32([[by_reciprocal]])) is not None


def test_a_real_parameter_may_be_rounded():
    y = bounds(formula("y = x - shift", "x: [..., D], shift = 0.1"), x=[[0.1]])
    assert y.value.item() != 0
    assert y.mismatch(np.float32([[0]])) is None
    assert y.mismatch(np.float32([[1e-7]])) is not None


def test_nan_and_infinity_must_be_where_the_reference_has_them():
    y = bounds(formula("y = exp(x * 0.3) * 3"), x=[[np.nan, np.inf, 0]])
    assert y.mismatch(np.float32([[np.nan, np.inf, 3]])) is None
    for wrong in ([0, np.inf, 3], [np.nan, np.nan, 3], [np.nan, 1e38, 3], [np.nan, np.inf, np.nan]):
        assert y.mismatch(np.float32([wrong])) is not None


def test_a_nan_row_leaves_the_other_rows_tight():
    y = bounds(formula("y = relu(x * rsqrt(mean(x * x, D)))"), x=[[np.nan, 1], [2, 2]])
    assert y.mismatch(np.float32([[np.nan, np.nan], [1, 1]])) is None
    assert y.mismatch(np.float32([[np.nan, 0], [1, 1]])) is not None
    assert y.error.max() < 1e-5


def test_a_clear_maximum_has_a_tight_gradient():
    case = Case(formula("y = x * max(exp(x), D)"))
    assert expected(case.reference, case.arrays(), case.sizes, {})["d.x"].error.max() < 1e-3


def test_integers_are_compared_exactly():
    y = bounds(formula("y = x + 1", "x: i64[..., D]", "y: i64[..., D]"), x=[[2**60]])
    assert y.mismatch(np.int64([[2**60 + 1]])) is None
    assert f"should be {2**60 + 1}" in y.mismatch(np.int64([[2**60]]))


def test_a_wrong_shape_is_a_mismatch():
    assert "shape" in bounds(formula("y = x * 2"), x=[[1, 2]]).mismatch(np.float32([2, 4]))


def test_a_scatter_may_lose_a_rounding_for_each_term():
    case = Case(formula("y = x[V = ids]", "x: [V], ids: int[J]", "y: [J]"), sizes={"J": 1000})
    arrays = {"ids": np.zeros(1000, np.int64), "d.y": np.full(1000, 0.1, np.float32)}
    gradient = expected(case.reference, arrays, case.sizes, {})["d.x"]
    chained = np.zeros(6, np.float32)
    chained[0] = np.add.accumulate(arrays["d.y"])[-1]
    assert gradient.mismatch(chained) is None
    chained[0] -= 0.1
    assert gradient.mismatch(chained) is not None


def test_silu_may_lose_only_a_gate_that_underflows():
    y = bounds(formula("y = silu(x)"), x=[[-88, -80]])
    assert y.mismatch(np.float32([[0, y.value[0, 1]]])) is None
    assert "at [0, 1]" in y.mismatch(np.float32([[0, 0]]))
