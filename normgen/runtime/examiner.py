"""Turns the arrays of one call into views, and checks that an op can work on them."""

from typing import Any, NamedTuple

from normgen.binding.view import View, alignment_of
from normgen.device.base import Device
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.runtime.arrays import ArrayLibrary, library_of


class Home(NamedTuple):
    """Where all arrays of a call live."""

    library: ArrayLibrary
    device: Device | None

    def __str__(self) -> str:
        return f"a {self.library.name} array on {self.device.name if self.device else 'the CPU'}"


class Examiner:
    def __init__(self, op: str) -> None:
        self._op = op
        self._first: tuple[str, Home] | None = None

    @property
    def home(self) -> Home:
        if self._first is None:
            raise CallError(f"{self._op}: pass at least one array")
        return self._first[1]

    def view(self, array: Any, what: str, written: bool = False) -> View:
        kind: type = type(array)
        library = library_of(kind)
        if library is None:
            name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
            raise CallError(
                f"{self._op}: {what} is a {name}; pass a NumPy or CuPy array "
                "(`asarray` or `from_dlpack` makes one)"
            )
        found = library.describe(array)
        home = Home(library, found.device)
        first, first_home = self._first = self._first or (what, home)
        if home != first_home:
            raise CallError(f"{self._op}: {what} is {home}, but {first} is {first_home}; move one of them")
        if not isinstance(found.dtype, DType):
            known = ", ".join(map(str, DType))
            raise CallError(f"{self._op}: {what} has the dtype {found.dtype}; convert it to one of {known}")
        if written and not found.writable:
            raise CallError(f"{self._op}: {what} is written, but the array is read-only; pass a copy")
        size = found.dtype.size
        steps = [step for count, step in zip(found.shape, found.byte_strides, strict=True) if count > 1]
        if any(step % size for step in steps) or (found.device is not None and found.address % size):
            raise CallError(
                f"{self._op}: the elements of {what} are not aligned to {size} bytes; pass a copy"
            )
        strides = tuple(step // size for step in found.byte_strides)
        return View(found.dtype, found.shape, strides, alignment_of(found.address))
