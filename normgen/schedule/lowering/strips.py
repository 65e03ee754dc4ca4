"""Gives a thread a strip of neighbours along a window's dim, so that they share reads and computed values.

Each place in the strip is written out. Where windows stride, it is then known which of them reach that place.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import prod

from normgen.ir.dtypes import Kind
from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import NO_AXES, Axes, Const, Index, Load, Map, Node, Reduce, axes_among, is_map
from normgen.ir.primitives import apply
from normgen.passes.simplify import build
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.loop_ir.effects import InRange, Lookup, Write, operands_of
from normgen.schedule.loop_ir.positions import is_regular, step_along
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.lowering.affine import AffineFolder
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at, in_range
from normgen.schedule.lowering.parts import MOST_TAPS

STRIP = 4  # elements, along all the dims of a window together

_MOST_PLACES = 8  # of a strip whose lengths the windows' strides decide
_LONGEST_WINDOW = 32  # taps that are written out, along one dim; over several, those of `MOST_TAPS`
_MOST_NODES = 400  # of a program, which grows with each place and each tap
_COMBINED_BY = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}


def in_strips(lowering: Lowering) -> None:
    space, nodes = lowering.space, walk(operands_of(lowering.writes))
    reports = any(isinstance(node, InRange) and node.reported is not Const(False) for node in nodes)
    if reports or len(nodes) > _MOST_NODES or any(dim.size == 0 for dim in space.dims.values()):
        return
    lookups = [node for node in nodes if isinstance(node, Lookup) and all(map(is_regular, node.positions))]
    lengths = _lengths(space, lookups, {node.tensor for node in nodes if isinstance(node, Load)})
    if not lengths or not lowering.options.take(LoweringOption.STRIPS):
        return
    positions = [at for read in lookups for at in read.positions if not at.axes.isdisjoint(lengths)]
    taps = NO_AXES.union(*(at.axes for at in positions)).difference(lengths)
    strips, writes = _Strips(lowering, lengths, taps), lowering.writes
    lowering.writes = []
    for write in writes:
        stores = strips.stores(write)  # which may first add those of temporaries
        lowering.writes += stores


def _lengths(space: Space, lookups: list[Lookup], loaded: set[str]) -> dict[str, int]:
    """Of a strip, along each dim that windows move along. Vectors already share reads along the innermost."""
    strided: dict[str, int] = {}
    starts: dict[tuple[str, str], set[Node]] = defaultdict(set)
    for read in lookups:
        for indexed, at in zip(read.indexed, read.positions, strict=True):
            if step_along(_unbounded(at), indexed) == 1:
                starts[indexed, read.tensor] |= {at, *map(Index, at.axes - {indexed})}
                starts[indexed, read.tensor] |= {Index(indexed)} if read.tensor in loaded else set()
            for node in walk([at]):
                match node:
                    case Map("floor_div", (inner, Const(int(stride)))) if 1 < stride <= STRIP:
                        steps = {dim: step_along(inner, dim) for dim in space.ordered(inner.axes)}
                        strided |= {dim: stride for dim, step in steps.items() if step == 1}
    tensors = [buffer for buffer in space.buffers.values() if len(buffer.dims) > 1]
    innermost = {next(iter(buffer.strides)) for buffer in tensors}
    order = space.memory_order(NO_AXES.union(*(buffer.dims for buffer in tensors)) - innermost)
    outer = [dim for dim in order if space.dims[dim].typical > STRIP]
    sliding = [dim for dim in outer if any(len(starts[dim, read.tensor]) > 1 for read in lookups)][:2]
    lengths = {dim: strided[dim] for dim in outer if dim in strided}
    lengths = lengths or {dim: STRIP // len(sliding) for dim in sliding}
    return lengths if prod(lengths.values()) <= _MOST_PLACES else {}


def _unbounded(position: Node) -> Node:
    """Without the bounds that keep it inside, as for a replicated edge."""
    while is_map(position, "clamp", "minimum", "maximum") and not axes_among(position.operands[1:]):
        position = position.operands[0]
    return position


class _Strips:
    """Rewrites the stores and the sums that span the dims, over new dims that count their strips."""

    def __init__(self, lowering: Lowering, lengths: dict[str, int], taps: Axes) -> None:
        self._lowering, self._dims, self._taps = lowering, frozenset(lengths), taps
        self._space = space = lowering.space
        self._fold = AffineFolder(space)
        for name, length in lengths.items():
            dim = space.dims[name]
            counts = -(-dim.typical // length), dim.limit and -(-dim.limit // length)
            space.strips[name] = space.add_dim(f"{name} strip", ceil_div(dim.size, length), *counts)
        self._counted = frozenset(space.strips[name] for name in lengths)
        self._places = [
            {
                dim: build("add", apply("mul", Index(space.strips[dim]), lengths[dim]), place)
                for dim, place in zip(lengths, places, strict=True)
            }
            for places in product(*map(range, lengths.values()))
        ]

    def stores(self, write: Write) -> list[Write]:
        if not write.is_plain or write.scans or write.overwrites:
            return [write]
        value = rewrite([write.value], self._reduced, self._space.labels)[write.value]
        if isinstance(value, Reduce) or not write.domain >= self._dims:  # a gather would store it again
            return [replace(write, value=value)]
        domain = write.domain - self._dims | self._counted
        return [
            Write(write.tensor, self._at(value, at), domain, tuple(at), tuple(at.values()), disjoint=True)
            for at in self._places
        ]

    def _at(self, value: Node, at: dict[str, Node]) -> Node:
        moved = gather_at(self._lowering, value, at)
        return rewrite([moved], self._fold, self._space.labels)[moved]

    def _reduced(self, node: Node) -> Node:
        if not isinstance(node, Reduce) or node.kind is not Kind.REAL or node.value.kind is not Kind.REAL:
            return node
        if node.function == "sum" and node.over >= self._dims:
            terms = (build("where", self._exists(at), self._at(node.value, at), 0.0) for at in self._places)
            return Reduce("sum", reduce(partial(build, "add"), terms), node.over - self._dims | self._counted)
        size, most = self._space.size(node.over), _LONGEST_WINDOW if len(node.over) == 1 else MOST_TAPS
        is_window = node.over and node.over <= self._taps and isinstance(size, int) and size <= most
        if not (is_window and node.axes >= self._dims and node.function in _COMBINED_BY):
            return node
        dims, count = self._space.ordered(node.over), self._space.typical(node.over)
        share = 2.0 ** -(count - 1).bit_length()  # so that a mean's sum does not overflow
        value = apply("scale", node.value, share) if node.function == "mean" else node.value
        taps = product(*(map(Const, range(self._space.dims[dim].typical)) for dim in dims))
        terms = (self._at(value, dict(zip(dims, tap, strict=True))) for tap in taps)
        result = reduce(partial(apply, _COMBINED_BY[node.function]), terms)
        return apply("exact_div", result, count * share) if node.function == "mean" else result

    def _exists(self, at: dict[str, Node]) -> Node:
        return reduce(partial(build, "and"), (in_range(self._space, place, dim) for dim, place in at.items()))
