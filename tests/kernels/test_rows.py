"""Ops that reduce over their trailing axes."""

import numpy as np
import pytest

from normgen.ir.dtypes import DType
from normgen.runtime.inspection import call_pass
from tests.devices import buffer_of
from tests.kernels import data
from tests.kernels.data import normal
from tests.kernels.harness import cases, check, load, run, same_bits, thorough
from tests.kernels.specs import ADD_RMS_NORM, LAYER_NORM, RMS_NORM, RMS_NORM_FP8
from tests.runtime.recording import RecordingDevice

WIDTHS = [1, 3, 30, 128, 768, 1001, 4097, 16384]
DTYPES = ["f32", "bf16", "f16", "f64"]


@cases(
    "width, dtype",
    zip(WIDTHS, ["f32", "f16", "bf16"] * 3, strict=False),
    [*WIDTHS, 8, 64, 4096, 65536],
    DTYPES,
)
def test_layer_norm(device, width, dtype):
    rows = 37 if width < 1000 else 5
    check(device, LAYER_NORM, normal((rows, width), dtype), normal(width, dtype), normal(width, dtype))


@cases("rows, width", [(1, 128), (1025, 30)], [1, 2, 255, 1025], [30, 128, 1024])
def test_no_row_is_lost_from_the_gradient_of_a_weight(device, rows, width):
    check(device, RMS_NORM, normal((rows, width)), normal(width))


@cases(
    "rows, width, dtype",
    [(1100, 197, "bf16"), (37, 301, "f32"), (5, 131, "f16")],
    [1, 5, 37, 1100, 9001],
    [131, 197, 301, 577, 1025],
    ["bf16", "f32"],
)
def test_short_odd_rows_that_leave_no_partial_sums(device, rows, width, dtype):
    spec = """op f(x: [N, T], g: [N, T], w: [T]) -> (y, z: [N]) {
        y = softmax(x * detach(w), T) * g
        z = sum(y, T)
    }"""
    check(device, spec, normal((rows, width), dtype), normal((rows, width), dtype), normal(width, dtype))


@cases("dtype, weight_dtype", [("bf16", "f32"), ("f32", "f16")], DTYPES, DTYPES)
def test_weights_of_another_dtype(device, dtype, weight_dtype):
    check(device, RMS_NORM, normal((3, 7, 256), dtype), normal(256, weight_dtype))


def test_inputs_left_out(device):
    check(device, LAYER_NORM, normal((9, 64)), None, normal(64))


@cases(
    "width, dtype, stream",
    [(768, "bf16", "bf16"), (30, "f16", "f32")],
    [30, 768, 4097],
    DTYPES[:3],
    DTYPES[:2],
)
def test_fused_residual(device, width, dtype, stream):
    check(device, ADD_RMS_NORM, normal((11, width), dtype), normal((11, width), stream), normal(width, dtype))


@cases(
    "keys",
    ["residual: true; post_ln: true"],
    ["residual_bias: true", "residual_bias: true; post_ln: true", "residual: after; activation: gelu"],
)
def test_short_forms(device, keys):
    x, vector = normal((6, 96), "f16"), normal(96, "f16")
    rest = [vector, vector[::-1].copy()]
    inputs = [x, *rest, normal(96, "f16")] if "residual_bias" in keys else [x, normal((6, 96), "f16"), *rest]
    check(device, f"norm fused {{ {keys} }}", *inputs)


LAYOUTS = [data.shifted, data.padded, data.ragged, data.every_second, data.transposed, data.flipped]


@cases("lay_out, dtype", zip(LAYOUTS, ["bf16", "f32"] * 3, strict=True), LAYOUTS, DTYPES[:2])
def test_layouts_of_x(device, lay_out, dtype):
    check(device, RMS_NORM, lay_out(normal((2, 5, 16), dtype)), normal(16, dtype))


@cases("lay_out", [data.shifted], [data.every_second, data.broadcast])
def test_layouts_of_a_weight(device, lay_out):
    check(device, RMS_NORM, normal((37, 128), "bf16"), lay_out(normal(128, "bf16")))


@cases("lay_dy", [data.shifted, data.broadcast, data.every_second], LAYOUTS)
def test_layouts_of_dy(device, lay_dy):
    check(device, LAYER_NORM, normal((37, 128)), normal(128), normal(128), lay_dy=lay_dy)


def test_leading_axes_that_do_not_merge(device):
    check(device, RMS_NORM, normal((3, 6, 4, 32))[:, :5, 1:], normal(32))


@cases("width", [768], [30, 4097, 65536])
def test_in_place(device, width):
    inputs = normal((11, width), "bf16"), normal((11, width), "bf16"), normal(width, "bf16")
    y, h = check(device, ADD_RMS_NORM, *inputs, backward=False).outputs
    x, residual, weight = map(device.put, inputs)
    load(ADD_RMS_NORM)(x, residual, weight, out=(x, residual))
    assert same_bits(device.get(x), y)
    assert same_bits(device.get(residual), h)


