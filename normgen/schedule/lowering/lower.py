"""From a program over axes to writes over dims, with every gather pushed down to the loads."""

from collections.abc import Iterator
from functools import partial, reduce
from math import nan, prod

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    Axes,
    Cast,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Param,
    Put,
    Reduce,
    Scan,
    Scatter,
    Size,
    Top,
    unknown_kind,
)
from normgen.ir.primitives import apply, flat_position
from normgen.ir.program import Program
from normgen.ir.reductions import over_nothing
from normgen.passes.simplify import build, constant, simplify
from normgen.schedule.loop_ir.effects import InRange, Lookup, Write
from normgen.schedule.loop_ir.positions import is_regular, with_one_shift
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import MOST_UNROLLED
from normgen.schedule.lowering.accumulators import share_accumulators
from normgen.schedule.lowering.affine import without_division
from normgen.schedule.lowering.bands import bands
from normgen.schedule.lowering.chains import join_scatters
from normgen.schedule.lowering.context import Lowering, LoweringOption, LoweringOptions
from normgen.schedule.lowering.corners import with_stacked_corners
from normgen.schedule.lowering.dims import space_of
from normgen.schedule.lowering.exponentials import rescale_sums
from normgen.schedule.lowering.folding import with_folded_norms
from normgen.schedule.lowering.gather import gather_at, in_range
from normgen.schedule.lowering.gelu import with_short_gates
from normgen.schedule.lowering.hoisting import before_gathering, hoist_small_values
from normgen.schedule.lowering.layouts import relay_odd_ones
from normgen.schedule.lowering.overflow import scale_reductions
from normgen.schedule.lowering.parts import without_parts
from normgen.schedule.lowering.patches import patch_sparse_sums
from normgen.schedule.lowering.puts import lower_put
from normgen.schedule.lowering.ranking import lower_top
from normgen.schedule.lowering.saved import read_saved
from normgen.schedule.lowering.scans import finish_in_scans, fuse_scans, lower_scan
from normgen.schedule.lowering.scatter import lower_scatter
from normgen.schedule.lowering.segments import SAMPLED_MEAN, in_atomics, lower_sampled_mean
from normgen.schedule.lowering.separable import separated
from normgen.schedule.lowering.strips import in_strips
from normgen.schedule.pattern import Pattern

# Of all the lowerings of one program together, which bounds the time that they take.
_MOST_NODES = 1500


def lowerings(program: Program, pattern: Pattern) -> Iterator[Lowering]:
    """One for each set of options that makes a difference, the plainest first."""
    sets = [LoweringOption.PLAIN]
    for chosen in sets:
        lowering = lower(program, pattern, chosen)
        if chosen in lowering.options.offered:
            yield lowering
        room = _MOST_NODES // max(len(walk(program.stores.values())), 1) - len(sets)
        sets += [chosen | option for option in lowering.options.offered if chosen | option not in sets][
            : max(room, 0)
        ]


def lower(program: Program, pattern: Pattern, chosen: LoweringOption) -> Lowering:
    options = LoweringOptions(chosen)
    program, pattern, slices = without_parts(program, pattern, options)
    program, pattern = with_stacked_corners(program, pattern, options)

    def count(axes: Axes) -> int:
        return prod(dim.typical for dim in pattern.dims if dim.axis in axes)

    program = with_folded_norms(separated(with_short_gates(program), pattern, count, options), count)
    labels = dict(program.labels)
    empty = frozenset(dim.axis for dim in pattern.dims if dim.size == 0)
    stores = {
        name: value
        for name, value in program.stores.items()
        if empty.isdisjoint(value.domain if isinstance(value, Put) else program.tensors[name].axes)
    }
    atomic = in_atomics(stores.values(), labels, count, pattern.deterministic)
    joined = join_scatters(atomic.values(), labels, count)
    stores = {name: joined[atomic[value]] for name, value in stores.items()}
    nodes = walk([*program.stores.values(), *atomic.values()])
    lowering = Lowering(space_of(program, pattern, slices, nodes, options), options)
    space, band = lowering.space, bands(stores.values(), lambda axes: count(axes) <= MOST_UNROLLED)
    lowered: dict[Node, Node] = {}
    regular = {at for node in band if isinstance(node, Gather | Scatter) for at in node.positions}
    regular = set(filter(is_regular, regular))  # cheaper to work out again than to load

    def seen_from(user: Node, operand: Node) -> Node:
        value = lowered[operand]
        is_free = isinstance(value, Load | Const | Param | Size | Index) or space.size(value.axes) == 0
        stays = band[operand] == band[user] or is_free or operand in regular
        return value if stays else lowering.through_memory(value)

    for node in band:
        operands = (seen_from(node, operand) for operand in node.operands)
        lowered[node] = _lower_node(lowering, node.with_operands(*operands), empty)
        if node in labels:
            space.labels.setdefault(lowered[node], labels[node])
    for name, value in stores.items():
        if isinstance(put := lowered[value], Put) and isinstance(value, Put):
            lower_put(lowering, program.tensors[name], put, _dims_of(space, value.domain))
        else:
            lowering.writes.append(Write(name, lowered[value], space.buffers[name].dims))
    lowering.drop_unread()
    in_strips(lowering)
    share_accumulators(lowering)
    patch_sparse_sums(lowering)
    rescale_sums(lowering)
    scale_reductions(lowering, with_sums=not program.is_derivative)
    hoist_small_values(lowering)
    relay_odd_ones(lowering)
    finish_in_scans(lowering)
    fuse_scans(lowering)
    read_saved(lowering)
    return lowering


