"""Sorts the arguments of a call into arrays and numbers, and checks that they are such."""

import difflib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from normgen.errors import CallError
from normgen.ir.dtypes import DType, Kind
from normgen.ir.op import Op, Parameter
from normgen.runtime import cupy_arrays, numpy_arrays
from normgen.runtime.arrays import DTYPE_OF_NUMPY, IDENTIFIERS, ArrayLibrary, library_of, register
from normgen.runtime.device import Device
from normgen.runtime.view import View
from normgen.schedule.geometry import VECTOR_BYTES

Number = int | float

_DTYPE_OF_NAME = {name: dtype for dtype in DType for name in (dtype.value, dtype.numpy.name)}

register(numpy_arrays.NumPyArrays())
register(cupy_arrays.CuPyArrays())


class Signature:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._inputs = {declared.name: place for place, declared in enumerate(op.inputs)}
        self._parameters = {parameter.name: place for place, parameter in enumerate(op.parameters)}
        self._reals = {p.name: place for place, p in enumerate(op.parameters) if p.kind is Kind.REAL}
        self._axes = frozenset(op.axes)
        self._sizes = {name: place for name, place in self._parameters.items() if name in self._axes}
        self._defaults = [parameter.default for parameter in op.parameters]

    def arrange(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The inputs, None where left out, and the parameters, both in the order of the signature."""
        arrays, missing = list(inputs), len(self._inputs) - len(inputs)
        if missing < 0:
            raise CallError(
                f"{self._op.name}: got {len(inputs)} inputs, but takes {', '.join(self._inputs)}"
                + (f"; pass {', '.join(self._parameters)} by keyword" if self._parameters else "")
            )
        if missing:
            arrays += [None] * missing
        parameters = self._defaults
        if keywords:
            parameters = parameters.copy()
            for name, value in keywords.items():
                if type(value) is float and name in self._reals:
                    parameters[self._reals[name]] = value
                elif name in self._parameters:
                    place = self._parameters[name]
                    parameters[place] = self._number(self._op.parameters[place], value)
                elif name not in self._inputs:
                    raise self._unknown_keyword(name)
                elif self._inputs[name] < len(inputs):
                    raise CallError(f"{self._op.name}: `{name}` is given both by position and by keyword")
                else:
                    arrays[self._inputs[name]] = value
        if None in parameters:
            name = self._op.parameters[parameters.index(None)].name
            raise CallError(f"{self._op.name}: the parameter `{name}` has no default; pass `{name}=`")
        return arrays, parameters

    def size_key(self, parameters: Sequence[Number]) -> Hashable:
        return tuple([parameters[place] for place in self._sizes.values()]) if self._sizes else None

    def sizes(self, parameters: Sequence[Number]) -> dict[str, int]:
        """The parameters that name an axis."""
        return {name: int(parameters[place]) for name, place in self._sizes.items()}

    def outs(self, out: Any) -> Sequence[Any]:
        """`out=`, as one array or None for each output."""
        outs = out if isinstance(out, tuple | list) else (out,)
        if len(outs) != len(self._op.outputs):
            names = ", ".join(output.name for output in self._op.outputs)
            raise CallError(
                f"{self._op.name}: `out=` has {len(outs)} entries, and needs one for each of ({names}); "
                "None allocates that one"
            )
        return outs

    def _number(self, parameter: Parameter, value: Any) -> Number:
        where = f"{self._op.name}: the parameter `{parameter.name}`"
        kind, needed = (Real, "a real number") if parameter.kind is Kind.REAL else (Integral, "an integer")
        if isinstance(value, bool) or not isinstance(value, kind):
            raise CallError(f"{where} must be {needed}, not {type(value).__name__}")
        if isinstance(value, Integral):
            value = int(value)
            if not -(2**63) <= value < 2**63:
                raise CallError(f"{where} must fit in a signed 64-bit integer")
            if value < 0 and parameter.name in self._axes:
                raise CallError(f"{where} is the size of an axis, and cannot be {value}")
        return float(value) if parameter.kind is Kind.REAL else int(value)

    def _unknown_keyword(self, name: str) -> CallError:
        if name == "wrt":
            return CallError(f"{self._op.name}: `wrt=` belongs to `{self._op.name}.vjp(...)`")
        known = [*self._parameters, *self._inputs, "out", "out_dtype", "deterministic", "sharded"]
        close = difflib.get_close_matches(name, known, n=1)
        fix = f"did you mean `{close[0]}`?" if close else f"it takes {', '.join(known)}"
        return CallError(f"{self._op.name}: unknown keyword `{name}`; {fix}")


def identify(arrays: Iterable[Any], key: list[Hashable]) -> list[int]:
    """The addresses. Everything else that a call depends on is added to `key`."""
    addresses = []
    for array in arrays:
        identity, address = IDENTIFIERS[type(array)](array)
        key.append(identity)
        addresses.append(address)
    return addresses


def parse_dtype(op: str, value: Any) -> DType:
    """`out_dtype=`: a name from the language, or anything that NumPy takes for a dtype but a type code."""
    try:
        if isinstance(value, str | DType):
            return _DTYPE_OF_NAME[str(value)]
        return DTYPE_OF_NUMPY[np.dtype(value)]
    except (KeyError, TypeError, ValueError):
        raise CallError(
            f"{op}: `out_dtype` is {value!r}, and must be one of {', '.join(map(str, DType))}"
        ) from None


@dataclass(frozen=True)
class Home:
    """Where all arrays of a call live."""

    library: ArrayLibrary
    device: Device | None

    def __str__(self) -> str:
        return f"a {self.library.name} array on {self.device.name if self.device else 'the CPU'}"


class Examiner:
    """Turns the arrays of one call into views."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._first: tuple[str, Home] | None = None

    @property
    def home(self) -> Home:
        if self._first is None:
            raise CallError(f"{self._op}: pass at least one array")
        return self._first[1]

    def view(self, array: Any, what: str, written: bool = False) -> View:
        library = library_of(type(array))
        if library is None:
            kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
            raise CallError(
                f"{self._op}: {what} is a {kind}; pass a NumPy or CuPy array "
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
        alignment = min(found.address & -found.address or VECTOR_BYTES, VECTOR_BYTES)
        return View(found.dtype, found.shape, tuple(step // size for step in found.byte_strides), alignment)
