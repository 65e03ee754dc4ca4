"""`argtop` as one round of reduction for each place: the best of all that come after the one before."""

from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Axes, Const, Index, Node, Reduce
from normgen.ir.primitives import apply, flat_position
from normgen.ir.ranking import MOST_PLACES
from normgen.schedule.space import Space

_NONE, _HALF = -(2**63), 2**32


def lower_top(space: Space, value: Node, over: Axes, into: str) -> Node:
    """`into` is no dim if there is one place."""
    if not over:
        return Const(0)
    places = min(space.dims[into].limit or MOST_PLACES, MOST_PLACES) if into in space.dims else 1
    position = flat_position(space.ordered(over))
    key = apply("rank", value) if value.kind is Kind.REAL else apply("add", value, 0)
    is_short = value.kind is Kind.BOOL or (value.kind is Kind.REAL and space.real is DType.F32)
    rounds = _in_one_word if is_short and (space.limit(over) or _HALF) < _HALF else _in_two_steps
    *earlier, found = rounds(key, position, over, places)
    for place, best in reversed(list(enumerate(earlier))):
        found = apply("where", apply("eq", Index(into), place), best, found)
    return found


def _largest(where: Node | None, keys: Node, over: Axes) -> Node:
    return Reduce("largest_integer", keys if where is None else apply("where", where, keys, _NONE), over)


def _in_one_word(key: Node, position: Node, over: Axes, places: int) -> list[Node]:
    """The position lies below the key, counted down, so that no two elements tie."""
    word = apply(
        "bit_or", apply("shift_left", key, 32), apply("bit_and", apply("bit_xor", position, -1), _HALF - 1)
    )
    tops = [_largest(None, word, over)]
    while len(tops) < places:
        tops.append(_largest(apply("lt", word, tops[-1]), word, over))
    return [apply("bit_and", apply("bit_xor", top, -1), _HALF - 1) for top in tops]


def _in_two_steps(key: Node, position: Node, over: Axes, places: int) -> list[Node]:
    found, is_left = list[Node](), None
    while len(found) < places:
        top = _largest(is_left, key, over)
        ties = apply("eq", key, top)
        first = _largest(
            ties if is_left is None else apply("and", is_left, ties), apply("bit_xor", position, -1), over
        )
        found.append(apply("bit_xor", first, -1))
        is_left = apply("or", apply("lt", key, top), apply("and", ties, apply("gt", position, found[-1])))
    return found
