"""The arrays of reducer states that a thread keeps: their names, lengths and results."""

from dataclasses import dataclass
from math import gcd

from normgen.codegen.frame import flattened
from normgen.codegen.naming import name_for
from normgen.codegen.scope import Counter, Scope
from normgen.codegen.text import comment
from normgen.codegen.values import Values
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Axes, Node, Reduce
from normgen.ir.reductions import REDUCTIONS, Reducer, reducer_of
from normgen.schedule.loop_ir.nest import ROLLED, Loops, iterations
from normgen.schedule.loop_ir.tiling import Run


@dataclass(frozen=True)
class State:
    """An array with one reducer state for each result that a thread has a part in."""

    reducer: Reducer
    value: Node
    over: Axes
    shared: bool = False  # no reduction's own: several sums are multiples of it

    def crosses(self, run: Run) -> bool:
        return bool(run.dims) and self.over.issuperset(run.dims)

    @property
    def kind(self) -> Kind:
        return self.reducer.kind

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.value.operands if self.reducer.takes_operands else (self.value,)


def state_of(reduce: Reduce) -> State:
    return State(reducer_of(reduce), reduce.value, reduce.over)


class States:
    """Names, declares and indexes a stage's arrays of reducer states."""

    def __init__(self, values: Values) -> None:
        self.values, self.frame, self.signature, self.nest = (
            values,
            values.frame,
            values.signature,
            values.nest,
        )
        self.tiling = tiling = self.frame.tiling
        self._vector_loop = self.nest.vector_loops.get(tiling.runs[0])
        self._reduces: dict[State, list[Reduce]] = {}
        for reduce in (*tiling.stage.nodes, *(write.value for write in tiling.partials)):
            if isinstance(reduce, Reduce):
                self._reduces.setdefault(state_of(reduce), []).append(reduce)
        values.readers[Reduce] = self._result

    def loops(self, state: State) -> Loops:
        return self.nest.of(state.value.axes | state.over)

    def kept(self, state: State) -> Loops:
        """The unrolled loops whose iterations have states of their own."""
        loops = (
            loop
            for of in (self.nest.pack_loops, self.nest.vector_loops)
            for run, loop in of.items()
            if not state.crosses(run)
        )
        return self.loops(state).intersection(loops)

    def folded(self, state: State) -> Loops:
        """The unrolled loops whose iterations all add to one state."""
        return self.loops(state) - ROLLED - self.kept(state)

    def segment(self, state: State) -> int:
        """How many neighbouring columns of the first run have one result, as a group's channels do."""
        first = self.tiling.runs[0]
        return 1 if state.crosses(first) else self.frame.space.typical(state.over.intersection(first.dims))

    def span(self, state: State) -> int:
        """How many neighbours in a vector share a state, where its elements are kept apart."""
        apart = self._vector_loop in self.kept(state) and not state.shared
        return gcd(self.segment(state), self.tiling.vector_width) if apart else 1

    def length(self, state: State) -> int:
        return iterations(self.kept(state)) // self.span(state)

    def kept_place(self, state: State, within: Loops | None = None) -> Counter:
        """This iteration's place in the array of states, and the array's length.

        Every element of a segment has its result, so a reader outside a loop takes the first.
        """
        counters, span = [], self.span(state)
        for loop in sorted(self.kept(state)):
            name, bound = self.frame.counters[loop]
            if loop == self._vector_loop and span > 1:
                name, bound = f"{name} / {span}", f"{bound} / {span}"
            counters.append(Counter(name if within is None or loop in within else "0", bound))
        return flattened(counters)

    def folded_place(self, state: State) -> Counter:
        """This iteration's place among the values that add to one state, and their number."""
        span = self.span(state)
        within_span = [Counter(f"j % {span}", str(span))] if span > 1 else []
        return flattened([self.frame.flat(self.folded(state)), *within_span])

    def name(self, state: State, suffix: str = "") -> str:
        reduces = self._reduces.get(state, [])
        # A state with several results is named after its value.
        names = [self.values.label(reduce).name for reduce in reduces if len(reduces) == 1]
        hint = next(filter(None, names), None) or name_for(state.operands[-1], self.frame.space.labels)
        return self.signature.name((state, suffix), f"{hint}_{suffix or state.reducer.name.lower()}")

    def own(self, state: State, suffix: str = "") -> str:
        """This iteration's element of the array."""
        return f"{self.name(state, suffix)}[{self.kept_place(state).name}]"

    def declare(self, scope: Scope, state: State) -> None:
        statements = (self.values.label(reduce).statement for reduce in self._reduces.get(state, ()))
        scope.emit(*map(comment, dict.fromkeys(filter(None, statements))))
        c_type = f"ng::{state.reducer.name}<{self.signature.type_of(state.kind)}>"
        scope.emit(f"{c_type} {self.name(state)}[{self.kept_place(state).bound}];")

    def _result(self, scope: Scope, reduce: Node) -> str:
        assert isinstance(reduce, Reduce)
        state, signature, finish = state_of(reduce), self.signature, REDUCTIONS[reduce.function].finish
        dims = self.frame.space.ordered(reduce.over) if "{count}" in finish else []
        counts = [f"{signature.real}({signature.size(dim)})" for dim in dims] or ["1"]
        count = counts[0] if len(counts) == 1 else f"({' * '.join(counts)})"
        return finish.format(
            state=f"{self.name(state)}[{self.kept_place(state, scope.loops).name}]", count=count
        )
