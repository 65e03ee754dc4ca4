"""One kernel that copies a temporary into any layout, so every compiled package can carry it."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import gcd, prod
from typing import Protocol

from normgen.codegen.plan import Address, Argument, Kernel, Launch, Number
from normgen.codegen.render import TEMPLATES
from normgen.ir.dtypes import DType

SOURCE, DESTINATION = "source", "destination"
_DIMS, _THREADS, _PIECES = 4, 256, 4  # as the kernel has them


class Strided(Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def byte_strides(self) -> tuple[int, ...]: ...
    @property
    def alignment(self) -> int: ...


@cache
def strided_copy_kernel() -> Kernel:
    return Kernel("strided_copy", (TEMPLATES / "strided_copy.cu").read_text("utf-8"))


def strided_copies(source: Strided, destination: Strided) -> Iterator[Launch]:
    """The source has no gaps. One launch does it, unless over four dimensions cannot be joined."""
    dims = [(source.dtype.size, 1)]  # size and stride in bytes, innermost first
    for _, size, stride in sorted(
        zip(source.byte_strides, source.shape, destination.byte_strides, strict=True)
    ):
        if stride == prod(dims[-1]) or size == 1:
            dims[-1] = (dims[-1][0] * size, dims[-1][1])
        else:
            dims.append((size, stride))
    piece = gcd(destination.alignment, dims[0][0], *(stride for _, stride in dims[1:]))
    dims[:1] = [(dims[0][0] // piece, piece)] if dims[0][0] != piece else []
    inner, outer = (dims + [(1, 0)] * _DIMS)[:_DIMS], dims[_DIMS:][::-1]
    count = prod(size for size, _ in inner)
    numbers = [Number(number, "q") for number in (count, piece, *(each for dim in inner for each in dim))]
    blocks = -(-count // (_THREADS * _PIECES))
    for turn, offsets in enumerate(product(*([at * stride for at in range(size)] for size, stride in outer))):
        partials_cross = Address(SOURCE, turn * count * piece), Address(DESTINATION, sum(offsets))
        arguments: tuple[Argument, ...] = (*partials_cross, *numbers)
        yield Launch(strided_copy_kernel(), blocks, _THREADS, 0, arguments, "Copies a result into place")
