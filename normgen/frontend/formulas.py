"""The built-in functions that stand for formulas of others."""

from collections.abc import Callable
from math import inf

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Axes, Node, Reduce
from normgen.ir.primitives import apply


def as_real(value: Node) -> Node:
    return value if value.kind is Kind.REAL else apply("mul", value, 1.0)


def _shifted(value: Node, over: Axes) -> tuple[Node, Node, Node]:
    """The maximum, the value less that, and the sum of its exponentials."""
    real = as_real(value)
    top = apply("detach", Reduce("max", real, over))
    shifted = apply("sub", real, top)
    return top, shifted, Reduce("sum", apply("exp", shifted), over)


def _softmax(value: Node, over: Axes) -> Node:
    _, shifted, total = _shifted(value, over)
    return apply("div", apply("exp", shifted), total)


def _log_softmax(value: Node, over: Axes) -> Node:
    _, shifted, total = _shifted(value, over)
    return apply("sub", shifted, apply("log", total))


def _logsumexp(value: Node, over: Axes) -> Node:
    top, _, total = _shifted(value, over)
    return apply("add", top, apply("where", apply("eq", apply("abs", top), inf), 0.0, apply("log", total)))


OVER_AXES: dict[str, Callable[[Node, Axes], Node]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}
