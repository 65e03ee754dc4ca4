"""A job with a place for each tensor: it serves all arrays that differ only in address and contents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from normgen.binding.jobs import Job
from normgen.binding.overlap import Overlaps
from normgen.binding.signature import Number
from normgen.errors import DeviceError
from normgen.ir.evaluate import evaluate
from normgen.ir.program import Role
from normgen.runtime.code import Code, variables
from normgen.runtime.definition import Definition
from normgen.runtime.examiner import Home


class Call(ABC):
    def __init__(
        self, definition: Definition, job: Job, home: Home, given: Mapping[str, int], count: int
    ) -> None:
        """`given` says where each tensor is among the caller's `count` arrays. The rest are allocated."""
        self.definition, self.op, self.job, self.home = definition, definition.op, job, home
        self._given, self._count = given, count
        self._overlaps = Overlaps(self.op.name, job.views, given, job.program)
        self._allocated = [name for name in job.holders(job.program.stores) if name not in given]
        self._allocators = [
            home.library.allocator(replace(view, dtype=home.library.storage(view.dtype)), home.device)
            for view in (job.views[name] for name in self._allocated)
        ]
        self.places = {**given, **{name: count + at for at, name in enumerate(self._allocated)}}
        # State is left as it is when the first input is empty. A shard's programs see to that themselves.
        first = job.views.get(self.op.inputs[0].name)
        empty = first is not None and not first.bytes and definition.sharding is None
        self.discarded = frozenset(state.name for state in job.program.stored(Role.STATE) if empty)
        self.written = [
            given[name]
            for name in job.program.stores
            if name in given and name not in self.discarded and job.views[name].bytes
        ]

    @abstractmethod
    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        """Adds what it allocates to `arrays` and `addresses`. Nothing is written before all is checked."""

    def write(self, code: Code, addresses: Sequence[int]) -> None:
        """Lines that do as `run` does, for arrays that overlap as those at these addresses do."""
        given, made = set(self._given.values()), range(self._count, self._count + len(self._allocated))
        for name, stem, absent in ("arrays", "array", "None"), ("addresses", "address", "0"):
            items = (f"{stem}{place}" if place in given else absent for place in range(self._count))
            code.body.append(f"{name} = [{', '.join(items)}]")
        parameters = variables("parameter", range(len(self.op.parameters)))
        code.body += [
            f"{code.name(self.run)}(arrays, addresses, {parameters})",
            f"{variables('array', made)} = arrays[{self._count}:]",
            f"{variables('address', made)} = addresses[{self._count}:]",
        ]

    def arrays(self, names: Sequence[str]) -> str:
        """The variables of these tensors, as a tuple."""
        return variables("array", (self.places[name] for name in names))


class HostCall(Call):
    """Runs the reference evaluator."""

    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        self._overlaps.aliases(addresses)
        library, program = self.home.library, self.job.program
        sizes = {axis: prod(extents) for axis, extents in self.job.extents.items()}
        loaded = {
            name: library.as_numpy(arrays[self.places[name]]).reshape([sizes[axis] for axis in tensor.axes])
            for name, tensor in program.tensors.items()
            if name not in program.stores
        }
        keywords = {
            parameter.name: value for parameter, value in zip(self.op.parameters, parameters, strict=True)
        }
        try:
            results = evaluate(program, loaded, sizes, keywords)
            made = [allocate() for allocate in self._allocators]
        except MemoryError as error:
            raise DeviceError(
                f"{self.op.name}: out of memory on the CPU, which computes in f64 ({error})"
            ) from None
        arrays += made
        addresses += map(library.address, made)
        for name in results.keys() - self.discarded:
            target = library.as_numpy(arrays[self.places[name]])
            target[...] = results[name].reshape(target.shape)
