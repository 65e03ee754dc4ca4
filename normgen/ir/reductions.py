"""The table of reductions: for each, its state in CUDA, its NumPy form, its error, gradient and merge."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import inf, nan

import numpy as np

from normgen.ir import parts
from normgen.ir.along import Along
from normgen.ir.dtypes import Kind
from normgen.ir.error_rules import Approximation, distance
from normgen.ir.nodes import Const, Node, Reduce, Scatter, Size
from normgen.ir.primitives import Slope, apply, reciprocal

# What a sum may lose, in unit roundoffs of its terms' magnitudes, in whatever order a kernel adds them.
SUM_ROUNDINGS = 32

Rounding = Callable[[np.ndarray, float | np.ndarray], np.ndarray]  # of a magnitude, in unit roundoffs
# (the axes, the result, the operand) -> how far a kernel's result can be off.
ErrorOf = Callable[[Along, np.ndarray, Approximation, Rounding], np.ndarray]


@dataclass(frozen=True)
class Reducer:
    """A struct of templates/include/reducers.cuh, which has the state's `add` and `merge`."""

    name: str
    reals: int  # in its state; an integer counts as two
    instructions: int  # for each element, roughly
    in_chunks: bool = False  # it adds only `Samples`
    running: str = ""  # the struct that stands in for it while a loop adds chunks
    takes_operands: bool = False  # of the reduction's value, in place of the value
    kind: Kind = Kind.REAL
    merge_instructions: int = 2  # for each real, at each shuffle


SUM = Reducer("Sum", 1, 1)
_PRODUCT, _MAX, _MIN = Reducer("Product", 1, 1), Reducer("Max", 1, 1), Reducer("Min", 1, 2)
_ON_INTEGERS = {
    reducer: Reducer(reducer.name, 2, instructions, kind=Kind.INT)
    for reducer, instructions in ((SUM, 2), (_PRODUCT, 4), (_MAX, 4), (_MIN, 4))
}
# By the number of places that they keep.
LEADERS = {
    places: Reducer(
        f"Leaders{places}", 2 * places, 3 * places, True, kind=Kind.INT, merge_instructions=places
    )
    for places in (4, 8)
}
_LENGTH = Reducer("Length", 2, 2, in_chunks=True)
_MOMENTS = Reducer("Moments", 4, 4, in_chunks=True, running="RunningMoments")
_EXPONENTIALS = Reducer("Exponentials", 2, 6, in_chunks=True, takes_operands=True)
_WEIGHTED = Reducer("Weighted", 4, 10, in_chunks=True, takes_operands=True)
_WEIGHED = Reducer("Weighed", 4, 9, in_chunks=True, takes_operands=True)


@dataclass(frozen=True)
class Reference:
    numpy: Callable[[Along, np.ndarray], np.ndarray]
    error: ErrorOf
    over_nothing: float = nan


@dataclass(frozen=True)
class Reduction:
    """Those with one reducer share a state, where they have the same value and axes."""

    reducer: Reducer
    finish: str  # in CUDA, a format string over `state` and `count`
    merge: Callable[[Reduce, parts.Parts], Node]
    reference: Reference | None = None  # None: only a schedule brings it in
    gradient: Callable[[Reduce], Slope] | None = None  # None: it comes after differentiation
    selects: bool = False  # the result is one of the elements, so its bits do not depend on their order

    @property
    def callable_in_spec(self) -> bool:
        return self.gradient is not None


def _of_terms(add_up: Callable[[Along, np.ndarray], np.ndarray]) -> ErrorOf:
    return lambda along, result, operand, rounding: (
        add_up(along, operand.error) + rounding(add_up(along, np.abs(operand.value)), SUM_ROUNDINGS)
    )


def _of_variance(along: Along, result: np.ndarray, operand: Approximation, rounding: Rounding) -> np.ndarray:
    shift = along.average(np.square(operand.error))
    return 2 * np.sqrt(result * shift) + shift + rounding(result, SUM_ROUNDINGS)


def _of_length(along: Along, result: np.ndarray, operand: Approximation, rounding: Rounding) -> np.ndarray:
    return along.length(operand.error) + rounding(result, SUM_ROUNDINGS / 2 + 8)


def of_product(
    multiply: Callable[[np.ndarray], np.ndarray],
    count: float | np.ndarray,
    operand: Approximation,
    rounding: Rounding,
) -> np.ndarray:
    """The error of a product of `count` factors, each of which adds a rounding."""
    magnitude = multiply(np.abs(operand.value))
    return distance(multiply(np.abs(operand.value) + operand.error), magnitude) + rounding(
        magnitude, 2 * count
    )


def product_slope(value: Node, reduced: Callable[[str, Node], Node]) -> Slope:
    """The product of all other elements. `reduced` gives each element a reduction over its group."""

    def in_no_other(holds: Node) -> Node:
        own = apply("where", holds, 1.0, 0.0)
        return apply("eq", reduced("sum", own), own)

    # Neither a zero nor an infinity can be divided out again, so those are counted.
    is_zero, is_infinite = apply("eq", value, 0.0), apply("eq", apply("abs", value), inf)
    factor = apply("where", is_zero, 1.0, apply("where", is_infinite, apply("sign", value), value))
    others = apply("div", reduced("prod", factor), factor)
    others = apply("mul", others, apply("where", in_no_other(is_infinite), 1.0, inf))
    return Slope((others,), only_where=in_no_other(is_zero))


def _length_slope(node: Reduce) -> Slope:
    """0 at a length of 0."""
    length = apply("where", apply("eq", node, 0.0), inf, node)
    return Slope((reciprocal(length),), singular=True, then=(node.value,))


