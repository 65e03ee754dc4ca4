"""Writes one tiled stage as a kernel: its phases in order, whatever the family."""

from dataclasses import dataclass

from normgen.codegen.accumulate import Accumulation
from normgen.codegen.frame import Frame
from normgen.codegen.loads import Loads
from normgen.codegen.merges import Merges
from normgen.codegen.places import Places
from normgen.codegen.plan import Address, Kernel, Launch
from normgen.codegen.render import KernelView, PhaseView, render
from normgen.codegen.scope import Loop, Scope
from normgen.codegen.states import States, state_of
from normgen.codegen.stores import Stores, sweep
from normgen.codegen.table import Table
from normgen.codegen.text import comment
from normgen.codegen.values import Values
from normgen.ir.graph import walk
from normgen.ir.nodes import Load
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.formula import SMS
from normgen.schedule.stage import Sink
from normgen.schedule.tiling import Spread, Tiling

_BELL_BYTES = 8  # as in hardware.cuh


@dataclass(frozen=True)
class Written:
    """A launch whose addresses still name buffers, and what its team needs."""

    launch: Launch
    mail: str
    letters: int  # per block and round


def write_kernel(name: str, tiling: Tiling, partials: list[Write], wide: bool) -> Written:
    return _KernelWriter(name, tiling, partials, wide).write()


