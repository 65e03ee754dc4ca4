"""Adds a thread's own elements to its reducer states."""

from normgen.codegen.factoring import split_product
from normgen.codegen.scope import Scope
from normgen.codegen.states import State, States
from normgen.codegen.sweep import Visitor
from normgen.codegen.text import guarded, multiply
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Axes, Node
from normgen.ir.reductions import SUM
from normgen.schedule.loop_ir.nest import ROLLED, STEP, TILE, TURN, iterations
from normgen.schedule.loop_ir.space import MEMBER

_LONG_CHUNK = 16  # values, from which it pays to test once that all are present
# Reals of its state. With no more than that, a loop waits for memory and the test only slows it.
_ONE_SOFTMAX = 2


class Accumulation:
    """For states that are declared together, outside the rolled loops that add to them."""

    def __init__(self, states: States, scope: Scope, wanted: list[State]) -> None:
        self.states, self.values, self._scope = states, states.values, scope
        self._masked: set[State] = set()
        self._multiples = self._find_multiples(wanted)
        self.swept = list(dict.fromkeys(self._multiples.get(state, (state,))[0] for state in wanted))
        for state in dict.fromkeys([*wanted, *self.swept]):
            states.declare(scope, state)
        for state in filter(self._runs, self.swept):
            name, length = states.name(state, "running"), states.kept_place(state).bound
            scope.emit(f"ng::{state.reducer.running}<{states.signature.real}> {name}[{length}];")

    def _find_multiples(self, wanted: list[State]) -> dict[State, tuple[State, Node | None]]:
        """Sums over a team's steps that differ by a fixed factor, as group norm's do by weight and rstd."""
        states, alike = self.states, dict[object, dict[State, tuple[Node, Node | None]]]()
        stage = states.tiling.stage
        for state in wanted if stage.partial_reductions and not stage.serial else ():
            if state.reducer is SUM and STEP in states.loops(state) - self._scope.loops:
                moving = states.folded(state) | {STEP}
                term, factor = split_product(state.value, self.values, moving)
                if term is not None:
                    alike.setdefault((term, states.loops(state), moving), {})[state] = term, factor
        multiples: dict[State, tuple[State, Node | None]] = {}
        for group in (group for group in alike.values() if len(group) > 1):
            over = next(iter(group)).over
            shared = {state: (State(SUM, term, over, True), by) for state, (term, by) in group.items()}
            if all(states.kept(base) == states.kept(state) for state, (base, _) in shared.items()):
                multiples |= shared
        return multiples

    def _in_chunks(self, state: State) -> bool:
        """A long sum stays accurate if its loop adds a chunk at a time."""
        looped = (self.states.loops(state) - self._scope.loops) & {STEP, TURN}
        return state.reducer.in_chunks or (state.reducer is SUM and STEP in looped)

    def _runs(self, state: State) -> bool:
        looped = (self.states.loops(state) | {TILE}) & ROLLED - self._scope.loops
        return bool(state.reducer.running and looped)

    def _for_each(self, scope: Scope, state: State, statement: str) -> None:
        span = self.states.span(state)
        with scope.inside(self.states.kept(state)) as body:
            body.emit(guarded("true" if span == 1 else f"j % {span} == 0", statement))

    def _present(self, scope: Scope, dims: Axes) -> str:
        exists = self.values.places.exists(scope, dims, scope.loops)
        return "" if exists == "true" else f", {exists}"

    def visitor(self, scope: Scope, state: State) -> Visitor:
        states, real = self.states, self.states.signature.type_of(state.kind)
        call = f"{states.own(state)}.add("
        if self._in_chunks(state):
            place, count = states.folded_place(state)
            c_type = f"ng::Samples<{real if len(state.operands) == 1 else f'ng::Pair<{real}>'}, {count}>"
            scope.emit(f"{c_type} {states.name(state, 'samples')}[{states.kept_place(state).bound}];")
            call = f"{states.own(state, 'samples')}.put({place}, "

        def element(body: Scope) -> None:
            # Padding of a kept dim has states of its own, which nobody reads.
            texts = [self.values.of(body, operand, state.kind) for operand in state.operands]
            value = texts[0] if len(texts) == 1 else f"{{{', '.join(texts)}}}"
            body.emit(f"{call}{value}{(present := self._present(body, state.over))});")
            if present and not states.tiling.ragged:
                self._masked.add(state)

        return Visitor(states.loops(state), element)

    def end_sweep(self, scope: Scope, state: State) -> None:
        if not self._in_chunks(state):
            return
        states = self.states
        own, samples = states.own(state, "running" if self._runs(state) else ""), states.own(state, "samples")
        if state.reducer.running and not self._runs(state):
            self._for_each(
                scope, state, f"{own} = ng::{state.reducer.name}<{states.signature.real}>::of({samples});"
            )
        elif self._is_padded(scope, state):
            self._for_each(scope, state, f"ng::add_step({own}, {samples});")
        else:
            self._for_each(scope, state, f"{own}.add({samples});")

    def _is_padded(self, scope: Scope, state: State) -> bool:
        """Whether a loop adds long chunks of exponentials, of which only the last few may have padding."""
        is_long = state.reducer.takes_operands and iterations(self.states.folded(state)) >= _LONG_CHUNK
        is_busy = sum(each.reducer.reals for each in self.swept if each.reducer.takes_operands) > _ONE_SOFTMAX
        return (
            is_long and is_busy and bool(scope.loops & ROLLED - self._scope.loops) and state in self._masked
        )

    def end(self, scope: Scope) -> None:
        for state in filter(self._runs, self.swept):
            own, running = self.states.own(state), self.states.own(state, "running")
            self._for_each(scope, state, f"{own} = {running}.settled();")
        for state, (base, factor) in self._multiples.items():
            with scope.inside(self.states.kept(state)) as body:
                scale = "1" if factor is None else self.values.of(body, factor, Kind.REAL)
                present = self._present(body, state.over.difference(self.states.tiling.main.dims))
                if MEMBER in state.over:  # the factor of an empty segment may be NaN
                    present = f", {self.states.signature.size(MEMBER)} > 0"
                total = multiply(f"{self.states.own(base)}.result", scale)
                body.emit(f"{self.states.own(state)}.add({total}{present});")
