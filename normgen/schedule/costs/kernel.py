"""The time of one kernel, from the resources that may bound it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import inf, log2

from normgen.ir.graph import depths, walk
from normgen.schedule.costs.bound import overlapped
from normgen.schedule.costs.footprint import Footprint
from normgen.schedule.costs.instructions import instructions, merges, sharers
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.costs.traffic import flows, found_in_l2
from normgen.schedule.families.vectors import BUSY_THREADS
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import IntExpr, total
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.nest import ROLLED, STEP, TILE, TURN
from normgen.schedule.loop_ir.registers import REGISTER_SLACK
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import CACHE_LINE, SECTOR, WARP, Spread, Tiling
from normgen.schedule.target import Target

BYTES_PER_PIECE = 28  # as if so many more were moved, for each piece of a row that a team takes
BYTES_PER_ODD_PIECE = 64  # and these too, unless the rows are whole cache lines
BYTES_PER_GAP = 12  # likewise, for each piece of a slice
SHORT_COLUMNS = 1.7  # times as long, for a team whose vectors are a quarter of the longest
SINGLE_ELEMENTS = 1.5  # and for rows that are read two bytes at a time
CACHED_INSTRUCTIONS = 1750  # of unrolled code; longer code is slow to fetch, and outgrows the registers
INSTRUCTIONS_PER_DOUBLING = 1200  # each so many beyond add its plain time again
IN_STEPS = 1.9  # times that where all ask at once: a team's blocks, or a few warps that merge in turns
INDEX_SHARE = 0.6  # of that for an index, which is often in the cache
SPILLED_BYTES = (12, 24)  # that pass L2 for each one beyond; the second where shared memory crowds out L1
SHOWN_BEHIND_PREFETCHES = 0.75  # of a persistent block's own time
UNKNOWN_RUNS = 1.25  # rows in a run, for ids that may be sorted or not
TEAMS_THAT_HIDE = 4  # more teams side by side hide no more of each other's grid-wide reductions


@dataclass(frozen=True)
class KernelCost:
    """Times are in microseconds at typical sizes, each as if nothing else took any."""

    moved_bytes: IntExpr
    touched: Mapping[str, float]  # bytes of each tensor
    memory: float
    caches: float
    arithmetic: float
    waiting: float  # for loads and merges, as far as other blocks do not fill it
    grid_reductions: float  # of teams, during which memory idles
    launch: float
    registers: int  # that a thread would like to have

    @property
    def microseconds(self) -> float:
        times = self.memory, self.caches, self.arithmetic, self.waiting
        return self.launch + self.grid_reductions + overlapped(times)


def cost_of(tiling: Tiling, target: Target, before: Mapping[str, float]) -> KernelCost:
    """`before` is what the last kernel touched."""
    counts, profile = LoopCounts(tiling, target), target.profile
    moved = list(flows(counts))
    touched: dict[str, float] = {}
    for flow in moved:
        touched.setdefault(flow.tensor, flow.through_bus)
    through_bus = sum(flow.through_bus for flow in moved) - found_in_l2(counts, moved, before)

    each = instructions(counts)
    code = each / counts.all_trips
    each *= 1 + max(0, code - CACHED_INSTRUCTIONS) / INSTRUCTIONS_PER_DOUBLING
    warps_per_sm = max(1.0, counts.blocks / target.sms) * tiling.threads / WARP
    waves = max(1.0, counts.blocks / counts.resident_blocks)
    alone = each * profile.cycles_per_instruction / profile.cycles_per_us
    slowdown = _for_columns(counts) * _for_single_elements(counts) * _for_slices(counts)
    return KernelCost(
        total(flow.moved for flow in moved),
        touched,
        memory=through_bus / profile.dram_bytes_per_us * slowdown,
        caches=_in_caches(counts, warps_per_sm) + _spilling(counts),
        arithmetic=each * warps_per_sm / profile.instructions_per_cycle / profile.cycles_per_us,
        waiting=waves * (alone + _loading(counts) + _merging(counts)) * _behind_prefetches(counts),
        grid_reductions=_grid_reductions(counts),
        launch=profile.launch_us,
        registers=counts.registers,
    )


def _behind_prefetches(counts: LoopCounts) -> float:
    """A block that sums over many rows works on one while the next few arrive, so less of its time shows."""
    tiling, stage = counts.tiling, counts.stage
    sums_rows = stage.block_reductions and stage.partial_reductions and not stage.serial and tiling.team == 1
    return SHOWN_BEHIND_PREFETCHES if sums_rows and 1 < tiling.depth < counts.trips[TILE] else 1


def _for_columns(counts: LoopCounts) -> float:
    """Persistent blocks along columns drift apart, so memory gives the pieces of a row at different times."""
    tiling, stage, space, first = counts.tiling, counts.stage, counts.space, counts.tiling.runs[0]
    if not stage.streams or not tiling.spread(Spread.PERSISTENT):
        return 1
    item = stage.streams[0].dtype.size
    if first is tiling.main or first.spread is not Spread.PERSISTENT:
        beyond = [counts.nest.run_of[dim] for dim in stage.order[len(first.dims) :][:1]]
        piece = space.typical(first.dims) * item
        is_apart = beyond and beyond[0].width == 1 and VECTOR_BYTES < piece < CACHE_LINE
        return 1 + BYTES_PER_PIECE / piece if is_apart else 1
    short = SHORT_COLUMNS if first.vector_width * item < VECTOR_BYTES // 2 else 1
    if first.width >= space.typical(first.dims) or (tiling.prefetched and counts.trips[TILE] == 1):
        return short
    # Blocks on their own take neighbouring pieces together, and so share the lines between them.
    is_odd = (
        counts.typical(tiling.team) > 1 and space.divisor(space.size(first.dims)) * item % CACHE_LINE != 0
    )
    lost = BYTES_PER_PIECE + BYTES_PER_ODD_PIECE * is_odd
    return short * (1 + lost / (first.width * item))


def _for_slices(counts: LoopCounts) -> float:
    """A slice leaves gaps between its pieces of the rows, which memory fills at another time."""
    pieces = []
    for buffer in (stream for stream in counts.stage.streams if stream.base):
        piece = 1
        for dim, stride in buffer.strides.items():
            piece *= counts.space.dims[dim].typical if counts.typical(stride) == piece else 1
        pieces.append(piece * buffer.dtype.size)
    return 1 + BYTES_PER_GAP / min(pieces, default=inf)


def _for_single_elements(counts: LoopCounts) -> float:
    """Of less than a word. Threads that merge cannot have enough of them in flight, nor prefetch them."""
    widest = max((counts.nest.access(read).alignment for read in counts.stage.streamed_reads), default=4)
    return SINGLE_ELEMENTS if widest < 4 and counts.tiling.reduces_in_registers else 1


def _in_caches(counts: LoopCounts, warps_per_sm: float) -> float:
    """L1 looks up a line in each cycle, and L2 moves whole sectors."""
    tiling, stage, profile = counts.tiling, counts.stage, counts.profile
    lines = from_l2 = 0.0
    fetched: dict[Hashable, float] = {}
    targets: list[Read | Write] = [*stage.reads, *stage.writes]
    for target in targets:
        footprint = Footprint(counts, target)
        access = footprint.access
        if (
            access.buffer.rarely_touched
            or target is tiling.shared_table
            or (stage.is_overflow_fixup and isinstance(target, Lookup))
        ):
            continue
        sweeps = 1 if isinstance(target, Write) or target in tiling.prefetched else counts.sweeps(target)
        vectors = counts.of_loops(access.loops.difference(access.vector))
        issued = vectors * sweeps * access.vector_bytes / access.alignment
        lines += issued * footprint.of_warp(CACHE_LINE)
        if isinstance(target, Lookup) and target.counts:
            from_l2 += counts.of_loops(access.loops) * tiling.threads / SECTOR / profile.fetch_adds_per_us
        elif isinstance(target, Write) and target.domain >= stage.domain:
            is_plain = target.combine == "store" and (access.vector or not access.buffer.dtype.is_packed)
            rate = profile.l2_bytes_per_us if is_plain else profile.atomic_bytes_per_us
            if target.combine == "add" and access.alignment == VECTOR_BYTES and not target.in_runs:
                rate = profile.vector_atomic_bytes_per_us
            issued /= _run_length(counts, target)
            asked = footprint.of_warp(CACHE_LINE) / profile.written_lines_per_us / SECTOR
            from_l2 += issued * max(footprint.of_warp(SECTOR) / rate, asked) * tiling.threads / WARP
        elif counts.typical(counts.space.bytes_of(access.buffer)) > profile.l1_kept_bytes:
            fetches = counts.of_loops(access.loops & ROLLED) * sweeps
            sectors = fetches * footprint.of_block(SECTOR)
            fetched[footprint.origin] = max(fetched.get(footprint.origin, 0), sectors)
    from_l2 += sum(fetched.values()) / profile.l2_bytes_per_us
    return overlapped([lines * warps_per_sm / profile.cycles_per_us, from_l2 * SECTOR * counts.blocks])


def _run_length(counts: LoopCounts, write: Write) -> float:
    """The rows that a thread adds up before they go to memory."""
    tiling, space = counts.tiling, counts.space
    if tiling.keeps_sum_of(write):
        return UNKNOWN_RUNS
    if not (write.in_runs and counts.stage.adds_in_runs):
        return 1
    crowding = space.typical(write.domain) / space.typical(space.buffers[write.tensor].dims)
    rows = (
        dict(tiling.in_a_warp)[tiling.main] if tiling.merges_rows else counts.trips[STEP] * tiling.main.packs
    )
    return max(1.0, 1 / (1 / crowding + 1 / rows))


def _spilling(counts: LoopCounts) -> float:
    """Values that do not fit the registers go to memory and back, each time round the loops."""
    excess = max(0.0, counts.registers - counts.tiling.allowed_registers * REGISTER_SLACK)
    rounds = counts.blocks * counts.tiling.threads * counts.all_trips
    return excess * rounds * SPILLED_BYTES[bool(counts.tiling.prefetched)] / counts.profile.l2_bytes_per_us


def _loading(counts: LoopCounts) -> float:
    """The time that one block waits for loads, one after another."""
    tiling, stage, nest = counts.tiling, counts.stage, counts.nest
    waits: dict[frozenset, float] = {}
    for read in stage.reads:
        loops = nest.of(read.axes) & ROLLED
        share = (1 + _reads_before(read) * INDEX_SHARE) * counts.sweeps(read)
        if isinstance(read, Lookup) and counts.space.in_runs.issuperset(read.positions):
            share = INDEX_SHARE * counts.sweeps(read)  # a neighbour has asked for the same
        if read in tiling.prefetched:
            direct = max(0, 1 - tiling.depth / counts.trips[STEP]) if tiling.pinned else 0
            share = direct * share + (1 - direct) / (tiling.depth + 1)
        waits[loops] = max(waits.get(loops, 0), share * counts.of_loops(loops))
    innermost = [
        wait
        for loops, wait in waits.items()
        if not any(loops < other for other in waits) or {STEP, TURN} & loops
    ]
    in_steps = tiling.reduces_in_steps or (
        stage.merges_in_turns and counts.resident_threads < BUSY_THREADS / 2
    )
    return counts.profile.load_us * max(1.0, sum(innermost)) * (IN_STEPS if in_steps else 1)


def _reads_before(read: Read) -> int:
    """The longest chain of reads that it takes to find this one's place."""
    return depths(walk([read]), lambda node: isinstance(node, Read))[read] - 1


def _merging(counts: LoopCounts) -> float:
    stage, profile = counts.stage, counts.profile
    rounds = {
        (stage.phase(reduce), reduce.over): reduce
        for reduce in (*stage.block_reductions, *stage.partial_reductions)
    }
    time = 0.0
    for reduce in rounds.values():
        threads = sharers(counts, reduce)
        each = profile.shuffle_us * log2(min(threads, WARP)) + profile.barrier_us * (threads > WARP)
        time += each * merges(counts, reduce)
    return time


def _grid_reductions(counts: LoopCounts) -> float:
    tiling, stage, profile = counts.tiling, counts.stage, counts.profile
    if not stage.block_reductions or counts.typical(tiling.team) == 1:
        return 0.0
    rounds = len({stage.phase(reduce) for reduce in stage.block_reductions}) * counts.trips[TILE]
    if tiling.clustered:
        return rounds * profile.cluster_reduction_us
    teams = counts.typical(tiling.workers)
    # While one of several teams reduces, the others keep memory busy.
    return profile.launch_us + profile.grid_reduction_us * (1 + (rounds - 1) / min(teams, TEAMS_THAT_HIDE))
