"""Conversions between dtypes as PyTorch makes them, and the rules that only convert."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from normgen.torch.translation import private
from normgen.torch.translation.assumptions import INTEGERS, REALS
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim
from normgen.torch.translation.terms import Promotion, Term, Value, apply, cast, term, where


def truncated(v: Term) -> Term:
    return where(v < 0, apply("ceil", v), apply("floor", v))


def wrapped(v: Term, dtype: torch.dtype) -> Term:
    """The language computes integers in i64, and its casts saturate. PyTorch keeps the low bits."""
    if dtype is torch.bool:
        return apply("!=", v, 0)
    if dtype is torch.int64:
        return v
    low, mask = torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits - 1
    if v.head == "number":
        return term((v.detail - low & mask) + low)
    return apply("&", v + -low, mask) - -low if low else apply("&", v, mask)


def wrapped_result(call: OperatorCall, total: Term, dims: Sequence[Dim]) -> Value:
    """A sum or a product as the call's result, in whose dtype integers wrap."""
    return call.result(total if call.dtype.is_floating_point else wrapped(total, call.dtype), dims)


def as_integer(value: Value, dtype: torch.dtype) -> Term:
    """An integer or a condition, in that dtype."""
    fits = value.dtype is dtype or torch.promote_types(value.dtype, dtype) is dtype
    return value.term if fits else wrapped(value.term, dtype)


def truth(value: Value) -> Term:
    return value.term if value.dtype is torch.bool else apply("!=", value.term, 0)


def converted(call: OperatorCall, value: Value) -> Term:
    """The value in the dtype of the call's result."""
    dtype, assume, v = call.dtype, call.assume, value.term
    assume.dtype(call.promotion)
    if dtype is torch.bool:
        return truth(value)
    if dtype in INTEGERS:
        if not value.dtype.is_floating_point:
            return as_integer(value, dtype)
        # C++ leaves a value that i32 or i64 cannot hold undefined. Narrower integers come from one of those.
        wide = dtype if dtype.itemsize >= 4 else torch.int64
        whole = cast(truncated(v), wide, frozenset({wide}))
        return whole if wide is dtype else wrapped(whole, dtype)
    if dtype is torch.float32:
        assume.precision()  # the cast rounds only in an op that computes in f64
    elif v.head in ("cast", "input") and v.detail is dtype:
        assume.dtype(v.promotion)
        return v
    if not value.dtype.is_floating_point and dtype.itemsize >= 4:
        v = v * 1.0
    elif dtype not in REALS:
        return _in_a_byte(call, v)
    return cast(v, dtype, call.promotion)


def _in_a_byte(call: OperatorCall, v: Term) -> Term:
    """The language saturates. PyTorch may give NaN or an infinity, by the format and by its release."""
    dtype = call.dtype
    if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise Untranslatable(f"the language rounds to {dtype} in another way")
    rounded = cast(v, dtype, call.promotion)
    if _saturates(dtype) or _is_within(v, torch.finfo(dtype).max):
        return rounded
    if dtype is torch.float8_e5m2:
        raise Untranslatable(f"the language has no infinities in {dtype}; clamp the value to its range first")
    return cast(where(apply("abs", v) > 464, math.nan, v), dtype, call.promotion)


@cache
def _saturates(dtype: torch.dtype) -> bool:
    return math.isfinite(torch.scalar_tensor(1e9, dtype=torch.float32, device="cpu").to(dtype).item())


def _is_within(v: Term, limit: float) -> bool:
    """Whether it is the result of `clamp`, with such bounds."""
    while v.head in ("cast", "detach"):
        v = v.operands[0]
    if v.head == "where" and v.operands[2].head == "detach":  # this only stops the gradient at the bounds
        inside, clamped = v.operands[1], v.operands[2].operands[0]
        v = clamped if clamped.operands[:1] == (inside,) else v
    return v.head == "clamp" and all(of.head == "number" and abs(of.detail) <= limit for of in v.operands[1:])


def rounded_number(call: OperatorCall, number: float, dtype: torch.dtype, promotion: Promotion) -> Term:
    """A number as a real dtype holds it, for where its last bits show."""
    if math.isnan(number) or all(_rounded(number, each) == number for each in (*REALS, dtype)):
        return term(float(number))
    call.assume.dtype(promotion)
    if dtype is not torch.float32:
        return term(_rounded(number, dtype))
    call.assume.precision()
    return cast(term(float(number)), dtype, promotion)  # which reads as the code does


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def common_dtype(operands: list[Any]) -> torch.dtype:
    """That in which an elementwise operator takes these values and numbers."""
    return private.common_dtype(
        *(
            torch.empty([1] * bool(of.dims), dtype=of.dtype, device="meta") if isinstance(of, Value) else of
            for of in operands
            if not isinstance(of, str | None)
        )
    )


def filling(call: OperatorCall, filler: Any) -> Term:
    """A number, a size or a tensor with no dimensions, in the dtype of the call's result."""
    if isinstance(filler, int | float) and call.dtype.is_floating_point:
        return rounded_number(call, filler, call.dtype, call.promotion)
    if isinstance(filler, int | float):
        return term(torch.scalar_tensor(filler, dtype=call.dtype, device="cpu").item())
    if not isinstance(filler, Value):
        filler = Value(
            call.term(filler), (), torch.int64 if isinstance(filler, torch.SymInt) else torch.float64
        )
    return converted(call, filler)


@rule("to", "_to_copy", "type_as")
def _cast(call: OperatorCall) -> Value:
    if call.promotion == call.first.promotion and call.recording.rounds:
        return call.first
    return Value(converted(call, call.first), call.first.dims, call.dtype)


@rule("copy", broadcasts=True)
def _copy(call: OperatorCall) -> Value:
    return Value(converted(call, call["src"]), call.sizes.fit(call["src"].dims, call.first.dims), call.dtype)
