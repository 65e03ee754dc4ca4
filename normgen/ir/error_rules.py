"""How far an elementwise function's result can be off, given how far its operands can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

NO_ERROR = np.zeros(())


class Approximation(NamedTuple):
    """A correct kernel holds a number within `error` of `value`. The two broadcast against each other."""

    value: np.ndarray
    error: np.ndarray = NO_ERROR


Form = Callable[..., np.ndarray]
# (the function, its result, its operands) -> the error that the operands' errors cause.
Spread = Callable[[Form, np.ndarray, Sequence[Approximation]], np.ndarray]


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`abs(a - b)`, which is 0 between equal infinities or two NaNs and infinite from a NaN to a number."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    gap = np.abs(a - b)
    if np.isfinite(gap).all():
        return gap
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.where(np.isnan(gap), np.inf, gap))


def at_corners(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    """For a function that is monotonic in each operand across that operand's error."""
    ends = [(value - error, value + error) if error.any() else (value,) for value, error in operands]
    spread = NO_ERROR
    for corner in product(*ends):
        spread = np.maximum(spread, distance(form(*corner), result))
    return spread


def of_sum(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    return sum((operand.error for operand in operands), NO_ERROR)


def of_product(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    a, b = operands
    return _scaled(a.error, np.abs(b.value) + b.error) + _scaled(b.error, np.abs(a.value))


def _scaled(error: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    return np.where((error == 0) | (magnitude == 0), 0.0, error * magnitude) if error.any() else NO_ERROR


def of_quotient(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    a, b = operands
    spread = (a.error + _scaled(b.error, np.abs(result))) / (np.abs(b.value) - b.error)
    return np.where(may_be_zero(b), np.inf, np.where(b.value == 0, 0.0, spread))


def of_power(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    base, exponent = operands
    at_zero = np.where(may_be_zero(base), distance(form(0.0, exponent.value), result), 0.0)
    return np.maximum(at_corners(form, result, operands), at_zero)


def of_root(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    """A sum of squares may be 0 within its error, but it is never negative."""
    return at_corners(lambda x: form(np.where(operands[0].value >= 0, np.maximum(x, 0), x)), result, operands)


def of_wave(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    """For a sine or a cosine, whose slope the value gives."""
    error = operands[0].error
    return np.minimum(error * np.sqrt(np.abs(1 - result * result)) + error * error / 2, 2.0)


def of_tangent(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    """It may be anything where a pole lies within the error."""
    ((angle, error),) = operands
    may_cross = (error > 0) & (np.abs(np.cos(angle)) <= error)
    return np.where(may_cross, np.inf, at_corners(form, result, operands))


def of_angle(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    """For `atan2`, which jumps where the first operand passes 0 and the second is not positive."""
    y, x = operands
    may_jump = (may_be_zero(y) & (x.value <= x.error)) | (may_be_zero(x) & (y.value == 0))
    return np.where(may_jump, 2 * np.pi, at_corners(form, result, operands))


def of_comparison(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    a, b = operands
    return may_be_zero(Approximation(a.value - b.value, a.error + b.error)).astype(np.float64)


def of_choice(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    condition, a, b = operands
    taken = np.where(condition.value, a.error, b.error)
    if not condition.error.any():
        return taken
    other = distance(a.value, b.value) + np.where(condition.value, b.error, a.error)
    return np.where(condition.error > 0, np.maximum(taken, other), taken)


def of_logic(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    cases = [(value, value ^ (error > 0)) for value, error in operands]
    return np.max([form(*case) != result for case in product(*cases)], axis=0).astype(np.float64)


def of_hash(form: Form, result: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
    return np.where(of_sum(form, result, operands) > 0, np.inf, 0.0)


def may_be_zero(estimate: Approximation) -> np.ndarray:
    """Where the error leaves it open whether the value is zero."""
    return np.asarray((estimate.error > 0) & (np.abs(estimate.value) <= estimate.error))


@dataclass(frozen=True)
class ErrorRule:
    spread: Spread
    roundings: int = 0  # the function's own error, in unit roundoffs of `magnitude`
    magnitude: Form = lambda result, *operands: np.abs(result)
    correctly_rounded: bool = False  # so a result that fits the type is exact
    pinned: bool = False  # also never fused or rewritten


SELECTS = ErrorRule(at_corners)
ADDS = ErrorRule(of_sum, 2, correctly_rounded=True)
MULTIPLIES = ErrorRule(of_product, 2, correctly_rounded=True)
COMPARES = ErrorRule(of_comparison)
SMOOTH = ErrorRule(at_corners, 8)
# `1 + erf` and `1 + tanh` cancel for negative operands, so the error is relative to the operand.
GATES = ErrorRule(at_corners, 8, lambda result, x: np.abs(x))
# A gate below the smallest normal f32 is lost before the operand scales it back into range.
SILU = ErrorRule(at_corners, 8, lambda result, x: np.abs(result) + np.abs(x) * 2.0**-105)
