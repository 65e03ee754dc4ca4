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
_MOST_SPARE = 224  # bytes for a thread; more of what prefetching leaves over is better left to L1
_PADDING = 32  # bytes after each part, as `Slots` in merge.cuh has them
_WIDE_STRIDE = 8  # threads; from here shuffles merge so few of them that shared memory alone is faster
_MOST_BATCHES = 2  # in which that still holds


class Merges:
    """Emits the merges of a stage, and counts the scratch memory and messages that they take."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.tiling = states.tiling
        self._spare = min(self.tiling.spare_shared, self.tiling.threads * _MOST_SPARE)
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
        tiling, state = self.tiling, states[0]
        groups = groupby((run for run in tiling.runs if run.threads > 1), state.crosses)
        crossed = [list(runs) for crosses, runs in groups if crosses]
        spans = [(tiling.thread_stride(runs[0]), prod(run.threads for run in runs)) for runs in crossed]
        segment = self.states.segment(state) // self.states.span(state)
        assert segment == 1 or all(state.crosses(run) for run in tiling.runs[1:] if run.threads > 1)
        in_team = across_team and self.crosses_team(state)
        in_slots = segment > 1 or (in_team and not tiling.clustered)
        stride, count = spans[-1] if spans else (tiling.active_threads, 1)
        for span in spans[:-1] if in_slots else spans:
            self._emit_threads(scope, states, *span)
        slots = self._results(stride, count) * self.states.length(state) // segment
        if in_slots:
            merged, batch = self._prepare_slots(scope, states, stride, count, segment)
            shape = [stride, count, merged, batch, segment]
            if in_team and not tiling.clustered:
                self.team_merges += 1
                self._reserve(self._bytes(states, slots + MAX_TEAM))
                scope.emit(f"if (!{self._call('team.merge', shape, states, 'job, ')}) return;")
            else:
                scope.emit(f"{self._call('ng::merge_segments', shape, states)};")
        if in_team:
            self.messages = max(self.messages, self._bytes(states, slots) // 4)
            if tiling.clustered:
                assert slots == 1, "a cluster's blocks each work on one reduction group"
                scope.emit(f"cluster.merge({', '.join(map(self.states.name, states))});")

    def _call(self, function: str, shape: list[int], states: list[State], first: str = "") -> str:
        self.merges = True
        arrays = ", ".join(map(self.states.name, states))
        return f"{function}<THREADS, {', '.join(map(str, shape))}>({first}scratch, {arrays})"

    def _reserve(self, count: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, count)

    def _batches(self, states: list[State]) -> list[int]:
        """The numbers of states of each array that could pass through shared memory together, most first."""
        length = self.states.length(states[0])
        return [n for n in range(length, 0, -1) if length % n == 0]

    def _emit_threads(self, scope: Scope, states: list[State], stride: int, count: int) -> None:
        shape, in_warp = [stride, count], _in_warp(stride, count)
        if in_warp < count:
            parts = self._results(stride, count) * (count // in_warp)
            room = self.tiling.threads * SCRATCH_PER_THREAD + self._spare
            batch = next((n for n in self._batches(states) if self._bytes(states, parts * n) <= room), 1)
            self._reserve(self._bytes(states, parts * batch))
            shape += [in_warp, batch]
        scope.emit(f"{self._call('ng::merge_threads', shape, states)};")

    def _prepare_slots(
        self, scope: Scope, states: list[State], stride: int, count: int, segment: int
    ) -> tuple[int, int]:
        """Merges as few threads beforehand as the scratch memory allows. Gives their number, and a batch."""
        tiling, batches, in_warp = self.tiling, self._batches(states), _in_warp(stride, count)
        size = tiling.space.real.size * states[0].reducer.reals
        row = len(states) * self._results(stride, count) | (segment > 1)

        def needed(merged: int, batch: int) -> int:
            return count // merged * (batch * row * size + round_up(_PADDING, size))

        whole, few = batches[0], [n for n in batches if n * _MOST_BATCHES >= batches[0]]
        ways = [(1, batch) for batch in few if stride >= _WIDE_STRIDE and whole > 2]
        ways += [(in_warp, batch) for batch in batches]
        room = tiling.scratch_limit - tiling.scan_scratch + self._spare
        fitting = (way for way in ways if needed(*way) <= room and (segment == 1 or way[1] == whole))
        merged, batch = next(fitting, (count, whole))
        if merged > 1:
            self._emit_threads(scope, states, stride, merged)
        self._reserve(needed(merged, batch))
        return merged, batch

    def _results(self, stride: int, count: int) -> int:
        return self.tiling.threads // (stride * count) * stride


def _in_warp(stride: int, count: int) -> int:
    """How many of `count` threads that lie `stride` apart can merge by shuffles."""
    return gcd(count, WARP // stride) if WARP % stride == 0 else 1
