"""Sorts the arguments of a call into arrays, numbers and options, and checks all but the arrays."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

from normgen.errors import CallError
from normgen.ir.dtypes import DTYPE_NAMES, DTYPE_OF_NUMPY, DType, Kind
from normgen.ir.evaluate import evaluate
from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Map, Param
from normgen.ir.op import Op, Parameter
from normgen.ir.program import Program, Tensor

Number = int | float
Wrt = tuple[str, ...] | Literal["default"] | None  # None for a plain call

INTEGERS = range(-(2**63), 2**63)
OPTIONS: dict[str, Any] = {"out": None, "out_dtype": None, "deterministic": False, "sharded": None}
_DTYPE_OF_NAME = {name: dtype for dtype in DType for name in (dtype.value, dtype.numpy.name)}
_DTYPE_OF_NAME["float4_e2m1fn_x2"] = DType.F4E2M1


class Options(NamedTuple):
    wrt: Wrt = None
    out_dtype: DType | None = None
    deterministic: bool = False
    saves_all: bool = False  # even the statistics of short rows, since a graph cannot tell how long they are


class Arguments(NamedTuple):
    arrays: list[Any]  # the inputs, None where left out, and then any of `out=`
    parameters: list[Number]
    options: Options


class Signature:
    """Matches a call's arguments to an op's inputs, parameters and options."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.inputs = {declared.name: place for place, declared in enumerate(op.inputs)}
        self.parameters = {parameter.name: place for place, parameter in enumerate(op.parameters)}
        self.sizing = {name: place for name, place in self.parameters.items() if name in op.axes}
        self._probabilities = [
            p for p in op.probabilities if all(isinstance(node, Param | Const | Map) for node in walk([p]))
        ]
        used = {node.name for node in walk(self._probabilities) if isinstance(node, Param)}
        self.in_probabilities = {name: place for name, place in self.parameters.items() if name in used}
        self.bad_probability = lru_cache(self._bad_probability)

    def bind(self, inputs: Sequence[Any], keywords: Mapping[str, Any], wrt: Wrt = None) -> Arguments:
        op, missing = self.op, len(self.inputs) - len(inputs)
        if missing < 0:
            raise CallError(
                f"{op.name}: got {len(inputs)} inputs, but takes {', '.join(self.inputs)}"
                + (f"; pass {', '.join(self.parameters)} by keyword" if self.parameters else "")
            )
        arrays = [*inputs, *[None] * missing]
        parameters: list[Any] = [parameter.default for parameter in op.parameters]
        for name, value in keywords.items():
            if name in self.parameters:
                parameters[self.parameters[name]] = self.number(op.parameters[self.parameters[name]], value)
            elif name in self.inputs:
                if self.inputs[name] < len(inputs):
                    raise CallError(f"{op.name}: `{name}` is given both by position and by keyword")
                arrays[self.inputs[name]] = value
            elif name not in OPTIONS:
                raise self._unknown_keyword(name)
        if None in parameters:
            name = op.parameters[parameters.index(None)].name
            raise CallError(f"{op.name}: the parameter `{name}` has no default; pass `{name}=`")
        if fault := self.bad_probability(*(parameters[place] for place in self.in_probabilities.values())):
            raise CallError(fault)
        for declared, array in zip(op.inputs, arrays, strict=True):
            if array is None and declared.default is None:
                raise CallError(f"{op.name}: the input `{declared.name}` is required")
        if (out := keywords.get("out")) is not None:
            arrays += self._outs(out, wrt)
        if not isinstance(deterministic := keywords.get("deterministic", False), bool):
            raise CallError(f"{op.name}: `deterministic` must be True or False")
        out_dtype = self.dtype(keywords.get("out_dtype"))
        return Arguments(arrays, parameters, Options(wrt, out_dtype, deterministic))

    def by_name(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Those of `Arguments.arrays` that are there."""
        names = [*self.inputs, *(output.name for output in self.op.outputs)]
        return {name: array for name, array in zip(names, arrays, strict=False) if array is not None}

    def sizes(self, parameters: Sequence[Number]) -> tuple[tuple[str, Any], ...]:
        """The parameters that name an axis."""
        return tuple([(name, parameters[place]) for name, place in self.sizing.items()])

    def number(self, parameter: Parameter, value: Any) -> Number:
        where = f"{self.op.name}: the parameter `{parameter.name}`"
        kind, needed = (Real, "a real number") if parameter.kind is Kind.REAL else (Integral, "an integer")
        if isinstance(value, bool) or not isinstance(value, kind):
            raise CallError(f"{where} must be {needed}, not {type(value).__name__}")
        if isinstance(value, Integral):
            value = int(value)
            if value not in INTEGERS:
                raise CallError(f"{where} must fit in a signed 64-bit integer")
            if value < 0 and parameter.name in self.sizing:
                raise CallError(f"{where} is the size of an axis, and cannot be {value}")
        return float(value) if parameter.kind is Kind.REAL else int(value)

    def dtype(self, value: Any) -> DType | None:
        """`out_dtype=`: a name, what NumPy takes for a dtype but a type code, or a `library.dtype`."""
        try:
            if isinstance(value, str | DType):
                return _DTYPE_OF_NAME[str(value)]
            if type(value).__name__ == "dtype":
                return _DTYPE_OF_NAME[str(value).rpartition(".")[2]]
            return None if value is None else DTYPE_OF_NUMPY[np.dtype(value)]
        except (KeyError, TypeError, ValueError):
            message = f"{self.op.name}: `out_dtype` is {value!r}, and must be one of {DTYPE_NAMES}"
            raise CallError(message) from None

    def wrt(self, wrt: Any) -> Wrt:
        if wrt is None:
            return "default"
        names = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
        if not all(isinstance(name, str) for name in names):
            example = f'wrt=("{self.op.inputs[0].name}",)'
            raise CallError(f"{self.op.name}: `wrt` takes names of inputs, as in {example}")
        return names

    def _outs(self, out: Any, wrt: Wrt) -> Sequence[Any]:
        op, outs = self.op, out if isinstance(out, tuple | list) else (out,)
        if wrt is not None:
            raise CallError(f"{op.name}: `vjp` takes no `out=`, because the pullback reads the arrays again")
        if len(outs) != len(op.outputs):
            names = ", ".join(output.name for output in op.outputs)
            raise CallError(
                f"{op.name}: `out=` has {len(outs)} entries, and needs one for each of ({names}); "
                "None allocates that one"
            )
        return outs

    def _bad_probability(self, *values: Number) -> str | None:
        """What is wrong, given the values of `in_probabilities`."""
        keywords = dict(zip(self.in_probabilities, values, strict=True))
        for node in self._probabilities:
            program = Program("probability", (), {"p": Tensor("p", (), DType.F64)}, {"p": node}, DType.F64)
            if not 0 <= (p := float(evaluate(program, {}, {}, keywords)["p"])) <= 1:
                given = ", ".join(f"{name}={value}" for name, value in keywords.items())
                return f"{self.op.name}: `dropout` needs a probability from 0 to 1, and {given} gives {p}"
        return None

    def _unknown_keyword(self, name: str) -> CallError:
        if name == "wrt":
            return CallError(f"{self.op.name}: `wrt=` belongs to `{self.op.name}.vjp(...)`")
        known = [*self.parameters, *self.inputs, *OPTIONS]
        close = difflib.get_close_matches(name, known, n=1)
        fix = f"did you mean `{close[0]}`?" if close else f"it takes {', '.join(known)}"
        return CallError(f"{self.op.name}: unknown keyword `{name}`; {fix}")
