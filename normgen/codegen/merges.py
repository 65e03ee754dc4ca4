"""Merges reducer states across the threads, the columns and the blocks that share a result."""

from itertools import groupby
from math import gcd, prod

from normgen.codegen.scope import Scope
from normgen.codegen.states import State, States
from normgen.ir.nodes import Axes
from normgen.ir.reductions import Reducer
from normgen.schedule.loop_ir.nest import Loops
from normgen.schedule.loop_ir.tiling import MAX_TEAM, SCRATCH_PER_THREAD, WARP, Spread, round_up

_AT_ONCE = 2  # arrays of states, which is what the scratch memory has room for


class Merges:
    """Emits the merges of a stage, and counts the scratch memory and messages that they take."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.tiling = states.tiling
        self.merges = False  # whether any thread does with another
        self.scratch_bytes = 0
        self.messages = 0  # that one block posts to its team at once
        self.team_merges = 0  # in one tile

    def crosses_team(self, state: State) -> bool:
        tiling = self.tiling
        return tiling.blocks_synchronize and state.crosses(*tiling.spread(Spread.TEAM, Spread.STEPS))

    def emit(self, scope: Scope, states: list[State], across_team: bool) -> None:
        """States of one shape are merged together, so that they share their barriers."""
        is_first = across_team and not self.team_merges and any(map(self.crosses_team, states))
        if is_first and self.tiling.synchronizes_grid:
            scope.emit("team.look_at_gate(job);")
        groups: dict[tuple[Reducer, Axes, Loops], list[State]] = {}
        for state in states:
            groups.setdefault((state.reducer, state.over, self.states.kept(state)), []).append(state)
        for group in groups.values():
            for start in range(0, len(group), _AT_ONCE):
                self._emit_alike(scope, group[start : start + _AT_ONCE], across_team)

    def _bytes(self, states: list[State], count: int) -> int:
        """Of `count` states of each array, as `each_array` in merge.cuh lays them out."""
        real = self.tiling.space.real.size
        return sum(round_up(count * real * state.reducer.reals, 16) for state in states)

    def _emit_alike(self, scope: Scope, states: list[State], across_team: bool) -> None:
        tiling, state, length = self.tiling, states[0], self.states.length(states[0])
        arrays = ", ".join(map(self.states.name, states))

        def call(function: str, shape: list[int], scratch_states: int, statement: str = "{}({});") -> None:
            self.merges = True
            self.scratch_bytes = max(self.scratch_bytes, self._bytes(states, scratch_states))
            scope.emit(
                statement.format(f"{function}<THREADS, {', '.join(map(str, shape))}>", f"scratch, {arrays}")
            )

        stride, count = tiling.active_threads, 1
        for crossed, neighbours in groupby((run for run in tiling.runs if run.threads > 1), state.crosses):
            runs = list(neighbours)
            if not crossed:
                continue
            stride, count = tiling.thread_stride(runs[0]), prod(run.threads for run in runs)
            in_warp = gcd(count, WARP // stride) if WARP % stride == 0 else 1
            if in_warp == count:
                call("ng::merge_threads", [stride, count], 0)
                continue
            parts = self._results(stride, count) * (count // in_warp)
            room = tiling.threads * SCRATCH_PER_THREAD
            batches = (n for n in range(1, length + 1) if length % n == 0)
            batch = max((n for n in batches if self._bytes(states, parts * n) <= room), default=1)
            call("ng::merge_threads", [stride, count, in_warp, batch], parts * batch)

        first, segment = tiling.runs[0], self.states.segment(state) // self.states.span(state)
        if segment > 1:
            assert all(state.crosses(run) for run in tiling.runs[1:] if run.threads > 1)
            call("ng::merge_segments", [first.threads, segment], first.threads * length)
        if across_team and self.crosses_team(state):
            slots = self._results(stride, count) * length // segment
            self.messages = max(self.messages, self._bytes(states, slots) // 4)
            if tiling.clustered:
                assert slots == 1, "a cluster's blocks each work on one reduction group"
                scope.emit(f"cluster.merge({arrays});")
            else:
                self.team_merges += 1
                call("team.merge", [stride, count, segment], slots + MAX_TEAM, "if (!{}(job, {})) return;")

    def _results(self, stride: int, count: int) -> int:
        return self.tiling.threads // (stride * count) * stride
