"""A checked call on one shard of an axis: ordinary calls, with an exchange between the ranks between them.

An exchange adds up tables in which each rank has filled only its own row. That gathers the rows bit for
bit, with the one collective that every backend has for every device, and leaves the running total of the
shards' sizes in the first column without the host ever reading it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from normgen.binding.jobs import Job, dense_view
from normgen.binding.shapes import axis_strides
from normgen.binding.signature import Number
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.ir.program import Program, Tensor
from normgen.passes.shard.merges import RANK
from normgen.passes.shard.partition import Round
from normgen.passes.shard.values import END, TOTAL
from normgen.runtime.call import Call
from normgen.runtime.definition import Definition
from normgen.runtime.examiner import Home
from normgen.schedule.geometry import VECTOR_BYTES

_WORD = DType.I64.size


class _Exchange(NamedTuple):
    local: Call | None
    columns: int
    windows: dict[str, int]  # where tensors start in the table, in bytes
    merge: Call | None


class ShardedCall(Call):
    def __init__(
        self,
        definition: Definition,
        job: Job,
        home: Home,
        given: Mapping[str, int],
        count: int,
        kind: type[Call],
    ) -> None:
        """`kind` runs each of the programs."""
        super().__init__(definition, job, home, given, count)
        assert definition.sharding is not None
        self._sharding = sharding = definition.sharding
        self._kind = kind
        self._shard_size = prod(job.extents.get(sharding.axis, ()))
        if not self._shard_size:
            self._check_factors_are_known()
        self._whole = replace(
            job,
            extents={**job.extents, RANK: (sharding.group.size,)},
            shapes={**job.shapes},
            views={**job.views},
        )
        with definition.lock:
            partition = definition.programs.partition(job.recipe, sharding.axis)
        self._pieces = partition.programs
        self._used = {name for program in self._pieces for name in program.tensors}
        self._exchanges = [
            self._exchange(each, first=not number) for number, each in enumerate(partition.rounds)
        ]
        self._last = self._piece(partition.last, {})
        self._checked = False

    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        group, views, address = self._sharding.group, self._whole.views, self.home.library.address
        known = {name: (arrays[place], addresses[place]) for name, place in self._given.items()}
        beside = next(array for array, _ in known.values() if array is not None)
        if not self._checked:
            if refusal := group.refusal(beside):
                raise CallError(f"{self.op.name}: {refusal}")
            self._checked = True
        self._overlaps.aliases(addresses)
        for local, columns, windows, merge in self._exchanges:
            table = group.table(beside, columns, self._shard_size)
            for name, offset in windows.items():
                window = group.window(table, views[name], offset)
                known[name] = window, address(window)
            _run(local, known, parameters)
            group.add_up(table)
            _run(merge, known, parameters)
        _run(self._last, known, parameters)
        arrays += [known[name][0] for name in self._allocated]
        addresses += [known[name][1] for name in self._allocated]

    def _check_factors_are_known(self) -> None:
        """`(G K)` of size 0, with no `G` on this rank, says nothing of the `K` that the other ranks have."""
        op, axis, shapes = self.op, self._sharding.axis, self.job.shapes
        slots = [slot for each in op.inputs for slot in shapes.get(each.name, ())]
        known = {factor for slot in slots if axis not in slot for factor in slot}
        known |= {axis, *(parameter.name for parameter in op.parameters)}
        if unknown := [factor for slot in slots for factor in slot if factor not in known]:
            raise CallError(
                f"{op.name}: this rank's shard of `{axis}` is empty, so nothing gives the size of "
                f"`{unknown[0]}`; give every rank some of `{axis}`, or make `{unknown[0]}` a parameter"
            )

    def _exchange(self, step: Round, first: bool) -> _Exchange:
        """Lays out the table. A row is the same on all ranks, whatever their own arrays look like."""
        group, extents = self._sharding.group, self._whole.extents
        starts, row = [], VECTOR_BYTES
        for own, _ in step.parts:
            starts.append(row)
            view = self._declare(own, dense_view(own.dtype, _shape(own), extents, []))
            row += -(-view.bytes // VECTOR_BYTES) * VECTOR_BYTES
        windows: dict[str, int] = {}
        for (own, gathered), start in zip(step.parts, starts, strict=True):
            view = self._whole.views[own.name]
            strides = (row // own.dtype.size, *view.strides)
            self._declare(gathered, View(own.dtype, (group.size, *view.shape), strides))
            windows |= {own.name: group.rank * row + start, gathered.name: start}
        for size, rank in ((TOTAL, group.size - 1), (END, group.rank)):
            if first and size.name in self._used:
                self._declare(size, View.dense(size.dtype, ()))
                windows[size.name] = rank * row
        local, merge = (self._piece(each, windows) if each else None for each in (step.local, step.merge))
        return _Exchange(local, row // _WORD, windows, merge)

    def _declare(self, tensor: Tensor, view: View) -> View:
        self._whole.shapes[tensor.name], self._whole.views[tensor.name] = _shape(tensor), view
        return view

    def _piece(self, program: Program, windows: Mapping[str, int]) -> Call:
        """A call that is given the tensors that exist by then, in the program's order."""
        job, whole = self.job, self._whole
        orders = [axis_strides(job.shapes[name], of.strides, job.extents) for name, of in job.views.items()]
        for tensor in program.tensors.values():
            if tensor.name not in whole.views:
                # Values as large as an input lie like it; merged ones must lie alike on all ranks.
                like = orders if self._sharding.axis in tensor.axes else []
                self._declare(tensor, dense_view(tensor.dtype, _shape(tensor), whole.extents, like))
        existing = [n for n in program.tensors if n not in program.stores or n in windows or n in self._given]
        recipe = replace(whole.recipe, piece=(self._sharding.axis, self._pieces.index(program)))
        given = {name: place for place, name in enumerate(existing)}
        return self._kind(
            self.definition, replace(whole, recipe=recipe, program=program), self.home, given, len(given)
        )


def _shape(tensor: Tensor) -> tuple[tuple[str], ...]:
    return tuple((axis,) for axis in tensor.axes)


def _run(call: Call | None, known: dict[str, tuple[Any, int]], parameters: Sequence[Number]) -> None:
    """Adds what the call allocates to `known`, which has an array and its address for each tensor."""
    if call is not None:
        given = [known[name] for name in call.places if name in known]
        arrays, addresses = [array for array, _ in given], [address for _, address in given]
        call.run(arrays, addresses, parameters)
        known.update(zip(call.places, zip(arrays, addresses, strict=True), strict=True))
