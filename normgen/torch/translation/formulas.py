"""Elementwise operators as formulas of terms. Where a gradient has a kink, it is PyTorch's."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from normgen.torch.private import tree_leaves, without_dispatch_modes
from normgen.torch.translation.casts import (
    truncated,
)
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.terms import Term, all_of, apply, cast, term, times, where

_SAME_NAME = "rsqrt sqrt exp exp2 expm1 log log2 log1p sin cos tan tanh atan erf erfc floor ceil sigmoid silu"
_LARGEST_INTEGER_POWER = 8


def _power(base: Term, exponent: Term) -> Term:
    if exponent.equals(2):
        return base * base
    if exponent.equals(0.5) or exponent.equals(-0.5):
        return apply("sqrt" if exponent.equals(0.5) else "rsqrt", base)
    return base**exponent


def _integer_power(base: Term, exponent: Term) -> Term:
    if exponent.head != "number" or not 0 <= exponent.detail <= _LARGEST_INTEGER_POWER:
        raise Untranslatable(
            f"the language raises an integer only to a constant from 0 to {_LARGEST_INTEGER_POWER}"
        )
    return reduce(times, [base] * exponent.detail) if exponent.detail else term(1)


def _slope_at_bound(as_tensor: bool) -> float:
    """Of `clamp`, for a value that equals a bound. Releases of PyTorch differ."""
    with without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        node: Any = x.clamp(min=x.detach() if as_tensor else 1.0).grad_fn
        return tree_leaves(node(x.detach()))[0].item()


_STOPS_AT_NUMBER, _SHARES_WITH_TENSOR = _slope_at_bound(False) == 0, _slope_at_bound(True) == 0.5


def between(v: Term, low: Term | None, high: Term | None) -> Term:
    v = v if low is None else apply("maximum", v, low)
    return v if high is None else apply("minimum", v, high)


def real_clamp(v: Term, low: Term | None, high: Term | None, has_tensors: bool) -> Term:
    if has_tensors and _SHARES_WITH_TENSOR:
        if low is None or high is None:
            return between(v, low, high)
        pinched = where(v < low, low, where(v > high, high, v))
        return where(apply("==", low, high), pinched, between(v, low, high))
    if has_tensors and high is None:  # under `clamp`, a bound that is infinite would get no gradient
        return where(v >= low, v, between(v, low, None))
    clamped = apply("clamp", v, -math.inf if low is None else low, math.inf if high is None else high)
    if has_tensors or not _STOPS_AT_NUMBER:
        return clamped
    tests = [*([] if low is None else [v > low]), *([] if high is None else [v < high])]
    return where(all_of(tests), v, apply("detach", clamped))


def _relu(v: Term) -> Term:
    """It commutes with a rounding, which then costs nothing if the result is stored."""
    if v.head == "cast":
        return cast(apply("relu", *v.operands), v.detail, v.promotion)
    return apply("relu", v)


def _elu(v: Term, alpha: Any, scale: Any = 1, input_scale: Any = 1) -> Term:
    # The branch that is not taken must not overflow, or its gradient would be NaN.
    below = apply("expm1", times(where(v <= 0, v, 0), input_scale))
    return times(where(v <= 0, times(below, alpha), v), scale)


def _hardsigmoid(v: Term) -> Term:
    return where(v <= -3, 0, where(v >= 3, 1, (v + 3) / 6))


def _lerp(start: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that a weight of 1 gives `end` however large `start` is."""
    distance = end - start
    near, far = start + weight * distance, end - distance * (1 - weight)
    if weight.head == "number":
        return near if abs(weight.detail) < 0.5 else far
    return where(apply("abs", weight) < 0.5, near, far)


def _divide(v: Term, other: Term, rounding: str | None = None) -> Term:
    if rounding is None:
        return v / other
    if other.head != "number" or not (
        other.detail > 0 and (other.detail % 1 == 0 or _is_power_of_two(other))
    ):
        raise Untranslatable("the language rounds a quotient of reals exactly only for a whole divisor")
    if rounding == "trunc":
        return truncated(v / other)
    floor = apply("floor", v / other)  # it is too large if the quotient was rounded up to it
    return where(apply("abs", v) < math.inf, floor - (floor * other > v), math.nan)


def _is_power_of_two(v: Term) -> bool:
    return v.head == "number" and math.frexp(v.detail)[0] == 0.5


def _remainder(v: Term, other: Term) -> Term:
    if not _is_power_of_two(other):
        raise Untranslatable("the language has an exact remainder of reals only for a power of two")
    return v - apply("floor", v / other) * other


def _copysign(v: Term, other: Term) -> Term:
    is_negative = apply("or", other < 0, 1 / other < 0)
    return apply("abs", v) * where(is_negative, -1, 1)


def _whole_quotient(v: Term, other: Term, rounding: str) -> Term:
    floor = apply("//", v, other)
    return floor if rounding == "floor" else where(floor < 0, floor + apply("!=", floor * other, v), floor)


def _hyperbolic(v: Term, sign: int) -> Term:
    """`sinh` for a sign of -1, and `cosh` for 1. Neither overflows before its result does."""
    half = apply("exp", apply("abs", v) / 2)
    large = half / 2 * half * (apply("sign", v) if sign < 0 else 1)
    is_small = apply("abs", v) < 20
    small = where(is_small, v, 0)
    function = "expm1" if sign < 0 else "exp"
    return where(is_small, (apply(function, small) + sign * apply(function, -small)) / 2, large)


