"""Local rewrites that keep a value and its gradient: folding, identities, and spotting mean and variance."""

from collections.abc import Mapping

import numpy as np

from normgen.ir.dtypes import DType, Kind
from normgen.ir.evaluate import compute_cast, compute_map
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    Axes,
    AxisSum,
    Cast,
    Concat,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Reduce,
    Size,
    Split,
    is_map,
)
from normgen.ir.primitives import apply, operand_kinds
from normgen.passes.log_sums import as_softmax, logarithm_last

_PYTHON_TYPES: dict[Kind, type] = {Kind.BOOL: bool, Kind.INT: int, Kind.REAL: float}
# The narrower floats whose every value a float holds.
_HOLDS = {
    DType.F32: (DType.F16, DType.BF16, DType.F8E4M3, DType.F8E5M2),
    DType.F16: (DType.F8E4M3, DType.F8E5M2),
    DType.BF16: (DType.F8E4M3, DType.F8E5M2),
}


def constant(value: float, kind: Kind) -> Const:
    return Const(_PYTHON_TYPES[kind](value))


def choices(root: Node) -> list[Node]:
    """The values that nested `where`s select among, or the node itself if it is none."""
    nodes = walk([root], stop=lambda node: not is_map(node, "where"))
    branches = [branch for node in nodes if is_map(node, "where") for branch in node.operands[1:]]
    return [node for node in (root, *branches) if not is_map(node, "where")]


def ungathered(node: Node) -> Node:
    """What the node's elements are selected from, or the node itself."""
    while isinstance(node, Gather):
        node = node.source
    return node


def centered_over(node: Node) -> Axes | None:
    """The axes of the mean, if the node is `v - mean(v)`."""
    match node:
        case Map("sub", (value, Reduce("mean", averaged, over))) if averaged is value:
            return over
    return None


def stored_dtype(node: Node, dtypes: Mapping[str, DType]) -> DType | None:
    """A dtype that is known to hold the node's values exactly."""
    source = node
    while isinstance(source, Gather) and (source.fill is None or source.fill.value == 0):
        source = source.source
    dtype = (
        dtypes.get(source.tensor)
        if isinstance(source, Load)
        else source.to
        if isinstance(source, Cast)
        else None
    )
    lacks_fill = source is not node and dtype in (DType.F8E8M0, DType.F4E2M1)  # no zero, or no NaN
    return dtype if isinstance(dtype, DType) and not lacks_fill else None


def without_idle_cast(cast: Cast, dtypes: Mapping[str, DType], real: DType) -> Node:
    """The cast, or its operand if it rounds nothing. `dtypes` are those of the tensors."""
    assert isinstance(cast.to, DType)
    if cast.value.kind is not cast.kind:
        return cast
    source = stored_dtype(cast.value, dtypes)
    holds_its_kind = cast.to in (real, DType.F64, DType.I64, DType.BOOL)
    return cast.value if holds_its_kind or source in (cast.to, *_HOLDS.get(cast.to, ())) else cast


def simplify(node: Node) -> Node:
    """One node, whose operands are simple already."""
    match node:
        case Map("require"):
            return node.operands[0] if node.operands[0] is Const(True) else node
        case Map():
            return _simplify_map(node)
        case Cast(Const(value), DType() as dtype):
            return Const(compute_cast(np.asarray(value), dtype).item())
        case Reduce("mean", square, over):
            return _variance(square, over) or node
        case Gather(source, indexed, positions) if positions == tuple(map(Index, indexed)):
            return source
        case Split(value, axis_sum) if value.axes.isdisjoint(axis_sum.whole):
            return value
        case Split(Concat(parts, joined), axis_sum, place) if (
            joined == axis_sum and parts[place].kind is node.kind
        ):
            return parts[place]
        case Split(Split(value, inner), AxisSum(whole, (term,))) if inner == AxisSum(term, (whole,)):
            return value
        case Concat():
            return _simplify_concat(node)
    return node


