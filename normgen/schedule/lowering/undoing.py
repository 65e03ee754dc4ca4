"""Undoes the `//`, `%` and `^` by constants that a gather's position goes through, from the outside in."""

from typing import NamedTuple

from normgen.ir.nodes import NO_AXES, Axes, Const, Index, Map, Node
from normgen.ir.primitives import apply
from normgen.passes.simplify import build
from normgen.schedule.loop_ir.positions import span_of, step_along
from normgen.schedule.loop_ir.space import Space

MOST_CANDIDATE_SOURCES = 16  # that a destination compares itself with; more cost more than atomics


class Goal(NamedTuple):
    """What the innermost layer must be, for the position to come to a place."""

    value: Node
    choices: Axes  # new dims, which count through the answers where there are several
    exists: Node


def layers(position: Node, sources: Axes, space: Space) -> list[Node]:
    """The position, and each operand below it through which the sources enter, down to a plain sum."""
    found = [position]
    while not any(step_along(found[-1], source) for source in sources):
        if (inner := _inner(found[-1], space)) is None:
            break
        found.append(inner)
    return found


def _inner(node: Node, space: Space) -> Node | None:
    match node:
        case Map("floor_div", (inner, Const(int(divisor)))) if 0 < divisor <= MOST_CANDIDATE_SOURCES:
            return inner
        case Map("remainder", (inner, Const(int(divisor)))) if span := span_of(inner, space):
            return inner if span[1] - span[0] < divisor * MOST_CANDIDATE_SOURCES else None
        case Map("bit_xor", (inner, Const())):
            return inner
        case Map("add" | "sub", (inner, Const(int()))):
            return inner
    return None


def undone(wrappers: list[Node], place: Node, space: Space) -> Goal:
    goal = Goal(place, NO_AXES, Const(True))
    for wrapper in wrappers:
        goal = _undone(wrapper, goal, space)
    return goal


def _undone(wrapper: Node, goal: Goal, space: Space) -> Goal:
    assert isinstance(wrapper, Map) and isinstance(wrapper.operands[1], Const)
    inner, number = wrapper.operands[0], int(wrapper.operands[1].value)

    def among(first: Node, count: int, apart: int, exists: Node) -> Goal:
        if count == 1:
            return Goal(first, goal.choices, exists)
        choice = Index(space.add_dim("choice", count, count))
        return Goal(apply("add", first, build("mul", choice, apart)), goal.choices | choice.axes, exists)

    if wrapper.function == "floor_div":
        return among(apply("mul", goal.value, number), number, 1, goal.exists)
    if wrapper.function == "remainder":
        low, high = span_of(inner, space) or (0, 0)
        first = build("add", apply("remainder", build("sub", goal.value, low), number), low)
        is_remainder = apply("eq", apply("remainder", goal.value, number), goal.value)
        return among(first, (high - low) // number + 1, number, build("and", goal.exists, is_remainder))
    opposite = {"add": "sub", "sub": "add", "bit_xor": "bit_xor"}[wrapper.function]
    return goal._replace(value=apply(opposite, goal.value, number))
