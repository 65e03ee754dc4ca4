"""A checked call on one shard of an axis: ordinary jobs, and between them the ranks' exchanges.

An exchange adds up tables in which each rank has filled only its own row. That gathers the rows bit for
bit, with the one collective that every backend has for every device, and leaves the running total of the
shards' sizes in the first column without the host ever reading it.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

from normgen.binding.jobs import dense_view
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.ir.program import Program, Tensor
from normgen.passes.shard.header import END, HEADERS, TOTAL, header
from normgen.passes.shard.merges import RANK
from normgen.passes.shard.partition import Round
from normgen.runtime.call import CallWriter
from normgen.runtime.code import variables
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.loop_ir.tiling import round_up
from normgen.store.cache import digest


def write_sharded(call: CallWriter, write: Callable[[CallWriter], None], beside: tuple[int, Any]) -> None:
    """`write` writes one job. `beside` is the place and the value of any array of the call."""
    _Writer(inner := replace(call, places=dict(call.places)), write).write(*beside)
    call.places |= {name: inner.places[name] for name in call.job.program.stores}


class _Writer:
    def __init__(self, call: CallWriter, write: Callable[[CallWriter], None]) -> None:
        job, definition = call.job, call.definition
        assert definition.sharding is not None
        self._call, self._write, (self._axis, self._group) = call, write, definition.sharding
        extents = {**job.extents, RANK: (self._group.size,)}
        self._whole = replace(job, extents=extents, shapes={**job.shapes}, views={**job.views})
        with definition.lock:
            self._partition = definition.programs.partition(job.recipe, self._axis)

    def write(self, place: int, array: Any) -> None:
        call, code, group = self._call, self._call.code, self._call.code.name(self._group)
        if not (size := prod(call.job.extents.get(self._axis, ()))):
            self._check_factors_are_known()
        if refusal := self._group.refusal(array):
            raise CallError(f"{call.definition.op.name}: {refusal}")
        if self._partition.rounds:
            code.body.append(f"header = {code.name(header)}({size}, {self._fingerprint()})")
        for number, step in enumerate(self._partition.rounds):
            row_bytes, windows = self._lay_out(step, first=not number)
            code.body.append(f"table = {group}.table(array{place}, {row_bytes // DType.I64.size}, header)")
            for name, offset in windows.items():
                window = f"{group}.window(table, {code.name(self._whole.views[name])}, {offset})"
                code.body.append(call.assignment(name, window))
            self._write_piece(step.local)
            code.body.append(f"{group}.add_up(table)")
            self._write_piece(step.merge)
        self._write_piece(self._partition.last)

    def _fingerprint(self) -> str:
        """An expression for a hash of all that must be the same on every rank. Seeds need not."""
        job, op = self._call.job, self._call.definition.op
        sizes = {axis: of for axis, of in sorted(job.extents.items()) if axis != self._axis}
        gradients = job.recipe.wrt, job.recipe.cotangents and [name for name, _ in job.recipe.cotangents]
        fixed = digest(op.text, repr([self._axis, sizes, job.recipe.variant, gradients]))
        own = {self._axis, *op.seeds}
        shared = variables("parameter", (at for at, each in enumerate(op.parameters) if each.name not in own))
        return f"{int(fixed[:8], 16)} + {self._call.code.name(_checksum)}({shared})"

    def _check_factors_are_known(self) -> None:
        """`(G K)` of size 0, with no `G` on this rank, says nothing of the `K` that the other ranks have."""
        op, axis, shapes = self._call.definition.op, self._axis, self._call.job.shapes
        slots = [slot for each in op.inputs for slot in shapes.get(each.name, ())]
        known = {factor for slot in slots if axis not in slot for factor in slot}
        known |= {axis, *(parameter.name for parameter in op.parameters)}
        if unknown := [factor for slot in slots for factor in slot if factor not in known]:
            raise CallError(
                f"{op.name}: this rank's shard of `{axis}` is empty, so nothing gives the size of "
                f"`{unknown[0]}`; give every rank some of `{axis}`, or make `{unknown[0]}` a parameter"
            )

    def _lay_out(self, step: Round, first: bool) -> tuple[int, dict[str, int]]:
        """A row's bytes, and where tensors start in the table. It is the same on all ranks."""
        group, extents = self._group, self._whole.extents
        starts, row = [], VECTOR_BYTES
        for own, _ in step.parts:
            starts.append(row)
            view = self._declare(own, dense_view(own.dtype, _shape(own), extents, []))
            row += round_up(view.bytes, VECTOR_BYTES)
        windows: dict[str, int] = {}
        for (own, gathered), start in zip(step.parts, starts, strict=True):
            view = self._whole.views[own.name]
            strides = (row // own.dtype.size, *view.strides)
            self._declare(gathered, View(own.dtype, (group.size, *view.shape), strides))
            windows |= {own.name: group.rank * row + start, gathered.name: start}
        if first:
            self._declare(HEADERS, View(HEADERS.dtype, (group.size,), (row // HEADERS.dtype.size,)))
            windows[HEADERS.name] = 0
        for size, rank in ((TOTAL, group.size - 1), (END, group.rank)):
            if first and any(size.name in program.tensors for program in self._partition.programs):
                self._declare(size, View.dense(size.dtype, ()))
                windows[size.name] = rank * row
        return row, windows

    def _declare(self, tensor: Tensor, view: View) -> View:
        self._whole.shapes[tensor.name], self._whole.views[tensor.name] = _shape(tensor), view
        return view

    def _write_piece(self, program: Program | None) -> None:
        if program is None:
            return
        job, whole = self._call.job, self._whole
        orders = [job.strides_by_axis(name) for name in job.views]
        for tensor in program.tensors.values():
            if tensor.name not in whole.views:
                # Values as large as an input lie like it; merged ones must lie alike on all ranks.
                like = orders if self._axis in tensor.axes else []
                self._declare(tensor, dense_view(tensor.dtype, _shape(tensor), whole.extents, like))
        recipe = replace(whole.recipe, piece=(self._axis, self._partition.programs.index(program)))
        aliases = frozenset(pair for pair in self._call.aliases if pair[0] in program.stores)
        self._write(replace(self._call, job=replace(whole, recipe=recipe, program=program), aliases=aliases))


def _shape(tensor: Tensor) -> tuple[tuple[str], ...]:
    return tuple((axis,) for axis in tensor.axes)


def _checksum(numbers: tuple[float, ...]) -> int:
    """Python's own hash takes -1 for -2, and differs from one NaN to the next."""
    return zlib.crc32(repr(numbers).encode())