def _dims_of(space: Space, axes: Axes) -> Axes:
    return frozenset(dim.name for dim in space.dims.values() if dim.axis in axes)


def _lower_node(lowering: Lowering, node: Node, empty: Axes) -> Node:
    space = lowering.space
    dims_of = partial(_dims_of, space)
    match node:
        case Load():
            return space.buffers[node.tensor].load()
        case Size():
            return space.size_node(dims_of(node.of))
        case Index():
            return flat_position(space.ordered(dims_of(node.axes - empty)))
        case Map("where", (Const(holds), a, b)) if a.kind is b.kind is node.kind:
            return a if holds else b
        case Reduce() if node.over & empty:
            return over_nothing(node)
        case Reduce():
            return Reduce(node.function, node.value, dims_of(node.over))
        case Map("require", (holds, Const(check))):
            return InRange(apply("where", holds, 0, -1), Const(check - 1), Const(True))
        case Map(gives=Kind.INT | Kind.BOOL) if all(isinstance(operand, Const) for operand in node.operands):
            return simplify(node)  # of sizes that are compiled in
        case Map("floor_div" | "remainder"):
            return without_division(space, node)
        case Gather():
            return _lower_gather(lowering, node, empty)
        case Scatter() if not empty.isdisjoint(node.over.union(node.indexed)):
            return Const(0.0) if node.function == SAMPLED_MEAN else over_nothing(node)
        case Scatter(value, indexed, positions, over, function, reported, in_runs):
            lowered = lower_sampled_mean if function == SAMPLED_MEAN else lower_scatter
            return lowered(
                lowering, Scatter(value, indexed, positions, dims_of(over), function, reported, in_runs)
            )
        case Scan():
            return lower_scan(lowering, node)
        case Top() if not empty.isdisjoint(node.axes | {node.axis}):
            return Const(0)
        case Top():
            return lower_top(lowering, node.value, dims_of(frozenset({node.axis})), node.into or "")
        case Map() | Cast() | Const() | Param() | Put():
            return with_one_shift(node)
    raise unknown_kind(node)


def _lower_gather(lowering: Lowering, gather: Gather, empty: Axes) -> Node:
    space, places = lowering.space, dict(zip(gather.indexed, gather.positions, strict=True))
    tests = (in_range(space, at, axis, reported=gather.fill is None) for axis, at in places.items())
    valid = reduce(partial(build, "and"), tests)
    fill = gather.fill or constant(nan if gather.kind is Kind.REAL else 0, gather.kind)
    if not empty.isdisjoint(places):
        return apply("where", valid, fill, fill)
    indexed = gather_at(lowering, before_gathering(lowering, gather), places)
    if (
        gather.trusted
        or valid is Const(True)
        or (gather.fill is Const(0.0) and _is_zero_outside(space, indexed, places))
    ):
        return indexed
    return apply("where", valid, indexed, fill)


def _is_zero_outside(space: Space, indexed: Node, places: dict[str, Node]) -> bool:
    return (
        isinstance(indexed, Lookup)
        and places.items() <= dict(zip(indexed.indexed, indexed.positions, strict=True)).items()
        and not any(_may_be_in_registers(space, *place) for place in places.items())
        and indexed.kind is Kind.REAL
        and space.buffers[indexed.tensor].dtype is not DType.F8E8M0
    )


def _may_be_in_registers(space: Space, dim: str, position: Node) -> bool:
    return is_regular(position) and space.dims[dim].typical <= MOST_UNROLLED