def _asinh(v: Term) -> Term:
    side = where(v < 0, -1, 1)  # `abs` and `sign` would have no slope at 0
    is_small = v * side < 1e8
    small, large = where(is_small, v * side, 0), where(is_small, 1, v * side)
    near = apply("log1p", small + small * small / (1 + apply("sqrt", 1 + small * small)))
    return side * where(is_small, near, apply("log", large) + math.log(2))


def _other_leg(v: Term) -> Term:
    """Of a right triangle whose hypotenuse is 1."""
    return apply("sqrt", (1 - v) * (1 + v))


def _xlogy(v: Term, other: Term) -> Term:
    """Where the result is 0 by definition, PyTorch still has a slope if the logarithm is finite."""
    is_regular = apply("and", other > 0, other < math.inf)
    is_zero = all_of([apply("==", v, 0), apply("==", other, other), apply("not", is_regular)])
    return v * apply("log", where(is_zero, 1, other))


def _logit(v: Term, eps: Term | None) -> Term:
    v = v if eps is None else where(v < eps, eps, where(v > 1 - eps, 1 - eps, v))
    return apply("log", v / (1 - v))


def _logaddexp(v: Term, other: Term) -> Term:
    larger = apply("maximum", v, other)
    is_tied = apply("and", apply("==", v, other), apply("==", apply("abs", v), math.inf))
    return larger + where(is_tied, 0, apply("softplus", -apply("abs", v - other)))


def _round(v: Term, decimals: Term | None = None) -> Term:
    if decimals is not None and not decimals.equals(0):
        raise Untranslatable("the translator has no rule for `decimals`")
    return apply("round", v)


Formula = Callable[..., Term]  # takes the operator's arguments in order
Formulas = dict[str, Formula]
_ON_BOTH: Formulas = {
    **{name: partial(apply, name) for name in ("abs", "sign", "maximum", "minimum")},
    "add": lambda v, other, alpha: v + times(other, alpha),
    "sub": lambda v, other, alpha: v - times(other, alpha),
    "rsub": lambda v, other, alpha: other - times(v, alpha),
    "mul": times,
    "neg": lambda v: -v,
    "addcmul": lambda v, first, second, value: v + times(first, value) * second,
    "where": where,
    "relu": _relu,
}
ON_REALS: Formulas = _ON_BOTH | {
    **{name: partial(apply, name) for name in (*_SAME_NAME.split(), "leaky_relu", "atan2")},
    "div": _divide,
    "floor_divide": partial(_divide, rounding="floor"),
    "remainder": _remainder,
    "copysign": _copysign,
    "round": _round,
    "trunc": truncated,
    "frac": lambda v: v - truncated(v),
    "reciprocal": lambda v: 1 / v,
    "pow": _power,
    "log10": lambda v: apply("log", v) / math.log(10),
    "addcdiv": lambda v, first, second, value: v + times(first, value) / second,
    "lerp": _lerp,
    "hardtanh": lambda v, low, high: where(v <= low, low, where(v >= high, high, v)),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v: v * _hardsigmoid(v),
    "threshold": lambda v, threshold, value: where(v <= threshold, value, v),
    "elu": _elu,
    "celu": lambda v, alpha: _elu(v, alpha, 1, 1 / alpha),
    "gelu": lambda v, approximate: apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], v),
    "mish": lambda v: v * apply("tanh", apply("softplus", v)),
    "log_sigmoid": lambda v: -apply("softplus", -v),
    "softshrink": lambda v, width: where(apply("abs", v) <= width, 0, v - apply("sign", v) * width),
    "hardshrink": lambda v, width: where(apply("abs", v) <= width, 0, v),
    "sinh": partial(_hyperbolic, sign=-1),
    "cosh": partial(_hyperbolic, sign=1),
    "asinh": _asinh,
    "atanh": lambda v: (apply("log1p", v) - apply("log1p", -v)) / 2,
    "asin": lambda v: apply("atan2", v, _other_leg(v)),
    "acos": lambda v: apply("atan2", _other_leg(v), v),
    "rad2deg": lambda v: v * (180 / math.pi),
    "deg2rad": lambda v: v * (math.pi / 180),
    "xlogy": _xlogy,
    "logit": _logit,
    "logaddexp": _logaddexp,
}
ON_INTEGERS: Formulas = _ON_BOTH | {
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), lambda v: v),
    "pow": _integer_power,
    "floor_divide": partial(apply, "//"),
    "div": _whole_quotient,
    "fmod": lambda v, other: v - _whole_quotient(v, other, "trunc") * other,
    "remainder": partial(apply, "%"),
    **dict.fromkeys(("__lshift__", "__ilshift__"), partial(apply, "<<")),
    **dict.fromkeys(("__rshift__", "__irshift__"), partial(apply, ">>")),
    "bitwise_and": partial(apply, "&"),
    "bitwise_or": partial(apply, "|"),
    "bitwise_xor": partial(apply, "^"),
    "bitwise_not": partial(apply, "~"),
}
