"""What can be told of a computed position without knowing any data."""

import operator
from collections.abc import Callable, Iterable
from itertools import product, starmap

import numpy as np

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Const, Index, Load, Map, Node, Param, Size, is_map
from normgen.ir.primitives import apply
from normgen.schedule.loop_ir.effects import Lookup
from normgen.schedule.loop_ir.space import Space

# Functions that have their extremes where their operands do.
_AT_CORNERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "maximum": max,
    "minimum": min,
    "clamp": lambda value, low, high: min(max(value, low), high),
}
_SPANNED = (*_AT_CORNERS, "floor_div", "where", "abs")


def is_regular(position: Node) -> bool:
    """Whether no tensor has a say in it."""
    return all(isinstance(node, Map | Index | Const | Size | Param) for node in walk([position]))


def is_computed_from_indices(node: Node) -> bool:
    """And from sizes and constants, by way of reals too."""
    kinds = Map | Cast | Index | Const | Size
    return bool(node.axes) and all(isinstance(each, kinds) for each in walk([node]))


def is_smooth(position: Node) -> bool:
    """Whether it comes from coordinates, and so lies near its neighbour's as a rule, unlike an id."""
    return not is_regular(position) and any(node.kind is Kind.REAL for node in walk([position]))


def is_static(position: Node) -> bool:
    """Whether it is a constant once the loops over its dims are unrolled."""
    return all(isinstance(node, Map | Index | Const) for node in walk([position]))


def with_one_shift(node: Node) -> Node:
    """`(i + a) - b` as `i + (a - b)`, so that two ways to the same position are one node."""
    if not (is_map(node, "add", "sub") and all(operand.kind is Kind.INT for operand in node.operands)):
        return node
    (start, shift), (other, by) = map(start_and_shift, node.operands)
    if other is not None:
        return node
    shift += by if is_map(node, "add") else -by
    if not -(2**62) < shift < 2**62:
        return node
    if start is None:
        return Const(shift)
    return apply("add" if shift > 0 else "sub", start, abs(shift)) if shift else start


def start_and_shift(position: Node) -> tuple[Node | None, int]:
    match position:
        case Const(int(shift)):
            return None, shift
        case Map("add" | "sub" as function, (start, Const(int(shift)))) if start.kind is Kind.INT:
            return start, shift if function == "add" else -shift
    return position, 0


def step_along(position: Node, dim: str) -> int | None:
    """How much it grows with each step along the dim, if that is always the same."""
    steps: dict[Node, int | None] = {}
    for node in walk([position], stop=lambda node: dim not in node.axes):
        known = [step for operand in node.operands if (step := steps.get(operand)) is not None]
        if dim not in node.axes or isinstance(node, Index):
            steps[node] = int(dim in node.axes)
        elif isinstance(node, Map) and node.kind is Kind.INT and len(known) == len(node.operands):
            steps[node] = _step(node, known)
    return steps.get(position)


def _step(node: Map, steps: list[int]) -> int | None:
    match node:
        case Map("add"):
            return steps[0] + steps[1]
        case Map("sub"):
            return steps[0] - steps[1]
        case Map("neg"):
            return -steps[0]
        case Map("mul", (Const(factor), _) | (_, Const(factor))):
            return int(factor) * sum(steps)
    return None


def span_of(position: Node, space: Space) -> tuple[int, int] | None:
    """The least and the most that it can be, where simple rules tell."""
    nodes = walk([position], stop=lambda node: node.kind is not Kind.INT or not is_map(node, *_SPANNED))
    return spans_of(nodes, space).get(position)


def spans_of(nodes: Iterable[Node], space: Space) -> dict[Node, tuple[int, int]]:
    """The same for each of some nodes, which come operands first."""
    spans: dict[Node, tuple[int, int]] = {}
    for node in nodes:
        match node:
            case _ if node.kind is not Kind.INT:
                pass
            case Const(int(value)):
                spans[node] = value, value
            case Index(dim) if (limit := space.dims[dim].limit) is not None:
                spans[node] = 0, limit - 1
            case Size(dims) if (limit := space.limit(dims)) is not None:
                spans[node] = 0, limit
            case Map(function, operands) if function in _AT_CORNERS and spans.keys() >= set(operands):
                ends = list(starmap(_AT_CORNERS[function], product(*map(spans.__getitem__, operands))))
                if max(map(abs, ends)) < 2**63:  # or it may wrap around
                    spans[node] = min(ends), max(ends)
            case Map("where", (_, a, b)) if a in spans and b in spans:
                spans[node] = min(*spans[a], *spans[b]), max(*spans[a], *spans[b])
            case Map("abs", (a,)) if a in spans and spans[a][0] > -(2**63):
                spans[node] = 0, max(map(abs, spans[a]))
            case Map("bit_and", (_, Const(int(mask)))) if mask >= 0:
                spans[node] = 0, mask
            case Load(name, kind=Kind.INT) | Lookup(name, kind=Kind.INT):
                spans[node] = _span_of_dtype(space.buffers[name].dtype)
            case Cast(to=DType() as dtype, kind=Kind.INT):
                spans[node] = _span_of_dtype(dtype)
            case Map("remainder", (_, Const(int(divisor)))) if divisor > 0:
                spans[node] = 0, divisor - 1
            case Map("remainder", (_, Size(dims))) if limit := space.limit(dims):
                spans[node] = 0, limit - 1
            case Map("floor_div", (a, Const(int(divisor)))) if a in spans and divisor > 0:
                spans[node] = spans[a][0] // divisor, spans[a][1] // divisor
            case Map("floor_div", (a, b)) if a in spans and b in spans and spans[b][0] >= 0:
                spans[node] = min(spans[a][0], 0), max(spans[a][1], 0)
    return spans


def _span_of_dtype(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)


def shift_along(position: Node, dim: str, space: Space) -> int | None:
    """The constant `c`, if it is `index(dim) + c`."""
    if position.axes != {dim} or step_along(position, dim) != 1 or (span := span_of(position, space)) is None:
        return None
    return span[0] if span[1] - span[0] + 1 == space.dims[dim].limit else None


def followed_dim(read: Lookup, space: Space) -> str | None:
    """The dim whose index, perhaps shifted, is the position along the buffer's contiguous dim."""
    strides = space.buffers[read.tensor].strides
    inner = (at for dim, at in zip(read.indexed, read.positions, strict=True) if strides[dim] == 1)
    return next((dim for at in inner for dim in at.axes if shift_along(at, dim, space) is not None), None)


def is_roll(node: Node) -> bool:
    """Whether it is a shifted index, modulo a size that is not compiled in."""
    match node:
        case Map("remainder", (shifted, Size(dims))) if len(dims) == 1 and is_regular(shifted):
            return not any(is_map(each, "mul") for each in walk([shifted]))
    return False
