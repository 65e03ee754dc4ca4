"""Gathers that only roll their axes, whose gradient is the roll back."""

from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import Axes, Factors, Gather, Map, Node, Size
from normgen.ir.primitives import apply, flat_position
from normgen.ir.sums_of_axes import gathered, positions_among
from normgen.passes.simplify import simplify

_OPPOSITE = {"add": "sub", "sub": "add"}


def rolled_back(gather: Gather, value: Node) -> Node | None:
    """The value with the gather undone, if each position is `(index(A) + shift) % size(A)`."""
    places = dict(zip(gather.indexed, gather.positions, strict=True))
    while places:
        rolls = (_roll(node, gather, places) for node in walk([next(iter(places.values()))]))
        if (roll := next(filter(None, rolls), None)) is None:
            return None
        factors, back = roll
        value = gathered(value, factors, back)
        places = {axis: position for axis, position in places.items() if axis not in factors}
    return value


def _roll(node: Node, gather: Gather, places: dict[str, Node]) -> tuple[Factors, Node] | None:
    """The axes that this position rolls as one, and the position that rolls them back."""
    match node:
        case Map("remainder", (shifted, Size(axes) as size)) if axes:
            factors = tuple(axis for axis in places if axis in axes)
        case _:
            return None
    if len(factors) < len(axes):
        return None
    here, *positions = _simple([flat_position(factors), *positions_among(factors, node)])
    back = _shifted_back(shifted, here, gather.source.axes.difference(gather.indexed))
    if back is not None and positions == [places[axis] for axis in factors]:
        return factors, apply("remainder", back, size)
    return None


def _shifted_back(shifted: Node, here: Node, others: Axes) -> Node | None:
    """`here` shifted the opposite way, if `shifted` only adds terms over the `others` to it."""
    goal = here
    while shifted is not here:
        match shifted:
            case Map("add" | "sub" as function, (start, shift)) if shift.axes <= others:
                shifted, goal = start, apply(_OPPOSITE[function], goal, shift)
            case Map("add", (shift, start)) if shift.axes <= others:
                shifted, goal = start, apply("sub", goal, shift)
            case _:
                return None
    return goal


def _simple(nodes: list[Node]) -> list[Node]:
    return list(map(rewrite(nodes, simplify).__getitem__, nodes))
