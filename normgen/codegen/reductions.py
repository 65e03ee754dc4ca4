"""Reducer states: what each thread adds to them, and how far they are merged."""

from dataclasses import dataclass
from functools import reduce as fold
from itertools import groupby
from math import gcd, prod

from normgen.codegen.scope import Loop, Scope
from normgen.codegen.stores import Sink
from normgen.codegen.text import add, comment, multiply
from normgen.codegen.values import Values
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Axes, Node, Reduce
from normgen.schedule.tiling import SCRATCH_PER_THREAD, WARP, Spread, round_up

_REDUCERS = {"sum": "Sum", "mean": "Sum", "max": "Max", "min": "Min"}  # the others share Moments
_FIELDS = {"pivot": "pivot", "offset": "offset", "var": "variance()"}


@dataclass(frozen=True)
class State:
    """An array of reducer states, one for each result that a thread has a part in."""

    reducer: str
    value: Node
    over: Axes


def state_of(reduce: Reduce) -> State:
    return State(_REDUCERS.get(reduce.function, "Moments"), reduce.value, reduce.over)


class Reductions:
    def __init__(self, values: Values) -> None:
        self.values = values
        self.places = values.places
        self.frame = values.frame
        self.tiling = self.frame.tiling
        self.scratch_bytes = 0
        self.mail_bytes = 0  # that one block posts to its team at once
        stage = self.tiling.stage
        self._reduces: dict[State, list[Reduce]] = {}
        for reduce in (*stage.inner, *stage.side):
            self._reduces.setdefault(state_of(reduce), []).append(reduce)
        values.readers[Reduce] = self._result

    def _crosses(self, state: State, dims: tuple[str, ...]) -> bool:
        return state.over.issuperset(dims) and bool(dims)

    def loops(self, state: State) -> Loop:
        return self.places.loops(state.value.axes | state.over)

    def _kept(self, state: State) -> Loop:
        """The unrolled loops whose iterations have states of their own."""
        kept = Loop.NONE if self._crosses(state, self.tiling.main.dims) else Loop.PACK
        kept |= Loop.NONE if self._crosses(state, self.tiling.runs[0].dims) else Loop.LANE
        return kept & self.loops(state)

    def _count(self, loops: Loop) -> int:
        return (self.tiling.main.packs if Loop.PACK in loops else 1) * (
            self.tiling.lanes if Loop.LANE in loops else 1
        )

    @staticmethod
    def _slot(loops: Loop) -> str:
        lane = Loop.LANE in loops
        return add(
            multiply("i" if Loop.PACK in loops else "0", "LANES" if lane else "1"), "j" if lane else "0"
        )

    @staticmethod
    def _length(loops: Loop) -> str:
        return multiply("PACKS" if Loop.PACK in loops else "1", "LANES" if Loop.LANE in loops else "1")

    def _name(self, state: State, suffix: str = "") -> str:
        named = [self.values.label(node).name for node in (*self._reduces[state], state.value)]
        hint = getattr(state.value, "tensor", "") if state.reducer == "Moments" else ""
        hint = hint or next(filter(None, named), "")
        return self.frame.name((state, suffix), f"{hint}_{suffix or state.reducer.lower()}")

    def _result(self, scope: Scope, reduce: Node) -> str:
        assert isinstance(reduce, Reduce)
        state = state_of(reduce)
        # Every lane of a segment has its result, so a reader with no lane of its own takes the first.
        slot = (
            self._slot(self._kept(state))
            if self._kept(state) in scope.loops
            else self._slot(self._kept(state) & ~Loop.LANE)
        )
        text = f"{self._name(state)}[{slot}].{_FIELDS.get(reduce.function, 'result')}"
        if reduce.function == "mean":
            sizes = [
                f"{self.frame.real}({self.frame.size(dim)})" for dim in self.frame.space.ordered(reduce.over)
            ]
            text = f"({text} / {fold(lambda a, b: f'({a} * {b})', sizes)})" if sizes else text
        return text

    def declare(self, scope: Scope, state: State) -> None:
        statements = (self.values.label(reduce).statement for reduce in self._reduces[state])
        scope.emit(*map(comment, dict.fromkeys(filter(None, statements))))
        scope.emit(
            f"ng::{state.reducer}<{self.frame.real}> {self._name(state)}[{self._length(self._kept(state))}];"
        )

    def _in_chunks(self, state: State) -> bool:
        return state.reducer == "Moments" or (state.reducer == "Sum" and Loop.STEP in self.loops(state))

    def _folded(self, state: State) -> Loop:
        return self.loops(state) & (Loop.PACK | Loop.LANE) & ~self._kept(state)

    def begin_sweep(self, scope: Scope, state: State) -> Sink:
        name, slot = self._name(state), self._slot(self._kept(state))
        call = f"{name}[{slot}].add("
        if self._in_chunks(state):
            samples = self._name(state, "samples")
            c_type = f"ng::Samples<{self.frame.real}, {self._length(self._folded(state))}>"
            scope.emit(f"{c_type} {samples}[{self._length(self._kept(state))}];")
            call = f"{samples}[{slot}].put({self._slot(self._folded(state))}, "

        def element(body: Scope) -> None:
            # Padding of a kept dim has states of its own, which nobody reads.
            exists = self.places.exists(body, state.over, Loop.LANE in body.loops)
            present = "" if exists == "true" else f", {exists}"
            body.emit(f"{call}{self.values.of(body, state.value, Kind.REAL)}{present});")

        return Sink(self.loops(state), element)

    def end_sweep(self, scope: Scope, state: State) -> None:
        if not self._in_chunks(state):
            return
        slot = self._slot(self._kept(state))
        target, samples = f"{self._name(state)}[{slot}]", f"{self._name(state, 'samples')}[{slot}]"
        with scope.inside(self._kept(state)) as body:
            again = Loop.STEP in self.loops(state)
            body.emit(
                f"{target}.add({samples});"
                if again
                else f"{target} = ng::Moments<{self.frame.real}>::of({samples});"
            )

    def merge(self, scope: Scope, states: list[State], across_team: bool) -> None:
        """Merges states of one shape together, so that they share their barriers."""
        groups: dict[tuple[Axes, Loop], list[State]] = {}
        for state in states:
            groups.setdefault((state.over, self._kept(state)), []).append(state)
        for group in groups.values():
            for start in range(0, len(group), 2):  # two at a time, which the scratch memory has room for
                self._merge_alike(scope, group[start : start + 2], across_team)

    def _merge_alike(self, scope: Scope, states: list[State], across_team: bool) -> None:
        tiling, state = self.tiling, states[0]
        arrays, length = ", ".join(self._name(state) for state in states), self._count(self._kept(state))
        item = self.frame.space.real.size

        def room(count: int) -> int:
            return sum(round_up(count * item * (4 if s.reducer == "Moments" else 1), 16) for s in states)

        stride, count = 1, 1
        threaded = [run for run in tiling.runs if run.threads > 1]
        for crossed, members in groupby(threaded, lambda run: self._crosses(state, run.dims)):
            runs = list(members)
            if not crossed:
                continue
            stride, count = tiling.thread_stride(runs[0]), prod(run.threads for run in runs)
            in_warp = gcd(count, WARP // stride) if WARP % stride == 0 else 1
            shape = f"THREADS, {stride}, {count}"
            if in_warp < count:
                parts = tiling.threads // (stride * count) * stride * (count // in_warp)
                fitting = [
                    n
                    for n in range(1, length + 1)
                    if length % n == 0 and room(parts * n) <= tiling.threads * SCRATCH_PER_THREAD
                ]
                batch = max(fitting, default=1)
                self.scratch_bytes = max(self.scratch_bytes, room(parts * batch))
                shape += f", {in_warp}, {batch}"
            scope.emit(f"ng::merge_threads<{shape}>(scratch, {arrays});")

        first, segment = tiling.runs[0], 1
        if not self._crosses(state, first.dims) and not state.over.isdisjoint(first.dims):
            segment = self.frame.space.limit(state.over.intersection(first.dims)) or 0
            self.scratch_bytes = max(self.scratch_bytes, room(first.threads * length))
            scope.emit(f"ng::merge_segments<THREADS, {first.threads}, {segment}>(scratch, {arrays});")
        shared = tiling.spread(Spread.TEAM, Spread.STEPS)
        if across_team and tiling.team != 1 and self._crosses(state, shared[0].dims):
            if count == 1:
                stride = tiling.active_threads
            slots = tiling.threads // (stride * count) * stride * length // segment
            self.scratch_bytes, self.mail_bytes = (
                max(self.scratch_bytes, room(slots)),
                max(self.mail_bytes, room(slots)),
            )
            scope.emit(f"team.merge<THREADS, {stride}, {count}, {segment}>(scratch, {arrays});")

    def part(self, scope: Scope, reduce: Reduce) -> str:
        """Which of a side reduction's partial results is this block's."""
        text = "0"
        for run, count in self.tiling.partial_runs(reduce):
            if run is None:
                digit = self.places.walker(scope)
            else:
                digit = (
                    self.places.rank(scope) if run.spread is Spread.STEPS else self.places.chunk(scope, run)
                )
            text = add(multiply(text, self.frame.number(count, "count")), digit)
        return text
