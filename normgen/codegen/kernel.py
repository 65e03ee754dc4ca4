"""Writes the stages of one launch as a kernel, whatever their families."""

from dataclasses import dataclass

from normgen.codegen.accumulate import Accumulation
from normgen.codegen.blocks import Blocks
from normgen.codegen.branches import MOST_BLOCKS, Branch
from normgen.codegen.frame import Frame, KernelSignature
from normgen.codegen.loads import Loads, indexed_coordinates
from normgen.codegen.merges import Merges
from normgen.codegen.phases import Addition, Phases
from normgen.codegen.places import Places
from normgen.codegen.plan import Address, Kernel, Launch
from normgen.codegen.render import KernelView, StageView, StepsView, render, render_steps
from normgen.codegen.scope import Scope
from normgen.codegen.states import States, state_of
from normgen.codegen.stores import Stores
from normgen.codegen.sweep import sweep
from normgen.codegen.table import Table
from normgen.codegen.text import both, comment
from normgen.codegen.values import Values
from normgen.ir.nodes import Load, Reduce
from normgen.schedule.int_expr import SMS, IntExpr, ceil_div, least, plus, times
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.in_place import gathers_in_block
from normgen.schedule.loop_ir.nest import ROLLED, TILE
from normgen.schedule.loop_ir.space import MEMBER, Space
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import WARP, Run, Spread, Tiling

_MBARRIER_BYTES = 8  # as in hardware.cuh
_MESSAGE_BYTES, _HEADER_MESSAGES = 8, 4  # as in gate.cuh
_MARKS = "$'"  # of the dims that the compiler makes up


@dataclass(frozen=True)
class WrittenKernel:
    """A launch whose addresses still name buffers, and the zeroed memory that its teams need."""

    launch: Launch
    mailboxes: dict[str, IntExpr]  # their name and bytes, if there are any


def write_kernel(
    name: str, space: Space, tilings: list[Tiling], wide: bool, branch: Branch | None
) -> WrittenKernel:
    """Each stage has the next so many blocks of the grid."""
    signature, mailboxes = KernelSignature(space, wide), f".{name}.mailboxes"
    takes_turns = bool(branch) and not any(t.blocks_synchronize or t.stagger for t in tilings)
    blocks: IntExpr = 0
    writers, stages = [], []
    for tiling in tilings:
        start, blocks = blocks, plus(blocks, tiling.blocks)
        writers.append(
            _StageWriter(Frame(signature, tiling, takes_turns), start, blocks, is_last=tiling is tilings[-1])
        )
        stages.append(writers[-1].view(mailboxes))
    first, headers = writers[0], dict.fromkeys(header for writer in writers for header in writer.headers())
    shared_bytes = max(writer.frame.shared_bytes for writer in writers)
    in_turns = ""
    if takes_turns:
        in_turns = f"ng::in_turns<{str(shared_bytes > 0).lower()}>({signature.number(blocks, 'all_blocks')}"
        blocks = least(blocks, MOST_BLOCKS)
    view = KernelView(
        name=name,
        headers=[*headers, *["segments.cuh"] * bool(branch)],
        exit=branch.exit(signature, first.tiling.threads) if branch else "",
        in_turns=in_turns,
        threads=first.tiling.threads,
        blocks_per_sm=min(tiling.blocks_per_sm for tiling in tilings),
        index=signature.index,
        parameters=[text for text, _ in signature.parameters],
        constants=signature.constants,
        stages=stages,
    )
    register_capped = view.blocks_per_sm > 1 and not any(
        t.spread(Spread.PERSISTENT) or t.team != 1 for t in tilings
    )
    launch = Launch(
        Kernel(name, render(view), register_capped),
        blocks,
        view.threads,
        shared_bytes,
        tuple(argument for _, argument in signature.parameters),
        schedule="; beside it ".join(stage.summary for stage in stages),
        cluster=first.tiling.cluster,
    )
    return WrittenKernel(
        launch, {mailboxes: _mailbox_bytes(first.merges)} if first.tiling.synchronizes_grid else {}
    )


def _mailbox_bytes(merges: Merges) -> IntExpr:
    """As `Team` in team.cuh lays them out. Teams that come out at one block use none."""
    tiling = merges.tiling
    mailbox = plus(times(plus(tiling.team, 1), merges.messages), _HEADER_MESSAGES)
    mailboxes = times(ceil_div(tiling.count(Spread.PERSISTENT), tiling.workers), merges.team_merges)
    messages = plus(
        times(tiling.workers, plus(times(mailboxes, mailbox), _HEADER_MESSAGES)), _HEADER_MESSAGES
    )
    return times(times(messages, _MESSAGE_BYTES), least(plus(tiling.team, -1), 1))


