"""Adds a thread's own elements to its reducer states, in one sweep."""

from normgen.codegen.factoring import split_product
from normgen.codegen.scope import Loop, Scope
from normgen.codegen.states import State, States, length, slot
from normgen.codegen.stores import Sink
from normgen.codegen.text import multiply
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

    def _present(self, scope: Scope, dims: frozenset[str]) -> str:
        exists = self.values.places.exists(scope, dims, lane=True)
        return "" if exists == "true" else f", {exists}"

    def begin(self, tile: Scope, body: Scope) -> list[Sink]:
        for state in self._swept:
            if state.shared:
                self.states.declare(tile, state)
        return [self._sink(body, state) for state in self._swept]

    def _sink(self, scope: Scope, state: State) -> Sink:
        states, call = self.states, f"{self.states.own(state)}.add("
        if self._in_chunks(state):
            c_type = f"ng::Samples<{states.frame.real}, {length(states.folded(state))}>"
            scope.emit(f"{c_type} {states.name(state, 'samples')}[{length(states.kept(state))}];")
            call = f"{states.own(state, 'samples')}.put({slot(states.folded(state))}, "

        def element(body: Scope) -> None:
            # Padding of a kept dim has states of its own, which nobody reads.
            value = self.values.of(body, state.value, Kind.REAL)
            body.emit(f"{call}{value}{self._present(body, state.over)});")

        return Sink(states.loops(state), element)

    def end_step(self, scope: Scope) -> None:
        for state in filter(self._in_chunks, self._swept):
            own, samples = self.states.own(state), self.states.own(state, "samples")
            with scope.inside(self.states.kept(state)) as body:
                if Loop.STEP in self.states.loops(state):
                    body.emit(f"{own}.add({samples});")
                else:
                    body.emit(f"{own} = ng::Moments<{self.states.frame.real}>::of({samples});")

    def end(self, tile: Scope) -> None:
        for state, (base, factor) in self._multiples.items():
            with tile.inside(self.states.kept(state)) as body:
                scale = "1" if factor is None else self.values.of(body, factor, Kind.REAL)
                present = self._present(body, state.over.difference(self.states.tiling.main.dims))
                total = multiply(f"{self.states.own(base)}.result", scale)
                body.emit(f"{self.states.own(state)}.add({total}{present});")
