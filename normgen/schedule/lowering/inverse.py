"""The gradient of a gather as another gather or a comparison, wherever a destination can tell its sources."""

from dataclasses import dataclass, replace
from functools import partial, reduce

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import rewrite
from normgen.ir.nodes import NO_AXES, Axes, Cast, Const, Index, Map, Node, Reduce, Scatter, is_map
from normgen.ir.primitives import apply
from normgen.passes.simplify import build, simplify
from normgen.schedule.loop_ir.positions import is_regular, span_of, step_along, with_one_shift
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at, in_range
from normgen.schedule.lowering.undoing import MOST_CANDIDATE_SOURCES, layers, undone

FEWEST_MISSES = 8  # destinations for each candidate source, from which atomics may cost less all the same

_MOST_HELD = 3  # sources at an edge that are each a term of their own
_LARGEST_WINDOW = 256  # whose gradient may cost less as a gather
_MOST_PIECES = 4  # of a position that chooses among simpler ones


@dataclass(frozen=True)
class _Sum:
    """Over `over`, of the values whose `places` are the destination's."""

    value: Node
    places: dict[str, Node]
    over: Axes


def without_scatter(lowering: Lowering, scatter: Scatter) -> Node | None:
    """None if a destination would have to ask too many sources."""
    pieces = [_Sum(scatter.value, dict(zip(scatter.indexed, scatter.positions, strict=True)), scatter.over)]
    terms: list[Node] = []
    while pieces:
        piece = pieces.pop()
        if halves := _halves(lowering, piece):
            pieces += halves
        elif (term := _gathered(lowering, piece)) is None:
            return None
        else:
            terms.append(term)
        if len(terms) + len(pieces) > _MOST_PIECES:
            return None
    return reduce(lambda total, term: apply("add", total, term), terms)


def _halves(lowering: Lowering, piece: _Sum) -> list[_Sum]:
    """For a position such as a roll's or a clamped shift's."""
    for dim, position in piece.places.items():
        if is_map(position, "clamp"):
            inner, low, high = position.operands
            position = apply("minimum", apply("maximum", inner, low), high)
        match position:
            case Map("where", (condition, a, b)):
                pass
            case Map("maximum" | "minimum" as function, (a, b)):
                condition = apply("ge" if function == "maximum" else "le", a, b)
            case _:
                continue
        if is_regular(position) and position.axes & piece.over:
            first, second = (
                apply("where", condition, piece.value, 0.0),
                apply("where", condition, 0.0, piece.value),
            )
            within, beyond = (
                _Sum(v, piece.places | {dim: p}, piece.over) for v, p in ((first, a), (second, b))
            )
            return [within, _at_the_edge(lowering, beyond, position)]
    return []


def _at_the_edge(lowering: Lowering, beyond: _Sum, position: Node) -> _Sum:
    """A sum over just the few sources that a bound holds back."""
    if not (found := _held(lowering, position, beyond.over)):
        return beyond
    source, held = found
    if any(source in at.axes for at in beyond.places.values()):
        return beyond
    if len(held) > _MOST_HELD:
        edge = Index(lowering.space.add_dim("edge", len(held), len(held), len(held)))
        value = gather_at(lowering, beyond.value, {source: build("add", edge, held.start)})
        return _Sum(value, beyond.places, beyond.over - {source} | edge.axes)
    terms = [gather_at(lowering, beyond.value, {source: Const(place)}) for place in held] or [Const(0.0)]
    return _Sum(reduce(partial(build, "add"), terms), beyond.places, beyond.over - {source})