def _per_element(node: Reduce) -> Node:
    return reciprocal(Size(node.over))


def _variance_slope(node: Reduce) -> Slope:
    return Slope((_per_element(node), apply("sub", node.value, Reduce("mean", node.value, node.over))), 2.0)


def _shared_among_ties(node: Reduce) -> Slope:
    tied = apply("where", apply("eq", node.value, node), 1.0, 0.0)
    return Slope((reciprocal(Reduce("sum", tied, node.over)), tied))


def _extreme(reducer: Reducer, extreme: Callable[[Along, np.ndarray], np.ndarray], empty: float) -> Reduction:
    def error(along: Along, result: np.ndarray, operand: Approximation, rounding: Rounding) -> np.ndarray:
        low, high = (
            extreme(along, operand.value - operand.error),
            extreme(along, operand.value + operand.error),
        )
        return np.maximum(distance(low, result), distance(high, result))

    reference = Reference(extreme, error, empty)
    return Reduction(reducer, "{state}.result", parts.alike, reference, _shared_among_ties, selects=True)


_OF_MEAN = _of_terms(Along.average)
_UNDER_WEIGHTED_TOP = partial(parts.rescaled_sum, top="weighted_top")

REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(
        SUM,
        "{state}.result",
        parts.alike,
        Reference(Along.total, _of_terms(Along.total), 0.0),
        lambda _: Slope(),
    ),
    "mean": Reduction(
        SUM,
        "({state}.result / {count})",
        parts.mean,
        Reference(Along.mean, _OF_MEAN),
        lambda node: Slope((_per_element(node),)),
    ),
    "var": Reduction(
        _MOMENTS,
        "{state}.variance()",
        parts.variance,
        Reference(Along.variance, _of_variance),
        _variance_slope,
    ),
    "prod": Reduction(
        _PRODUCT,
        "{state}.result",
        parts.alike,
        Reference(Along.product, lambda along, _, *rest: of_product(along.product, along.count, *rest), 1.0),
        lambda node: product_slope(node.value, lambda function, value: Reduce(function, value, node.over)),
    ),
    "max": _extreme(_MAX, Along.greatest, -inf),
    "min": _extreme(_MIN, Along.least, inf),
    "l2": Reduction(
        _LENGTH, "{state}.result()", parts.alike, Reference(Along.length, _of_length, 0.0), _length_slope
    ),
    # `pivot + offset` is the mean, kept as a pair so that `(x - pivot) - offset` loses nothing.
    "pivot": Reduction(_MOMENTS, "{state}.pivot", parts.pivot, Reference(Along.pivot, _OF_MEAN)),
    "offset": Reduction(_MOMENTS, "{state}.rest()", parts.offset, Reference(Along.offset, _OF_MEAN)),
    "count": Reduction(_MOMENTS, "{state}.count", parts.count),
    # Of `exp(v)`, in one sweep: the maximum of `v`, and the sum of `exp(v - that)`.
    "top": Reduction(_EXPONENTIALS, "{state}.top", parts.greatest, selects=True),
    "rescaled_sum": Reduction(_EXPONENTIALS, "{state}.sum", parts.rescaled_sum),
    # Of `times_exp(w, v)`: those two, and the sum of `w * exp(v - top)`.
    "weighted_top": Reduction(_WEIGHTED, "{state}.mass.top", parts.greatest, selects=True),
    "weighted_mass": Reduction(_WEIGHTED, "{state}.mass.sum", _UNDER_WEIGHTED_TOP),
    "weighted_sum": Reduction(_WEIGHTED, "{state}.total", _UNDER_WEIGHTED_TOP),
    # Of `times_exp(w, v)` too: those two, the maximum of `w`, and the sum with `w` less that.
    "mass_top": Reduction(_WEIGHED, "{state}.mass.top", parts.greatest, selects=True),
    "mass": Reduction(_WEIGHED, "{state}.mass.sum", partial(parts.rescaled_sum, top="mass_top")),
    "peak": Reduction(_WEIGHED, "{state}.peak", parts.greatest, selects=True),
    "moment": Reduction(_WEIGHED, "{state}.moment", parts.moment),
    # Of integers: the greatest, the next, and so on.
    **{
        f"place_{place}_of_{places}": Reduction(reducer, f"{{state}}.key[{place}]", parts.never, selects=True)
        for places, reducer in LEADERS.items()
        for place in range(places)
    },
}


def selects(node: Node) -> bool:
    """Whether it is an extreme, of axes or of segments."""
    return isinstance(node, Reduce | Scatter) and REDUCTIONS[node.function].selects


def reducer_of(node: Reduce) -> Reducer:
    reducer = REDUCTIONS[node.function].reducer
    return reducer if node.kind is reducer.kind else _ON_INTEGERS[reducer]


def constant_of(value: float, kind: Kind) -> Const:
    """Among integers, the least and the greatest stand for the infinities."""
    return Const(float(value) if kind is Kind.REAL else int(max(-(2**63), min(value, 2**63 - 1))))


def over_nothing(node: Reduce | Scatter) -> Const:
    """The result of no elements."""
    return constant_of(0.0 if node.function == "count" else reference_of(node).over_nothing, node.kind)


def inside_reducers(nodes: Iterable[Node]) -> set[Node]:
    """The values that a reducer works out from their operands, so that no load may stand in for them."""
    return {n.value for n in nodes if isinstance(n, Reduce) and reducer_of(n).takes_operands}


def reference_of(node: Reduce | Scatter) -> Reference:
    reference = REDUCTIONS[node.function].reference
    if reference is None:
        raise ValueError(f"`{node.function}` belongs to a schedule, not to a program")
    return reference
