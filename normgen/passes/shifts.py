"""Finds the maxima that only keep an exponential in range. They change no result, so carry no gradient."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Gather, Map, Node, Reduce, Scatter, axes_among, is_map
from normgen.ir.reductions import selects


@dataclass(frozen=True)
class _Response:
    """When a shift grows by `d`, a value grows by `rate * d`, or if it `scales`, by the factor exp(that)."""

    scales: bool
    number: float
    factors: frozenset[tuple[Node, int]] = frozenset()  # of the rate, with their powers

    def times(self, factor: Node, power: int) -> "_Response | None":
        if isinstance(factor, Const):
            return replace(self, number=self.number * factor.value**power) if factor.value else None
        powers = Counter(dict(self.factors))
        powers[factor] += power
        return replace(self, factors=frozenset(item for item in powers.items() if item[1]))


_NONE = _Response(False, 0.0)


def idle_shifts(roots: Sequence[Node]) -> set[Node]:
    """The extremes that could be any other number without changing a root."""
    nodes = walk(roots)
    if not any(is_map(node, "exp") for node in nodes):
        return set()
    return {shift for shift in filter(selects, nodes) if _is_idle(shift, nodes, roots)}


def _is_idle(shift: Node, nodes: list[Node], roots: Sequence[Node]) -> bool:
    moving = {shift: _Response(False, 1.0)}
    for node in nodes:
        if any(operand in moving for operand in node.operands):
            response = _respond(node, [moving.get(operand, _NONE) for operand in node.operands], shift)
            if response is None:
                return False
            if response.number:
                moving[node] = response
    return moving.keys().isdisjoint(roots)


def _respond(node: Node, operands: list[_Response], shift: Node) -> _Response | None:
    """None where it is in no simple way. Some operand responds."""
    first, last = operands[0], operands[-1]
    varying = shift.axes.union(*(factor.axes for factor, _ in first.factors))
    if isinstance(shift, Scatter):
        # An element responds as its segment does, so no value may have the axes of both.
        elements = shift.over & axes_among(shift.positions)
        if node.axes & elements and not node.axes.isdisjoint(shift.indexed):
            return None
        is_own = isinstance(node, Gather | Scatter) and (node.indexed, node.positions) == (
            shift.indexed,
            shift.positions,
        )
        varying = varying.difference(shift.indexed) if is_own else varying | elements
    match node:
        case Map("add" | "sub") if first.scales or last.scales:
            return first if first == last else None
        case Map("add" | "sub" as function):
            return _joined(first, last, 1 if function == "add" else -1)
        case Map("mul" | "div" as function) if all(each.scales or each is _NONE for each in operands):
            return _joined(first, last, 1 if function == "mul" else -1)
        case Map("mul" | "div" as function, (_, factor)) if last is _NONE:
            return first.times(factor, 1 if function == "mul" else -1)
        case Map("mul", (factor, _)) if first is _NONE:
            return last.times(factor, 1)
        case Map("neg"):
            return first if first.scales else replace(first, number=-first.number)
        case Map("exp" | "log" as function) if first.scales == (function == "log"):
            return replace(first, scales=not first.scales)
        case Map("where") if first is _NONE and operands[1] == last:
            return last
        case Map("where", (_, a, b)) if first is _NONE and Const(0.0) in (a, b):
            return next((branch for branch in operands[1:] if branch.scales), None)
        case Reduce(function, _, over) | Scatter(function=function, over=over) if varying.isdisjoint(over):
            keeps = function in ("mean", "max", "min") or (function == "sum" and first.scales)
            is_placed = isinstance(node, Reduce) or (isinstance(shift, Scatter) and is_own)
            return first if keeps and is_placed else None
        case Gather(_, indexed, _, fill) if set(operands[1:]) == {_NONE} and varying.isdisjoint(indexed):
            return first if fill is None or (first.scales and fill.value == 0) else None
    return None


def _joined(first: _Response, last: _Response, sign: int) -> _Response | None:
    if first is _NONE:
        return replace(last, number=sign * last.number)
    if last is not _NONE and first.factors != last.factors:
        return None
    return replace(first, number=first.number + sign * last.number)
