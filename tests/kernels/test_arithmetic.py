"""Results in which the last bit of a step on the way shows, or an infinity."""

import re

import numpy as np
import pytest

from normgen.runtime.inspection import call_pass, vjp_passes
from normgen.schedule.lowering.context import LoweringOption
from tests.kernels import data
from tests.kernels.data import array, normal, positive
from tests.kernels.harness import cases, check, insist, load, run, same_bits

STEPS = {
    "floor(q)": np.floor,
    "ceil(q)": np.ceil,
    "round(q + 0.5)": lambda q: np.rint(q + 0.5),
    "where(q >= 3, 1, 0)": lambda q: q >= 3,
    "i32(q)": np.rint,
}


def whole_multiples():
    divisors = array(np.arange(1, 201))
    return divisors[:, None] * array(np.arange(1, 65)), divisors


@pytest.mark.parametrize("step", STEPS)
def test_a_step_sees_the_true_quotient(device, step):
    x, s = whole_multiples()
    (y,) = run(device, f"op steps(x: [N, D], s: [N]) -> y: [N, D] {{ q = x / s; y = {step} }}", x, s)
    np.testing.assert_array_equal(y, STEPS[step](x / s[:, None]))


@cases("exponent", [7, 8], range(-5, 10))
def test_an_integer_power_is_within_its_bound_from_underflow_to_overflow(device, exponent):
    reach = 152 / max(abs(exponent), 2)
    x = array(np.exp2(np.linspace(-reach, reach, 20_000)) * np.resize([1, -1], 20_000))
    spec = f"op power(x: [N]) -> y {{ y = x ** {exponent} }}"
    check(device, spec, x, backward=False)
    (kernel,) = call_pass(load(spec), device.put(x)).plan.kernels
    assert ("ng::pow" in kernel.source) == (exponent in (-5, 9))


def test_a_step_sees_the_true_quotient_by_a_statistic(device):
    x, _ = whole_multiples()
    (y,) = run(device, "op steps(x: [N, D]) -> y { y = floor(x / min(x, D)) }", x)
    np.testing.assert_array_equal(y, np.broadcast_to(np.arange(1, 65), x.shape))


@cases("dtype", ["f8e4m3"], ["f8e4m3", "f8e5m2"])
def test_fp8_has_the_codes_of_the_true_quotient(device, dtype):
    x, s = normal((256, 256), "bf16"), positive(256, "bf16")
    (y,) = run(device, f"op scaled(x: [N, D], s: [N]) -> y: {dtype}[N, D] {{ y = x / s }}", x, s)
    assert same_bits(y, array(array(x) / array(s)[:, None], dtype))


@cases("width, lay_out", [(3, data.dense), (5000, data.dense), (700, data.transposed)])
def test_a_mean_beside_a_variance_keeps_its_infinity(device, width, lay_out):
    x = normal((5, width))
    x[0, 0], x[1, -1], x[2, 1], x[3, :2] = -np.inf, -np.inf, np.inf, (np.inf, -np.inf)
    spec = "op moments(x: [N, D]) -> (m: [N], v: [N]) { m = mean(x, D); v = var(x, D) }"
    mean, variance = run(device, spec, lay_out(x))
    np.testing.assert_array_equal(mean[:4], [-np.inf, -np.inf, np.inf, np.nan])
    assert np.isnan(variance[:4]).all() and np.isfinite([mean[4], variance[4]]).all()


@pytest.mark.parametrize("function", ["gelu_tanh", "gelu", "silu", "softplus"])
def test_the_slope_of_an_activation_far_from_zero(device, function):
    x = array([1e20, -1e20, 3e38, -3e38])
    spec = f"op far(x: [N]) -> y {{ y = {function}(x) }}"
    np.testing.assert_array_equal(check(device, spec, x, lay_dy=np.ones_like).gradients["x"], [1, 0, 1, 0])


LOG_SUM_EXP = "op lse(x: [N, D]) -> y: [N] { top = max(x, D); y = top + log(sum(exp(x - top), D)) }"


