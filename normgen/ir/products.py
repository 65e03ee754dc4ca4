"""Products in forms that divide by no element, so that derivatives of any order are right at zeros."""

from functools import partial, reduce

from normgen.errors import CallError
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Const, Gather, Index, Node, Reduce, Scan, Scatter, Size
from normgen.ir.primitives import apply


def is_real_product(node: Node) -> bool:
    return isinstance(node, Reduce | Scatter) and node.function == "prod" and node.kind is Kind.REAL


def over_all_elements(segment: Scatter) -> Reduce:
    """Each segment looks at every element, which needs no atomics, but takes time for each pair."""
    if shared := segment.over.intersection(segment.indexed):
        raise CallError(
            f"a `prod` into segments along `{min(shared)}`, which it also reduces over, has neither a "
            "deterministic form nor higher derivatives; give the segments an axis of their own"
        )
    pairs = zip(segment.indexed, segment.positions, strict=True)
    belongs = reduce(partial(apply, "and"), (apply("eq", Index(axis), at) for axis, at in pairs))
    if segment.reported:  # a gather with no fill reports what lies outside
        reports = Gather(Const(True), segment.indexed, segment.positions, None)
        belongs = apply("and", belongs, reports)
    return Reduce("prod", apply("where", belongs, segment.value, 1.0), segment.over)


def as_last_of_scans(product: Reduce) -> Node:
    value = product.value
    for axis in sorted(product.over):
        last = apply("sub", Size(frozenset({axis})), 1)
        value = Gather(Scan("cumprod", value, axis), (axis,), (last,), Const(1.0))
    return value