class _StageWriter:
    def __init__(self, frame: Frame, start: IntExpr, end: IntExpr, is_last: bool) -> None:
        self.frame, self.signature, self.tiling, self.stage = (
            frame,
            frame.signature,
            frame.tiling,
            frame.tiling.stage,
        )
        self.end = "" if is_last else self.signature.number(end, "blocks")
        self.kernel = Scope(frame.counters)
        self.blocks = Blocks(frame, self._block(start, end))
        self.values = Values(Places(self.blocks))
        self.table = Table(self.values.places, self.tiling.shared_table) if self.tiling.shared_table else None
        self.loads = Loads(self.values, self.table)
        self.stores = Stores(self.values, self.table)
        self.merges = Merges(States(self.values))
        self.phases = Phases(self.loads, self.stores, self.merges, self._step_loop)
        self.persists = bool(self.tiling.spread(Spread.PERSISTENT))
        self.loops_over_tiles = self.persists and self.tiling.workers != self.tiling.count(Spread.PERSISTENT)

    def _block(self, start: IntExpr, end: IntExpr) -> str:
        if self.tiling.backwards:
            number = f"{self.signature.number(end, 'blocks')} - 1 - blockIdx.x"
            self.kernel.emit(comment("From the end, which the kernel before has left in L2."))
        elif start != 0:
            number = f"blockIdx.x - {self.signature.number(start, 'blocks')}"
        else:
            return "blockIdx.x"
        self.kernel.emit(f"const unsigned block = {number};")
        return "block"

    def view(self, mailboxes: str) -> StageView:
        tiling, blocks, kernel = self.tiling, self.blocks, self.kernel
        first_tile, tile = blocks.first_tile(kernel) if self.persists else "0", kernel.child(TILE)
        if MEMBER in self.stage.domain:
            self.values.places.find_members(kernel)
        if self.table is not None:
            self.table.open(kernel)
        if self.stage.is_overflow_fixup:
            self._leave_unless_needed(tile)
        loads = self._first_loads(tile)
        prefetch = self.loads.prefetch(kernel)

        # Partial reductions that outlive a tile are declared before the first, and written after the last.
        reduces = {write: write.value for write in tiling.partials if isinstance(write.value, Reduce)}
        lasting = [
            write for write, reduce in reduces.items() if self.persists and tiling.outlives_tiles(reduce)
        ]
        states = list(dict.fromkeys(state_of(reduces[write]) for write in lasting))
        accumulation = Accumulation(self.merges.states, kernel, states)
        writes = [write for write in (*self.stage.writes, *tiling.partials) if write not in lasting]
        self.phases.run(tile, [*(Addition(state, accumulation) for state in accumulation.swept), *writes])

        epilogue = kernel.child()
        epilogue.emit(*self.stores.closing)
        if lasting:
            epilogue.emit(comment("This block's share of the reductions that the next kernel finishes."))
        accumulation.end(epilogue)
        self.merges.emit(epilogue, states, across_team=False)
        sweep(epilogue, [self.stores.visitor(write) for write in lasting])
        if self.table is not None:
            self.table.close(epilogue)
        divisible = "NOT_AT_ALL" if lasting else "BY_TILES" if tiling.partials else "BY_STEPS"
        return StageView(
            summary=describe(tiling),
            end=self.end,
            stagger=self._stagger() if tiling.stagger else "",
            persists=self.persists,
            loops_over_tiles=self.loops_over_tiles,
            divisible=divisible if tiling.synchronizes_grid else "",
            first_tile=first_tile,
            workers=blocks.workers if self.persists else "1",
            tiles=blocks.tiles if self.loops_over_tiles or prefetch else "",
            steps=blocks.steps if tiling.spread(Spread.STEPS) else "",
            constants=self._constants(mailboxes),
            prologue=kernel.lines,
            prefetch=prefetch,
            pinned=tiling.pinned,
            evicts=tiling.evicts,
            loads=loads,
            body=tile.lines,
            epilogue=epilogue.lines,
        )

    def _leave_unless_needed(self, tile: Scope) -> None:
        (write,) = self.stage.writes
        exists = self.values.places.exists(tile, write.positions[0].axes)
        tile.emit(f"if (!({both(exists, indexed_coordinates(self.values, tile, write, {})[1])})) return;")

    def _first_loads(self, tile: Scope) -> list[str]:
        """What a tile's slot holds, and whatever else needs no statistic, is loaded before any store."""
        stage, nest = self.stage, self.frame.nest
        for read in sorted(stage.reads, key=lambda read: not stage.is_streamed(read)):
            if isinstance(read, Load) and nest.of(read.axes) & ROLLED <= {TILE}:
                self.loads.ensure(tile, read)
        if gathers := gathers_in_block(self.tiling):
            for read in gathers:
                self.loads.ensure(tile, read)
            last = max(
                (nest.run_of[dim] for read in gathers for dim in read.indexed), key=self._threads_up_to
            )
            in_warp = WARP % self._threads_up_to(last) == 0
            tile.emit(
                comment("All of a row is here before any of it is stored."),
                f"ng::sync_{'warp' if in_warp else 'block'}();",
            )
        return tile.take()

    def _threads_up_to(self, run: Run) -> int:
        return self.tiling.thread_stride(run) * run.threads if run in self.tiling.runs else 1

    def _step_loop(self, body: list[str], earlier: int, is_last: bool) -> list[str]:
        tiling, blocks = self.tiling, self.blocks
        following = f"tile + {blocks.workers}" if is_last and self.loops_over_tiles else ""
        return render_steps(
            StepsView(
                blocks.steps,
                bool(tiling.prefetched),
                tiling.pinned,
                tiling.evicts,
                earlier,
                self.persists,
                following,
                body,
            )
        )

    def _stagger(self) -> str:
        """It pays only if more tiles follow the first."""
        tiling, blocks = self.tiling, self.blocks
        if tiling.team == 1:
            sms = self.signature.number(SMS, "sms")
            return f"if (gridDim.x > {sms} && blockIdx.x < {sms}) ng::pause(blockIdx.x * {tiling.stagger});"
        pause = f"ng::pause((blockIdx.x - own_job.rank) * {tiling.stagger});"
        return f"if ({blocks.all_tiles} > {blocks.workers}) {pause}"

    def headers(self) -> list[str]:
        reduces = any(isinstance(node, Reduce) for node in self.stage.nodes)
        accesses: list[Read | Write] = [*self.stage.reads, *self.stage.writes]
        needed = {
            "math.cuh": not reduces,
            "merge.cuh" if self.merges.merges else "reducers.cuh": reduces,
            "scatter.cuh": any(write.combine == "add" or write.in_runs for write in self.stage.writes),
            "scan.cuh": self.stage.scans,
            "nibbles.cuh": any(self.frame.space.buffers[each.tensor].dtype.is_packed for each in accesses),
            "staging.cuh": self.tiling.prefetched or self.table or self.frame.nest.transposed_stores,
            "cluster.cuh" if self.tiling.clustered else "team.cuh": self.merges.messages,
        }
        return [header for header, reason in needed.items() if reason]

    def _constants(self, mailboxes: str) -> list[str]:
        tiling, frame, merges = self.tiling, self.frame, self.merges
        shape = {"THREADS": tiling.threads, "PACKS": tiling.main.packs, "VECTOR_WIDTH": tiling.vector_width}
        shape |= {"DEPTH": tiling.depth} if tiling.prefetched else {}
        lines = [f"[[maybe_unused]] constexpr int {', '.join(f'{name} = {n}' for name, n in shape.items())};"]
        if merges.merges:
            frame.reserve_shared(
                f"char* const scratch = shared.take({merges.scratch_bytes});", merges.scratch_bytes
            )
        if merges.messages and tiling.clustered:
            size = 2 * (_MBARRIER_BYTES + 4 * tiling.cluster * merges.messages)
            frame.reserve_shared(
                f"ng::Cluster<{tiling.cluster}, {merges.messages}> cluster(shared.take({size}));", size
            )
        if frame.shared:
            lines += ["ng::SharedMemory shared;", *frame.shared]
        if tiling.synchronizes_grid:
            box = self.signature.argument("ng::Message*", "mailboxes", Address(mailboxes))
            sizes = self.blocks.team_size, self.blocks.all_tiles, self.blocks.all_steps, merges.team_merges
            lines.append(f"ng::Team team({box}, {', '.join(map(str, sizes))}, {merges.messages});")
        return lines


def describe(tiling: Tiling) -> str:
    text = f"{tiling.family} family: {tiling.threads} threads, each with "
    crosswise = 1 if tiling.main is tiling.runs[0] else tiling.main.vector_width
    text += f"{tiling.main.packs * crosswise} x {tiling.vector_width} elements"
    if serial := tiling.space.ordered(tiling.stage.serial):
        text += f" for all of {', '.join(dim.strip(_MARKS) for dim in serial)}"
    if tiling.blocks_synchronize:
        text += f", in clusters of {tiling.team} blocks" if tiling.clustered else ", in teams of blocks"
    if tiling.prefetched:
        text += f", {tiling.depth} deep in shared memory"
    return text
