"""Host arrays to test with, and ways to lay them out in memory.

A layout function returns equal values with other strides. The gaps that it leaves hold poison.
"""

from collections.abc import Sequence

import numpy as np

from normgen.ir.dtypes import DType
from tests.emulator.memory import POISON

_random = np.random.default_rng(0)


def reseed(seed: int) -> None:
    _random.bit_generator.state = np.random.PCG64(seed).state


def array(values, dtype: str = "f32") -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(DType(dtype).numpy)


def normal(shape: int | Sequence[int], dtype: str = "f32", mean: float = 0.25) -> np.ndarray:
    return array(_random.normal(mean, 1, shape), dtype)


def positive(shape: int | Sequence[int], dtype: str = "f32") -> np.ndarray:
    return array(_random.uniform(0.5, 2, shape), dtype)


def indices(shape: int | Sequence[int], stop: int, dtype: str = "i64", start: int = 0) -> np.ndarray:
    return array(_random.integers(start, stop, shape), dtype)


def any_bits(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Every bit pattern of the dtype is as likely, NaNs with payloads included."""
    if dtype == "bool":
        return indices(shape, 2, dtype)
    raw = _random.integers(0, 256, (*shape, DType(dtype).size), np.uint8)
    return raw.view(DType(dtype).numpy).reshape(shape)


def poisoned(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.full((*shape, dtype.itemsize), POISON, np.uint8).view(dtype).reshape(shape)


def _filled(view: np.ndarray, values: np.ndarray) -> np.ndarray:
    view[...] = values
    return view


def unchanged(a: np.ndarray) -> np.ndarray:
    return a


def dense(a: np.ndarray) -> np.ndarray:
    return a.copy(order="C")


def shifted(a: np.ndarray) -> np.ndarray:
    """Starts one element into its buffer."""
    return _filled(poisoned([a.size + 1], a.dtype)[1:].reshape(a.shape), a)


def padded(a: np.ndarray, before: int = 16, after: int = 16) -> np.ndarray:
    """Taken from the middle of longer rows."""
    if a.ndim == 0:
        return a
    wider = poisoned([*a.shape[:-1], before + a.shape[-1] + after], a.dtype)
    return _filled(wider[..., before : before + a.shape[-1]], a)


def ragged(a: np.ndarray) -> np.ndarray:
    """Each row has another alignment."""
    return padded(a, 0, 1 + a.shape[-1] % 2) if a.ndim else a


def every_second(a: np.ndarray) -> np.ndarray:
    return _filled(poisoned([*a.shape, 2], a.dtype)[..., 0], a)


def permuted(a: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """`order` lists the axes as they lie in memory, outermost first."""
    return dense(a.transpose(order)).transpose(np.argsort(order))


def transposed(a: np.ndarray) -> np.ndarray:
    return permuted(a, range(a.ndim)[::-1])


def channels_last(a: np.ndarray) -> np.ndarray:
    return permuted(a, [0, *range(2, a.ndim), 1]) if a.ndim > 2 else a


def flipped(a: np.ndarray) -> np.ndarray:
    """Every stride is negative."""
    return np.flip(dense(np.flip(a))) if a.ndim else a


def upside_down(a: np.ndarray) -> np.ndarray:
    """Only the first stride is negative, so vectors still serve."""
    return a[::-1].copy("K")[::-1]


def broadcast(a: np.ndarray, axes: Sequence[int] | None = None) -> np.ndarray:
    """Stride 0 along `axes`, or along all. This one changes the values."""
    first = tuple(slice(1 if axes is None or axis in axes else None) for axis in range(a.ndim))
    return np.broadcast_to(dense(a[first]), a.shape) if a.ndim else a
