"""Where a thread is: its position in each run and dim, whether that exists, and its offset in a buffer."""

from collections.abc import Iterable, Mapping
from functools import reduce as fold
from math import gcd

from normgen.codegen.frame import Frame, dim_word
from normgen.codegen.plan import Number
from normgen.codegen.scope import Loop, Scope
from normgen.codegen.text import add, both, grouped, multiply
from normgen.ir.nodes import Axes, Reduce
from normgen.schedule.formula import Formula, ceil_div, times
from normgen.schedule.space import Buffer
from normgen.schedule.tiling import Run, Spread


class Places:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.tiling = tiling = frame.tiling
        self.space = frame.space
        self.run_of = {dim: run for run in tiling.runs for dim in run.dims}

    def loops(self, dims: Iterable[str]) -> Loop:
        """The loops in which a position along any of the dims changes."""
        loops = Loop.NONE
        for dim in dims:
            loops |= self._run_loops(self.run_of[dim])
            loops |= Loop.LANE if dim in self.tiling.lane_dims else Loop.NONE
        return loops

    def _run_loops(self, run: Run) -> Loop:
        outer = {Spread.WALK: Loop.TILE, Spread.STEPS: Loop.TILE | Loop.STEP}.get(run.spread, Loop.NONE)
        return outer | (Loop.PACK if run.packs > 1 else Loop.NONE)

    def _define(self, scope: Scope, key: tuple, hint: str, needs: Loop, text: str, c_type: str = "") -> str:
        if text.isidentifier() or text.isdigit():
            return text

        def make(home: Scope) -> str:
            name = self.frame.name(key, hint)
            home.emit(f"const {c_type or self.frame.index} {name} = {text};")
            return name

        return scope.once(key, needs, make)

    # ---- The block and the thread. ----

    @property
    def team_size(self) -> str:
        return self.frame.number(self.tiling.team, "team_size")

    @property
    def walkers(self) -> str:
        return self.frame.number(self.tiling.walkers, "walkers")

    @property
    def steps(self) -> str:
        return self.frame.number(ceil_div(self.tiling.count(Spread.STEPS), self.tiling.team), "steps")

    def _team_number(self) -> str:
        return "blockIdx.x" if self.tiling.team == 1 else f"blockIdx.x / {self.team_size}"

    def rank(self, scope: Scope) -> str:
        text = "0" if self.tiling.team == 1 else f"blockIdx.x % {self.team_size}"
        return self._define(scope, ("rank",), "rank", Loop.NONE, text)

    def walker(self, scope: Scope) -> str:
        text = self._team_number() + (f" % {self.walkers}" if self.tiling.spread(Spread.GRID) else "")
        return self._define(
            scope, ("walker",), "walker", Loop.NONE, "0" if self.tiling.walkers == 1 else text
        )

    def thread(self, run: Run) -> str:
        if run.threads == 1:
            return "0"
        stride = self.tiling.thread_stride(run)
        text = "threadIdx.x" if stride == 1 else f"threadIdx.x / {stride}"
        return text if stride * run.threads == self.tiling.threads else f"{text} % {run.threads}"

    def chunk(self, scope: Scope, run: Run) -> str:
        if run.spread is Spread.WHOLE:
            return "0"
        if run.spread is Spread.TEAM:
            return self.rank(scope)
        if run.spread is Spread.STEPS:
            return add(multiply(self.rank(scope), self.steps), "step")
        text, peers = "tile", self.tiling.spread(run.spread)
        if run.spread is Spread.GRID:
            peers = peers[::-1] if self.tiling.sliced else peers
            text = self._team_number() + ("" if self.tiling.walkers == 1 else f" / {self.walkers}")
            text = text if self.frame.index == "int" else f"ng::i64({text})"
        for peer in peers[: peers.index(run)]:
            text += "" if self.tiling.chunks(peer) == 1 else f" / {self.chunks(peer)}"
        return text if run is peers[-1] else f"{text} % {self.chunks(run)}"

    def chunks(self, run: Run) -> str:
        return self.frame.number(self.tiling.chunks(run), f"{self._word(run.dims)}_chunks")

    def part(self, scope: Scope, reduce: Reduce) -> str:
        """Which of a side reduction's partial results is this block's."""
        text = "0"
        for run, count in self.tiling.partial_runs(reduce):
            digit = self.walker(scope) if run is None else self._share(scope, run)
            text = add(multiply(text, self.frame.number(count, "count")), digit)
        return text

    def _share(self, scope: Scope, run: Run) -> str:
        """Which part of the run this block works on."""
        return self.rank(scope) if run.spread is Spread.STEPS else self.chunk(scope, run)

    # ---- Positions. Without `lane`, they are those of a vector's first element. ----

    def _word(self, dims: tuple[str, ...]) -> str:
        return "_".join(dim_word(dim) for dim in reversed(dims)) or "element"

    def position(self, scope: Scope, run: Run, lane: bool = False) -> str:
        tiling, chunk = self.tiling, self.chunk(scope, run)
        within = multiply(self.thread(run), str(run.lanes))
        if tiling.ragged and run.spread is Spread.WALK:
            group = multiply(f"{chunk} / LANES", str(run.threads))
            start = f"{multiply(add(group, within), 'LANES')} + {chunk} % LANES"
        else:
            start = add(multiply(chunk, str(run.width)), within)
        if tiling.ragged and run is tiling.main:
            start = f"{self.frame.index}({start}) - {self.walker(scope)} % LANES * {self.extent(run)} % LANES"
        loops, word = self._run_loops(run), self._word(run.dims)
        if run.packs > 1:
            start = self._define(scope, ("start", run), f"first_{word}", loops & ~Loop.PACK, start)
            start = add(start, multiply("i", str(run.threads * run.lanes)))
        start = self._define(scope, ("position", run), word, loops, start)
        return add(start, "j") if lane and run.lanes > 1 else start

    def extent(self, run: Run) -> str:
        return fold(multiply, map(self.frame.size, run.dims), "1")

    def coordinate(self, scope: Scope, dim: str, lane: bool = False) -> str:
        run, lane_dims = self.run_of[dim], self.tiling.lane_dims
        lane = lane and dim in lane_dims
        if lane and len(lane_dims) == 1:
            return add(self.coordinate(scope, dim), "j")
        if len(run.dims) == 1:
            return self.position(scope, run, lane)
        place = run.dims.index(dim)
        text = self._quotient(scope, run, place, lane)
        if dim != run.dims[-1]:
            text += f" - {multiply(self._quotient(scope, run, place + 1, lane), self.frame.size(dim))}"
        loops = self._run_loops(run) | (Loop.LANE if lane else Loop.NONE)
        return self._define(scope, ("coordinate", dim, lane), dim_word(dim), loops, text)

    def _quotient(self, scope: Scope, run: Run, count: int, lane: bool) -> str:
        """The position in the run, counted in whole runs of its first `count` dims."""
        if count == 0:
            return self.position(scope, run, lane)
        text, size = self.position(scope, run), self.space.size(run.dims[:count])
        # Lanes that must agree get the same text, so that what they load is loaded once.
        span = gcd(self.space.divisor(size), run.lanes)
        lane = lane and span < run.lanes
        if lane:
            text = add(text, "j" if span == 1 else f"j / {span} * {span}")
        divisor = grouped(fold(multiply, map(self.frame.size, run.dims[:count])))
        if self.frame.index != "int":
            text = f"{grouped(text)} / {divisor}"
        elif isinstance(size, int):
            text = f"unsigned({text}) / {divisor}"
        else:
            inverse = Number(ceil_div(2**62, size), "q")
            hint = f"per_{self._word(run.dims[:count])}"
            text = f"ng::quotient({text}, {self.frame.argument('ng::i64', hint, inverse)})"
        loops = self._run_loops(run) | (Loop.LANE if lane else Loop.NONE)
        return self._define(scope, ("quotient", run, count, lane), self._word(run.dims[count:]), loops, text)

    def offset(self, scope: Scope, buffer: Buffer, lane: bool, given: Mapping[str, str] | None = None) -> str:
        """In elements, as one term, so it is widened once. `given` overrides the thread's coordinates."""
        given = given or {}
        terms = [multiply(text, self.stride(buffer, dim)) for dim, text in given.items()]
        for run in reversed(self.tiling.runs):
            dims = [dim for dim in run.dims if dim in buffer.dims and dim not in given]
            if dims and len(dims) == len(run.dims) and self.space.is_dense(buffer, run.dims):
                terms.append(multiply(self.position(scope, run, lane), self.stride(buffer, dims[0])))
            else:
                terms += [
                    multiply(self.coordinate(scope, d, lane), self.stride(buffer, d)) for d in dims[::-1]
                ]
        return grouped(add(*terms)) if sum(term != "0" for term in terms) > 1 else add(*terms)

    def stride(self, buffer: Buffer, dim: str) -> str:
        stride = buffer.strides[dim]
        dense: Formula = 1
        names: list[str] = []
        for inner in buffer.strides:
            if dense == stride:
                return fold(multiply, map(self.frame.size, names), "1")
            dense = times(dense, self.space.dims[inner].size)
            names.append(inner)
        return self.frame.number(stride, f"{buffer.name}_{dim_word(dim)}_stride")

    # ---- Masks: the one place that knows about padding. ----

    def exists(self, scope: Scope, dims: Axes, lane: bool = False) -> str:
        """Whether the thread's element lies inside the dims."""
        tiling = self.tiling
        lane = lane and tiling.ragged and Loop.LANE in scope.loops  # otherwise a vector is all in or all out
        padded = tiling.active_threads < tiling.threads
        conditions = [f"threadIdx.x < {tiling.active_threads}"] * padded
        for run in tiling.runs:
            if dims.isdisjoint(run.dims) or self._fits_exactly(run):
                continue
            position, extent = self.position(scope, run, lane), self.extent(run)
            size, per_pack = self.space.size(run.dims), run.threads * run.lanes
            inside = f"{position} < {extent}"
            if isinstance(size, int) and run.spread is Spread.WHOLE and run.packs > 1 and size >= per_pack:
                inside = f"(i < {size // per_pack} || {inside})"  # lets the compiler drop the test
            if tiling.ragged and run is tiling.main and lane:
                conditions.append(f"(i > 0 || {position} >= 0)" if run.packs > 1 else f"{position} >= 0")
            conditions.append(inside)
        return both(*conditions)

    def _fits_exactly(self, run: Run) -> bool:
        size = self.space.size(run.dims)
        if self.tiling.ragged:
            return False
        if run.spread is Spread.WHOLE:
            return size == run.width
        if run.spread is Spread.TEAM:  # its blocks are counted for the largest size of the class
            return size == times(self.tiling.team, run.width)
        uneven = run.spread is Spread.STEPS and self.tiling.team != 1
        return not uneven and self.space.divisor(size) % run.width == 0

    def owns(self, scope: Scope, dims: Axes, lane: bool, shared_out: Axes = frozenset()) -> str:
        """Picks one of the threads that have the same element of the dims.

        Along `shared_out`, each block has a result of its own.
        """
        conditions = []
        for run in self.tiling.runs:
            if not dims.isdisjoint(run.dims):
                conditions += [
                    f"{self.coordinate(scope, dim, lane)} == 0" for dim in run.dims if dim not in dims
                ]
                continue
            parts = [self.thread(run)]
            if shared_out.isdisjoint(run.dims):
                parts.append(self._share(scope, run))
            conditions += [f"{part} == 0" for part in parts if part != "0"]
        return both(*conditions)

    def ownership_loops(self, dims: Axes) -> Loop:
        """The loops that a write over the dims runs in: those of every run that it touches."""
        return self.loops(
            dim for run in self.tiling.runs if not dims.isdisjoint(run.dims) for dim in run.dims
        )

    def vector_alignment(self, buffer: Buffer, own: Axes) -> int | None:
        """The alignment of the buffer's vectors, if the thread's lanes are neighbours along dims of `own`."""
        tiling = self.tiling
        along = tuple(dim for dim in tiling.runs[0].dims if dim in tiling.lane_dims)
        if tiling.ragged:
            return min(16, tiling.lanes * buffer.dtype.size) if buffer in tiling.stage.streams else None
        if not along or not own.issuperset(along) or not self.space.is_dense(buffer, along):
            return None
        return self.space.alignment(buffer, along, tiling.lanes) if buffer.strides[along[0]] == 1 else None
