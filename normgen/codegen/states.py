"""The arrays of reducer states that a thread keeps: their names, lengths and results."""

from dataclasses import dataclass
from math import gcd

from normgen.codegen.scope import UNROLLED, Loop, Scope
from normgen.codegen.text import add, comment, multiply
from normgen.codegen.values import Values
from normgen.ir.nodes import Axes, Node, Reduce
from normgen.schedule.tiling import Run

_REDUCERS = {"sum": "Sum", "mean": "Sum", "max": "Max", "min": "Min"}  # the others share Moments
_FIELDS = {"pivot": "pivot", "offset": "offset", "var": "variance()"}


@dataclass(frozen=True)
class State:
    """An array with one reducer state for each result that a thread has a part in."""

    reducer: str
    value: Node
    over: Axes
    shared: bool = False  # no reduction's own: several sums are multiples of it

    def crosses(self, run: Run) -> bool:
        return bool(run.dims) and self.over.issuperset(run.dims)


def state_of(reduce: Reduce) -> State:
    return State(_REDUCERS.get(reduce.function, "Moments"), reduce.value, reduce.over)


def _place(loops: Loop, lane: str, lanes: str) -> tuple[str, str]:
    return (
        (add(multiply("i", lanes), lane), multiply("PACKS", lanes)) if Loop.PACK in loops else (lane, lanes)
    )


class States:
    def __init__(self, values: Values) -> None:
        self.values = values
        self.frame = values.frame
        self.tiling = self.frame.tiling
        self._reduces: dict[State, list[Reduce]] = {}
        for reduce in (*self.tiling.stage.inner, *self.tiling.stage.side):
            self._reduces.setdefault(state_of(reduce), []).append(reduce)
        values.readers[Reduce] = self._result

    def loops(self, state: State) -> Loop:
        return self.values.places.loops(state.value.axes | state.over)

    def kept(self, state: State) -> Loop:
        """The unrolled loops whose iterations have states of their own."""
        packs = Loop.NONE if state.crosses(self.tiling.main) else Loop.PACK
        lanes = Loop.NONE if state.crosses(self.tiling.runs[0]) else Loop.LANE
        return (packs | lanes) & self.loops(state)

    def folded(self, state: State) -> Loop:
        """The unrolled loops whose iterations all add to one state."""
        return self.loops(state) & UNROLLED & ~self.kept(state)

    def segment(self, state: State) -> int:
        """How many neighbouring columns of the first run have one result, as a group's channels do."""
        first = self.tiling.runs[0]
        return 1 if state.crosses(first) else self.frame.space.typical(state.over.intersection(first.dims))

    def span(self, state: State) -> int:
        """How many neighbouring lanes share a state, where lanes are kept apart."""
        apart = Loop.LANE in self.kept(state) and not state.shared
        return gcd(self.segment(state), self.tiling.lanes) if apart else 1

    def kept_place(self, state: State, within: Loop = UNROLLED) -> tuple[str, str]:
        """This iteration's place in the array of states, and the array's length."""
        loops, span = self.kept(state) & within, self.span(state)
        lanes = ("j", "LANES") if span == 1 else (f"j / {span}", f"LANES / {span}")
        return _place(loops, *(lanes if Loop.LANE in loops else ("0", "1")))

    def folded_place(self, state: State) -> tuple[str, str]:
        """This iteration's place among the values that add to one state, and their number."""
        loops, span = self.folded(state), self.span(state)
        lanes = ("0", "1") if span == 1 else (f"j % {span}", str(span))
        return _place(loops, *(("j", "LANES") if Loop.LANE in loops else lanes))

    def name(self, state: State, suffix: str = "") -> str:
        names = [self.values.label(node).name for node in (*self._reduces.get(state, ()), state.value)]
        if state.reducer == "Moments":  # several results, so none of their names fits
            names = [getattr(state.value, "tensor", ""), names[-1]]
        hint = next(filter(None, names), "")
        return self.frame.name((state, suffix), f"{hint}_{suffix or state.reducer.lower()}")

    def own(self, state: State, suffix: str = "") -> str:
        """This iteration's element of the array."""
        return f"{self.name(state, suffix)}[{self.kept_place(state)[0]}]"

    def declare(self, scope: Scope, state: State) -> None:
        statements = (self.values.label(reduce).statement for reduce in self._reduces.get(state, ()))
        scope.emit(*map(comment, dict.fromkeys(filter(None, statements))))
        scope.emit(f"ng::{state.reducer}<{self.frame.real}> {self.name(state)}[{self.kept_place(state)[1]}];")

    def _result(self, scope: Scope, reduce: Node) -> str:
        assert isinstance(reduce, Reduce)
        state, frame = state_of(reduce), self.frame
        # Every lane of a segment has its result, so a reader with no lane of its own takes the first.
        place = self.kept_place(state, scope.loops)[0]
        text = f"{self.name(state)}[{place}].{_FIELDS.get(reduce.function, 'result')}"
        if reduce.function != "mean" or not reduce.over:
            return text
        count = " * ".join(f"{frame.real}({frame.size(dim)})" for dim in frame.space.ordered(reduce.over))
        return f"({text} / {count})" if len(reduce.over) == 1 else f"({text} / ({count}))"