def _simplify_concat(node: Concat) -> Node:
    first, whole, terms = node.parts[0], node.sum.whole, node.sum.terms
    if first.kind is not node.kind:
        return node
    if set(node.parts) == {first} and first.axes.isdisjoint(node.sum.axes):
        return first
    if isinstance(first, Split) and node.parts == tuple(
        Split(first.value, node.sum, n) for n in range(len(terms))
    ):
        return first.value
    if len(terms) == 1:  # it only renames axes
        return simplify(Split(first, AxisSum(terms[0], (whole,)), 0))
    return node


def build(function: str, *operands: Node | float) -> Node:
    """`apply`, simplified."""
    return simplify(apply(function, *operands))


def _simplify_map(node: Map) -> Node:
    kinds = operand_kinds(node.function, node.arguments)
    operands = [
        constant(operand.value, kind) if isinstance(operand, Const) else operand
        for operand, kind in zip(node.arguments, kinds, strict=True)
    ]
    typed = apply(node.function, *operands)
    assert isinstance(typed, Map)
    constants = [np.asarray(operand.value) for operand in operands if isinstance(operand, Const)]
    if len(constants) == len(operands):
        with np.errstate(all="ignore"):
            return Const(compute_map(typed, constants).item())
    simpler = _identity(typed) or logarithm_last(typed) or as_softmax(typed)
    # `count * 1.0` is what makes an integer real, so it stays.
    return simpler if simpler is not None and simpler.kind is typed.kind else typed


def _identity(node: Map) -> Node | None:
    match node:
        case Map("add" | "sub", (x, Const(0))) | Map("add", (Const(0), x)):
            return x
        case Map("mul" | "div" | "pow", (x, Const(1))) | Map("mul" | "mul_or_zero", (Const(1), x)):
            return x
        case Map("round" | "floor" | "ceil" | "detach", (x,), Kind.INT):
            return x if x.kind is Kind.INT else apply("add", x, 0)
        case Map("mul", (x, Const(-1)) | (Const(-1), x)):
            return build("neg", x)
        case Map("mul", (x, Map("where", (guard, Const(0), y)))) if guard is _product_guard(x, y):
            return apply("mul_or_zero", x, y)
        case Map("mul_or_zero", (x, Const(factor))) if np.isfinite(factor):
            return build("mul", x, factor)
        case Map("neg" | "not" as outer, (Map(inner, (x,)),)) if inner == outer:
            return x
        case Map("add", (x, Map("neg", (y,))) | (Map("neg", (y,)), x)):
            return build("sub", x, y)
        case Map("mul", (Size(left), Size(right))) if not left & right:
            return Size(left | right)
        case Map("div", (Reduce("sum", value, over, kind=Kind.REAL), Size(counted))) if over == counted:
            return simplify(Reduce("mean", value, over))
        case Map("pow", (_, Const(0))):
            return Const(1.0)
        case Map("pow", (x, Const(0.5))):
            return apply("sqrt", x)
        case Map("pow", (x, Const(-0.5))):
            return apply("rsqrt", x)
        case Map("where", (Const(holds), x, y)):
            return x if holds else y
        case Map("where", (Map("not", (condition,)), x, y)):
            return build("where", condition, y, x)
        case Map("and", (Const(True), x) | (x, Const(True))) | Map(
            "or", (Const(False), x) | (x, Const(False))
        ):
            return x
    return None


def _product_guard(x: Node, y: Node) -> Node:
    """A spec says `mul_or_zero` as `x * where(this, 0, y)`."""
    return apply("and", apply("eq", x, 0.0), apply("not", apply("lt", apply("abs", y), np.inf)))


def _variance(square: Node, over: Axes) -> Node | None:
    """`var(v)`, if `square` is that of the distance from `v` to its mean over the same axes."""
    match square:
        case Map("mul", (deviation, other)) if deviation is other:
            pass
        case Map("pow", (deviation, Const(2))):
            pass
        case _:
            return None
    if is_map(deviation, "sub"):
        for value, mean in (deviation.operands, deviation.operands[::-1]):
            if mean is Reduce("mean", value, over):
                return Reduce("var", value, over)
    return None
