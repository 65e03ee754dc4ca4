"""Three ways to add values into computed places: atomics, buckets, and exact integers."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Cast, Const, Index, Load, Node, Reduce, Size
from normgen.ir.primitives import apply
from normgen.schedule.effects import InRange, Lookup, Write
from normgen.schedule.pick import in_range, pick
from normgen.schedule.space import Space

# Sources that a destination row sums by itself; any more go through atomics.
_BUCKET = 4
# Below this many elements, or this row width, the launches that fill the buckets cost more than they save.
_BUCKETS_FROM = 1 << 22
_BUCKET_ROW = 64
_EXPONENT_BIAS = 2048  # makes every exponent positive, so that zeroed memory means "nothing yet"


@dataclass(frozen=True)
class _Scatter:
    space: Space
    writes: list[Write]
    axis: str
    index: Node
    over: Axes
    order: tuple[str, ...]  # the dims of the result, innermost first

    @property
    def picked(self) -> tuple[str, ...]:
        return (self.axis,) if self.axis in self.order else ()

    @property
    def domain(self) -> Axes:
        return (frozenset(self.order) - {self.axis}) | self.over

    def combine(self, hint: str, dtype: DType, value: Node, how: Literal["add", "max"] = "add") -> Load:
        total = self.space.add_temporary(hint, dtype, self.order)
        positions = (self.index,) * len(self.picked)
        if not self.picked:  # an axis of size one has no dim to drop bad indices for us
            value = apply("where", InRange(self.index, Const(1), Const(False)), value, 0)
        self.writes.append(Write(total.name, value, self.domain, self.picked, positions, how, zeroed=True))
        return total.load()


def lower_scatter(space: Space, writes: list[Write], value: Node, axis: str, index: Node, over: Axes) -> Node:
    """Adds the writes that do the scatter, and returns its result."""
    dims = ((value.axes | index.axes) - over) | ({axis} & space.dims.keys())
    if any(space.dims[dim].size == 0 for dim in dims):
        return Const(0.0)
    scatter = _Scatter(space, writes, axis, index, over, space.memory_order(dims))
    if space.deterministic:
        return _in_integers(scatter, value)
    if _suits_buckets(scatter):
        return _through_buckets(scatter, value)
    return scatter.combine("total", space.real, value)


def _suits_buckets(scatter: _Scatter) -> bool:
    """Whole rows move, few to each destination."""
    space, row = scatter.space, frozenset(scatter.order) - scatter.index.axes - {scatter.axis}
    return (
        bool(scatter.picked and scatter.over)
        and scatter.index.axes == scatter.over
        and scatter.order[0] in row
        and space.typical(row) >= _BUCKET_ROW
        and space.typical(scatter.order) >= _BUCKETS_FROM
        and space.typical(scatter.over) <= _BUCKET * space.typical([scatter.axis])
        and not any(isinstance(node, Reduce) for node in walk([scatter.index]))
    )


def _through_buckets(scatter: _Scatter, value: Node) -> Node:
    """Lists the first sources of each destination, which then reads them: no wide sum passes memory."""
    space, writes, axis, index = scatter.space, scatter.writes, scatter.axis, scatter.index
    if any(isinstance(node, Reduce) for node in walk([value])):  # too dear to compute for every slot
        rows = space.add_temporary("rows", space.real, space.memory_order(scatter.domain))
        writes.append(Write(rows.name, value, rows.dims))
        value = rows.load()
    sources, slot = space.ordered(scatter.over), space.add_dim("slot", _BUCKET, _BUCKET)
    counts = space.add_temporary("count", DType.I32, [axis])
    turns = space.add_temporary("turn", DType.I32, sources[::-1])
    spill = space.add_temporary("spill", space.real, scatter.order)
    # For each dim of the sources: a position + 1, or 0 in an empty slot.
    buckets = {dim: space.add_temporary("bucket", DType.I64, [slot, axis]) for dim in sources}

    turn = Lookup(counts.name, frozenset(), (axis,), (index,), Kind.INT, True)
    writes.append(Write(turns.name, turn, scatter.over, apart=True))
    for dim, bucket in buckets.items():
        entry = apply("add", Index(dim), 1)
        writes.append(
            Write(bucket.name, entry, scatter.over, (axis, slot), (index, turn), zeroed=True, apart=True)
        )

    def listed(dim: str, number: int) -> Node:
        return apply("sub", pick(space, writes, buckets[dim].load(), {slot: Const(number)}), 1)

    # Only the rows of `spill` that a full bucket needs are ever touched.
    first = sources[0]
    full = apply("where", apply("lt", listed(first, _BUCKET - 1), 0), -1, Index(axis))
    late = apply("ge", turns.load(), _BUCKET)
    late_value = pick(space, writes, value, {first: apply("where", late, Index(first), -1)})
    late_index = apply("where", late, index, -1)
    writes.append(Write(spill.name, Const(0.0), spill.dims, (axis,), (full,)))
    writes.append(Write(spill.name, late_value, scatter.domain, (axis,), (late_index,), "add"))

    total = pick(space, writes, spill.load(), {axis: full})
    for number in range(_BUCKET):
        term = pick(space, writes, value, {dim: listed(dim, number) for dim in sources})
        if not isinstance(value, Load) or first not in value.axes:  # a bare lookup already gives 0
            term = apply("where", in_range(listed(first, number), first), term, 0.0)
        total = apply("add", total, term)
    return total


def _in_integers(scatter: _Scatter, value: Node) -> Node:
    """Adds in fixed point, scaled by each destination's largest term, so that order cannot matter."""
    space = scatter.space
    magnitude = apply("abs", value)
    finite = apply("lt", magnitude, inf)
    ordinary = apply("where", finite, value, 0.0)
    exponent = apply("add", apply("floor", apply("log2", apply("abs", ordinary))), _EXPONENT_BIAS)
    largest = scatter.combine("exponent", DType.I32, Cast(exponent, DType.I32, Kind.INT), "max")
    # A term is below 2^(exponent + 2), even if log2 rounded down, and the sum must stay below 2^63.
    bits = apply("sub", 60.0, apply("ceil", apply("log2", Size(scatter.over))))

    def scaled(term: Node, power: Node) -> Node:
        half = apply("floor", apply("mul", power, 0.5))  # in two steps: 2^power may not be finite
        return apply("mul", apply("mul", term, apply("exp2", half)), apply("exp2", apply("sub", power, half)))

    power = apply(
        "where", apply("eq", largest, 0), 0.0, apply("sub", apply("add", bits, _EXPONENT_BIAS), largest)
    )
    term = scaled(ordinary, pick(space, scatter.writes, power, {scatter.axis: scatter.index}))
    total: Node = scatter.combine("whole", DType.I64, Cast(term, DType.I64, Kind.INT))
    if space.real is DType.F64:  # one integer holds too few bits
        rest = scaled(apply("sub", term, apply("round", term)), bits)
        fraction = scatter.combine("fraction", DType.I64, Cast(rest, DType.I64, Kind.INT))
        total = apply("add", total, scaled(fraction, apply("neg", bits)))
    # Infinities and NaNs add to the same in any order.
    unbounded = scatter.combine("unbounded", space.real, apply("where", finite, 0.0, value))
    return apply("add", scaled(total, apply("neg", power)), unbounded)
