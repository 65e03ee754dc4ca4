"""How often a thread comes to each node of a stage, and how many threads are at work together."""

from collections import Counter
from functools import cached_property
from math import ceil, log2, prod, sqrt

import numpy as np

from normgen.ir.graph import depths, walk
from normgen.ir.nodes import Node, Reduce
from normgen.schedule.int_expr import IntExpr, ceil_div
from normgen.schedule.loop_ir.effects import Lookup
from normgen.schedule.loop_ir.nest import STEP, TILE, TURN, Loop, Loops, Nest, iterations
from normgen.schedule.loop_ir.registers import registers_needed
from normgen.schedule.loop_ir.stage import Sink, domain_of
from normgen.schedule.loop_ir.tiling import REGISTERS_PER_SM, Spread, Tiling, round_up
from normgen.schedule.target import Target


class LoopCounts:
    """The trip counts and the occupancy of one tiling on one GPU, at typical sizes."""

    def __init__(self, tiling: Tiling, target: Target) -> None:
        self.tiling, self.nest, self._target = tiling, Nest(tiling), target
        self.stage, self.space, self.profile = tiling.stage, tiling.space, target.profile
        self.blocks = self.typical(tiling.blocks)
        self.trips: dict[Loop, float] = {
            TILE: ceil(self.typical(tiling.count(Spread.PERSISTENT)) / self.typical(tiling.workers)),
            STEP: 0 if self.stage.is_overflow_fixup else self.typical(self.steps),
            TURN: self._turns(),
        }

    def _turns(self) -> float:
        stage, most = self.stage, self.typical(self.tiling.count(Spread.TURNS))
        if not stage.may_end_turns_early:
            return most
        (filled,) = (self.space.filled[dim] for dim in stage.rolled)
        if not filled.at_random:
            longest = prod(self._longest(*each) for each in filled.lengths.items())
            return max(1, longest / stage.turn_packs)
        # A warp goes on to the end of the fullest of its buckets.
        sharing = (n for run, n in self.tiling.in_a_warp if not filled.count.axes.isdisjoint(run.dims))
        buckets = iterations(self.nest.of(filled.count.axes)) * prod(sharing)
        return min(most, 0.5 + (filled.usual + sqrt(filled.usual) * log2(buckets) / 2) / stage.turn_packs)

    def _longest(self, dim: str, lengths: np.ndarray) -> float:
        """On average, among the threads that wait for each other."""
        run = self.nest.run_of[dim]
        threads = run.threads if self.stage.block_reductions else dict(self.tiling.in_a_warp).get(run, 1)
        taken = threads * run.vector_width * run.packs
        neighbours = max(1, taken // self.space.typical(run.dims[: run.dims.index(dim)]))
        return float(np.maximum.reduceat(lengths, np.arange(0, len(lengths), neighbours)).mean())

    def typical(self, expression: IntExpr) -> int:
        return self.space.estimate(expression, self._target.sms)

    @property
    def steps(self) -> IntExpr:
        return ceil_div(self.tiling.count(Spread.STEPS), self.tiling.team)

    @property
    def all_trips(self) -> float:
        """How often a thread runs the code inside all three rolled loops."""
        return prod(max(trips, 1) for trips in self.trips.values())

    def of_loops(self, loops: Loops) -> float:
        return prod(loop.length or self.trips[loop] for loop in loops)

    def sweeps(self, node: Node) -> int:
        """What changes in a loop over steps or turns is computed again each time that the loop runs."""
        return max(self.passes[STEP][1][node], 1) * max(self.passes[TURN][1][node], 1)

    @cached_property
    def passes(self) -> dict[Loop, tuple[int, Counter[Node]]]:
        """For each of the two loops: how often it runs, and in how many of those runs each node is needed."""
        return {loop: self._passes(loop) for loop in (STEP, TURN)}

    def _passes(self, loop: Loop) -> tuple[int, Counter[Node]]:
        stage, nest = self.stage, self.nest
        if not self.tiling.spread(Spread.STEPS if loop is STEP else Spread.TURNS):
            return 0, Counter()

        def ends_it(node: Node) -> bool:
            return isinstance(node, Reduce) and loop in nest.of(node.over) - nest.of(node.axes)

        rounds = depths(stage.nodes, ends_it)
        by_round: dict[int, list[Node]] = {}
        sinks: list[Sink] = [*stage.thread_reductions, *stage.sinks]
        for sink in sinks:
            if loop in nest.of(domain_of(sink)) and (
                not isinstance(sink, Reduce) or ends_it(sink) or sink in stage.partial_reductions
            ):
                by_round.setdefault(max(rounds[o] for o in sink.operands), []).extend(sink.operands)
        counts: Counter[Node] = Counter()
        for roots in by_round.values():
            needed = {stage.source_of(n) if isinstance(n, Lookup) else n for n in walk(roots, stop=ends_it)}
            counts.update(node for node in needed if loop in nest.of(node.axes))
        return len(by_round), counts

    @cached_property
    def registers(self) -> int:
        """That a thread would like to have."""
        return registers_needed(self.nest).total

    @cached_property
    def resident_blocks(self) -> int:
        tiling, target = self.tiling, self._target
        registers = round_up(min(self.registers + 8, tiling.allowed_registers), 8)
        prefetched = tiling.depth * tiling.threads * sum(map(self.nest.slot_bytes, tiling.prefetched))
        prefetched += sum(self.nest.transposed_stores.values())
        by_threads = min(target.limits.threads, REGISTERS_PER_SM // registers) // tiling.threads
        by_memory = target.shared_bytes // (prefetched + 1024)
        return target.sms * max(1, min(by_threads, by_memory, target.limits.blocks))

    @property
    def resident_threads(self) -> int:
        """On one SM."""
        return self.resident_blocks // self._target.sms * self.tiling.threads
