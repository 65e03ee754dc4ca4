"""One kernel that copies into any layout. It is slow, but every compiled package can carry it."""

from collections.abc import Sequence
from functools import cache
from math import prod

from normgen.codegen.plan import Address, Argument, Kernel, Launch, Number
from normgen.codegen.render import TEMPLATES

SOURCE, DESTINATION = "source", "destination"
_DIMS, _THREADS, _MOST_BLOCKS = 6, 256, 4096


@cache
def strided_copy_kernel() -> Kernel:
    return Kernel("strided_copy", (TEMPLATES / "strided_copy.cu").read_text("utf-8"))


def strided_copy(
    shape: Sequence[int], dense_strides: Sequence[int], strides: Sequence[int], item_bytes: int
) -> Launch | None:
    """None for too many dimensions."""
    dims = [dim for dim in sorted(zip(dense_strides, shape, strides, strict=True)) if dim[1] != 1]
    if len(dims) > _DIMS:
        return None
    dims += [(0, 1, 0)] * (_DIMS - len(dims))
    numbers = [prod(shape), item_bytes, *(number for _, size, stride in dims for number in (size, stride))]
    arguments: tuple[Argument, ...] = (Address(SOURCE), Address(DESTINATION))
    arguments += tuple(Number(number, "q") for number in numbers)
    blocks = min(-(-prod(shape) // _THREADS), _MOST_BLOCKS)
    return Launch(strided_copy_kernel(), blocks, _THREADS, 0, arguments, False, "Copies a result into place")
