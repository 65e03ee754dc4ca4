"""What is known of an array besides its address and its contents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from normgen.ir.dtypes import DType
from normgen.schedule.geometry import VECTOR_BYTES


def byte_span(shape: Sequence[int], byte_strides: Sequence[int], item_bytes: int) -> tuple[int, int]:
    """An array's first byte and the one after its last, from its address. It must not be empty."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + item_bytes


def alignment_of(address: int) -> int:
    """The largest power of two, up to VECTOR_BYTES, that divides it."""
    return min(address & -address or VECTOR_BYTES, VECTOR_BYTES)


@dataclass(frozen=True)
class View:
    """The dtype, shape, strides and alignment of an array, with no memory of its own."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items; one of a packed dtype holds two elements
    alignment: int = VECTOR_BYTES

    @staticmethod
    def dense(dtype: DType, shape: Sequence[int], like: Sequence[int] | None = None) -> "View":
        """A view with no gaps: row-major, or in the memory order of the strides `like`."""
        order = list(range(len(shape)))
        if like is not None and 0 not in shape:
            # Broadcast dimensions and those of size one say nothing about order, so they stay in place.
            places = [dim for dim in order if shape[dim] > 1 and like[dim] != 0]
            for place, dim in zip(places, sorted(places, key=lambda dim: -abs(like[dim])), strict=True):
                order[place] = dim
        strides, step = [0] * len(shape), 1
        for dim in reversed(order):
            strides[dim] = step
            step *= max(shape[dim], 1)
        return View(dtype, tuple(shape), tuple(strides))

    @staticmethod
    def channels_last(dtype: DType, shape: Sequence[int]) -> "View":
        """A view with no gaps whose second dimension is the innermost."""
        return View.dense(dtype, shape, [1 if at == 1 else len(shape) + 1 - at for at in range(len(shape))])

    @staticmethod
    def holding(dtype: DType, shape: Sequence[int], like: Sequence[int] | None = None) -> "View":
        """As `dense`, for a shape of elements. Packed ones are neighbours along the last dimension."""
        if not dtype.is_packed:
            return View.dense(dtype, shape, like)
        like = None if like is None else [*(2 * stride for stride in like[:-1]), 1]
        return View.dense(dtype, [*shape[:-1], shape[-1] // 2], like)

    @property
    def in_elements(self) -> "View":
        """Its sizes and strides, counted so. The last stride holds only from one byte to the next."""
        if not (self.dtype.is_packed and self.shape):
            return self
        last = 1 if self.shape[-1] < 2 or self.strides[-1] == 1 else 2 * self.strides[-1]
        strides = (*(2 * stride for stride in self.strides[:-1]), last)
        return replace(self, shape=(*self.shape[:-1], 2 * self.shape[-1]), strides=strides)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def bytes(self) -> int:
        """Of the elements alone."""
        return prod(self.shape) * self.dtype.size

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.size for stride in self.strides)

    @property
    def span(self) -> tuple[int, int]:
        return byte_span(self.shape, self.byte_strides, self.dtype.size)

    def compact(self) -> "View":
        """A fresh array of this shape, dtype and memory order."""
        return View.dense(self.dtype, self.shape, self.strides)

    def is_like(self, other: "View") -> bool:
        """Equal, but for strides that lead nowhere."""
        return self.lies_like(other) and (self.dtype, self.alignment) == (other.dtype, other.alignment)

    def lies_like(self, other: "View") -> bool:
        """Whether, from one address, the two would put every element in the same place."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return (
            self.shape == other.shape
            and self.dtype.size == other.dtype.size
            and all(size <= 1 or mine == theirs for size, mine, theirs in steps)
        )
