"""Adding values into computed places: with no scatter at all, by atomics, through buckets, or in integers."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Literal

from normgen.ir.dtypes import DType, Kind, holder_of
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Index, Load, Map, Node, Reduce, Scatter, Size, axes_among
from normgen.ir.overflow import is_scaled_down, may_overflow, scaled_down
from normgen.ir.primitives import apply
from normgen.ir.reductions import over_nothing
from normgen.passes.simplify import build
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.positions import is_regular
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.tiling import CACHE_LINE
from normgen.schedule.lowering.buckets import suits_buckets, through_buckets
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at, in_range, reporting
from normgen.schedule.lowering.inverse import without_scatter
from normgen.schedule.lowering.overflow import most_terms
from normgen.schedule.lowering.ranges import through_ranges
from normgen.schedule.lowering.ties import with_packed_ties

_EXPONENT_BIAS = 2048  # makes every exponent positive, so that zeroed memory means "nothing yet"
# The most terms that an average destination adds up in f32. Atomics on f32 take four neighbours at once and
# those on f64 one, so only narrow rows get f64 for nothing.
LONGEST_CHAIN, _LONGEST_NARROW_CHAIN, _LONGEST_GRADIENT_CHAIN = 1024, 32, 4096
_ATOMIC_WIDTH = 4
LONGEST_QUEUE = 4096  # atomics for one cache line, which serves one in 4 ns
# The most copies of a destination where more would queue, and the most elements of one copy and of all.
_COPIES, _FEW_PLACES, _IN_ALL_COPIES = 256, 2**15, 2**19


def lower_scatter(lowering: Lowering, scatter: Scatter) -> Node:
    """Adds the writes that do the scatter, and returns its result."""
    space = lowering.space
    if space.size(scatter.axes) == 0:
        return over_nothing(scatter)
    value, places = scatter.value, {}
    for axis, position in zip(scatter.indexed, scatter.positions, strict=True):
        position = reporting(space, position, axis) if scatter.reported else position
        if axis in space.dims:
            places[axis] = position
        else:  # an axis of size one has no dim to drop bad indices for us
            value = apply("where", in_range(space, position, axis), value, over_nothing(scatter))
    if not places:
        return Reduce("sum" if scatter.function == "count" else scatter.function, value, scatter.over)
    original, function, in_runs = scatter, scatter.function, scatter.in_runs
    scatter = Scatter(value, tuple(places), tuple(places.values()), scatter.over, function, False, in_runs)
    if in_runs:
        space.in_runs.update(original.positions, scatter.positions)
    if function == "max":
        return _spread(lowering, scatter, _greatest)
    if function == "prod":
        return _product(lowering, scatter)
    is_listed = not in_runs or (function == "sum" and scatter.kind is Kind.REAL)
    if (not in_runs or (is_listed and all(map(is_regular, scatter.positions)))) and (
        gathered := _as_a_gather(lowering, scatter)
    ):
        return gathered
    if function == "count":
        return apply("mul", _spread(lowering, scatter, _count), 1.0)
    if scatter.kind is Kind.INT:
        return _spread(lowering, scatter, _total)
    if space.deterministic:
        return _in_integers(lowering, scatter)
    if is_listed and suits_buckets(space, scatter) and lowering.options.take(LoweringOption.BUCKETS):
        return through_buckets(lowering, scatter)
    if not (in_runs and _queues(space, scatter) and _is_long(space, scatter)):
        return _spread(lowering, scatter, _total)
    return _segment_in_copies(lowering, scatter)


def _as_a_gather(lowering: Lowering, scatter: Scatter) -> Node | None:
    gathered = without_scatter(lowering, with_packed_ties(lowering, scatter))
    adds_reals = scatter.function == "sum" and scatter.kind is Kind.REAL
    return gathered or (through_ranges(lowering, scatter) if adds_reals else None)


def _total(lowering: Lowering, scatter: Scatter, real: DType | None = None) -> Load:
    real = real or (DType.F64 if _is_long(lowering.space, scatter) else lowering.space.real)
    return _combine(lowering, scatter, "total", holder_of(scatter.kind, real), scatter.value)


def _count(lowering: Lowering, scatter: Scatter) -> Load:
    return _combine(lowering, scatter, "count", DType.I64, Cast(scatter.value, DType.I64, Kind.INT))


def _queues(space: Space, scatter: Scatter) -> bool:
    """Whether atomics would wait for each other at the few cache lines of a small destination."""
    row = space.typical(scatter.axes.difference(scatter.indexed, axes_among(scatter.positions)))
    places = space.typical(scatter.indexed)
    lines = min(places, -(-places * row * DType.I64.size // CACHE_LINE))
    return space.typical(scatter.axes) <= _FEW_PLACES and space.typical(scatter.over) > LONGEST_QUEUE * lines


def _segment_in_copies(lowering: Lowering, scatter: Scatter) -> Node:
    """Each copy's sum is read in f32, so the terms leave it room, unless they do already for a mean."""
    terms = walk([scatter.value], stop=lambda node: not isinstance(node, Map))
    in_f64 = partial(_total, real=DType.F64)
    if not may_overflow(scatter) or any(map(is_scaled_down, terms)):
        return _spread(lowering, scatter, in_f64)
    scaled = scaled_down(scatter, most_terms(lowering.space, scatter.over))
    smaller, factor = scaled.operands
    assert isinstance(smaller, Scatter)
    return scaled.with_operands(_spread(lowering, smaller, in_f64), factor)


