"""Which elements of a stage each thread owns. Every family answers with one of these."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from math import prod

from normgen.ir.nodes import Load, Reduce, axes_among
from normgen.ir.reductions import reducer_of
from normgen.schedule.int_expr import IntExpr, ceil_div, plus, product, times
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.space import Buffer, Space
from normgen.schedule.loop_ir.stage import Stage, domain_of

WARP = 32
MAX_THREADS = 1024
SECTOR = 32  # the fewest bytes that L2 moves
CACHE_LINE = 128
MOST_PACKS = 16
MAX_TEAM = 320  # as in team.cuh
REGISTERS_PER_SM = 64 * 1024
MAX_REGISTERS = 255  # of a thread
LOOKAHEAD_BYTES = 4_000_000  # of all its tensors together, between a block and the one that it prefetches for
SCRATCH_PER_THREAD = 32  # bytes of shared memory that merges may use


class Spread(Enum):
    """Where the chunks of a run go."""

    WHOLE = "whole"  # there is only one
    GRID = "grid"  # one to a block
    PERSISTENT = "persistent"  # a block, or a team, takes one after another, running all phases on each
    TEAM = "team"  # one to each block of a team
    STEPS = "steps"  # shared among a team, and each block loops over its share in every phase
    TURNS = "turns"  # each thread loops over them all, wherever they are needed


class Stretch(Enum):
    """How much of a run a thread has in one piece."""

    VECTOR = "vector"
    PACKS = "packs"  # `((chunk * threads + thread) * packs + i) * vector_width + j`
    STEPS = "steps"  # all of its share


@dataclass(frozen=True)
class Run:
    """Some dims, counted through as one: `((chunk * packs + i) * threads + thread) * vector_width + j`."""

    dims: tuple[str, ...]  # innermost first
    spread: Spread
    threads: int = 1
    packs: int = 1
    vector_width: int = 1  # they divide the run
    stretch: Stretch = Stretch.VECTOR
    from_the_end: bool = False  # the order of its steps

    @property
    def width(self) -> int:
        return self.threads * self.packs * self.vector_width


@dataclass(frozen=True, eq=False)
class Tiling:
    """A stage with its dims shared out among threads, blocks and loops, and what it prefetches."""

    stage: Stage
    family: str  # the name of the one that made it
    runs: tuple[Run, ...]  # neighbouring threads differ in the first
    main: Run  # the one of them that has packs
    blocks_per_sm: int
    team: IntExpr = 1  # blocks that share a reduction group
    clustered: bool = False  # they form a cluster, and merge through shared memory
    workers: IntExpr = 1  # blocks or teams that share the PERSISTENT runs
    prefetched: tuple[Load, ...] = ()  # loads that arrive in shared memory ahead of their use
    depth: int = 0  # how many tiles (or steps, with a STEPS run) of them it holds
    # Steps pass through shared memory as through a ring, unless the first are pinned there. The rest then
    # go straight to registers, and last, so that L2 still has them when they are read again.
    pinned: bool = False
    stagger: int = 0  # nanoseconds by which the first tiles start later, for each block before theirs
    streaming: bool = False  # outputs leave L2 first, which keeps it for what is read twice
    evicts: bool = False  # so do prefetched steps that will not be read from there again
    spare_shared: int = 0  # bytes that prefetching leaves over, beyond `scratch_limit`
    sliced: bool = False  # the grid finishes one chunk of the first run before it starts the next
    ragged: bool = False  # the innermost dim is of odd size, so vectors start before each of its rows
    # A thread takes only ragged rows that start equally far into a vector, so it keeps its columns.
    keeps_columns: bool = False
    shared_table: Lookup | Write | None = None  # a gather or scatter whose indexed dim lies in shared memory
    backwards: bool = False  # the grid starts at the end, which the kernel before has left in L2
    lookahead: tuple[Buffer, ...] = ()  # a block prefetches a later block's share of them into L2
    partials: tuple[Write, ...] = ()  # of the partial reductions
    least_threads: int = WARP  # of a block that shares its launch

    @property
    def space(self) -> Space:
        return self.stage.space

    @cached_property
    def active_threads(self) -> int:
        return prod(run.threads for run in self.runs)

    @cached_property
    def threads(self) -> int:
        return max(round_up(self.active_threads, WARP), self.least_threads)

    @property
    def allowed_registers(self) -> int:
        """For a thread. Each of an SM's four schedulers has its own."""
        threads = round_up(self.threads * self.blocks_per_sm, 4 * WARP)
        return min(MAX_REGISTERS, REGISTERS_PER_SM // threads // 8 * 8)

    @property
    def vector_width(self) -> int:
        return self.runs[0].vector_width

    @cached_property
    def serial_runs(self) -> tuple[Run, ...]:
        stage, runs = self.stage, []
        for dim in self.space.ordered(stage.unrolled):
            size, limit = self.space.dims[dim].size, self.space.dims[dim].typical
            runs.append(
                Run((dim,), Spread.WHOLE, vector_width=size)
                if isinstance(size, int)
                else Run((dim,), Spread.WHOLE, packs=limit)
            )
        if stage.rolled:
            runs.append(
                Run(
                    self.space.memory_order(stage.rolled, stage.streams), Spread.TURNS, packs=stage.turn_packs
                )
            )
        return tuple(runs)

    @cached_property
    def all_runs(self) -> tuple[Run, ...]:
        return self.runs + self.serial_runs

    @cached_property
    def ragged_dim(self) -> str | None:
        return self.runs[0].dims[0] if self.ragged else None

    @cached_property
    def aligns_rows(self) -> bool:
        """Whether all the ragged rows of a block start equally far into a vector, and so are not neighbours.

        Threads of different rows then have the same columns, as partial sums need.
        """
        if not self.keeps_columns or self.stage.partial_reductions or self.team != 1:
            return self.keeps_columns
        return any(run.threads % self.vector_width for run in self.spread(Spread.PERSISTENT))

    @property
    def has_columns(self) -> bool:
        """Whether neighbours in memory belong to different groups, or to different columns of a table."""
        return self.runs[0] is not self.main and self.runs[0].spread is not Spread.WHOLE

    @property
    def has_steps(self) -> bool:
        """Whether a block loops over its share of the main run."""
        return self.main.spread is Spread.STEPS

    @property
    def reduces_in_steps(self) -> bool:
        """Whether a block loops over each group, once for each round of reduction and once to store."""
        return bool(self.stage.block_reductions) and self.has_steps

    @property
    def reduces_in_registers(self) -> bool:
        """Whether threads merge the states of tiles that they have whole."""
        return bool(self.stage.block_reductions or self.stage.partial_reductions) and not self.has_steps

    @property
    def stores_in_lockstep(self) -> bool:
        """Whether all threads of a block load one tile, and then store it."""
        return not (self.has_steps or self.stage.only_leaves_partials)

    @property
    def blocks_synchronize(self) -> bool:
        """Whether the blocks of a team wait for each other's partial results."""
        return self.team != 1 and bool(self.stage.block_reductions)

    @property
    def synchronizes_grid(self) -> bool:
        """Whether blocks merge through global memory. Their work before the last merge may run twice."""
        return self.blocks_synchronize and not self.clustered

    @cached_property
    def early_writes(self) -> list[Write]:
        """The stores that such a team repeats, since delaying them past its last merge would take a sweep."""
        stage, stepped = self.stage, self.main.dims
        if not (self.synchronizes_grid and self.has_steps):
            return []
        last = max(map(stage.phase, stage.block_reductions))
        swept = [sink for sink in stage.sinks if not domain_of(sink).isdisjoint(stepped)]
        sweeps_again = any(stage.phase(sink) > last for sink in swept)
        early = (w for w in stage.writes if w.is_plain and w in swept and stage.phase(w) <= last)
        return [write for write in early if stage.reads_back(write) or not sweeps_again]

    def vector_dims(self, run: Run) -> tuple[str, ...]:
        """The dims that change within a vector."""
        if run.vector_width == 1:
            return ()
        stays = (
            run.dims[0] == self.ragged_dim or self.space.dims[run.dims[0]].multiple_of % run.vector_width == 0
        )
        return run.dims[:1] if stays else run.dims

    def size(self, dims: tuple[str, ...]) -> IntExpr:
        """With the padding of ragged rows."""
        if self.ragged_dim not in dims:
            return self.space.size(dims)
        vectors = ceil_div(plus(self.space.size(dims[:1]), self.vector_width - 1), self.vector_width)
        return times(times(vectors, self.vector_width), self.space.size(dims[1:]))

    def spread(self, *spreads: Spread) -> list[Run]:
        return [run for run in self.all_runs if run.spread in spreads]

    def chunks(self, run: Run) -> IntExpr:
        size = self.size(run.dims)
        if self.aligns_rows and run.spread is Spread.PERSISTENT:
            return times(ceil_div(size, run.width * self.vector_width), self.vector_width)
        return 1 if run.spread is Spread.WHOLE else ceil_div(size, run.width)

    def count(self, spread: Spread) -> IntExpr:
        return product(self.chunks(run) for run in self.spread(spread))

    @property
    def blocks(self) -> IntExpr:
        return product([self.count(Spread.GRID), self.workers, self.team])

    @property
    def cluster(self) -> int:
        return self.team if self.clustered and isinstance(self.team, int) else 1

    @cached_property
    def in_a_warp(self) -> list[tuple[Run, int]]:
        """How many threads of one warp lie along each run."""
        return [(run, min(run.threads, max(1, WARP // self.thread_stride(run)))) for run in self.runs]

    @property
    def merges_rows(self) -> bool:
        """Whether a warp has neighbouring rows of a run, which it adds up before they go to memory."""
        return self.stage.adds_in_runs and self.main.stretch is Stretch.VECTOR

    def keeps_sum_of(self, write: Write) -> bool:
        """Whether a thread goes from row to row with its sums of a crowded write, until the place changes."""
        if write not in self.stage.crowded_writes or write is self.shared_table or self.synchronizes_grid:
            return False
        placing = axes_among(write.positions)
        looped = self.spread(Spread.PERSISTENT, Spread.STEPS)
        return bool(looped) and all(placing.issuperset(run.dims) for run in looped)

    def thread_stride(self, run: Run) -> int:
        return prod(earlier.threads for earlier in self.runs[: self.runs.index(run)])

    @property
    def scan_scratch(self) -> int:
        """The shared memory through which warps pass on their running results."""
        columns = prod(run.vector_width for run in self.all_runs if run is not self.main)
        return self.threads * columns * self.stage.scan_state_bytes if self.stage.scans else 0

    @property
    def scratch_limit(self) -> int:
        """The shared memory of scans, and the most that merges need: two arrays of states at once."""
        if self.stage.scans and not (self.stage.block_reductions or self.stage.partial_reductions):
            return self.scan_scratch
        sizes = {(reducer_of(r), r.value): reducer_of(r).reals for r in self.stage.block_reductions}
        largest = sorted(sizes.values())[-2:]
        state_bytes = self.space.real.size * max(2, sum(largest))
        slots = self.runs[0].width if self.reduces_in_steps and self.runs[0] is not self.main else 1
        slots *= max((self.stage.copies(reduce.axes) for reduce in self.stage.block_reductions), default=1)
        merging = max(self.threads * SCRATCH_PER_THREAD, (max(self.threads, slots) + MAX_TEAM) * state_bytes)
        return self.scan_scratch + merging + 32

    def share_of(self, reduce: Reduce) -> Reduce:
        """What a block finds of a partial reduction. Where blocks only add up, it crosses no run in part."""
        partly = [
            run.dims
            for run in self.runs
            if self.stage.only_leaves_partials and not reduce.over.issuperset(run.dims)
        ]
        return Reduce(reduce.function, reduce.value, reduce.over.difference(*partly))

    def outlives_tiles(self, reduce: Reduce) -> bool:
        """Whether a partial reduction goes on adding from one tile to the next."""
        persistent = self.spread(Spread.PERSISTENT)
        return reduce.axes.isdisjoint(self.stage.rolled) and all(
            reduce.over.issuperset(run.dims) for run in persistent
        )

    def partial_runs(self, reduce: Reduce) -> list[tuple[Run | None, IntExpr]]:
        """What tells a partial reduction's partial results apart, with their counts. None is the worker."""
        crossed = [run for run in self.runs if run.dims and reduce.over.issuperset(run.dims)]
        parts: list[tuple[Run | None, IntExpr]] = [(None, self.workers)] * self.outlives_tiles(reduce)
        for run in crossed:
            if run.spread in (Spread.TEAM, Spread.STEPS):
                parts.append((run, self.team))
            elif run.spread is Spread.GRID or not self.outlives_tiles(reduce):
                parts.append((run, self.chunks(run)))
        return [part for part in parts if part[1] != 1]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_of_two_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()
