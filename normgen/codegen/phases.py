"""Orders the work inside a loop into phases, between which reductions finish, and opens inner loops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from normgen.codegen.accumulate import Accumulation
from normgen.codegen.loads import Loads
from normgen.codegen.lookahead import emit_lookahead
from normgen.codegen.merges import Merges
from normgen.codegen.scans import Scans
from normgen.codegen.scope import Scope
from normgen.codegen.states import State, state_of
from normgen.codegen.stores import Stores
from normgen.codegen.sweep import sweep
from normgen.codegen.values import is_computed
from normgen.ir.graph import walk
from normgen.ir.nodes import Load, Node, Reduce, Scan
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.nest import ROLLED, STEP, TILE, TURN, Loop, Loops
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import Spread


class Addition(NamedTuple):
    """Of elements to a state that was declared further out."""

    state: State
    accumulation: Accumulation

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.state.operands


Task = Write | Addition
# (the body of a loop over steps, how many such loops came before, whether it is the last) -> the loop
StepLoop = Callable[[list[str], int, bool], list[str]]


@dataclass
class _Phase:
    states: dict[State, None] = field(default_factory=dict)  # that start and finish in it
    tasks: list[Task] = field(default_factory=list)
    scans: list[Scan] = field(default_factory=list)  # that run at its end

    @property
    def operands(self) -> list[Node]:
        users: list[State | Task | Scan] = [*self.states, *self.tasks, *self.scans]
        return [operand for user in users for operand in user.operands]


class Phases:
    """Emits the body of a loop as sweeps, with a round of merges after each."""

    def __init__(self, loads: Loads, stores: Stores, merges: Merges, step_loop: StepLoop) -> None:
        self._scans = Scans(loads.values)
        self.loads, self.stores, self.merges, self._step_loop = loads, stores, merges, step_loop
        self.values, self.states, self.nest = loads.values, merges.states, loads.nest
        self.tiling, self.stage = loads.tiling, loads.tiling.stage
        self._partial = {state_of(w.value) for w in self.tiling.partials if isinstance(w.value, Reduce)}
        self._step_loops = 0

    def run(self, scope: Scope, tasks: list[Task]) -> None:
        """Every reduction that the tasks need is found here, unless it changes in a loop further in."""
        phases = self._phases(scope, tasks)
        if scope.loops == {TILE} and self.tiling.lookahead:
            emit_lookahead(scope, self.values.places.blocks)
        for number, phase in enumerate(phases):
            if scope.loops == {TILE} and (phase.states or phase.tasks):
                scope.emit("")
            accumulation = Accumulation(self.states, scope, list(phase.states))
            due = [*(Addition(state, accumulation) for state in accumulation.swept), *phase.tasks]
            self._sweep(
                scope, [task for task in due if self._next_loop(scope, task) is None], phases[number + 1 :]
            )
            if stepped := [task for task in due if self._next_loop(scope, task) == STEP]:
                self._steps(
                    scope,
                    stepped,
                    is_last=not any(self._opens(scope, later, STEP) for later in phases[number + 1 :]),
                )
            if turned := [task for task in due if self._next_loop(scope, task) == TURN]:
                self._turns(scope, turned)
            accumulation.end(scope)
            self.merges.emit(
                scope, [state for state in phase.states if state not in self._partial], across_team=True
            )
            self.merges.emit(
                scope, [state for state in phase.states if state in self._partial], across_team=False
            )
            for state in phase.states:
                scope.define(state, "finished")
            for scan in phase.scans:
                self.load_ahead(scope, list(scan.operands))
                self._scans.emit(scope, scan)

    def _is_finished(self, scope: Scope, node: Node) -> bool:
        return scope.find(state_of(node) if isinstance(node, Reduce) else node) is not None

    def _loops(self, user: Task | State) -> Loops:
        if isinstance(user, Write):
            return self.nest.owning(user.domain)
        return self.states.loops(user.state if isinstance(user, Addition) else user)

    def _next_loop(self, scope: Scope, user: Task | State) -> Loop | None:
        return min((self._loops(user) & ROLLED) - scope.loops, default=None)

    def _opens(self, scope: Scope, phase: _Phase, loop: Loop) -> bool:
        return any(loop in self._loops(user) - scope.loops for user in (*phase.states, *phase.tasks))

    def _phases(self, scope: Scope, tasks: list[Task]) -> list[_Phase]:
        phases, rounds = [_Phase()], dict[Node, int]()
        for node in walk(
            (o for task in tasks for o in task.operands), stop=lambda n: self._is_finished(scope, n)
        ):
            rounds[node] = max((rounds.get(operand, 0) for operand in node.operands), default=0)
            if self._is_finished(scope, node):
                rounds[node] = 0
            elif isinstance(node, Reduce | Scan) and self.nest.of(node.axes) & ROLLED <= scope.loops:
                if isinstance(node, Scan):
                    phases[rounds[node]].scans.append(node)
                else:
                    phases[rounds[node]].states[state_of(node)] = None
                rounds[node] += 1
                phases += [_Phase() for _ in range(len(phases), rounds[node] + 1)]
        earliest = {task: max(rounds[operand] for operand in task.operands) for task in tasks}
        # A team may repeat all that comes before its last merge.
        merging = (n for n, phase in enumerate(phases, 1) if any(map(self.merges.crosses_team, phase.states)))
        final = max(merging, default=0) if self.tiling.synchronizes_grid else 0
        for task in tasks:
            waits = isinstance(task, Write) and task not in self.tiling.early_writes
            phases[max(earliest[task], final if waits else 0)].tasks.append(task)
        # Where elements are read again, nothing may overwrite them before the last time.
        for loop in (STEP, TURN):
            opening = [phase for phase in phases if self._opens(scope, phase, loop)]
            for phase in opening[:-1]:
                early = [
                    t for t in phase.tasks if isinstance(t, Write) and loop in self._loops(t) - scope.loops
                ]
                early = [write for write in early if not self.stage.reads_back(write)]
                phase.tasks = [task for task in phase.tasks if task not in early]
                opening[-1].tasks += early
        return phases

    def load_ahead(self, scope: Scope, roots: list[Node]) -> None:
        """Starts every load that is due: streams first, so that an output may be their memory."""
        nodes = walk(roots, stop=lambda node: self._is_finished(scope, node))
        waiting: set[Node] = set()  # for a reduction
        for node in nodes:
            if not self._is_finished(scope, node) and (
                isinstance(node, Reduce | Scan) or not waiting.isdisjoint(node.operands)
            ):
                waiting.add(node)
        found = (
            self.stage.source_of(node) for node in nodes if isinstance(node, Read) and node not in waiting
        )
        reads = [read for read in found if self.nest.of(read.axes) & ROLLED <= scope.loops]
        for read in sorted(reads, key=lambda read: not self.stage.is_streamed(read)):
            if isinstance(read, Load):
                self.loads.ensure(scope, read)
        if self.loads.table is not None and STEP in scope.loops and not scope.find("table"):
            scope.emit("if (step == 0) table.await();")
            scope.define("table", "filled")
        # Those that wait for no other lookup go first, so that their latencies overlap.
        lookups = [
            read
            for read in reads
            if isinstance(read, Lookup) and (read is not self.tiling.shared_table or STEP in scope.loops)
        ]
        for read in sorted(lookups, key=lambda read: any(isinstance(n, Lookup) for n in walk(read.operands))):
            self.loads.ensure(scope, read)

    def _sweep(self, scope: Scope, tasks: list[Task], later: list[_Phase]) -> None:
        roots = [operand for task in tasks for operand in task.operands]
        self.load_ahead(scope, roots)
        now = walk(roots, stop=lambda node: isinstance(node, Reduce) or self._is_finished(scope, node))
        dear = {node for node in now if node in self.values.dear and is_computed(node)}
        if dear and later:
            again = set(
                walk(
                    (o for phase in later for o in phase.operands),
                    lambda n: n in dear or self._is_finished(scope, n),
                )
            )
            kept = (
                node for node in now if node in dear and node in again and self.values.loops(node) - ROLLED
            )
            self.values.keep(scope, *kept)  # each phase would otherwise work them out again
        additions = [task for task in tasks if isinstance(task, Addition)]
        visitors = [accumulation.visitor(scope, state) for state, accumulation in additions]
        sweep(scope, visitors + [self.stores.visitor(task) for task in tasks if isinstance(task, Write)])
        for state, accumulation in additions:
            accumulation.end_sweep(scope, state)

    def _body(self, scope: Scope, loop: Loop, tasks: list[Task]) -> list[str]:
        body = scope.child(loop)
        self.load_ahead(body, [operand for task in tasks for operand in task.operands])
        self.run(body, tasks)
        return body.lines

    def _steps(self, scope: Scope, tasks: list[Task], is_last: bool) -> None:
        self.loads.last_use = self.tiling.pinned and is_last
        body = self._body(scope, STEP, tasks)
        scope.emit(*self._scans.take_declarations(), *self._step_loop(body, self._step_loops, is_last))
        self._step_loops += 1

    def _turns(self, scope: Scope, tasks: list[Task]) -> None:
        (run,), blocks, space = self.tiling.spread(Spread.TURNS), self.values.places.blocks, self.stage.space
        lines, goes_on = self._body(scope, TURN, tasks), f"{blocks.turn} < {blocks.chunks(run)}"
        filled = space.filled.get(run.dims[0])
        if (
            filled
            and self.values.loops(filled.count) & ROLLED <= scope.loops
            and self.stage.may_end_turns_early
        ):
            count = self._fullest(scope, filled.count)
            goes_on += f" && ({blocks.turn} == 0 || {blocks.turn} * {run.packs} < {count})"
        scope.emit("#pragma unroll 1")
        scope.emit_block(f"for (int {blocks.turn} = 0; {goes_on}; {blocks.turn}++)", lines)

    def _fullest(self, scope: Scope, count: Node) -> str:
        """Of this thread's buckets."""
        if self.values.loops(count) <= scope.loops:
            return self.values.of(scope, count)
        name = self.values.signature.names.fresh("fullest")
        scope.emit(f"int {name} = 0;")
        with scope.inside(self.values.loops(count)) as body:
            body.emit(f"{name} = ng::maximum({name}, int({self.values.of(body, count)}));")
        return name