@cases("lay_out", [data.padded], LAYOUTS)
def test_a_strided_out_keeps_its_gaps(device, lay_out):
    x = data.array(np.resize([3, -3], (5, 32)))
    out = device.put(lay_out(np.zeros_like(x)))
    load(RMS_NORM)(device.put(x), eps=7.0, out=out)
    written = device.get(out)
    np.testing.assert_allclose(written, x / 4, rtol=1e-6)
    assert np.count_nonzero(~np.isnan(buffer_of(written).view(np.float32))) == x.size


def test_gradients_accumulate(device):
    x, weight, dy = normal((37, 128), "bf16"), normal(128), normal((37, 128), "bf16")
    total = device.put(np.full(128, 100, np.float32))
    _, pullback = load(RMS_NORM).vjp(device.put(x), device.put(weight))
    alone = device.get(pullback(device.put(dy)).weight)
    pullback(device.put(dy), accumulate={"weight": total})
    np.testing.assert_allclose(device.get(total), alone + 100, rtol=1e-6)


@cases("wrt", ["weight"], ["x"])
def test_one_gradient_alone(device, wrt):
    check(device, LAYER_NORM, normal((37, 128)), normal(128), normal(128), wrt=(wrt,))


@cases("width", [768], [30, 4097, 65536])
def test_several_dependent_reductions(device, width):
    spec = """op softmax_of_norm(x: [..., D]) -> (y, peak: [..., 1]) {
        h = x / (l2(x, D) + 0.5) * 8
        peak = max(h, D)
        e = exp(h - peak)
        y = e / sum(e, D) - min(h, D)
    }"""
    check(device, spec, normal((5, width)))


@cases("width", [256], [30, 4096])
def test_fp8_output_with_a_scale_per_row(device, width):
    check(device, RMS_NORM_FP8, normal((7, width), "bf16"), normal(width, "bf16"), backward=False)


@cases("blocks, block", [(6, 128), (5, 10)], [1, 7, 56], [16, 32, 128])
def test_nested_reductions(device, blocks, block):
    spec = """op scaled_blocks(x: [..., (B K)], weight: [(B K)], K = 128) -> (y, scale: f32[..., B]) {
        h = x * rsqrt(mean(x * x, B, K) + 1e-6) * weight
        scale = max(abs(h), K) + 0.01
        y = h / scale
    }"""
    check(device, spec, normal((5, blocks * block)), normal(blocks * block), K=block)


def test_groups_within_a_row_and_a_weight_per_head(device):
    spec = """op gated(x: [T, H, D], gate: [T, H, D], weight: [H, D]) -> y {
        h = x * silu(gate)
        y = h * rsqrt(mean(h * h, D) + 1e-5) * weight
    }"""
    check(device, spec, normal((13, 3, 64), "bf16"), normal((13, 3, 64), "bf16"), normal((3, 64)))


def test_a_weight_per_sample(device):
    spec = """op modulate(x: [B, T, D], scale: [B, D], shift: [B, D]) -> y {
        y = (x - mean(x, D)) * rsqrt(var(x, D) + 1e-6) * (1 + scale) + shift
    }"""
    check(device, spec, normal((3, 50, 96), "f16"), normal((3, 96), "f16"), normal((3, 96), "f16"))


DROPOUT = """op drop(x: [..., D], p = 0.25, seed: int) -> (y, z) {
    y = dropout(x, p, seed)
    z = dropout(x, p, seed)
}"""


@cases("width", [128], [30, 4097])
def test_dropout_add_norm(device, width):
    spec = """op dropout_add_norm(x: [..., D], residual: [..., D], seed: int[], p = 0.25) -> y {
        h = dropout(x, p, seed) + residual
        y = h * rsqrt(mean(h * h, D) + 1e-6)
    }"""
    check(device, spec, normal((9, width)), normal((9, width)), data.array(2**40 + 3, "i64"))


@cases("p", [0.0, 0.25, 1.0])
def test_dropout_keeps_its_share(device, p):
    y, z = check(device, DROPOUT, np.ones((64, 64), np.float32), p=p, seed=-5).outputs
    assert np.mean(y == 0) == pytest.approx(p, abs=0.03)
    assert np.mean((y == 0) & (z == 0)) == pytest.approx(p * p, abs=0.03)


def test_a_dropout_mask_follows_logical_positions(device):
    x = normal((64, 64))
    assert same_bits(run(device, DROPOUT, data.transposed(x), seed=1)[0], run(device, DROPOUT, x, seed=1)[0])


@thorough
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_more_rows_than_a_gpu_holds_at_once(device, dtype):
    check(device, LAYER_NORM, normal((4099, 1024), dtype), normal(1024, dtype), normal(1024, dtype))


def test_a_wide_row_keeps_its_large_weights_in_registers(device):
    spec = """op smoothed(x: [T, D], smooth: f32[D]) -> (y: i8, scale: f32[T]) {
        scale = max(abs(x * smooth), D) / 127
        y = x * smooth / scale
    }"""
    gpu = RecordingDevice(90)
    (launch,) = call_pass(load(spec), gpu.array(4096, 18944, dtype=DType.BF16), gpu.array(18944)).plan.steps
    assert launch.schedule.startswith("Row") and "deep in shared memory" in launch.schedule
    check(device, spec, normal((300, 18944), "bf16"), data.positive(18944), backward=False)
