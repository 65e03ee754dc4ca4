"""`argtop`: sorted lists for a few places, a round of reduction for each, or a count of better rivals.

Elements are compared by integer keys, the first that differs deciding, and no two of a row have the same.
"""

from math import isqrt

from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Axes, Cast, Const, Index, Load, Node, Reduce, axes_among
from normgen.ir.primitives import apply, flat_position
from normgen.ir.ranking import MOST_PLACES
from normgen.ir.reductions import LEADERS
from normgen.schedule.geometry import MAX_VECTOR_WIDTH
from normgen.schedule.int_expr import ceil_div, times
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.tiling import round_up
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.lowering.gather import gather_at, in_range

MOST_RANKED_VISITS = 1 << 15  # places times elements of a row; more rounds make code that is slow to compile
MOST_RIVALS = 1024  # that each compare themselves with all the others

_MOST_COMPARISONS = 1 << 23  # of a level, in all rows; they take about as long as one more level would
_LONGEST_SORTED = 2048  # elements of a row; with more threads, merging their lists costs more than rounds do
_NONE, _HALF = -(2**63), 2**32

Keys = list[Node]


def lower_top(lowering: Lowering, value: Node, over: Axes, into: str) -> Node:
    """`into` is no dim if there is one place."""
    space = lowering.space
    if not over:
        return Const(0)
    places = min(space.dims[into].limit or MOST_PLACES, MOST_PLACES) if into in space.dims else 1
    key = apply("rank", value) if value.kind is Kind.REAL else apply("add", value, 0)
    is_short = value.kind is Kind.BOOL or (value.kind is Kind.REAL and space.real is DType.F32)
    # Positions are counted down, so that the earlier of two equals wins.
    keys = [key, apply("bit_xor", flat_position(space.ordered(over)), -1)]
    if is_short and (space.limit(over) or _HALF) < _HALF:
        keys = [apply("bit_or", apply("shift_left", key, 32), apply("bit_and", keys[1], _HALF - 1))]
    if places > 2 and len(over) == 1 and places * len(keys) * space.typical(over) > MOST_RANKED_VISITS:
        return _position(keys, _by_counting(lowering, keys, min(over), places, into))
    tops = [_best(keys, over)]
    kept = next((kept for kept in LEADERS if 2 < places <= kept), None)
    if kept and len(keys) == 1 and (space.limit(over) or _HALF) <= _LONGEST_SORTED:
        tops = [[Reduce(f"place_{place}_of_{kept}", keys[0], over)] for place in range(places)]
    while len(tops) < places:
        tops.append(_best(keys, over, among=_precede(tops[-1], keys)))
    *earlier, found = (_position(keys, top[-1]) for top in tops)
    for place, best in reversed(list(enumerate(earlier))):
        found = apply("where", apply("eq", Index(into), place), best, found)
    return found


def _position(keys: Keys, last_key: Node) -> Node:
    position = apply("bit_xor", last_key, -1)
    return apply("bit_and", position, _HALF - 1) if len(keys) == 1 else position


def _precede(these: Keys, those: Keys) -> Node:
    precede = apply("lt", those[-1], these[-1])
    for this, that in zip(these[-2::-1], those[-2::-1], strict=True):
        precede = apply("or", apply("lt", that, this), apply("and", apply("eq", that, this), precede))
    return precede


def _best(keys: Keys, over: Axes, among: Node | None = None) -> Keys:
    best: Keys = []
    for key in keys:
        best.append(Reduce("max", key if among is None else apply("where", among, key, _NONE), over))
        ties = apply("eq", key, best[-1])
        among = ties if among is None else apply("and", among, ties)
    return best


def _by_counting(lowering: Lowering, keys: Keys, dim: str, places: int, into: str) -> Node:
    """The last keys of the best. They lie in the chunks with the best leaders, so a level drops the rest."""
    space = lowering.space
    rows = space.memory_order(axes_among(tuple(keys)) - {dim})
    rivals = min(MOST_RIVALS, isqrt(_MOST_COMPARISONS // space.typical(rows)))
    chunks = max(4 * places, min(3 * isqrt(space.dims[dim].typical), rivals))
    while (typical := -(-space.dims[dim].typical // chunks)) > 1:
        unit = MAX_VECTOR_WIDTH if typical > 4 * MAX_VECTOR_WIDTH else 1  # so that vectors stay aligned
        length, typical = times(ceil_div(space.dims[dim].size, chunks * unit), unit), round_up(typical, unit)
        chunk, within = space.add_dim("chunk", chunks, chunks), space.add_dim("within", length, typical)
        space.strips[dim] = within
        kept, width = space.add_dim("kept", places, places), space.size_node(frozenset({within}))
        members = _at(lowering, keys, dim, apply("add", apply("mul", Index(chunk), width), Index(within)))
        best = _in_order(lowering, _best(members, frozenset({within})), chunk, Index(chunk), kept)
        left = space.add_dim("left", times(length, places), typical * places)
        start = apply("mul", gather_at(lowering, best, {kept: apply("floor_div", Index(left), width)}), width)
        at = apply("add", start, apply("remainder", Index(left), width))
        keys, dim = [_stored(lowering, key, left) for key in _at(lowering, keys, dim, at)], left
    return _in_order(lowering, keys, dim, keys[-1], into)


def _at(lowering: Lowering, keys: Keys, dim: str, position: Node) -> Keys:
    exists = in_range(lowering.space, position, dim)
    return [apply("where", exists, gather_at(lowering, key, {dim: position}), _NONE) for key in keys]


def _stored(lowering: Lowering, key: Node, dim: str) -> Load:
    """With the elements of a row side by side."""
    space = lowering.space
    buffer = space.add_temporary("key", DType.I64, [dim, *space.memory_order(key.axes - {dim})])
    lowering.writes.append(Write(buffer.name, key, buffer.dims))
    return buffer.load()


def _in_order(lowering: Lowering, keys: Keys, dim: str, listed: Node, into: str) -> Node:
    """An element's place is the number of those before it. Only the padding of chunks ties."""
    space = lowering.space
    own = [key if isinstance(key, Load) else _stored(lowering, key, dim) for key in keys]
    rival = space.add_dim("rival", space.dims[dim].size, space.dims[dim].typical)
    theirs = [gather_at(lowering, key, {dim: Index(rival)}) for key in own]
    is_before = _precede([*theirs, Index(dim)], [*own, Index(rival)])
    place = Reduce("sum", apply("where", is_before, 1.0, 0.0), frozenset({rival}))
    domain = axes_among(tuple(own))
    order = space.add_temporary("order", DType.I64, [into, *space.memory_order(domain - {dim})])
    lowering.writes.append(Write(order.name, listed, domain, (into,), (Cast(place, DType.I64, Kind.INT),)))
    return order.load()