def _held(lowering: Lowering, position: Node, sources: Axes) -> tuple[str, range] | None:
    """The longest dim that moves a bounded position, and where along it the bound may take effect."""
    space = lowering.space
    match position:
        case Map("minimum", (Map("maximum", (free, Const(int(low)))), Const(int(bound)))) if low <= bound:
            pass
        case Map("maximum", (Map("minimum", (free, Const(int(high)))), Const(int(bound)))) if high >= bound:
            pass
        case Map("maximum" | "minimum", (free, Const(int(bound)))):
            pass
        case _:
            return None
    source = max(space.ordered(free.axes & sources), key=lambda dim: space.dims[dim].typical)
    size, step = space.dims[source].size, step_along(free, source)
    if not (step and step > 0 and isinstance(size, int) and span_of(free, space)):
        return None
    if not (rest := span_of(gather_at(lowering, free, {source: Const(0)}), space)):
        return None
    if is_map(position, "maximum"):
        return source, range(min(-((rest[0] - bound) // step), size))
    return source, range(max((bound - rest[1]) // step + 1, 0), size)


def _gathered(lowering: Lowering, piece: _Sum) -> Node | None:
    space = lowering.space
    crossed = {dim for dim in piece.places for other, at in piece.places.items() if dim in at.axes - {other}}
    piece = _with_twins(lowering, piece, piece.over & crossed)
    for dim in list(piece.places):
        piece = _inverted(lowering, piece, dim)
    asked = piece.over & NO_AXES.union(*(position.axes for position in piece.places.values()))
    inverted = NO_AXES if piece.places else piece.over  # each is a term of every destination, too
    if space.typical(asked) > MOST_CANDIDATE_SOURCES or space.typical(inverted) > _LARGEST_WINDOW:
        return None
    if space.typical(inverted) > MOST_CANDIDATE_SOURCES and lowering.options.take(LoweringOption.SPARSE):
        return None
    asks_data = not all(map(is_regular, piece.places.values()))
    is_sparse = space.typical(asked) * FEWEST_MISSES <= space.typical(piece.places.keys() & space.dims.keys())
    if asks_data and is_sparse and space.typical(asked) > 1 and lowering.options.take(LoweringOption.SPARSE):
        return None
    value = Reduce("sum", piece.value, piece.over - asked) if piece.over - asked else piece.value

    piece = _with_twins(lowering, _Sum(value, piece.places, asked), asked.intersection(piece.places))
    value = piece.value
    for dim, there in piece.places.items():
        here = Index(dim) if dim in space.dims else Const(0)
        if not is_regular(there) and space.typical(asked) > 1 and (space.limit(here.axes) or 2**31) < 2**31:
            there = Cast(there, DType.I32, Kind.INT)  # which saturates, and halves each comparison
        value = apply("where", apply("eq", here, there), value, 0.0)
    return Reduce("sum", value, piece.over) if piece.over else value


def _with_twins(lowering: Lowering, piece: _Sum, dims: Axes) -> _Sum:
    """A dim that is both a source's and the destination's needs a second name."""
    space = lowering.space
    twins = {
        dim: space.add_dim("source", space.dims[dim].size, space.dims[dim].typical)
        for dim in space.ordered(dims)
    }
    at = {dim: Index(twin) for dim, twin in twins.items()}
    places = {dim: gather_at(lowering, position, at) for dim, position in piece.places.items()}
    return _Sum(
        gather_at(lowering, piece.value, at), places, piece.over.difference(dims).union(twins.values())
    )


def _inverted(lowering: Lowering, piece: _Sum, dim: str) -> _Sum:
    """Solves `index(dim) = step * index(source) + rest` for the longest source dim that allows it."""
    space = lowering.space
    sources = [dim] if dim in piece.over else [d for d in space.ordered(piece.over) if d not in piece.places]
    *wrappers, position = layers(piece.places[dim], frozenset(sources), space)
    steps = {source: step for source in sources if (step := step_along(position, source))}
    if not steps or dim not in space.dims:
        return piece
    source = max(steps, key=lambda source: space.dims[source].typical)
    goal, step = undone(wrappers, Index(dim), space), steps[source]
    piece = replace(piece, over=piece.over | goal.choices)
    if step > 1 and (window := _window_of(space, piece, position, source)):
        rest = _folded(gather_at(lowering, position, {source: Const(0), window: Const(0)}))
        at = _overlapping(space, with_one_shift(build("sub", goal.value, rest)), source, step, window)
        piece = replace(piece, over=piece.over | (at[window].axes - goal.value.axes - rest.axes))
        exists = build("and", *(in_range(space, solved, name) for name, solved in at.items()))
    else:
        rest = _folded(gather_at(lowering, position, {source: Const(0)}))
        distance = build("sub", goal.value, rest) if step > 0 else build("sub", rest, goal.value)
        at = {source: distance if abs(step) == 1 else apply("floor_div", distance, abs(step))}
        exists = in_range(space, at[source], source)
        if abs(step) > 1:
            exists = build("and", exists, apply("eq", apply("mul", at[source], abs(step)), distance))
    value = build("where", build("and", exists, goal.exists), gather_at(lowering, piece.value, at), 0.0)
    places = {other: gather_at(lowering, p, at) for other, p in piece.places.items() if other != dim}
    return _Sum(value, places, piece.over.difference(at))


def _window_of(space: Space, piece: _Sum, position: Node, source: str) -> str | None:
    """A dim of a fixed size that moves the position by one."""
    others = space.ordered(piece.over.difference(piece.places, [source]))
    fixed = (other for other in others if isinstance(space.dims[other].size, int))
    return next((other for other in fixed if step_along(position, other) == 1), None)


def _overlapping(space: Space, distance: Node, source: str, step: int, window: str) -> dict[str, Node]:
    """The few windows that overlap at that distance from the first, and the place in each."""
    last, within = apply("floor_div", distance, step), apply("remainder", distance, step)
    if (overlaps := -(-space.dims[window].typical // step)) == 1:
        return {source: last, window: within}
    back = Index(space.add_dim("overlap", overlaps, overlaps))
    return {source: apply("sub", last, back), window: apply("add", within, apply("mul", back, step))}


def _folded(position: Node) -> Node:
    return rewrite([position], simplify)[position]
