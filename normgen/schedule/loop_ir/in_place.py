"""Which outputs may be the very memory of which inputs."""

from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Load, Reduce
from normgen.schedule.loop_ir.effects import InRange, Lookup, Write, operands_of
from normgen.schedule.loop_ir.stage import Read, Stage
from normgen.schedule.loop_ir.tiling import Run, Tiling

LONGEST_GATHERED_ROW = 1024  # elements, up to which a block has a whole row at no cost


def in_place(tilings: list[Tiling]) -> frozenset[tuple[str, str]]:
    """Pairs of a stored and a loaded tensor, for kernels in this order."""
    last_reader = {
        read.tensor: number for number, tiling in enumerate(tilings) for read in tiling.stage.reads
    }
    safe: dict[tuple[str, str], bool] = {}
    for number, tiling in enumerate(tilings):
        for write in tiling.stage.writes:
            for tensor, last in () if tiling.space.buffers[write.tensor].temporary else last_reader.items():
                pair = write.tensor, tensor
                safe[pair] = safe.get(pair, True) and last <= number and _may_overwrite(tiling, write, tensor)
    sliced = {name for t in tilings for b in t.space.buffers.values() if b.base for name in (b.name, b.base)}
    return frozenset(pair for pair, holds in safe.items() if holds and sliced.isdisjoint(pair))


def _gathers_within_rows(stage: Stage) -> list[Lookup]:
    """Of a tensor that an output is shaped like, and so may overwrite."""
    buffers = stage.space.buffers
    shapes = {
        write.domain for write in stage.writes if write.is_plain and not buffers[write.tensor].temporary
    }
    return [
        read
        for read in stage.streamed_reads
        if isinstance(read, Lookup)
        and read.axes == buffers[read.tensor].dims
        and read.axes in shapes
        and not any(isinstance(node, Reduce) for node in walk(read.positions))
    ]


def gathers_in_block(tiling: Tiling) -> list[Lookup]:
    """Those whose rows a block has whole."""
    if not tiling.stores_in_lockstep or tiling.ragged or tiling.stage.rolled:
        return []
    whole = {dim for run in tiling.all_runs for dim in _whole_dims(tiling, run)}
    return [read for read in _gathers_within_rows(tiling.stage) if whole.issuperset(read.indexed)]


def _whole_dims(tiling: Tiling, run: Run) -> tuple[str, ...]:
    """Those that no chunk of the run cuts."""
    if tiling.chunks(run) == 1:
        return run.dims
    sizes = (tiling.space.size(run.dims[:count]) for count in range(1, len(run.dims) + 1))
    return run.dims[: sum(isinstance(size, int) and run.width % size == 0 for size in sizes)]


def short_rows(stage: Stage) -> dict[Lookup, tuple[str, ...]]:
    """The innermost dims that each gather stays within, where a block could well have them whole."""
    gathers = (read for read in _gathers_within_rows(stage) if set(stage.order).issuperset(read.indexed))
    rows = {read: stage.order[: 1 + max(map(stage.order.index, read.indexed))] for read in gathers}
    return {read: row for read, row in rows.items() if stage.space.typical(row) <= LONGEST_GATHERED_ROW}


def needs_staging(tiling: Tiling) -> bool:
    """Whether a call in place would take a temporary that another tiling saves."""
    return not short_rows(tiling.stage).keys() <= set(gathers_in_block(tiling))


def _may_overwrite(tiling: Tiling, write: Write, tensor: str) -> bool:
    """Whether every read of an element that matters comes before its store."""
    stage = tiling.stage
    reads = [read for read in stage.reads if read.tensor == tensor]
    if not reads:
        return True
    if stage.reads_back(write):  # it is written while later phases still read the inputs
        return False
    if _is_read_again(tiling, write, reads):
        return False
    early = gathers_in_block(tiling)
    if not write.is_plain or not all(
        (isinstance(r, Load) or r in early) and r.axes == write.domain for r in reads
    ):
        return False
    if write.domain >= stage.domain:
        return True
    alongside = (write.domain, stage.phase(write))
    others = (s for s in stage.sinks if not isinstance(s, Write) or (s.domain, stage.phase(s)) != alongside)
    return not stage.thread_reductions and reads[0] not in walk(
        operand for other in others for operand in other.operands
    )


def _is_read_again(tiling: Tiling, write: Write, reads: list[Read]) -> bool:
    """To some effect, by a block of a team that repeats the work before its last merge."""
    if not tiling.synchronizes_grid:
        return False
    checks = [n for n in tiling.stage.nodes if isinstance(n, InRange) and n.reported is not Const(False)]
    repeated = walk([*operands_of(tiling.early_writes), *checks])
    return write in tiling.early_writes or any(read in repeated for read in reads)
