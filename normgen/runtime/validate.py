"""Turns the arrays of one call into views, and checks that an op can work on them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from normgen.binding.overlap import known_as
from normgen.binding.packing import dtype_advice
from normgen.binding.signature import Signature
from normgen.binding.view import View, alignment_of
from normgen.device.base import Device
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.ir.program import Role
from normgen.runtime.arrays import ArrayLibrary, library_of


class Home(NamedTuple):
    """Where all arrays of a call live."""

    library: ArrayLibrary
    device: Device | None

    def __str__(self) -> str:
        return f"a {self.library.name} array on {self.device.name if self.device else 'the CPU'}"


def validate(op: str, arrays: Iterable[tuple[Any, str, Role, bool]]) -> tuple[list[View], Home]:
    """Each array comes with the input or output that it is for, its role, and whether it is written."""
    views, homes = [], []
    for array, name, role, written in arrays:
        kind: type = type(array)
        what, library = known_as(name, role, written), library_of(kind)
        if library is None:
            named = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
            fix = "pass a NumPy or CuPy array (`asarray` or `from_dlpack` makes one)"
            raise CallError(f"{op}: {what} is a {named}; {fix}")
        dtype, shape, strides, address, device, writable = library.describe(array)
        homes.append((what, home := Home(library, device)))
        if home != homes[0][1]:
            raise CallError(f"{op}: {what} is {home}, but {homes[0][0]} is {homes[0][1]}; move one of them")
        if not isinstance(dtype, DType):
            raise CallError(f"{op}: {what} has the dtype {dtype}; {dtype_advice(dtype)}")
        if written and not writable:
            raise CallError(f"{op}: {what} is written, but the array is read-only; pass a copy")
        size, steps = dtype.size, [step for count, step in zip(shape, strides, strict=True) if count > 1]
        if any(step % size for step in steps) or (device is not None and address % size):
            raise CallError(f"{op}: the elements of {what} are not aligned to {size} bytes; pass a copy")
        views.append(View(dtype, shape, tuple(step // size for step in strides), alignment_of(address)))
    if not homes:
        raise CallError(f"{op}: pass at least one array")
    return views, homes[0][1]


def validate_arguments(signature: Signature, given: Sequence[Any]) -> tuple[dict[str, View], Home]:
    """Of `Arguments.arrays`."""
    arrays = signature.by_name(given)
    roles = {name: Role.STATE if name in signature.op.updates else Role.DECLARED for name in arrays}
    written = {name: roles[name] is Role.STATE or name not in signature.inputs for name in arrays}
    views, home = validate(signature.op.name, ((arrays[n], n, roles[n], written[n]) for n in arrays))
    return dict(zip(arrays, views, strict=True)), home