class _KernelWriter:
    def __init__(self, name: str, tiling: Tiling, partials: list[Write], wide: bool) -> None:
        self.name = name
        self.tiling = tiling
        self.stage = tiling.stage
        self.partials = partials
        self.frame = Frame(tiling, wide)
        self.places = Places(self.frame)
        self.values = Values(self.places)
        self.table = Table(self.places, tiling.tabled) if tiling.tabled else None
        self.loads = Loads(self.values, self.table)
        self.stores = Stores(self.values, self.table)
        self.states = States(self.values)
        self.merges = Merges(self.states)
        self.kernel = Scope()
        self.tile = Scope(self.kernel, Loop.TILE)

    def write(self) -> Written:
        tiling, stage, frame, places = self.tiling, self.stage, self.frame, self.places
        walks, stepping = bool(tiling.spread(Spread.WALK)), bool(tiling.spread(Spread.STEPS))
        walkers, walker = places.walkers, places.walker(self.kernel) if walks else "0"
        if self.table is not None:
            self.table.open(self.kernel)
        # Streams are loaded before any store, so an output may be an input's own memory.
        for read in sorted(stage.reads, key=lambda read: read.axes != stage.domain):
            if isinstance(read, Load) and Loop.STEP not in self.values.loops[read]:
                self.loads.ensure(self.tile, read)
        prefetch = self.loads.prefetch(self.kernel)
        loads = self.tile.take()
        phases = self._phases()

        epilogue = Scope(self.kernel)
        epilogue.emit(*self.stores.closing)
        self._flush(epilogue, lasting=True)
        if self.table is not None:
            self.table.close(epilogue)
        mail, stagger = f".{self.name}.mail", self._stagger() if tiling.stagger else ""
        view = KernelView(
            name=self.name,
            summary=describe(tiling),
            headers=self._headers(),
            threads=tiling.threads,
            blocks_per_sm=tiling.blocks_per_sm,
            index=frame.index,
            walks=walks,
            walker=walker,
            walkers=walkers,
            tiles=frame.number(tiling.count(Spread.WALK), "tiles"),
            steps=places.steps if stepping else "",
            constants=self._constants(mail),
            parameters=[text for text, _ in frame.parameters],
            prologue=self.kernel.lines,
            prefetch=prefetch,
            pinned=tiling.pinned,
            stagger=stagger,
            loads=loads,
            phases=phases,
            epilogue=epilogue.lines,
        )
        letters = 0 if tiling.clustered else self.merges.letters
        launch = Launch(
            Kernel(self.name, render(view)),
            tiling.blocks,
            tiling.threads,
            frame.shared_bytes,
            tuple(argument for _, argument in frame.parameters),
            cooperative=letters > 0,
            schedule=view.summary,
            cluster=tiling.cluster,
        )
        return Written(launch, mail, letters)

    def _stagger(self) -> str:
        """It pays only if more tiles follow the first."""
        tiling, frame, places = self.tiling, self.frame, self.places
        if tiling.team == 1:
            sms = frame.number(SMS, "sms")
            return f"if (gridDim.x > {sms} && blockIdx.x < {sms}) ng::pause(blockIdx.x * {tiling.stagger});"
        tiles = frame.number(tiling.count(Spread.WALK), "tiles")
        first = f"blockIdx.x - {places.rank(self.kernel)}"
        return f"if ({tiles} > {places.walkers}) ng::pause(({first}) * {tiling.stagger});"

    def _headers(self) -> list[str]:
        needed = {
            "math.cuh": not self.stage.inner,
            "merge.cuh": self.stage.inner,
            "scatter.cuh": any(write.combine == "add" for write in self.stage.writes),
            "staging.cuh": self.tiling.held or self.table,
            "cluster.cuh" if self.tiling.clustered else "team.cuh": self.merges.letters,
        }
        return [header for header, reason in needed.items() if reason]

    def _constants(self, mail: str) -> list[str]:
        tiling, frame, merges = self.tiling, self.frame, self.merges
        shape = f"THREADS = {tiling.threads}, PACKS = {tiling.main.packs}, LANES = {tiling.lanes}"
        lines = [
            f"[[maybe_unused]] constexpr int {shape}{f', DEPTH = {tiling.depth}' if tiling.held else ''};"
        ]
        if self.stage.inner:
            lines.append(f"char* const scratch = {frame.reserve_shared(merges.scratch_bytes)};")
        if merges.letters and tiling.clustered:
            boxes = frame.reserve_shared(2 * (_BELL_BYTES + 4 * tiling.cluster * merges.letters))
            lines.append(f"ng::Cluster<{tiling.cluster}, {merges.letters}> cluster({boxes});")
        elif merges.letters:
            box = frame.argument("ng::Letter*", "mail", Address(mail))
            lines.append(f"ng::Team team({box}, {self.places.team_size}, {merges.letters});")
        return frame.constants + lines

    def _phases(self) -> list[PhaseView]:
        stage, tile = self.stage, self.tile
        phase_of = {sink: stage.phase(sink) for sink in stage.sinks}
        looped = [w for w in stage.writes if Loop.STEP in self.stores.loops(w)]
        looping = [phase for sink, phase in phase_of.items() if sink in looped or not isinstance(sink, Write)]
        # Where elements are read again, nothing may overwrite them before the last time.
        phase_of |= {write: max(looping) for write in looped if not stage.reads_back(write)}

        views: list[PhaseView] = []
        for phase in range(max(phase_of.values()) + 1):
            inner = list(dict.fromkeys(state_of(r) for r in stage.inner if phase_of[r] == phase))
            side = {state_of(r): r for r in stage.side if phase_of[r] == phase}
            writes = [write for write in stage.writes if phase_of[write] == phase]
            states = list(dict.fromkeys([*inner, *side]))
            for state in states:
                lasting = state in side and self.tiling.outlives_tiles(side[state])
                self.states.declare(self.kernel if lasting else tile, state)

            if self.tiling.spread(Spread.STEPS):
                sweep(tile, [self.stores.sink(write) for write in writes if write not in looped])
                writes, body = [write for write in writes if write in looped], Scope(tile, Loop.STEP)
            else:
                body = tile
            self.loads.last_use = self.tiling.pinned and phase == max(looping)
            self._load_ahead(
                body, [*side.values(), *(r for r in stage.inner if phase_of[r] == phase), *writes]
            )
            accumulation = Accumulation(self.states, states)
            sweep(body, accumulation.begin(tile, body) + [self.stores.sink(write) for write in writes])
            accumulation.end_step(body)
            before = tile.take()
            accumulation.end(tile)
            self.merges.emit(tile, inner, across_team=True)
            if phase == max(phase_of.values()):
                self._flush(tile, lasting=False)
            step = body.lines if body is not tile else []
            sweeps = sum(bool(view.step) for view in views)
            views.append(PhaseView(before, step, tile.take(), sweeps, phase == max(looping, default=0)))
        return views

    def _load_ahead(self, scope: Scope, sinks: list[Sink]) -> None:
        """Starts every load of a sweep before its first use, the plain ones first."""
        needed = self.stage.read_by(sinks)
        reads = [read for read in self.stage.reads if read in needed]
        for read in reads:
            if isinstance(read, Load):
                self.loads.ensure(scope, read)
        if self.table is not None:
            scope.emit("if (step == 0) table.await();")
        # Those that wait for no other lookup go first, so that their latencies overlap.
        lookups = [read for read in reads if isinstance(read, Lookup)]
        for read in sorted(lookups, key=lambda read: any(isinstance(n, Lookup) for n in walk(read.operands))):
            self.loads.ensure(scope, read)

    def _flush(self, scope: Scope, lasting: bool) -> None:
        """Writes the block's partial results of the side reductions."""
        pairs = zip(self.stage.side, self.partials, strict=True)
        due = [(reduce, write) for reduce, write in pairs if self.tiling.outlives_tiles(reduce) == lasting]
        if due:
            scope.emit(comment("This block's share of the reductions that the next kernel finishes."))
        self.merges.emit(scope, [state_of(reduce) for reduce, _ in due], across_team=False)
        sinks = []
        for reduce, write in due:
            part_dims = self.frame.space.buffers[write.tensor].dims - write.domain
            part = dict.fromkeys(part_dims, self.places.part(scope, reduce))
            sinks.append(self.stores.sink(write, part, reduce.over))
        sweep(scope, sinks)


def describe(tiling: Tiling) -> str:
    text = f"{tiling.family.capitalize()} family: {tiling.threads} threads, each with "
    text += f"{tiling.main.packs} x {tiling.lanes} elements"
    if tiling.team != 1:
        text += f", in clusters of {tiling.team} blocks" if tiling.clustered else ", in teams of blocks"
    if tiling.held:
        text += f", {tiling.depth} deep in shared memory"
    return text
