"""The gradient of a resize or a padding as a gather, though its positions cannot be undone.

No tensor has a say in them, so a small kernel can note the first and the last source of each destination.
"""

from collections import defaultdict
from functools import partial
from itertools import product, starmap
from math import prod
from typing import NamedTuple

import numpy as np

from normgen.ir.dtypes import DType
from normgen.ir.evaluate import compute_cast, compute_map
from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, Cast, Const, Index, Map, Node, Reduce, Scatter, Size
from normgen.ir.primitives import apply
from normgen.passes.simplify import build
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.positions import is_computed_from_indices
from normgen.schedule.loop_ir.space import Filled, Space
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.factors import factors_of, joined, product_of
from normgen.schedule.lowering.gather import gather_at

_MOST_TAPS = 8  # over all the dims of a round
_LONGEST_SOURCE = 4096  # which bounds a thread's loop where sizes are not compiled in
_LONGEST_DESTINATION = 16384
_LONGEST_RANGE = 256  # that a thread goes through, over all the dims of a round
_FEW_SOURCES = 1.5  # for each destination; such dims share a round, since none would shrink what is stored


class _Along(NamedTuple):
    """One indexed dim of a scatter."""

    dim: str
    position: Node
    source: str
    taps: Axes
    lengths: np.ndarray  # of each destination's range, at typical sizes


def through_ranges(lowering: Lowering, scatter: Scatter) -> Node | None:
    """None unless each position has sources of its own, and those of a destination lie close together."""
    space = lowering.space
    found = [_along(space, *place) for place in zip(scatter.indexed, scatter.positions, strict=True)]
    dims = sorted(filter(None, found), key=lambda each: -space.memory_order(scatter.axes).index(each.dim))
    asked = [axis for each in dims for axis in each.position.axes]
    if len(dims) < len(found) or len(set(asked)) < len(asked) or not scatter.over.issuperset(asked):
        return None
    # A dim may be its own source, but no other's.
    if any(each.dim in scatter.over - {each.source} for each in dims):
        return None
    together = [each for each in dims if each.lengths.mean() < _FEW_SOURCES]
    rounds = [[each] for each in dims if each.lengths.mean() >= _FEW_SOURCES] + [together] * bool(together)
    if any(prod(each.lengths.max() for each in one) > _LONGEST_RANGE for one in rounds):
        return None
    taps = NO_AXES.union(*(each.taps for each in together))
    if space.typical(taps) > _MOST_TAPS or not lowering.options.take(LoweringOption.RANGES):
        return None
    factors = factors_of(scatter.value)
    weights = [
        [f for f in factors if is_computed_from_indices(f) and f.axes <= _crossed(one)] for one in rounds
    ]
    value = product_of([factor for factor in factors if not any(factor in own for own in weights)])
    value = Reduce("sum", value, rest) if (rest := scatter.over.difference(asked)) else value
    for one, own in zip(rounds, weights, strict=True):
        value = _summed(lowering, value, product_of(own), one)
    return value


def _crossed(dims: list[_Along]) -> Axes:
    return NO_AXES.union(*(each.position.axes for each in dims))


def _along(space: Space, dim: str, position: Node) -> _Along | None:
    if not is_computed_from_indices(position):
        return None
    source = max(space.ordered(position.axes), key=lambda axis: space.dims[axis].typical)
    taps, size = position.axes - {source}, space.dims[dim].typical
    if not isinstance(space.size(taps), int) or space.typical(taps) > _MOST_TAPS:
        return None
    if (space.dims[source].limit or _LONGEST_SOURCE + 1) > _LONGEST_SOURCE or space.size(position.axes) == 0:
        return None
    axes = [source, *space.ordered(taps)]
    grid = dict(zip(axes, np.indices([space.dims[axis].typical for axis in axes]), strict=True))
    places = _evaluated(space, position, grid)
    inside = (places >= 0) & (places < size)
    if size > _LONGEST_DESTINATION or not inside.any():
        return None
    first, last = np.full(size, _LONGEST_SOURCE), np.full(size, -1)
    np.minimum.at(first, places[inside], grid[source][inside])
    np.maximum.at(last, places[inside], grid[source][inside])
    return _Along(dim, position, source, taps, np.maximum(last + 1 - first, 0))


