"""A job while its lines are written: it serves all arrays that differ only in address and contents."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np

from normgen.binding.jobs import Job
from normgen.binding.overlap import Aliases
from normgen.binding.signature import Number
from normgen.binding.view import View
from normgen.errors import DeviceError
from normgen.ir.dtypes import numpy_storage
from normgen.ir.evaluate import Patch, evaluate
from normgen.ir.numerics import packed, unpacked
from normgen.ir.op import Op
from normgen.runtime.code import PythonCode, variables
from normgen.runtime.definition import Definition
from normgen.runtime.validate import Home


@dataclass
class CallWriter:
    """Writes the body of a fast path: its allocations, launches and results."""

    code: PythonCode
    definition: Definition
    job: Job
    home: Home
    places: dict[str, int]  # of each tensor's variables; those that it lacks are allocated
    aliases: Aliases

    @property
    def discarded(self) -> list[str]:
        """The new states that are not written. A shard's programs see to that themselves."""
        return [] if self.definition.sharding else [state.name for state in self.job.unchanged_states]

    @property
    def parameters(self) -> str:
        return variables("parameter", range(len(self.definition.op.parameters)))

    def arrays(self, names: Iterable[str]) -> str:
        return variables("array", (self.places[name] for name in names))

    def assignment(self, name: str, array: str) -> str:
        """A line that gives a tensor its variables."""
        place = self.places[name] = next(self.code.free_places)
        return f"address{place} = {self.home.library.address_of(self.code, f'(array{place} := {array})')}"

    def write_allocations(self, scratch_bytes: int = 0, zeroed: bool = False) -> None:
        (library, device), code, needed = self.home, self.code, scratch_bytes
        if zeroed:
            place = f"({cast(Any, device).ordinal}, stream)"
            lines = [f"owner, scratch = {code.name(self.definition.take_zeros)}({place}, {scratch_bytes})"]
        else:
            lines = [library.scratch_line(code, scratch_bytes, device) if scratch_bytes else "scratch = 0"]
        for name in self.job.holders(self.job.program.stores):
            if name not in self.places:
                view = replace(self.job.views[name], dtype=library.storage(self.job.views[name].dtype))
                lines.append(self.assignment(name, f"{code.name(library.allocator(view, device))}()"))
                needed += view.bytes
        message = (
            f"{self.definition.op.name}: out of memory on {device.name if device else 'the CPU'}: "
            f"the call needs {needed:,} bytes; free some arrays or use a smaller batch"
        )
        code.body += ["try:", *(f"    {line}" for line in lines), "except MemoryError as error:"]
        code.body.append(f"    raise {code.name(DeviceError)}({code.name(message)}) from error")


def write_evaluation(call: CallWriter) -> None:
    """For arrays on the host."""
    call.write_allocations()
    code, names = call.code, [name for name in call.job.program.tensors if name not in call.discarded]
    arrays = f"map({code.name(call.home.library.as_numpy)}, {call.arrays(names)})"
    run = code.name(partial(evaluate_job, call.definition.op, call.job))
    code.body.append(f"{run}(dict(zip({code.name(names)}, {arrays})), {call.parameters})")


def evaluate_job(op: Op, job: Job, arrays: Mapping[str, np.ndarray], parameters: Sequence[Number]) -> None:
    """Runs the reference evaluator, and writes the results that have an array."""
    # The target of an indexed write may have come as bytes, or with more dimensions.
    targets = {name for new in job.program.puts for name in (new, job.program.tensors[new].owner)}
    arrays = {name: _seen_as(job.views[name], of) if name in targets else of for name, of in arrays.items()}
    sizes = {axis: prod(extents) for axis, extents in job.extents.items()}
    loaded = {
        name: (unpacked(arrays[name]) if job.views[name].dtype.is_packed else arrays[name]).reshape(
            [sizes[axis] for axis in tensor.axes]
        )
        for name, tensor in job.program.tensors.items()
        if name not in job.program.stores
    }
    keywords = {parameter.name: value for parameter, value in zip(op.parameters, parameters, strict=True)}
    try:
        results = evaluate(job.program, loaded, sizes, keywords)
    except MemoryError as error:
        raise DeviceError(f"{op.name}: out of memory on the CPU, which computes in f64 ({error})") from None
    for name in results.keys() & arrays.keys():
        _store(results[name], arrays[name], job.views[name])


def _seen_as(view: View, array: np.ndarray) -> np.ndarray:
    return array.view(numpy_storage(view.dtype).numpy).reshape(view.shape)


def _store(result: np.ndarray | Patch, array: np.ndarray, view: View) -> None:
    shape = view.in_elements.shape
    if not isinstance(result, Patch):
        array[...] = packed(result.reshape(shape)) if view.dtype.is_packed else result.reshape(shape)
    elif view.dtype.is_packed:
        for half in (0, 1):
            chosen = result.places % 2 == half
            at, codes = (
                np.unravel_index(result.places[chosen] // 2, view.shape),
                result.values[chosen].view(np.uint8),
            )
            array[at] = array[at] & (0xF0 >> 4 * half) | codes << 4 * half
    elif result.places.size:
        array[np.unravel_index(result.places, shape)] = result.values
