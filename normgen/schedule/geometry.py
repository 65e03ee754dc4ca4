"""The sizes and strides of one call."""

from dataclasses import dataclass

VECTOR_BYTES = 16
MAX_VECTOR_WIDTH = 8  # of a vector; more elements of one byte would crowd the registers once they are widened


@dataclass(frozen=True, eq=False)
class Geometry:
    # Axis -> its sizes: one for a named axis, zero or more for a group.
    extents: dict[str, tuple[int, ...]]
    # Tensor -> axis -> strides in elements, one per size. They may be zero or negative.
    strides: dict[str, dict[str, tuple[int, ...]]]
    # Tensor -> the largest power of two, up to VECTOR_BYTES, that divides its address.
    alignment: dict[str, int]
