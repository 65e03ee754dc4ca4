"""A call that has been checked, for all arrays that differ from its own only in address and contents."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from normgen.errors import DeviceError
from normgen.ir.evaluate import evaluate
from normgen.runtime import state_writes
from normgen.runtime.arguments import Home, Number
from normgen.runtime.jobs import Job
from normgen.runtime.overlap import Overlaps
from normgen.runtime.plans import Plans


class Call(ABC):
    def __init__(self, plans: Plans, job: Job, home: Home, given: Mapping[str, int], count: int) -> None:
        """`given` says where each tensor is among the caller's `count` arrays. The rest are allocated."""
        self.job, self.home = job, home
        self._plans, self._op = plans, plans.programs.op
        self._overlaps = Overlaps(self._op.name, job.views, given, job.program.stores)
        self._allocated = [name for name in job.program.stores if name not in given]
        self._allocators = [
            home.library.allocator(replace(view, dtype=home.library.storage(view.dtype)), home.device)
            for view in (job.views[name] for name in self._allocated)
        ]
        self.places = {**given, **{name: count + at for at, name in enumerate(self._allocated)}}
        if job.recipe.piece is None:
            self.places |= {f"d.{name}": self.places[f"d.{twin}"] for name, twin in job.recipe.shared}
        self.count = count + len(self._allocated)
        # State is left as it is when the first input is empty. A shard's programs see to that themselves.
        first = job.views.get(self._op.inputs[0].name)
        empty = first is not None and not first.bytes and plans.sharding is None
        updates = [name for name in job.program.stores if name.startswith("new.")]
        self._discarded = frozenset(updates if empty else ())
        self.updated = [self.places[name] for name in updates if not empty and job.views[name].bytes]
        self.inputs_read = [(i.name, given[i.name]) for i in self._op.inputs if i.name in job.program.tensors]
        self.gradients = [(i.name, self.places.get(f"d.{i.name}")) for i in self._op.inputs]
        self.pullbacks: dict[Hashable, Call] = {}

    @abstractmethod
    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        """Adds what it allocates to `arrays` and `addresses`. Nothing is written before all is checked."""

    def run_and_note(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        """Also lets earlier pullbacks know of the state that it updates."""
        self.run(arrays, addresses, parameters)
        for place in self.updated:
            state_writes.note(addresses[place])


class HostCall(Call):
    """Runs the reference evaluator."""

    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        self._overlaps.aliases(self._overlaps.contacts(addresses))
        library, program = self.home.library, self.job.program
        sizes = {axis: prod(extents) for axis, extents in self.job.extents.items()}
        loaded = {
            name: library.as_numpy(arrays[self.places[name]]).reshape([sizes[axis] for axis in tensor.axes])
            for name, tensor in program.tensors.items()
            if name not in program.stores
        }
        keywords = {
            parameter.name: value for parameter, value in zip(self._op.parameters, parameters, strict=True)
        }
        try:
            results = evaluate(program, loaded, sizes, keywords)
            made = [allocate() for allocate in self._allocators]
        except MemoryError as error:
            raise DeviceError(
                f"{self._op.name}: out of memory on the CPU, which computes in f64 ({error})"
            ) from None
        arrays += made
        addresses += map(library.address, made)
        for name in results.keys() - self._discarded:
            target = library.as_numpy(arrays[self.places[name]])
            target[...] = results[name].reshape(target.shape)
