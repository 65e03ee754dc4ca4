"""A scatter-add of whole rows, in which each destination lists its sources and reads them."""

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import replace, walk
from normgen.ir.nodes import Const, Index, Load, Map, Node, Reduce, Scatter
from normgen.ir.primitives import apply
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.space import Filled, Space
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at, in_range

# (Sources for each destination, slots of its bucket). Under one in a thousand overflows if ids are spread.
BUCKET_SLOTS = ((2, 8), (6, 16), (16, 32))
_FAR_FEWER = 4  # times; then less workspace is worth one more read for each destination


def _slots(space: Space, scatter: Scatter) -> int | None:
    """So many that few buckets overflow if the ids are spread."""
    crowding = space.typical(scatter.over) / space.typical(scatter.indexed)
    return next((slots for most, slots in BUCKET_SLOTS if crowding <= most), None)


def suits_buckets(space: Space, scatter: Scatter) -> bool:
    if len(scatter.indexed) != 1:
        return False
    (index,), row = scatter.positions, scatter.axes.difference(scatter.indexed)
    return (
        bool(scatter.over and row)
        and index.axes == scatter.over
        and space.memory_order(scatter.axes)[0] in row
        and _slots(space, scatter) is not None
        and not any(isinstance(node, Reduce) for node in walk([index]))
    )


def _behind_reductions(value: Node) -> Node:
    """The value without the small factors, such as gates, that would make more rows of it."""
    while isinstance(value, Map):
        behind = [o for o in value.operands if any(isinstance(node, Reduce) for node in walk([o]))]
        if len(behind) > 1 or not behind[0].axes < value.axes:
            break
        value = behind[0]
    return value


def through_buckets(lowering: Lowering, scatter: Scatter) -> Node:
    """No wide sum passes memory. Only the sources that a full bucket turns away go through atomics."""
    space, writes, value = lowering.space, lowering.writes, scatter.value
    (axis,), (index,), slots = scatter.indexed, scatter.positions, _slots(space, scatter)
    assert slots is not None
    if any(isinstance(node, Reduce) for node in walk([value])) and lowering.options.take(
        LoweringOption.STORED_ROWS
    ):
        rows = _behind_reductions(value)
        value = replace([value], {rows: lowering.through_memory(rows)}, space.labels)[value]
    sources, slot = space.ordered(scatter.over), space.add_dim("slot", slots, slots)
    counts = space.add_temporary("count", DType.I32, [axis])
    turns = space.add_temporary("turn", DType.I32, sources[::-1])
    space.filled[slot] = Filled(counts.load(), space.typical(sources) / space.typical([axis]))

    turn = Lookup(counts.name, frozenset(), (axis,), (index,), Kind.INT, True)
    writes.append(Write(turns.name, turn, scatter.over, own_kernel=True))
    taken = apply("where", apply("lt", Index(slot), counts.load()), Index(slot), -1)
    listed: dict[str, Node] = {}
    buckets: dict[str, Load] = {}
    for dim in sources:
        narrow = (space.dims[dim].limit or 2**31) < 2**31
        bucket = space.add_temporary(
            "bucket", DType.I32 if narrow else DType.I64, [axis, slot], rarely_touched=True
        )
        # A position + 1, so that the 0 of a slot that is not read is no source.
        writes.append(
            Write(
                bucket.name,
                apply("add", Index(dim), 1),
                scatter.over,
                (axis, slot),
                (index, turn),
                own_kernel=True,
            )
        )
        buckets[dim] = bucket.load()
        listed[dim] = apply("sub", gather_at(lowering, buckets[dim], {slot: taken}), 1)

    # With far fewer sources than destinations, a full bucket spills into the row of its first source.
    by_source = _FAR_FEWER * space.typical(sources) <= space.typical([axis])
    rows_dim = space.add_dim("spilled", space.size(sources), space.typical(sources)) if by_source else axis
    spill_dims = [rows_dim if dim == axis else dim for dim in space.memory_order(scatter.axes)]
    spill = space.add_temporary("spill", space.real, spill_dims, rarely_touched=True)

    def spill_row(destination: Node) -> Node:
        """Negative where the destination is."""
        if not by_source:
            return destination
        at = {axis: destination, slot: Const(0)}
        row, *places = (apply("sub", gather_at(lowering, buckets[dim], at), 1) for dim in sources)
        for dim, place in zip(sources[1:], places, strict=True):
            row = apply("add", apply("mul", row, space.size_node(frozenset({dim}))), place)
        return row

    # Only the rows of `spill` that a full bucket needs are ever touched.
    first, late = sources[0], apply("ge", turns.load(), slots)
    full = apply("where", apply("gt", counts.load(), slots), Index(axis), -1)
    late_value = gather_at(lowering, value, {first: apply("where", late, Index(first), -1)})
    domain = scatter.axes.difference(scatter.indexed) | scatter.over
    writes.append(
        Write(spill.name, Const(0.0), scatter.axes, (rows_dim,), (spill_row(full),), overflow_fixup=True)
    )
    writes.append(
        Write(
            spill.name,
            late_value,
            domain,
            (rows_dim,),
            (spill_row(apply("where", late, index, -1)),),
            "add",
            overflow_fixup=True,
        )
    )

    term = gather_at(lowering, value, listed)
    # All sources of a destination have its id, so what they gather by that id is read only once.
    own_id = apply("where", apply("gt", counts.load(), 0), Index(axis), -1)
    term = replace([term], {gather_at(lowering, index, listed): own_id}, space.labels)[term]
    is_bare = isinstance(value, Load) and space.buffers[value.tensor].dtype is not DType.F8E8M0
    if not is_bare or first not in value.axes:  # a bare lookup already gives 0
        term = apply("where", in_range(space, listed[first], first), term, 0.0)
    return apply(
        "add",
        Reduce("sum", term, frozenset({slot})),
        gather_at(lowering, spill.load(), {rows_dim: spill_row(full)}),
    )
