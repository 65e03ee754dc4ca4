"""Which elements of a stage each thread owns. Every family answers with one of these."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from math import gcd, prod

from normgen.ir.nodes import Axes, Load, Reduce
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.formula import Formula, ceil_div, product, times
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.space import Space
from normgen.schedule.stage import Stage

WARP = 32
MAX_THREADS = 1024
MAX_LANES = 8
SECTOR = 32  # the fewest bytes that memory moves
MAX_TEAM = 320  # as in team.cuh
REGISTERS_PER_SM = 64 * 1024
SCRATCH_PER_THREAD = 32  # bytes of shared memory that merges may use

# Overrides of a family's own choices, for the tuner.
Knobs = Mapping[str, int]


class Spread(Enum):
    """Where the chunks of a run go."""

    WHOLE = "whole"  # there is only one
    GRID = "grid"  # one to a block
    WALK = "walk"  # a block, or a team, takes one after another, running all phases on each
    TEAM = "team"  # one to each block of a team
    STEPS = "steps"  # shared among a team, and each block loops over its share in every phase


@dataclass(frozen=True)
class Run:
    """Some dims, counted through as one: `((chunk * packs + i) * threads + thread) * lanes + j`."""

    dims: tuple[str, ...]  # innermost first
    spread: Spread
    threads: int = 1
    packs: int = 1  # above one in the main run only
    lanes: int = 1  # above one in the first run only

    @property
    def width(self) -> int:
        return self.threads * self.packs * self.lanes


@dataclass(frozen=True, eq=False)
class Tiling:
    stage: Stage
    family: str
    runs: tuple[Run, ...]  # neighbouring threads differ in the first
    main: Run
    blocks_per_sm: int
    team: Formula = 1  # blocks that share a slab
    clustered: bool = False  # they form a cluster, and meet in shared memory
    walkers: Formula = 1  # blocks or teams that share the WALK runs
    held: tuple[Load, ...] = ()  # loads that arrive in shared memory ahead of their use
    depth: int = 0  # how many tiles (or steps, with a STEPS run) of them it holds
    # Steps pass through shared memory as through a ring, unless the first are pinned there. The rest then
    # go straight to registers, and last, so that L2 still has them when they are read again.
    pinned: bool = False
    stagger: int = 0  # nanoseconds by which the first tiles start later, for each block before theirs
    streaming: bool = False  # outputs leave L2 first, which keeps it for what is read twice
    sliced: bool = False  # the grid finishes one chunk of the first run before it starts the next
    # Rows of odd width: vectors start at aligned addresses, so before the row. A block takes only rows
    # that start equally far into a vector, which keeps each thread on its columns.
    ragged: bool = False
    tabled: Lookup | Write | None = None  # a gather or scatter whose picked dim lies in shared memory

    @property
    def space(self) -> Space:
        return self.stage.space

    @cached_property
    def active_threads(self) -> int:
        return prod(run.threads for run in self.runs)

    @cached_property
    def threads(self) -> int:
        return round_up(self.active_threads, WARP)

    @property
    def lanes(self) -> int:
        return self.runs[0].lanes

    @cached_property
    def lane_dims(self) -> Axes:
        """The dims that change within a vector."""
        if self.lanes == 1:
            return frozenset()
        dims = self.runs[0].dims
        stays = self.space.dims[dims[0]].multiple_of % self.lanes == 0
        return frozenset(dims[:1] if stays else dims)

    def spread(self, *spreads: Spread) -> list[Run]:
        return [run for run in self.runs if run.spread in spreads]

    def chunks(self, run: Run) -> Formula:
        size = self.space.size(run.dims)
        if self.ragged and run.spread is Spread.WALK:
            return times(ceil_div(size, run.width * self.lanes), self.lanes)
        return 1 if run.spread is Spread.WHOLE else ceil_div(size, run.width)

    def count(self, spread: Spread) -> Formula:
        return product(self.chunks(run) for run in self.spread(spread))

    @property
    def blocks(self) -> Formula:
        return product([self.count(Spread.GRID), self.walkers, self.team])

    @property
    def cluster(self) -> int:
        return self.team if self.clustered and isinstance(self.team, int) else 1

    @property
    def fewest_sms(self) -> int:
        """That a GPU must have for the blocks of a team of fixed size to be resident together."""
        if not isinstance(self.team, int) or self.team == 1:
            return 1
        return -(-self.team * (self.lanes if self.ragged else 1) // self.blocks_per_sm)

    def thread_stride(self, run: Run) -> int:
        return prod(earlier.threads for earlier in self.runs[: self.runs.index(run)])

    @property
    def scratch_limit(self) -> int:
        """The most shared memory that merges may need: two arrays of states at a time."""
        moments = {r.value for r in self.stage.inner if r.function in ("pivot", "offset", "var")}
        others = any(r.function not in ("pivot", "offset", "var") for r in self.stage.inner)
        state_bytes = self.space.real.size * {0: 2, 1: 4 + others}.get(len(moments), 8)
        columns = self.runs[0].width if self.family == "team" and self.runs[0] is not self.main else 0
        return (
            max(self.threads * SCRATCH_PER_THREAD, (max(self.threads, columns) + MAX_TEAM) * state_bytes) + 32
        )

    def outlives_tiles(self, reduce: Reduce) -> bool:
        """Whether a side reduction goes on adding from one tile to the next."""
        return all(reduce.over.issuperset(run.dims) for run in self.spread(Spread.WALK))

    def partial_runs(self, reduce: Reduce) -> list[tuple[Run | None, Formula]]:
        """What tells a side reduction's partial results apart, with their counts. None is the walker."""
        crossed = [run for run in self.runs if run.dims and reduce.over.issuperset(run.dims)]
        parts: list[tuple[Run | None, Formula]] = [(None, self.walkers)] * self.outlives_tiles(reduce)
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


def full_lanes(stage: Stage) -> int:
    """The elements of a 16-byte vector of the stage's narrowest stream."""
    return min(MAX_LANES, VECTOR_BYTES // min((stream.dtype.size for stream in stage.streams), default=4))


def lanes_along(stage: Stage, dims: tuple[str, ...]) -> int:
    """The longest vector that divides a run, crossing from one dim into the next only if that is free."""
    space = stage.space
    if not dims:
        return 1
    dense = all(space.is_dense(stream, dims) for stream in stage.streams)
    return gcd(full_lanes(stage), space.divisor(space.size(dims if dense else dims[:1])))


def can_hold(stage: Stage, load: Load, first: Run) -> bool:
    """Whether an asynchronous copy, which moves 4 to 16 aligned bytes, can fetch the load's vectors."""
    space, buffer = stage.space, stage.space.buffers[load.tensor]
    if first.lanes == 1 or load.axes.isdisjoint(first.dims):
        return buffer.dtype.size >= 4
    along = first.dims[:1] if space.dims[first.dims[0]].multiple_of % first.lanes == 0 else first.dims
    contiguous = space.is_dense(buffer, along) and buffer.strides[along[0]] == 1
    return contiguous and space.alignment(buffer, along, first.lanes) >= 4


def slot_bytes(stage: Stage, load: Load | Lookup, first: Run, main: Run) -> int:
    """What one thread holds of a load, for one tile or step."""
    lanes = 1 if load.axes.isdisjoint(first.dims) else first.lanes
    return stage.item_bytes(load) * lanes * (1 if load.axes.isdisjoint(main.dims) else main.packs)
