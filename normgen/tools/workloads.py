"""Calls with real arrays, made up or read from a file, for verifying and timing."""

import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from normgen.binding.jobs import Job
from normgen.binding.packing import HOW_TO_PACK
from normgen.errors import CallError
from normgen.ir.dtypes import DTYPE_NAMES, DTYPE_OF_NUMPY, DType, Kind
from normgen.ir.op import Input, Op, Parameter
from normgen.runtime.inspection import programs_of
from normgen.runtime.operator import Operator
from normgen.schedule.target import Target
from normgen.tools.builds import BY_PULLBACK, Unit, passes, units
from normgen.tools.examples import ExampleCall
from normgen.tools.inputs import make_inputs
from normgen.tools.verification import Verifier, view_of
from normgen.tools.workbench import Workbench


@dataclass(frozen=True, eq=False)
class Workload:
    operator: Operator
    label: str
    inputs: dict[str, np.ndarray]
    keywords: dict[str, int | float]
    line: ExampleCall | None = None  # what `compile` builds for calls like this one

    @cached_property
    def passes(self) -> dict[str, Job]:
        return self._passes()

    def _passes(self, unknown: Collection[str] = ()) -> dict[str, Job]:
        views = {name: view_of(array) for name, array in self.inputs.items()}
        return passes(programs_of(self.operator), views, self.keywords, unknown=unknown, usage=BY_PULLBACK)

    def any_size_units(self, target: Target) -> list[Unit]:
        """The units for a `?` that a compiled package would run it with, where a call compiles its own."""
        if self.line is None or not self.line.unknown:
            return []
        chosen: dict[str, Unit] = {}
        any_size = self._passes(self.line.unknown)
        for unit in units(programs_of(self.operator), self.line, target, usage=BY_PULLBACK):
            job = any_size[unit.pass_name]
            if unit.entry.pattern.measure(job.geometry) is not None:
                chosen.setdefault(unit.pass_name, unit)
        return list(chosen.values())

    def verifier(self, workbench: Workbench) -> Verifier:
        return Verifier(self.operator, self.inputs, self.keywords, workbench.to_device, workbench.to_host)


def made_up(operator: Operator, call: ExampleCall, line: ExampleCall) -> Workload:
    return Workload(operator, str(call), make_inputs(call), call.keywords, line)


def from_file(operator: Operator, path: Path) -> Workload:
    """An .npz file has the inputs by name, and any keywords as scalars."""
    op = programs_of(operator).op
    arrays = _read_npz(path)
    names = [tensor.name for tensor in op.inputs] + [parameter.name for parameter in op.parameters]
    for name in arrays.keys() - names:
        raise CallError(
            f"{path} holds `{name}`, but `{op.name}` takes {', '.join(names)}\n"
            "help: name each array as in `numpy.savez(file, x=x)`, and pick the op with --op"
        )
    for tensor in op.inputs:
        if tensor.default is None and tensor.name not in arrays:
            raise CallError(
                f"{path} lacks `{tensor.name}`, which `{op.name}` needs\n"
                f"help: save it as in `numpy.savez(file, ..., {tensor.name}=array)`"
            )
    inputs = {t.name: _as_input(arrays[t.name], t, path) for t in op.inputs if t.name in arrays}
    keywords = {p.name: _as_keyword(arrays.get(p.name), p, op, path) for p in op.parameters}
    workload = Workload(operator, f"{op.name}({path})", inputs, keywords)
    _ = workload.passes  # checks dtypes and shapes
    return workload


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            archive = np.load(file)
            arrays = dict(archive) if isinstance(archive, np.lib.npyio.NpzFile) else {}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise CallError(
            f"{path} is no .npz file of plain arrays\nhelp: write it with `numpy.savez(file, x=x)`"
        )
    return arrays


def _as_input(array: np.ndarray, tensor: Input, path: Path) -> np.ndarray:
    if array.dtype.kind == "V" and array.dtype.names is None:  # NumPy saves bf16 and fp8 as raw bytes
        dtype = tensor.dtype if isinstance(tensor.dtype, DType) else DType.BF16
        if dtype.is_packed:
            raise CallError(f"`{tensor.name}` in {path} has an element in each byte\nhelp: {HOW_TO_PACK}")
        if dtype.size == array.itemsize:
            return array.view(dtype.numpy)
    native = array.dtype.newbyteorder("=")
    if native not in DTYPE_OF_NUMPY:
        raise CallError(
            f"`{tensor.name}` in {path} is {array.dtype}\nhelp: convert it to one of {DTYPE_NAMES}"
        )
    return array.astype(native, copy=False)


def _as_keyword(array: np.ndarray | None, parameter: Parameter, op: Op, path: Path) -> int | float:
    if array is None and parameter.default is not None:
        return parameter.default
    is_size = parameter.name in op.axes
    kinds, wanted = ("iu", "integer") if parameter.kind is Kind.INT else ("iuf", "number")
    if array is None or array.ndim or array.dtype.kind not in kinds or (is_size and array < 1):
        raise CallError(
            f"{path} must give `{parameter.name}` of `{op.name}` as one {'positive ' * is_size}{wanted}\n"
            f"help: save it as in `numpy.savez(file, ..., {parameter.name}=1)`"
        )
    return array.item()
