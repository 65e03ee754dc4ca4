"""Reductions into computed positions: their NumPy forms, their errors and their gradients."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import numpy as np

from normgen.ir.along import greatest_of, least_of
from normgen.ir.error_rules import NO_ERROR, Approximation, distance
from normgen.ir.nodes import Const, Gather, Node, Scatter
from normgen.ir.primitives import Slope, apply, reciprocal
from normgen.ir.reductions import SUM_ROUNDINGS, Rounding, of_product, product_slope

# A kernel takes a variance about the mean of a sample, which has about one in so many of the rows.
SAMPLED_EVERY = 16


@dataclass(frozen=True)
class Segments:
    """Where the elements go. Arrays have a dimension for each axis of the program."""

    destination: np.ndarray  # the flat position in the result, of every element
    valid: np.ndarray
    shape: tuple[int, ...]  # of the result

    @cached_property
    def count(self) -> np.ndarray:
        return self.total(np.ones(()))

    def total(self, terms: np.ndarray) -> np.ndarray:
        if terms.dtype.kind == "i":
            return self._combined(np.add, 0, terms)
        sums = np.bincount(self.destination[self.valid], self._present(terms), prod(self.shape))
        return sums.astype(np.float64).reshape(self.shape)

    def greatest(self, values: np.ndarray) -> np.ndarray:
        return self._combined(np.maximum, least_of(values), values)

    def reduced(self, function: str, values: np.ndarray) -> np.ndarray:
        match function:
            case "sum":
                return self.total(values)
            case "count":
                return self.count
            case "prod":
                return self._combined(np.multiply, 1, values)
            case "max":
                return self.greatest(values)
            case "min":
                return self._combined(np.minimum, greatest_of(values), values)
            case "mean":
                rough = self.total(values) / self.count
                rest = self.total(self._less(values, rough)) / self.count
                return np.where(np.isfinite(rough), rough + rest, rough)
            case "var":
                return self.total(np.square(self._less(values, self.reduced("mean", values)))) / self.count
        raise ValueError(f"no segment has a `{function}`")

    def error(
        self, function: str, result: np.ndarray, operand: Approximation, rounding: Rounding
    ) -> np.ndarray:
        # Atomic additions form one chain, with none of the accuracy of a tree.
        value, error = operand
        chain, count = np.maximum(self.count, SUM_ROUNDINGS), np.maximum(self.count, 1)
        match function:
            case "sum" | "mean":
                whole = self.total(error) + rounding(self.total(np.abs(value)), chain)
                return whole if function == "sum" else whole / count
            case "prod":
                return of_product(partial(self.reduced, "prod"), count, operand, rounding)
            case "count":
                return rounding(result, 1.0) if result.max(initial=0) > 2**24 else NO_ERROR
            case "max" | "min":
                low, high = (self.reduced(function, value + sign * error) for sign in (-1, 1))
                return np.maximum(distance(low, result), distance(high, result))
            case "var":
                shift = self.total(np.square(error)) / count
                own = rounding(result, chain + 8 * np.minimum(count, SAMPLED_EVERY))
                return 2 * np.sqrt(result * shift) + shift + own
        raise ValueError(f"no segment has a `{function}`")

    def _present(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self.valid.shape)[self.valid]

    def _combined(self, function: np.ufunc, start: float, values: np.ndarray) -> np.ndarray:
        found = np.full(prod(self.shape), start, values.dtype)
        function.at(found, self.destination[self.valid], self._present(values))
        return found.reshape(self.shape)

    def _less(self, values: np.ndarray, centres: np.ndarray) -> np.ndarray:
        return values - np.append(centres, 0.0)[np.where(self.valid, self.destination, -1)]


def sibling(function: str, segment: Scatter, value: Node | None = None) -> Scatter:
    """Another reduction into the same segments. All counts of them are one node."""
    value = Const(1.0) if function == "count" else value or segment.value
    return Scatter(value, segment.indexed, segment.positions, segment.over, function, segment.reported, True)


def at_elements(result: Node, segment: Scatter) -> Node:
    """For each element, the result of its segment; 0 if it is in none."""
    return Gather(result, segment.indexed, segment.positions, Const(0.0))


def segment_slopes(segment: Scatter) -> tuple[Slope, Slope]:
    """What a gradient is multiplied by in each segment, and then at each element."""
    share = reciprocal(sibling("count", segment))
    match segment.function:
        case "sum":
            return Slope(), Slope()
        case "mean":
            return Slope((share,)), Slope()
        case "var":
            centered = apply("sub", segment.value, at_elements(sibling("mean", segment), segment))
            return Slope((share,), 2.0), Slope((centered,), singular=True)
        case "prod":
            return Slope(), product_slope(
                segment.value, lambda function, value: at_elements(sibling(function, segment, value), segment)
            )
        case "max" | "min":
            is_tied = apply("eq", segment.value, at_elements(segment, segment))
            ties = sibling("sum", segment, apply("where", is_tied, 1.0, 0.0))
            return Slope((reciprocal(ties),)), Slope(only_where=is_tied)
    raise ValueError(f"a segment's `{segment.function}` has no gradient")


def in_sums(segment: Scatter) -> Node:
    """A mean or a variance as sums, which any number of parts can add to."""
    count = sibling("count", segment)
    mean = apply("div", sibling("sum", segment), count)
    if segment.function == "mean":
        return mean
    return moments_about(mean, segment)[1]


def moments_about(pivot: Node, segment: Scatter) -> tuple[Node, Node]:
    """The mean and the variance, from the distances to a finite value near the mean."""
    count, distances = sibling("count", segment), apply("sub", segment.value, at_elements(pivot, segment))
    offset = apply("div", sibling("sum", segment, distances), count)
    squares = apply("div", sibling("sum", segment, apply("mul", distances, distances)), count)
    variance = apply("maximum", apply("sub", squares, apply("mul", offset, offset)), 0.0)
    return apply("add", pivot, offset), variance
