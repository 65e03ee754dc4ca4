"""Floats of 8 bits or fewer, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import normgen
from tests.kernels import data
from tests.kernels.harness import cases, check, load, run

EVERY_BF16 = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256)
TO_F4 = "op f(x: [N, D]) -> y: f4e2m1 { y = x }"
FROM_F4 = "op f(x: f4e2m1[N, D], scale: f8e8m0[N]) -> y: f32 { y = x * scale }"


def in_pairs(codes):
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def f4_bytes(x):
    with np.errstate(all="ignore"):
        x = np.where(np.isnan(x), 6, x.astype(np.float32))
        return in_pairs(x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


def from_bytes(pairs):
    codes = np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def test_the_4_bit_code_of_every_bf16(device):
    np.testing.assert_array_equal(run(device, TO_F4, EVERY_BF16)[0], f4_bytes(EVERY_BF16))
    np.testing.assert_array_equal(load(TO_F4)(EVERY_BF16), f4_bytes(EVERY_BF16))


def test_the_e8m0_code_of_every_bf16(device):
    with np.errstate(all="ignore"):
        exponents = np.clip(np.ceil(np.log2(np.abs(EVERY_BF16.astype(np.float64)))), -127, 127)
        wanted = np.exp2(exponents).astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    spec = "op f(x: [N, D]) -> y: f8e8m0 { y = x }"
    np.testing.assert_array_equal(run(device, spec, EVERY_BF16)[0].view(np.uint8), wanted)
    np.testing.assert_array_equal(load(spec)(EVERY_BF16).view(np.uint8), wanted)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_the_neighbours_of_a_tie_are_rounded_once(device, dtype):
    ties = data.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 1]], dtype)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, 9)])
    spec = "op f(x: [N, D]) -> (y, power) { y = f4e2m1(-x); power = f8e8m0(x) }"
    y, power = check(device, spec, x).outputs
    below, above = [0, 0.5, 1, 1.5, 2, 3, 4, 1], [0.5, 1, 1.5, 2, 3, 4, 6, 1]
    assert (-y).tolist() == [below, [0, 1, 1, 2, 2, 4, 4, 1], above]
    assert power[:, -1].tolist() == [1, 1, 2]


def test_every_code_is_read(device):
    pairs = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    scale = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)
    with np.errstate(all="ignore"):
        wanted = from_bytes(pairs) * scale.astype(np.float32)[:, None]
    np.testing.assert_array_equal(run(device, FROM_F4, pairs, scale)[0], wanted)
    np.testing.assert_array_equal(load(FROM_F4)(pairs, scale), wanted)


@pytest.mark.parametrize("lay_out", [data.dense, data.every_second])
def test_every_e4m3_code_is_read_at_each_place_in_a_vector(device, lay_out):
    codes = np.add.outer(np.arange(256), np.arange(16)).astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
    (y,) = run(device, "op f(x: f8e4m3[N, D]) -> y: f32 { y = x * 2 }", lay_out(codes))
    np.testing.assert_array_equal(y, codes.astype(np.float32) * 2)


LAYOUTS = [data.dense, data.shifted, data.ragged, data.transposed, data.every_second, data.flipped]


@cases(
    "lay_out, width", [(data.transposed, 16), (data.ragged, 6), (data.flipped, 2)], LAYOUTS, [2, 6, 64, 1002]
)
def test_any_layout_of_either_side(device, lay_out, width):
    x, pairs = data.normal((10, width)) * 3, data.any_bits((10, width // 2), "u8")
    np.testing.assert_array_equal(run(device, TO_F4, lay_out(x))[0], f4_bytes(x))
    out = device.put(lay_out(pairs))
    load(TO_F4)(device.put(x), out=out)
    np.testing.assert_array_equal(device.get(out), f4_bytes(x))
    ones = np.ones(10, ml_dtypes.float8_e8m0fnu)
    np.testing.assert_array_equal(check(device, FROM_F4, lay_out(pairs), ones).outputs[0], from_bytes(pairs))


@cases("lay_out, block", [(data.dense, 3), (data.transposed, 4)], [data.dense, data.transposed], [2, 4, 16])
def test_a_norm_of_4_bit_blocks(device, lay_out, block):
    spec = """op f(x: f4e2m1[N, (B K)], scale: f32[N, B], w: [(B K)]) -> (y: f32, z: f4e2m1) {
        v = x * scale
        y = v * rsqrt(mean(v * v, B, K) + 1) * w
        z = y - mean(y, N)
    }"""
    pairs = lay_out(data.any_bits((12, 4 * block), "u8"))
    check(device, spec, pairs, data.normal((12, 8)), data.normal(8 * block))


def test_gathers_and_indexed_writes_of_halves(device):
    spec = """op f(v: [N, J], at: int[N, J], x: f4e2m1[N, D]) -> y: f32[N, J] {
        y = x[D = at]
        x[D = at] <- v
    }"""
    at = np.argsort(data.normal((5, 12)))[:, :7]
    v, pairs = data.normal((5, 7)), data.any_bits((5, 6), "u8")
    state, on_host = check(device, spec, v, at, pairs).state["x"], pairs.copy()
    load(spec)(v, at, on_host)
    wanted = from_bytes(pairs)
    np.put_along_axis(wanted, at, v, 1)
    np.testing.assert_array_equal([state, on_host], [f4_bytes(wanted)] * 2)


def test_an_odd_last_axis_is_refused():
    with pytest.raises(normgen.CallError, match=r"last axis must be even.*\[2, 5\]"):
        load(TO_F4)(np.zeros((2, 5)))


def test_an_array_of_single_4_bit_floats_is_not_taken_for_pairs():
    with pytest.raises(normgen.CallError, match="float4_e2m1fn"):
        load(FROM_F4)(np.zeros((2, 4), ml_dtypes.float4_e2m1fn), np.ones(2, ml_dtypes.float8_e8m0fnu))


@cases("name, rows, blocks", [("nvfp4", 130, 5)], ["nvfp4", "mxfp8"], [1, 130, 384], [1, 5, 64])
def test_tiled_scales_lie_as_cublas_documents(device, name, rows, blocks):
    plain, tiled = (getattr(normgen.std, f"rms_norm_{name}{suffix}") for suffix in ("", "_tiled"))
    x = device.put(data.normal((rows, blocks * (16 if name == "nvfp4" else 32)), "bf16"))
    padded = np.zeros((-(-rows // 128) * 128, -(-blocks // 4) * 4), np.uint8)
    scales = device.put(padded.ravel())
    (y, scale), same_y = plain(x), tiled(x, scales)
    padded[:rows, :blocks] = device.get(scale)
    # Tiles of 128 by 4 are row-major, and within one the rows of each quarter interleave.
    wanted = padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4)
    np.testing.assert_array_equal(device.get(scales), wanted.ravel())
    np.testing.assert_array_equal(device.get(same_y), device.get(y))
