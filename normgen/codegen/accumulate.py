"""Adds a thread's own elements to its reducer states, in one sweep."""

from normgen.codegen.factoring import split_product
from normgen.codegen.scope import Loop, Scope
from normgen.codegen.states import State, States
from normgen.codegen.stores import Sink
from normgen.codegen.text import guarded, multiply
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Node


class Accumulation:
    def __init__(self, states: States, wanted: list[State]) -> None:
        self.states = states
        self.values = states.values
        self._multiples = self._find_multiples(wanted)
        self._swept = list(dict.fromkeys(self._multiples.get(state, (state,))[0] for state in wanted))

    def _find_multiples(self, wanted: list[State]) -> dict[State, tuple[State, Node | None]]:
        """Sums over a team's steps that differ by a fixed factor, as group norm's do by weight and rstd."""
        states, alike = self.states, dict[object, dict[State, tuple[Node, Node | None]]]()
        for state in wanted if states.tiling.stage.side else ():
            if state.reducer == "Sum" and Loop.STEP in states.loops(state):
                moving = Loop.STEP | states.folded(state)
                term, factor = split_product(state.value, self.values, moving)
                if term is not None:
                    alike.setdefault((term, states.loops(state), moving), {})[state] = term, factor
        multiples: dict[State, tuple[State, Node | None]] = {}
        for group in (group for group in alike.values() if len(group) > 1):
            over = next(iter(group)).over
            shared = {state: (State("Sum", term, over, True), by) for state, (term, by) in group.items()}
            if all(states.kept(base) == states.kept(state) for state, (base, _) in shared.items()):
                multiples |= shared
        return multiples

    def _in_chunks(self, state: State) -> bool:
        stepping = Loop.STEP in self.states.loops(state)
        return state.reducer == "Moments" or (state.reducer == "Sum" and stepping)

    def _runs(self, state: State) -> bool:
        return state.reducer == "Moments" and Loop.STEP in self.states.loops(state)

    def _for_each(self, scope: Scope, state: State, statement: str) -> None:
        span = self.states.span(state)
        with scope.inside(self.states.kept(state)) as body:
            body.emit(guarded("true" if span == 1 else f"j % {span} == 0", statement))

    def _present(self, scope: Scope, dims: frozenset[str]) -> str:
        exists = self.values.places.exists(scope, dims, lane=True)
        return "" if exists == "true" else f", {exists}"

    def begin(self, tile: Scope, body: Scope) -> list[Sink]:
        for state in self._swept:
            if state.shared:
                self.states.declare(tile, state)
            elif self._runs(state):
                name, length = self.states.name(state, "running"), self.states.kept_place(state)[1]
                tile.emit(f"ng::RunningMoments<{self.states.frame.real}> {name}[{length}];")
        return [self._sink(body, state) for state in self._swept]

    def _sink(self, scope: Scope, state: State) -> Sink:
        states, call = self.states, f"{self.states.own(state)}.add("
        if self._in_chunks(state):
            place, count = states.folded_place(state)
            c_type = f"ng::Samples<{states.frame.real}, {count}>"
            scope.emit(f"{c_type} {states.name(state, 'samples')}[{states.kept_place(state)[1]}];")
            call = f"{states.own(state, 'samples')}.put({place}, "

        def element(body: Scope) -> None:
            # Padding of a kept dim has states of its own, which nobody reads.
            value = self.values.of(body, state.value, Kind.REAL)
            body.emit(f"{call}{value}{self._present(body, state.over)});")

        return Sink(states.loops(state), element)

    def end_step(self, scope: Scope) -> None:
        for state in filter(self._in_chunks, self._swept):
            own = self.states.own(state, "running" if self._runs(state) else "")
            samples = self.states.own(state, "samples")
            if Loop.STEP in self.states.loops(state):
                self._for_each(scope, state, f"{own}.add({samples});")
            else:
                self._for_each(scope, state, f"{own} = ng::Moments<{self.states.frame.real}>::of({samples});")

    def end(self, tile: Scope) -> None:
        for state in filter(self._runs, self._swept):
            own, running = self.states.own(state), self.states.own(state, "running")
            self._for_each(tile, state, f"{own} = {running}.settled();")
        for state, (base, factor) in self._multiples.items():
            with tile.inside(self.states.kept(state)) as body:
                scale = "1" if factor is None else self.values.of(body, factor, Kind.REAL)
                present = self._present(body, state.over.difference(self.states.tiling.main.dims))
                total = multiply(f"{self.states.own(base)}.result", scale)
                body.emit(f"{self.states.own(state)}.add({total}{present});")
