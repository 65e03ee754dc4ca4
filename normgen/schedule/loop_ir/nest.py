"""The loops of a kernel, which of them a value changes in, and which an access takes as one vector."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from normgen.ir.nodes import Axes, Load, axes_among
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import IntExpr, same_product
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.space import Buffer
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import SECTOR, Run, Spread, Tiling
from normgen.schedule.loop_ir.windows import Window, window_of
from normgen.schedule.target import PLAIN_SHARED_BYTES

FEWEST_TRANSPOSED = 3  # pieces of a vector, from which it pays to store it through shared memory


class Loop(NamedTuple):
    depth: int  # its place in the nest, and its identity
    length: int = 0  # of an unrolled one


TILE, STEP, TURN = Loop(0), Loop(1), Loop(2)
Loops = frozenset[Loop]
NO_LOOPS: Loops = frozenset()
ROLLED: Loops = frozenset({TILE, STEP, TURN})

_AROUND = {Spread.PERSISTENT: (TILE,), Spread.STEPS: (TILE, STEP), Spread.TURNS: (TURN,)}


def iterations(loops: Iterable[Loop]) -> int:
    """Of the unrolled ones."""
    return prod(loop.length or 1 for loop in loops)


@dataclass(frozen=True)
class Access:
    """How a thread reads or writes a buffer."""

    buffer: Buffer
    loops: Loops
    vector: tuple[Loop, ...]  # those that go through neighbours in memory, outermost first
    alignment: int  # in bytes
    window: Window | None = None  # of a gather along the vector, which takes aligned pieces

    @property
    def vector_bytes(self) -> int:
        return (self.window.span if self.window else iterations(self.vector)) * self.buffer.dtype.size


class Nest:
    """A kernel's loops: the rolled ones, then those over packs, then those within vectors in memory order."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.space, stage = tiling, tiling.space, tiling.stage
        self.run_of = {dim: run for run in tiling.all_runs for dim in run.dims}
        with_packs = [run for run in tiling.all_runs if run.packs > 1]
        with_vectors = [run for run in tiling.all_runs if run.vector_width > 1]
        if len(with_vectors) > 1:
            order = self.space.memory_order(stage.domain | stage.serial, stage.streams)
            with_vectors.sort(key=lambda run: -order.index(run.dims[0]))
        self.pack_loops = {run: Loop(len(ROLLED) + at, run.packs) for at, run in enumerate(with_packs)}
        self.vector_loops = {
            run: Loop(len(ROLLED) + len(with_packs) + at, run.vector_width)
            for at, run in enumerate(with_vectors)
        }
        self._known: dict[Axes, Loops] = {}
        self._accesses: dict[Read | Write, Access] = {}

    @cached_property
    def all_vector_loops(self) -> Loops:
        return frozenset(self.vector_loops.values())

    def around(self, run: Run) -> Loops:
        """The loops in which the start of a vector of the run changes."""
        return frozenset(
            (*_AROUND.get(run.spread, ()), *([self.pack_loops[run]] if run in self.pack_loops else ()))
        )

    def of(self, dims: Axes) -> Loops:
        """The loops in which a position along any of the dims changes."""
        if dims not in self._known:
            tiling, loops = self.tiling, set[Loop]()
            for dim in dims:
                run = self.run_of[dim]
                loops |= self.around(run)
                if dim in tiling.vector_dims(run):
                    loops.add(self.vector_loops[run])
                if dim == tiling.ragged_dim and not tiling.keeps_columns:
                    loops.update(*map(self.around, tiling.runs))
            self._known[dims] = frozenset(loops)
        return self._known[dims]

    def owning(self, dims: Axes) -> Loops:
        """The loops that a write over the dims runs in: those of every run that it touches."""
        return self.of(frozenset(dim for touched in dims for dim in self.run_of[touched].dims))

    def adders(self, write: Write) -> Loops:
        """The unrolled loops in which a thread has another running sum for a scatter-add."""
        if not self.tiling.keeps_sum_of(write):
            return NO_LOOPS
        access, rows = self.access(write), self.of(axes_among(write.positions))
        return access.loops.difference(rows, ROLLED, access.vector)

    def access(self, target: Read | Write) -> Access:
        if target not in self._accesses:
            self._accesses[target] = self._access(target)
        return self._accesses[target]

    def _access(self, target: Read | Write) -> Access:
        tiling, buffer = self.tiling, self.space.buffers[target.tensor]
        loops = self.owning(target.domain) if isinstance(target, Write) else self.of(target.axes)
        scalar = Access(buffer, loops, (), buffer.dtype.size)
        is_atomic = (
            target.combine in ("multiply", "max") and not target.in_runs
            if isinstance(target, Write)
            else isinstance(target, Lookup) and target.counts
        )
        if is_atomic or target is tiling.shared_table:
            return scalar
        if tiling.ragged:
            loop = self.vector_loops[tiling.runs[0]]
            whole = loop in loops and buffer in tiling.stage.streams
            return (
                Access(buffer, loops, (loop,), min(VECTOR_BYTES, loop.length * buffer.dtype.size))
                if whole
                else scalar
            )

        if isinstance(target, Lookup) and (window := window_of(target, self.space, self._neighbours)):
            covered = tuple(sorted(self.vector_loops[self.run_of[dim]] for dim in window.dims))
            alignment = self.space.alignment(buffer, [window.indexed], window.length)
            return Access(buffer, loops, covered, alignment, window)
        places = {} if isinstance(target, Load) else dict(zip(target.indexed, target.positions, strict=True))
        blocked = NO_LOOPS.union(*(self.of(position.axes) for position in places.values()))
        vector, along = self._vector(buffer, buffer.dims.difference(places), loops - blocked)
        length = iterations(vector)
        alignment = min(VECTOR_BYTES, self.space.alignment(buffer, along, length & -length))
        halves_a_byte = buffer.dtype.is_packed and alignment == 1
        return Access(buffer, loops, vector, alignment) if vector and not halves_a_byte else scalar

    @cached_property
    def _neighbours(self) -> dict[str, int]:
        """The dims that have a vector loop to themselves, with its length."""
        vectors = ((self.tiling.vector_dims(run), run.vector_width) for run in self.tiling.all_runs)
        return {dims[0]: width for dims, width in vectors if len(dims) == 1}

    def _vector(self, buffer: Buffer, own: Axes, loops: Loops) -> tuple[tuple[Loop, ...], list[str]]:
        """It goes on into the next run for as long as it has taken all of the last."""
        vector: list[Loop] = []
        along: list[str] = []
        stride: IntExpr = 1
        for dim in buffer.strides:
            run = self.run_of.get(dim)
            dims = self.tiling.vector_dims(run) if run else ()
            if (
                run is None
                or dims[:1] != (dim,)
                or self.vector_loops[run] not in loops
                or not own.issuperset(dims)
            ):
                break
            if not (same_product(buffer.strides[dim], stride) and self.space.is_dense(buffer, dims)):
                break
            vector.insert(0, self.vector_loops[run])
            along += dims
            if run not in self.tiling.serial_runs:
                break
            stride = iterations(vector)
        return tuple(vector), along

    def can_prefetch(self, load: Load) -> bool:
        """Whether an asynchronous copy, which moves 4 to 16 aligned bytes, can fetch the load's vectors."""
        access = self.access(load)
        is_whole = access.alignment >= 4 and not access.buffer.dtype.is_packed
        return is_whole and (bool(access.vector) or not access.loops & self.all_vector_loops)

    @cached_property
    def transposed_stores(self) -> dict[Write, int]:
        """The stores that a warp transposes through shared memory, with the bytes that each takes there."""
        tiling, stage, found = self.tiling, self.tiling.stage, dict[Write, int]()
        in_step = tiling.stores_in_lockstep and stage.rolled.isdisjoint(self.space.filled)
        if not in_step or tiling.prefetched or tiling.ragged or tiling.team != 1 or stage.is_overflow_fixup:
            return found
        room = PLAIN_SHARED_BYTES - tiling.scratch_limit * bool(
            stage.block_reductions or stage.partial_reductions
        )
        for write in (write for write in stage.writes if not self.access(write).buffer.dtype.is_packed):
            access = self.access(write)
            pieces = access.vector_bytes // access.alignment
            size = (pieces | 1) * access.alignment * tiling.threads
            is_long = pieces >= FEWEST_TRANSPOSED and access.vector_bytes > SECTOR and access.alignment >= 4
            if is_long and write.is_plain and write.domain >= stage.domain and size <= room:
                found[write], room = size, room - size
        return found

    def slot_bytes(self, read: Read) -> int:
        """What one thread has of a read in one tile, step or turn."""
        access = self.access(read)
        return iterations(access.loops.difference(access.vector)) * access.vector_bytes
