"""The order in which `argtop` takes values, as integers that a plain maximum can compare."""

import numpy as np

from normgen.ir.error_rules import Approximation

MOST_PLACES = 64  # of one `argtop`

_SIGN = np.int64(-(2**63))


def rank(values: np.ndarray) -> np.ndarray:
    """Integers in the order of the reals. Both zeros are equal, and NaN is above all."""
    bits = np.asarray(values + 0.0, np.float64).view(np.int64)
    return np.where(np.isnan(values), ~_SIGN, np.where(bits < 0, ~bits ^ _SIGN, bits))


def of_rank(ranks: np.ndarray) -> np.ndarray:
    """The least integer stands for no value, and gives -inf."""
    bits = np.where(ranks < 0, ~(ranks ^ _SIGN), ranks)
    return np.where(ranks == _SIGN, -np.inf, np.asarray(bits).view(np.float64))


def best_first(values: np.ndarray) -> np.ndarray:
    """The positions along the last dimension, by falling value, and the earlier first among ties."""
    keys = rank(values) if values.dtype.kind == "f" else values.astype(np.int64)
    return np.argsort(~keys, axis=-1, kind="stable")


def in_doubt(operand: Approximation) -> np.ndarray:
    """For each place of `best_first`, whether the errors could bring another position there."""
    value, error = np.broadcast_arrays(*operand)
    order = best_first(value)
    value, error = (np.take_along_axis(array, order, -1).astype(np.float64) for array in (value, error))
    value = np.where(np.isnan(value), np.inf, value)
    low, high = value - error, value + error

    def overtaken(low: np.ndarray, high: np.ndarray, inexact: np.ndarray) -> np.ndarray:
        """By a later one. Between two that have no error, a tie is settled."""
        reach = [
            np.maximum.accumulate(np.where(counts, high, -np.inf)[..., :0:-1], -1)[..., ::-1]
            for counts in (True, inexact)
        ]
        rival = np.where(inexact[..., :-1], *reach)
        meets = ~(rival < low[..., :-1]) & (rival != -np.inf)
        return np.concatenate([meets, np.zeros_like(inexact[..., :1])], -1)

    from_earlier = overtaken(-high[..., ::-1], -low[..., ::-1], error[..., ::-1] > 0)[..., ::-1]
    return overtaken(low, high, error > 0) | from_earlier
