"""Arrays of 4-bit floats, which hold two elements in each item along their last dimension."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from normgen.errors import CallError
from normgen.ir.dtypes import DTYPE_NAMES, DType
from normgen.ir.op import Shape, shape_axes
from normgen.schedule.geometry import Geometry

HOW_TO_PACK = (
    "pass 4-bit floats two to a byte, the even position in the low half: "
    "as uint8, or in PyTorch with `.view(torch.float4_e2m1fn_x2)`"
)


def check_even(op: str, name: str, shape: Sequence[int]) -> None:
    if not shape or shape[-1] % 2:
        raise CallError(
            f"{op}: `{name}` holds two 4-bit floats to a byte, so its last axis must be even, "
            f"and its shape would be {list(shape)}"
        )


def dtype_advice(found: object) -> str:
    """For an array whose dtype is none of ours. NumPy's 4-bit floats take a byte each."""
    if str(found) == DType.F4E2M1.numpy.name:
        return HOW_TO_PACK
    return f"convert it to one of {DTYPE_NAMES}"


def with_pairs_apart(op: str, geometry: Geometry, packed: Mapping[str, Shape]) -> Geometry:
    """Where the bytes of a packed tensor are no neighbours, its last axis counts bytes and then halves."""
    last = {
        name: [axis for axis in shape_axes(shape) if geometry.extents[axis]][-1]
        for name, shape in packed.items()
    }
    for axis in dict.fromkeys(axis for name, axis in last.items() if geometry.strides[name][axis][-1] != 1):
        *outer, size = geometry.extents[axis]
        if size % 2:
            raise CallError(
                f"{op}: `{axis}` is odd, so a 4-bit array must be contiguous along it; pass a copy"
            )
        strides = {name: dict(by_axis) for name, by_axis in geometry.strides.items()}
        for name, by_axis in strides.items():
            if axis in by_axis:
                *steps, step = by_axis[axis]
                by_axis[axis] = (
                    (*steps, step, 1) if last.get(name) == axis and step != 1 else (*steps, 2 * step, step)
                )
        geometry = replace(
            geometry, extents=geometry.extents | {axis: (*outer, size // 2, 2)}, strides=strides
        )
    return geometry
