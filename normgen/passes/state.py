"""When a write of state is skipped: where its value would come from a reduction over no elements."""

from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, Cast, Node, Put, Reduce, Scatter, Size
from normgen.ir.primitives import apply
from normgen.ir.program import Tensor


def reduced_axes(value: Node) -> Axes:
    """Those of which none may be empty if the value is to be written. An indexed write always is."""
    nodes = [] if isinstance(value, Put) else walk([value])
    return NO_AXES.union(*(node.over for node in nodes if isinstance(node, Reduce | Scatter)))


def kept_if_empty(value: Node, old: Tensor) -> Node:
    """The new state as a formula, for callers that cannot see the sizes beforehand."""
    if not (axes := reduced_axes(value)):
        return value
    if value.kind is not old.dtype.kind:
        value = Cast(value, old.dtype, old.dtype.kind)
    return apply("where", apply("gt", Size(axes), 0), value, old.load())
