"""A scatter-add of whole rows, in which each destination lists its sources and reads them."""

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import replace, walk
from normgen.ir.nodes import Const, Index, Load, Map, Node, Reduce, Scatter, axes_among
from normgen.ir.primitives import apply
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.positions import is_smooth
from normgen.schedule.loop_ir.space import Filled, Space
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at, in_range

# (Sources for each destination, slots of its bucket). Under one in a thousand overflows if ids are spread.
BUCKET_SLOTS = ((2, 8), (6, 16), (16, 32))
_FEWEST_PLANES = 16
_SMOOTH_PACE = 3  # elements between the sources of neighbouring destinations, in an image that is warped
_FAR_FEWER = 4  # times; then less workspace is worth one more read for each destination


def _crowding(space: Space, scatter: Scatter) -> float:
    return space.typical(scatter.over) / space.typical(scatter.indexed)


def _slots(space: Space, scatter: Scatter) -> int | None:
    """So many that few buckets overflow if the ids are spread."""
    return next((slots for most, slots in BUCKET_SLOTS if _crowding(space, scatter) <= most), None)


def suits_buckets(space: Space, scatter: Scatter) -> bool:
    """Each position must move a row: neighbours in memory, or so many planes that they share its cost."""
    placing = axes_among(scatter.positions)
    row = scatter.axes.difference(scatter.indexed, placing)
    return (
        bool(scatter.over and row)
        and placing >= scatter.over
        and (placing - scatter.over).isdisjoint(scatter.indexed)
        and (space.memory_order(scatter.axes)[0] in row or space.typical(row) >= _FEWEST_PLANES)
        and _slots(space, scatter) is not None
        and not any(isinstance(node, Reduce) for node in walk(scatter.positions))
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
    space, value = lowering.space, scatter.value
    if any(isinstance(node, Reduce) for node in walk([value])) and lowering.options.take(
        LoweringOption.STORED_ROWS
    ):
        rows = _behind_reductions(value)
        value = replace([value], {rows: lowering.through_memory(rows)}, space.labels)[value]
    buckets = _Buckets(lowering, scatter)
    spilled, listed, first = buckets.spilled(value), buckets.listed, buckets.sources[0]
    term = gather_at(lowering, value, listed)
    # All sources of a destination have its id, so what they gather by that id is read only once.
    own_ids = {
        gather_at(lowering, position, listed): buckets.destination(dim, over=0)
        for dim, position in zip(scatter.indexed, scatter.positions, strict=True)
        if position.axes & scatter.over
    }
    term = replace([term], own_ids, space.labels)[term]
    is_bare = isinstance(value, Load) and space.buffers[value.tensor].dtype is not DType.F8E8M0
    if not is_bare or first not in value.axes:  # a bare lookup already gives 0
        term = apply("where", in_range(space, listed[first], first), term, 0.0)
    return apply("add", Reduce("sum", term, frozenset({buckets.slot})), spilled)


class _Buckets:
    """Making one adds the writes that list each destination's sources. Each sample has buckets of its own."""

    def __init__(self, lowering: Lowering, scatter: Scatter) -> None:
        self._lowering, self._scatter = lowering, scatter
        space, slots = lowering.space, _slots(lowering.space, scatter)
        assert slots is not None
        self._slots, self._placing = slots, axes_among(scatter.positions)
        self._samples = self._placing - scatter.over
        self.sources, self.slot = space.ordered(scatter.over), space.add_dim("slot", slots, slots)
        destinations = space.memory_order(self._samples.union(scatter.indexed))
        self._counts = space.add_temporary("count", DType.I32, destinations).load()
        self._turns = space.add_temporary("turn", DType.I32, space.ordered(self._placing)[::-1]).load()
        space.filled[self.slot] = Filled(self._counts, _crowding(space, scatter))

        turn = Lookup(self._counts.tensor, self._samples, scatter.indexed, scatter.positions, Kind.INT, True)
        lowering.writes.append(Write(self._turns.tensor, turn, self._placing, own_kernel=True))
        self._tables: dict[str, Node] = {}
        places = (*scatter.indexed, self.slot), (*scatter.positions, turn)
        has_planes = space.memory_order(scatter.axes)[0] in destinations
        for dim in self.sources:
            dtype = DType.I32 if (space.dims[dim].limit or 2**31) < 2**31 else DType.I64
            table = space.add_temporary("bucket", dtype, [*destinations, self.slot], rarely_touched=True)
            # A position + 1, so that the 0 of a slot that is not read is no source.
            source = apply("add", Index(dim), 1)
            lowering.writes.append(Write(table.name, source, self._placing, *places, own_kernel=True))
            # Showing its range shortens the arithmetic for each plane, but costs rows registers.
            bounded = apply("bit_and", table.load(), 2 ** (8 * dtype.size - 1) - 1)
            self._tables[dim] = bounded if has_planes else table.load()
        taken = apply("where", apply("lt", Index(self.slot), self._counts), Index(self.slot), -1)
        self.listed = self._sources_at({self.slot: taken})
        if all(map(is_smooth, scatter.positions)):
            space.paces |= {at: {} for at in self.listed.values()}
            space.paces[self.listed[space.memory_order(scatter.over)[0]]] = {destinations[0]: _SMOOTH_PACE}

    def _sources_at(self, at: dict[str, Node]) -> dict[str, Node]:
        return {dim: apply("sub", gather_at(self._lowering, of, at), 1) for dim, of in self._tables.items()}

    def destination(self, dim: str, over: int) -> Node:
        """Its index along the dim if it has over so many sources, and else -1."""
        return apply("where", apply("gt", self._counts, over), Index(dim), -1)

    def spilled(self, value: Node) -> Node:
        """The sum of what a destination's bucket has turned away. Only such destinations touch its memory."""
        lowering, scatter, space = self._lowering, self._scatter, self._lowering.space
        (axis, *others), (index, *rest) = scatter.indexed, scatter.positions
        # With far fewer sources than destinations, a full bucket spills into the row of its first source.
        by_source = _FAR_FEWER * _crowding(space, scatter) <= 1 and not others
        sizes = space.size(self.sources), space.typical(self.sources)
        rows_dim = space.add_dim("spilled", *sizes) if by_source else axis
        spill_dims = [rows_dim if dim == axis else dim for dim in space.memory_order(scatter.axes)]
        spill = space.add_temporary("spill", space.real, spill_dims, rarely_touched=True)

        def spill_row(destination: Node) -> Node:
            """Negative where the destination is."""
            if not by_source:
                return destination
            row, *places = self._sources_at({axis: destination, self.slot: Const(0)}).values()
            for dim, place in zip(self.sources[1:], places, strict=True):
                row = apply("add", apply("mul", row, space.size_node(frozenset({dim}))), place)
            return row

        first, late = self.sources[0], apply("ge", self._turns, self._slots)
        full = spill_row(self.destination(axis, over=self._slots))
        late_value = gather_at(lowering, value, {first: apply("where", late, Index(first), -1)})
        domain = scatter.axes.difference(scatter.indexed) | scatter.over
        places = (rows_dim, *others), (spill_row(apply("where", late, index, -1)), *rest)
        lowering.writes += [
            Write(spill.name, Const(0.0), scatter.axes, (rows_dim,), (full,), overflow_fixup=True),
            Write(spill.name, late_value, domain, *places, "add", overflow_fixup=True),
        ]
        return gather_at(lowering, spill.load(), {rows_dim: full})
