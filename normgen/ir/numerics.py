"""NumPy forms of the language's rounding, and of the functions that NumPy lacks."""

import math

import ml_dtypes
import numpy as np

from normgen.ir.dtypes import FLOATS, DType, Kind

# What the evaluator holds each kind of value in.
WORKING = {Kind.BOOL: DType.BOOL.numpy, Kind.INT: DType.I64.numpy, Kind.REAL: DType.F64.numpy}

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def round_to(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Bools, i64 or f64 as `dtype` stores them: to nearest even, with fp8 and integers saturating."""
    with np.errstate(all="ignore"):
        if dtype.kind is Kind.BOOL:
            return np.asarray(values != 0)
        if dtype.kind is Kind.INT:
            return _round_to_integer(np.asarray(values), dtype)
        return _round_to_float(np.asarray(values, np.float64), dtype)


def _round_to_integer(values: np.ndarray, dtype: DType) -> np.ndarray:
    limits = np.iinfo(dtype.numpy)
    if values.dtype.kind == "f":
        too_large = values >= 2.0**63
        in_range = np.where(too_large | np.isnan(values), 0, np.maximum(np.rint(values), -(2.0**63)))
        values = np.where(too_large, limits.max, in_range.astype(np.int64))
    return np.asarray(np.clip(values.astype(np.int64), limits.min, limits.max), dtype.numpy)


def _round_to_float(values: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype in (DType.F64, DType.F32, DType.F16):
        return values.astype(dtype.numpy)
    if dtype is DType.F8E8M0:
        fraction, exponent = np.frexp(np.clip(np.abs(values), 2.0**-127, 2.0**127))
        return np.where(np.isnan(values), np.nan, np.ldexp(1.0, exponent - (fraction == 0.5))).astype(
            dtype.numpy
        )
    if dtype is DType.F4E2M1:
        values = np.where(np.isnan(values), np.inf, values)
    # ml_dtypes converts through f32, which would round twice.
    limits = ml_dtypes.finfo(dtype.numpy)
    if dtype not in FLOATS:
        values = np.clip(values, float(limits.min), float(limits.max))
    last_place = np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant
    return np.asarray(np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)).astype(dtype.numpy)


def packed(elements: np.ndarray) -> np.ndarray:
    """4-bit floats as the bytes that hold them."""
    codes = elements.view(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpacked(pairs: np.ndarray) -> np.ndarray:
    codes = np.stack([pairs & 15, pairs >> 4], -1)
    return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(DType.F4E2M1.numpy)


def in_range_of(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Reals in f64 that overflow and underflow as `dtype` does, and otherwise keep all their digits."""
    narrow = values.astype(dtype.numpy)
    is_outside = np.isinf(narrow) | (np.abs(narrow) < np.finfo(narrow.dtype).tiny)
    return np.where(is_outside, narrow, values) if is_outside.any() else values


erf, erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))


def rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def leaky_relu(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, x * slope)


def sign(x: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), 0.0, np.sign(x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


def gelu(x: np.ndarray) -> np.ndarray:
    return x * normal_cdf(x)


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x)))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0.0)


def clamp(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(x, low), high)


def mul_or_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == 0, 0.0, a * b)


def times_exp(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * np.exp(b)


def random_key(seed: np.ndarray, number: np.ndarray) -> np.ndarray:
    """Output `number` of SplitMix64."""
    z = seed.astype(np.uint64) + (number.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return (z ^ z >> 31).astype(np.int64)


def uniform(key: np.ndarray, position: np.ndarray) -> np.ndarray:
    """24 random bits as a real in [0, 1), hashed in u32 because a GPU's 64-bit products are slow."""
    h = position.astype(np.uint32) * 0x9E3779B1 + key.astype(np.uint32)
    h = (h ^ h >> 16) * 0x21F0AAAD
    h = h ^ ((key >> 32).astype(np.uint32) + (position >> 32).astype(np.uint32) * 0x85EBCA6B)
    h = (h ^ h >> 15) * 0x735A2D97
    h = (h ^ h >> 15) * 0x846CA68B
    return (h >> 8) * 2.0**-24