def _spread(lowering: Lowering, scatter: Scatter, by_atomics: Callable[[Lowering, Scatter], Node]) -> Node:
    """Where atomics would queue, each chunk of the sources goes to a copy of its own."""
    space = lowering.space
    if not (scatter.over and _queues(space, scatter)):
        return by_atomics(lowering, scatter)
    most = min(_COPIES, _IN_ALL_COPIES // space.typical(scatter.axes))
    outer_first = space.memory_order(scatter.over)[::-1]
    dim = max(outer_first, key=lambda each: min(space.dims[each].typical, most // 2))
    copy, at = _chunks(lowering, dim, min(space.dims[dim].typical, most))
    value, *positions = (gather_at(lowering, operand, {dim: at}) for operand in scatter.operands)
    positions[0] = build("where", in_range(space, at, dim), positions[0], -1)
    over = scatter.over - {dim} | (at.axes - {copy})
    each = Scatter(value, scatter.indexed, tuple(positions), over, scatter.function, False, scatter.in_runs)
    return Reduce(
        "max" if scatter.function == "max" else "sum", by_atomics(lowering, each), frozenset({copy})
    )


def _chunks(lowering: Lowering, dim: str, copies: int) -> tuple[str, Node]:
    """A dim that counts them, and the position along `dim`. Scatters that share both can share a kernel."""
    if (dim, copies) not in lowering.chunks:
        space, length = lowering.space, ceil_div(lowering.space.dims[dim].size, copies)
        copy = space.add_dim("copy", copies, copies)
        at: Node = Index(copy)
        if length != 1:
            within = space.add_dim("within", length, -(-space.dims[dim].typical // copies))
            at = apply("add", apply("mul", at, space.size_node(frozenset({within}))), Index(within))
            space.strips[dim] = within
        lowering.chunks[dim, copies] = copy, at
    return lowering.chunks[dim, copies]


def _is_long(space: Space, scatter: Scatter) -> bool:
    """Whether so many atomics go to one place that their roundings in f32 would add up."""
    crowding = space.typical(scatter.over) / space.typical(scatter.indexed)
    if not scatter.in_runs:
        return crowding > _LONGEST_GRADIENT_CHAIN
    is_narrow = space.typical(scatter.axes.difference(scatter.indexed)) < _ATOMIC_WIDTH
    return crowding > (_LONGEST_NARROW_CHAIN if is_narrow else LONGEST_CHAIN)


def _combine(
    lowering: Lowering,
    scatter: Scatter,
    hint: str,
    dtype: DType,
    value: Node,
    how: Literal["add", "max"] = "add",
) -> Load:
    space, domain = lowering.space, scatter.axes.difference(scatter.indexed) | scatter.over
    in_runs = scatter.in_runs and bool(scatter.over)
    # A dim with a fixed position goes outside, where it does not come between a vector's elements.
    fixed = {dim for dim, at in zip(scatter.indexed, scatter.positions, strict=True) if not at.axes}
    total = space.add_temporary(hint, dtype, sorted(space.memory_order(scatter.axes), key=fixed.__contains__))
    lowering.writes.append(
        Write(
            total.name, value, domain, scatter.indexed, scatter.positions, how, zeroed=True, in_runs=in_runs
        )
    )
    return total.load()


def last_member(lowering: Lowering, segment: Scatter, row: str) -> Node:
    """The last position along `row` that goes to each segment, and 0 where none does."""
    members = Scatter(Index(row), segment.indexed, segment.positions, frozenset({row}), "max", False, True)
    return _combine(lowering, members, "member", DType.I64, Index(row), "max")


def _product(lowering: Lowering, scatter: Scatter) -> Load:
    space, domain = lowering.space, scatter.axes.difference(scatter.indexed) | scatter.over
    total = space.add_temporary(
        "product", holder_of(scatter.kind, space.real), space.memory_order(scatter.axes)
    )
    lowering.writes.append(Write(total.name, over_nothing(scatter), total.dims))
    lowering.writes.append(
        Write(total.name, scatter.value, domain, scatter.indexed, scatter.positions, "multiply")
    )
    return total.load()


def _greatest(lowering: Lowering, scatter: Scatter) -> Node:
    """Of ranks with their sign flipped, so that zeroed memory is below them all."""
    is_real = scatter.kind is Kind.REAL
    dtype = lowering.space.real.bits if is_real else DType.I64
    sign = -(2 ** (8 * dtype.size - 1))
    flipped = apply("bit_xor", apply("rank", scatter.value) if is_real else scatter.value, sign)
    top = apply("bit_xor", _combine(lowering, scatter, "top", dtype, flipped, "max"), sign)
    return apply("of_rank", top) if is_real else top


def _in_integers(lowering: Lowering, scatter: Scatter) -> Node:
    """Adds in fixed point, scaled by each destination's largest term, so that order cannot matter."""
    space, value = lowering.space, scatter.value
    combine = partial(_combine, lowering, scatter)
    magnitude = apply("abs", value)
    finite = apply("lt", magnitude, inf)
    ordinary = apply("where", finite, value, 0.0)
    exponent = apply("add", apply("floor", apply("log2", apply("abs", ordinary))), _EXPONENT_BIAS)
    exponent = apply("maximum", exponent, 0.0)  # that of a zero, since the largest is taken for unsigned
    largest = combine("exponent", DType.I32, Cast(exponent, DType.I32, Kind.INT), "max")
    # A term is below 2^(exponent + 2), even if log2 rounded down, and the sum must stay below 2^63.
    bits = apply("sub", 60.0, apply("ceil", apply("log2", Size(scatter.over))))

    def scaled(term: Node, power: Node) -> Node:
        half = apply("floor", apply("mul", power, 0.5))  # in two steps: 2^power may not be finite
        return apply("mul", apply("mul", term, apply("exp2", half)), apply("exp2", apply("sub", power, half)))

    power = apply(
        "where", apply("eq", largest, 0), 0.0, apply("sub", apply("add", bits, _EXPONENT_BIAS), largest)
    )
    term = scaled(
        ordinary, gather_at(lowering, power, dict(zip(scatter.indexed, scatter.positions, strict=True)))
    )
    total: Node = combine("whole", DType.I64, Cast(term, DType.I64, Kind.INT))
    if space.real is DType.F64:  # one integer holds too few bits
        rest = scaled(apply("sub", term, apply("round", term)), bits)
        fraction = combine("fraction", DType.I64, Cast(rest, DType.I64, Kind.INT))
        total = apply("add", total, scaled(fraction, apply("neg", bits)))
    # Infinities and NaNs add to the same in any order.
    unbounded = combine("unbounded", space.real, apply("where", finite, 0.0, value))
    return apply("add", scaled(total, apply("neg", power)), unbounded)