def _evaluated(space: Space, root: Node, indices: dict[str, np.ndarray]) -> np.ndarray:
    """At typical sizes. It only guides the plan."""
    values: dict[Node, np.ndarray] = {}
    for node in walk([root]):
        match node:
            case Index(axis):
                values[node] = indices[axis]
            case Const(number):
                values[node] = np.asarray(number)
            case Size(axes):
                values[node] = np.asarray(space.typical(axes))
            case Cast(value, DType() as dtype):
                values[node] = compute_cast(values[value], dtype)
            case _:
                assert isinstance(node, Map)
                with np.errstate(all="ignore"):
                    values[node] = compute_map(node, [values[operand] for operand in node.operands])
    return values[root]


def _summed(lowering: Lowering, value: Node, weight: Node, dims: list[_Along]) -> Node:
    """Over the sources along these dims, in one loop that counts through their ranges."""
    space = lowering.space
    usual = prod(float(each.lengths.mean()) for each in dims)
    slot = space.add_dim("slot", space.size(each.source for each in dims), max(1, round(usual)))
    firsts, lengths = zip(*(_range(lowering, each) for each in dims), strict=True)
    count = joined("mul", list(lengths))
    space.filled[slot] = Filled(count, usual, {each.dim: each.lengths for each in dims})

    left: Node = Index(slot)
    exists, offsets = apply("lt", left, count), []
    for length in lengths[:-1]:  # the outer ones, which are the same for a whole vector
        turns = apply("floor_div", left, length)
        offsets.append(apply("sub", left, apply("mul", turns, length)))
        left = turns
    sources = [apply("add", first, offset) for first, offset in zip(firsts, [*offsets, left], strict=True)]
    sources[-1] = apply("where", exists, sources[-1], -1)  # so that nothing is read in vain
    at = {each.source: source for each, source in zip(dims, sources, strict=True)}
    space.paces |= {
        at[each.source]: {each.dim: space.typical([each.source]) / len(each.lengths), slot: 1}
        for each in dims
    }
    taps = space.ordered(_crossed(dims).difference(at))
    terms: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)  # each value, with its taps
    for places in product(*(map(Const, range(space.dims[tap].typical)) for tap in taps)):
        here = partial(gather_at, lowering, at=at | dict(zip(taps, places, strict=True)))
        hits = joined("and", [exists, *(apply("eq", here(each.position), Index(each.dim)) for each in dims)])
        terms[here(value)].append((hits, here(weight)))
    return Reduce("sum", joined("add", list(starmap(_weighed, terms.items()))), frozenset({slot}))


def _weighed(value: Node, taps: list[tuple[Node, Node]]) -> Node:
    """By the weights of those taps that hit, which many values share."""
    weights = [apply("where", hits, weight, 0.0) for hits, weight in taps]
    weight = taps[0][1] if len(taps) == 1 else joined("add", weights)
    return apply("where", joined("or", [hits for hits, _ in taps]), build("mul", value, weight), 0.0)


def _range(lowering: Lowering, along: _Along) -> tuple[Node, Node]:
    """Its first source and its length. Both ends count from outside, since zeroed memory must mean none."""
    space, source = lowering.space, Index(along.source)
    size, ends = space.size_node(source.axes), []
    for name, value in ("first", apply("sub", size, source)), ("last", apply("add", source, 1)):
        table = space.add_temporary(name, DType.I32, [along.dim])
        lowering.writes.append(
            Write(table.name, value, along.position.axes, (along.dim,), (along.position,), "max", zeroed=True)
        )
        ends.append(apply("bit_and", table.load(), 2 * _LONGEST_SOURCE - 1))  # shows that 32 bits will do
    first = apply("sub", size, ends[0])
    return first, apply("maximum", apply("sub", ends[1], first), 0)
