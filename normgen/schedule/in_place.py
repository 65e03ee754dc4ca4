"""Which outputs may be the very memory of which inputs."""

from normgen.ir.graph import walk
from normgen.ir.nodes import Load, Reduce
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.tiling import Family, Spread, Tiling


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
    return frozenset(pair for pair, holds in safe.items() if holds)


def picks_in_block(tiling: Tiling) -> list[Lookup]:
    """Picks within a row that one block has whole, of a tensor that an output is shaped like."""
    stage = tiling.stage
    if (
        tiling.family not in (Family.ROW, Family.GENERAL)
        or stage.rolled
        or tiling.ragged
        or tiling.spread(Spread.STEPS)
    ):
        return []
    whole = {dim for run in tiling.all_runs if tiling.chunks(run) == 1 for dim in run.dims}
    shapes = {
        write.domain
        for write in stage.writes
        if write.is_plain and not stage.space.buffers[write.tensor].temporary
    }
    return [
        read
        for read in stage.streamed_reads
        if isinstance(read, Lookup)
        and whole.issuperset(read.picked)
        and read.axes == stage.space.buffers[read.tensor].dims
        and read.axes in shapes
        and not any(isinstance(node, Reduce) for node in walk(read.positions))
    ]


def _may_overwrite(tiling: Tiling, write: Write, tensor: str) -> bool:
    """Whether every read of an element that matters comes before its store."""
    stage = tiling.stage
    reads = [read for read in stage.reads if read.tensor == tensor]
    if not reads:
        return True
    if stage.reads_back(write):  # it is written while later phases still read the inputs
        return False
    early = picks_in_block(tiling)
    if not write.is_plain or not all(
        (isinstance(r, Load) or r in early) and r.axes == write.domain for r in reads
    ):
        return False
    if write.domain >= stage.domain:
        return True
    alongside = (write.domain, stage.phase(write))
    others = (s for s in stage.sinks if not isinstance(s, Write) or (s.domain, stage.phase(s)) != alongside)
    return not stage.own and reads[0] not in walk(operand for other in others for operand in other.operands)
