"""NumPy's reductions along some axes, as exactly as a reference needs them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from normgen.ir.dtypes import DType
from normgen.ir.numerics import round_to


def least_of(values: np.ndarray) -> float:
    """The maximum of none of them."""
    return np.iinfo(np.int64).min if values.dtype.kind == "i" else -np.inf


def greatest_of(values: np.ndarray) -> float:
    return np.iinfo(np.int64).max if values.dtype.kind == "i" else np.inf


@dataclass(frozen=True)
class Along:
    """Arrays have a dimension for each axis of the program, and results keep theirs."""

    dimensions: tuple[int, ...]
    shape: tuple[int, ...]  # of size one in the other dimensions
    real: DType

    @property
    def count(self) -> int:
        return prod(self.shape)

    def total(self, terms: np.ndarray) -> np.ndarray:
        if terms.dtype.kind == "i":
            return self._spread(terms).sum(self.dimensions, keepdims=True)
        # A reference for f64 kernels has to add more exactly than they do.
        wide = np.longdouble if self.real is DType.F64 else np.float64
        return np.asarray(self._spread(terms).sum(self.dimensions, wide, keepdims=True), np.float64)

    def product(self, factors: np.ndarray) -> np.ndarray:
        factors = self._spread(factors)
        wide = factors.dtype if factors.dtype.kind == "i" else np.longdouble
        return factors.prod(self.dimensions, wide, keepdims=True).astype(factors.dtype)

    def average(self, terms: np.ndarray) -> np.ndarray:
        """0 of nothing."""
        return self.total(terms) / max(self.count, 1)

    def greatest(self, values: np.ndarray) -> np.ndarray:
        return self._spread(values).max(self.dimensions, keepdims=True, initial=least_of(values))

    def least(self, values: np.ndarray) -> np.ndarray:
        return self._spread(values).min(self.dimensions, keepdims=True, initial=greatest_of(values))

    def length(self, values: np.ndarray) -> np.ndarray:
        top = self.greatest(np.abs(values))
        unit = np.where(np.isfinite(top), np.ldexp(0.5, np.frexp(top)[1]), 1.0)
        return unit * np.sqrt(self.total(np.square(values / unit)))

    def mean(self, values: np.ndarray) -> np.ndarray:
        rough = self.total(values) / self.count
        return rough + self._rest(values, rough)

    def pivot(self, values: np.ndarray) -> np.ndarray:
        """The mean as a kernel can hold it."""
        rough = self.total(values) / self.count
        rounded = round_to(rough, self.real).astype(np.float64)
        return np.where(np.isfinite(rounded), rounded, rough)

    def offset(self, values: np.ndarray) -> np.ndarray:
        return self._rest(values, self.pivot(values))

    def variance(self, values: np.ndarray) -> np.ndarray:
        pivot = self.pivot(values)
        return self.total(np.square(values - pivot - self._rest(values, pivot))) / self.count

    def _rest(self, values: np.ndarray, pivot: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(pivot), self.total(values - pivot) / self.count, 0.0)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        values = values if values.dtype.kind == "i" else np.asarray(values, np.float64)
        return np.broadcast_to(values, np.broadcast_shapes(values.shape, self.shape))
