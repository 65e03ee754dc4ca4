"""A rough count of the instructions that one thread runs."""

from math import log2, prod

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import (
    Cast,
    Const,
    Index,
    Load,
    Map,
    Node,
    Param,
    Reduce,
    Scan,
    Size,
    is_map,
    unknown_kind,
)
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.reductions import inside_reducers, reducer_of
from normgen.schedule.costs.loop_counts import LoopCounts
from normgen.schedule.costs.neighbours import new_shares
from normgen.schedule.loop_ir.effects import InRange, Lookup, Write
from normgen.schedule.loop_ir.nest import ROLLED, TILE, iterations
from normgen.schedule.loop_ir.positions import is_roll, is_static
from normgen.schedule.loop_ir.stage import Read, domain_of
from normgen.schedule.loop_ir.tiling import WARP

INSTRUCTIONS_PER_THREAD = 25  # to find its place

_FUSED_PRODUCT = 0.6  # many products become part of a multiply-add
_ROUNDING = 3
_SCAN = 5  # for each element, with its share of the shuffles
_ADDRESS, _COMPUTED_ADDRESS, _DIVISION = 2, 6, 5
_GUARDED_DIVISION = 14  # for a single element that is gathered, which ptxas puts behind a branch
_LONG_DIVISION = 40  # by an integer that is no constant
_MERGE_THROUGH_MEMORY = 12  # for each real of a state
_MERGE_BY_HALVES = 6  # likewise, as `Halving` in merge.cuh does it


def instructions(counts: LoopCounts) -> float:
    stage, nest = counts.stage, counts.nest
    count = INSTRUCTIONS_PER_THREAD + sum(
        _of_access(counts, access) for access in (*stage.reads, *stage.writes)
    )
    states = set()
    left_to_reducers, shares = inside_reducers(stage.nodes), new_shares(counts.tiling)
    for node in stage.nodes:
        if not isinstance(node, Reduce):
            each = 0 if node in left_to_reducers and is_map(node, "exp") else _of_value(counts, node)
            loops = nest.of(node.axes) | ({TILE} if stage.phases[node] else set())
            count += each and each * counts.of_loops(loops) * counts.sweeps(node) * shares.get(node, 1)
        elif (state := (reducer_of(node), node.value, node.over)) not in states:
            states.add(state)
            count += state[0].instructions * counts.of_loops(nest.of(domain_of(node))) * counts.sweeps(node)
            count += _of_merge(counts, node)
    return count


def _of_value(counts: LoopCounts, node: Node) -> float:
    nest = counts.nest

    def is_folded(value: Node) -> bool:
        return value.kind is not Kind.REAL and value.axes <= counts.stage.unrolled and is_static(value)

    if is_folded(node):
        return 0
    match node:
        case Map("where", (condition, _, _)) if is_folded(condition):
            return 0
        case Map(function, (_, divisor)) if PRIMITIVES[function].shared_divisor and (
            nest.of(node.axes) - nest.of(divisor.axes) - ROLLED
        ):
            return PRIMITIVES[function].instructions_when_shared
        case Map(function) if PRIMITIVES[function].quick and node in counts.stage.quick_nodes:
            return PRIMITIVES[function].instructions_when_quick
        case Map("floor_div" | "remainder", (_, divisor)) if not (
            isinstance(divisor, Const) or is_roll(node)
        ):
            return _LONG_DIVISION
        case Map("mul", _, Kind.REAL):
            return _FUSED_PRODUCT
        case Map():
            return PRIMITIVES[node.function].instructions * (2 if node.operands[-1].kind is Kind.INT else 1)
        case Cast() | InRange():
            return _ROUNDING
        case Load() | Lookup():
            access = nest.access(counts.stage.source_of(node))
            item = access.buffer.dtype.size
            return (item < 4) * min(1, access.vector_bytes / item / iterations(access.vector))
        case Scan():
            return _SCAN
        case Const() | Param() | Size() | Index():
            return 0
    raise unknown_kind(node)


def _of_access(counts: LoopCounts, target: Read | Write) -> float:
    tiling, access = counts.tiling, counts.nest.access(target)
    buffer, addressed = access.buffer, access.loops.difference(access.vector)
    each: float = _ADDRESS if isinstance(target, Load) or not target.indexed else _COMPUTED_ADDRESS
    division = _GUARDED_DIVISION if isinstance(target, Lookup) and not access.vector else _DIVISION
    for run in tiling.runs:
        if not buffer.dims.isdisjoint(run.dims) and not counts.space.is_dense(buffer, run.dims):
            each += division * (len(run.dims) - 1) / max(1, len(counts.stage.reads) / 2)
    each += max(1, access.vector_bytes / access.alignment) * (3 if target in tiling.prefetched else 1)
    if isinstance(target, Write):
        return (each + iterations(access.vector) * (buffer.dtype.size < 4)) * counts.of_loops(addressed)
    masks = (
        iterations(access.vector)
        * (tiling.ragged and bool(counts.stage.block_reductions))
        / len(counts.stage.streams or [0])
    )
    return (each + masks) * counts.of_loops(addressed) * counts.sweeps(target)


def sharers(counts: LoopCounts, reduce: Reduce) -> int:
    """The threads of a block that merge their states."""
    return prod(run.threads for run in counts.tiling.runs if not reduce.over.isdisjoint(run.dims))


def merges(counts: LoopCounts, reduce: Reduce) -> float:
    """How often they do."""
    lasts = reduce in counts.stage.partial_reductions and counts.tiling.outlives_tiles(reduce)
    return (
        1 if lasts else counts.of_loops(counts.nest.of(reduce.axes) & ROLLED | {TILE}) * counts.sweeps(reduce)
    )


def _of_merge(counts: LoopCounts, reduce: Reduce) -> float:
    threads, reducer = sharers(counts, reduce), reducer_of(reduce)
    states = iterations(counts.nest.of(reduce.axes))
    in_warp = reducer.merge_instructions * log2(min(threads, WARP))
    if states > 2 and not reducer.in_chunks:
        in_warp = min(in_warp, _MERGE_BY_HALVES)
    each = in_warp + _MERGE_THROUGH_MEMORY * (threads > WARP)
    return each * reducer.reals * states * merges(counts, reduce)
