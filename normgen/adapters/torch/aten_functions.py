"""The language's elementwise functions and casts as PyTorch's operators, of those that ONNX has."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from normgen.adapters.torch.tensors import TORCH_DTYPE
from normgen.ir.dtypes import FLOATS, DType, Kind

_SAME_NAME = """add sub mul neg div pow lt le gt ge eq ne where maximum minimum detach rsqrt sqrt exp
exp2 log log2 tanh erf abs round floor ceil sin cos tan atan""".split()  # noqa: SIM905
_LOW_HALF = 2**32 - 1
_TAIL, _TAIL_TERMS = 1.5, 48  # from where `erfc` is a continued fraction, and its depth


def rounded(value: Tensor, dtype: DType) -> Tensor:
    """The values that `dtype` would store, in any dtype that holds them."""
    if dtype.kind is Kind.BOOL:
        return value != 0
    if dtype.kind is Kind.INT:
        return _to_integer(value, torch.iinfo(TORCH_DTYPE[dtype]))
    if dtype in FLOATS:
        return value.to(TORCH_DTYPE[dtype])
    value = value if value.is_floating_point() else value.float()
    if dtype is DType.F8E8M0:
        size = value.abs().clamp(2.0**-127, 2.0**127)
        nearest = torch.exp2(size.double().log2().round()).to(value.dtype)
        return torch.where(nearest < size, nearest * 2, nearest)
    if dtype is DType.F4E2M1:
        size = torch.where(value.isnan(), 6.0, value).clamp(-6, 6)
        step = torch.where(size.abs() < 2, 0.5, torch.where(size.abs() < 4, 1.0, 2.0))
        return (size / step).round() * step
    largest = torch.finfo(TORCH_DTYPE[dtype]).max
    return value.clamp(-largest, largest).to(TORCH_DTYPE[dtype]).to(value.dtype)


def _to_integer(value: Tensor, limits: torch.iinfo) -> Tensor:
    if value.is_floating_point():
        is_large, is_small = value >= 2.0**63, value <= -(2.0**63)
        whole = torch.where(is_large | is_small | value.isnan(), 0.0, value).round().long()
        value = torch.where(is_large, limits.max, torch.where(is_small, limits.min, whole))
    return value.long() if limits.bits == 64 else value.long().clamp(limits.min, limits.max)


# ONNX lacks these, and the exporter's own forms, such as `log(1 + x)`, lose a small result.


def _log1p(x: Tensor) -> Tensor:
    whole = 1 + x
    is_usual = (whole > 0) & whole.isfinite()
    lost = torch.where(is_usual, x - (whole - 1), 0.0)
    return whole.log() + lost / torch.where(is_usual, whole, 1.0)


def _expm1(x: Tensor) -> Tensor:
    half = torch.tanh(torch.where(x.abs() < 1, x, 0.0) / 2)
    return torch.where(x.abs() < 1, 2 * half / (1 - half), x.exp() - 1)


def _erfc(x: Tensor) -> Tensor:
    far = fraction = torch.where(x > _TAIL, x, _TAIL)
    for term in range(_TAIL_TERMS, 0, -1):
        fraction = far + term / 2 / fraction
    return torch.where(x > _TAIL, torch.exp(-far * far) / (fraction * math.sqrt(math.pi)), 1 - x.erf())


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's own form gives 0 for NaN, and loses the sign of a zero."""
    is_alike = x.abs() == y.abs()  # also two zeros, and two infinities
    angle = torch.where(is_alike, (y != 0).to(y.dtype), y.abs() / torch.where(is_alike, 1.0, x.abs())).atan()
    angle = torch.where((x < 0) | (1 / x < 0), math.pi - angle, angle)
    return torch.where((y < 0) | (1 / y < 0), -angle, angle)


def _sigmoid(x: Tensor) -> Tensor:
    small = torch.where(x < 0, x, -x).exp()
    return torch.where(x < 0, small, 1.0) / (1 + small)


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x < 0, 0.0, x) + _log1p(torch.where(x < 0, x, -x).exp())


def _clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """ONNX's `Clip` takes no tensors as bounds, and loses a NaN among them."""
    raised = torch.where((x < low) | (low != low), low, x)
    return torch.where((raised > high) | (high != high), high, raised)


def _unless_by_zero(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))


def _shift_left(value: Tensor, by: Tensor) -> Tensor:
    return torch.where((by >= 0) & (by < 64), torch.bitwise_left_shift(value, by & 63), 0)


def _shift_right(value: Tensor, by: Tensor) -> Tensor:
    return torch.bitwise_right_shift(value, torch.where((by >= 0) & (by < 64), by, 63))


def _mixed(bits: Tensor, by: int, factor: int) -> Tensor:
    """A step of the hashes in `ir/numerics.py`, whose integers have no sign."""
    high = torch.bitwise_right_shift(bits, bits.new_full((), by)) & (2 ** (64 - by) - 1)
    return (bits ^ high) * _signed(factor)


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits


def _random_key(seed: Tensor, number: Tensor) -> Tensor:
    z = seed + (number + 1) * _signed(0x9E3779B97F4A7C15)
    return _mixed(_mixed(_mixed(z, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB), 31, 1)


def _uniform(key: Tensor, position: Tensor) -> Tensor:
    half = key.new_full((), 32)
    h = _mixed((position * 0x9E3779B1 + key) & _LOW_HALF, 16, 0x21F0AAAD)
    h = h ^ (torch.bitwise_right_shift(key, half) + torch.bitwise_right_shift(position, half) * 0x85EBCA6B)
    h = _mixed(_mixed(h & _LOW_HALF, 15, 0x735A2D97) & _LOW_HALF, 15, 0x846CA68B) & _LOW_HALF
    return torch.bitwise_right_shift(h, key.new_full((), 8)).float() * 2.0**-24


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{f"bit_{name}": getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "sign": lambda x: torch.where(x != x, 0, x.sign()),
    "relu": lambda x: torch.where(x <= 0, 0, x),
    "clamp": _clamp,
    "log1p": _log1p,
    "expm1": _expm1,
    "erfc": _erfc,
    "atan2": _atan2,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "scale": torch.mul,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "softplus": _softplus,
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "mul_or_zero": lambda a, b: a * torch.where((a == 0) & ~b.isfinite(), 0.0, b),
    "floor_div": _unless_by_zero(torch.floor_divide),
    "remainder": _unless_by_zero(torch.remainder),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "random_key": _random_key,
    "uniform": _uniform,
}