@cases("width", [40_001], [9, 1000, 300_000])
def test_a_sum_of_exponentials_in_the_sweep_of_its_maximum(device, width):
    x = normal((6, width))
    x[0] = np.linspace(-200, 200, width)
    x[1, :-1], x[2], x[3, 5], x[4, 5] = -np.inf, -np.inf, np.inf, np.nan
    (y,) = check(device, LOG_SUM_EXP, x, backward=False).outputs
    assert y[1] == x[1, -1] and np.isnan(y[2:5]).all()


DIVERGENCE = """op divergence(x: [N, D], z: [N, D], heat = 0.7) -> (kl: f32[N], entropy: f32[N]) {
    s = log_softmax(x / heat, D)
    t = log_softmax(z, D)
    kl = sum(exp(t) * (t - s), D)
    entropy = -sum(softmax(z, D) * t, D)
}"""


@cases("width", [40_001], [1, 9, 1000, 300_000])
def test_sums_under_a_softmax_share_the_sweep_of_its_maximum(device, monkeypatch, width):
    insist(monkeypatch, LoweringOption.RESCALED)
    x, z, half = normal((10, width)), normal((10, width)), width // 2
    z[0] = np.linspace(-200, 200, width)
    x[1], z[1] = x[1] + 1e6, z[1] - 1e6
    z[2, :half], x[2, :half:2] = np.finfo(np.float32).min, -2e38
    z[3, -1], x[3, -1] = 40, 28
    x[4, 0], z[5, 0], x[6, -1], z[7, -1], x[8] = -np.inf, -np.inf, np.inf, np.nan, -np.inf
    spec = f"{DIVERGENCE}\n# {width}"
    kl, entropy = check(device, spec, x, z, backward=False).outputs
    assert np.isfinite(kl[:4]).all() and np.isnan(kl[5:9]).all() and 0 <= entropy[3] < 1e-9
    check(device, spec, x[[0, 3, 9]], z[[0, 3, 9]])
    sources = [k.source for k in call_pass(load(spec), device.put(x), device.put(z)).plan.kernels]
    assert width == 1 or ["Weighed" in source for source in sources if "z_ptr" in source] == [True]


@pytest.mark.parametrize("heat", [1e-40, 1e-20, 0.7, -3, 1e38])
def test_a_softmax_at_any_temperature(device, heat):
    x = (normal((2, 50)) * min(abs(heat), 1e37)).astype(np.float32)
    (y,) = check(
        device, "op f(x: [N, D], heat) -> y { y = softmax(x / heat, D) }", x, backward=False, heat=heat
    ).outputs
    weights = np.exp(x.astype(np.float64) / np.float64(np.float32(heat)))
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=3e-6)


MASKED_SOFTMAX = """op masked(x: [N, D], mask: [N, D], scale = 0.3) -> y {{
    v = {logits}
    e = exp(v - max(v, D))
    y = e / sum(e, D)
}}"""


@cases(
    "logits, width", [("(x + mask) * scale", 256), ("(x + mask) / scale", 40_001), ("silu(x - mask)", 256)]
)
def test_a_softmax_of_computed_logits_that_are_huge(device, logits, width):
    """A GPU would fuse the product with the subtraction, which then is not 0 at the maximum."""
    x, mask = normal((3, width)), np.zeros((3, width), np.float32)
    mask[0], mask[1], x[2, 7] = -1e9, -1e30, 1e12
    spec = MASKED_SOFTMAX.format(logits=logits)
    found = check(device, spec, x, mask)
    np.testing.assert_allclose(found.outputs[0].sum(1), 1, rtol=1e-5)
    assert np.abs(found.gradients["x"][2]).max() < 1e-5
    for each in vjp_passes(load(spec), device.put(x), device.put(mask)):
        exponents = [
            line
            for k in each.plan.kernels
            for line in k.source.splitlines()
            if re.search(r" e\S* = ng::exp", line)
        ]
        assert exponents and all("unfused_sub" in line for line in exponents)
