"""The reference values, each with a bound on how far a correct kernel can be from it.

One fixed tolerance would either hide faults or fail correct kernels at a cast or a kink. So every
operation passes on its operands' errors and adds its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from normgen.ir.dtypes import DType, Kind
from normgen.ir.error_rules import NO_ERROR, Estimate, distance, may_be_zero
from normgen.ir.evaluate import Evaluator, as_stored, compute_cast, run
from normgen.ir.nodes import Axes, Cast, Gather, Map, Node, Reduce, Scatter
from normgen.ir.numerics import WORKING, round_to
from normgen.ir.primitives import PRIMITIVES, operand_kinds
from normgen.ir.program import Program
from normgen.ir.reductions import SUM_ROUNDINGS, reference_of

# In f64 the reference rounds as much as the kernel does, so each rounding counts twice.
_UNIT_ROUNDOFF = {DType.F32: 2.0**-24, DType.F64: 2.0**-52}


@dataclass(frozen=True, eq=False)
class Bounded:
    """What a stored tensor must hold: `value`, give or take `error`, before rounding to `dtype`."""

    value: np.ndarray
    error: np.ndarray
    dtype: DType
    rounded: np.ndarray  # `value` as stored, which is exact for integers that float64 cannot hold

    def mismatch(self, actual: np.ndarray) -> str | None:
        """Describes the elements that lie outside the bounds, if there are any."""
        actual = as_stored(np.asarray(actual), self.dtype)
        if actual.shape != self.value.shape:
            return f"the shape is {actual.shape}, not {self.value.shape}"
        if self.dtype.size == 1 and self.dtype.kind is Kind.REAL and actual.dtype == np.uint8:
            actual = actual.view(self.dtype.numpy)  # how CuPy holds fp8
        with np.errstate(all="ignore"):
            wrong = ~self._admits(actual.astype(WORKING[self.dtype.kind]))
            if not wrong.any():
                return None
            excess = distance(actual, self.value) / (self.error + np.finfo(np.float64).tiny)
        worst = tuple(map(int, np.unravel_index(np.where(wrong, excess, -1).argmax(), wrong.shape)))
        is_real = self.dtype.kind is Kind.REAL
        got = f"{float(actual[worst]):.9g}" if is_real else actual[worst]
        wanted = f"{self.value[worst]:.9g}" if is_real else self.rounded[worst]
        return (
            f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong; the worst, at {list(worst)}, "
            f"is {got} and should be {wanted} +- {self.error[worst]:.2g}"
        )

    def _admits(self, actual: np.ndarray) -> np.ndarray:
        low, high = _rounded_range(Estimate(self.value, self.error), self.dtype)
        exact = self.rounded.astype(actual.dtype)
        same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
        return np.asarray(
            same | np.isinf(self.error) | ((self.error > 0) & (low <= actual) & (actual <= high))
        )


def expected(
    program: Program,
    arrays: Mapping[str, np.ndarray],
    sizes: Mapping[str, int],
    parameters: Mapping[str, int | float],
) -> dict[str, Bounded]:
    """Bounds for each store, from what `evaluate` takes. A bad index gives its NaN or 0 and no error."""
    evaluator = Evaluator(program, arrays, sizes, parameters)
    results = {}
    with np.errstate(all="ignore"):
        for tensor, estimate in run(program, _Estimator(evaluator).estimate):
            value, error = (evaluator.laid_out(array, tensor) for array in estimate)
            rounded = round_to(value, tensor.dtype)
            results[tensor.name] = Bounded(value.astype(np.float64), np.array(error), tensor.dtype, rounded)
    return results


def _rounded_range(estimate: Estimate, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that rounding to `dtype` can give."""
    value, error = estimate
    if dtype is DType.BOOL:
        return (value != 0) & ~may_be_zero(estimate), (value != 0) | (error > 0)
    return compute_cast(value - error, dtype), compute_cast(value + error, dtype)


class _Estimator:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._real = evaluator.program.real
        self._unit = _UNIT_ROUNDOFF[self._real]
        self._limits = np.finfo(self._real.numpy)
        self._centering_errors: dict[tuple[Node, Axes], np.ndarray] = {}

    def estimate(self, node: Node, operands: Sequence[Estimate]) -> Estimate:
        value = self._evaluator.compute(node, [operand.value for operand in operands])
        match node:
            case Map():
                error = self._of_map(node, value, operands)
            case Cast(to=DType() as dtype):
                error = self._of_cast(dtype, value, operands[0])
            case Reduce():
                error = self._of_reduction(node, value, self._convert(operands[0], Kind.REAL))
            case Gather():
                error = self._of_gather(node, *operands)
            case Scatter():
                error = self._of_scatter(node, *operands)
            case _:
                error = self._narrowing(value) if node.kind is Kind.REAL else NO_ERROR
        return Estimate(value, self._settled(value, error, operands))

    def _settled(self, value: np.ndarray, error: np.ndarray, operands: Sequence[Estimate]) -> np.ndarray:
        """The error with the edges of the range accounted for, in the dimensions of `value`."""
        if value.dtype.kind == "f":
            finite = np.isfinite(value)
            # A value that overflows in a kernel can become anything further on.
            unknown = np.isnan(error) | (np.abs(value) > self._limits.max)
            error = np.where(finite & unknown, np.inf, error)
            if not finite.all():
                # Exact operands give NaN and infinity exactly, and so do operands that are not finite.
                inherited = any(not np.isfinite(operand.value).all() for operand in operands)
                doubtful = any(np.isinf(operand.error).any() for operand in operands) or not inherited
                error = np.where(finite, error, np.where(np.isinf(error) & doubtful, np.inf, 0.0))
        if not error.any():
            return np.zeros((1,) * value.ndim)
        return error.reshape((1,) * (value.ndim - error.ndim) + error.shape)

    def _narrowing(self, value: np.ndarray) -> np.ndarray:
        """What a number loses on its way into the type that a kernel computes in."""
        return distance(value, compute_cast(value, self._real))

    def _convert(self, operand: Estimate, kind: Kind) -> Estimate:
        value = operand.value.astype(WORKING[kind], copy=False)
        if kind is Kind.BOOL and operand.value.dtype.kind != "b":
            return Estimate(value, may_be_zero(operand).astype(np.float64))
        if kind is Kind.REAL and operand.value.dtype.kind == "i":
            return Estimate(value, operand.error + self._narrowing(value))
        return Estimate(value, operand.error)

    def _rounding(self, magnitude: np.ndarray, roundings: float | np.ndarray) -> np.ndarray:
        """Includes the smallest normal number, below which a result has no relative accuracy."""
        magnitude = np.where(np.isfinite(magnitude), magnitude, 0.0)
        return roundings * self._unit * magnitude + np.where(magnitude > 0, float(self._limits.tiny), 0.0)

    def _of_map(self, node: Map, value: np.ndarray, operands: Sequence[Estimate]) -> np.ndarray:
        match node:
            case Map(
                "sub", (Map("sub", (v, Reduce("pivot", p, over))), Reduce("offset", o, _) as offset)
            ) if v is p is o and offset.over == over:
                return self._centering_errors[v, over]
        kinds = operand_kinds(node.function, node.arguments)
        operands = [self._convert(operand, kind) for operand, kind in zip(operands, kinds, strict=True)]
        primitive = PRIMITIVES[node.function]
        rule = primitive.error
        exact = not any(operand.error.any() for operand in operands)
        spread = NO_ERROR if exact else rule.spread(primitive.numpy, value, operands)
        match node:
            case Map("eq", (v, Reduce("max" | "min", candidates, over))) if v is candidates:
                # Some element is the extreme, so if only one can be, it certainly is.
                return np.where(self._evaluator.along(over).total(np.maximum(spread, value)) > 1, spread, 0.0)
        if node.kind is not Kind.REAL or not rule.roundings:
            return spread
        own = self._rounding(rule.magnitude(value, *(operand.value for operand in operands)), rule.roundings)
        if rule.pinned:  # of exact operands, the result is the nearest number and no other
            own = np.where(spread == 0, self._narrowing(value), own)
        elif rule.correctly_rounded and self._real is DType.F32:
            own = np.where((spread == 0) & (self._narrowing(value) == 0), 0.0, own)
        return spread + own

    def _of_cast(self, dtype: DType, value: np.ndarray, operand: Estimate) -> np.ndarray:
        if dtype.kind is Kind.REAL:
            operand = self._convert(operand, Kind.REAL)
        if not operand.error.any():
            return NO_ERROR
        low, high = _rounded_range(operand, dtype)
        error = np.maximum(distance(low, value), distance(high, value))
        return np.where(np.isinf(operand.error), np.inf, np.where(operand.error > 0, error, 0.0))

    def _of_reduction(self, node: Reduce, result: np.ndarray, operand: Estimate) -> np.ndarray:
        along = self._evaluator.along(node.over)
        if node.function == "offset":
            # Centring is one operation: it loses bits of the spread, however large the mean is.
            deviation = np.abs(operand.value - along.pivot(operand.value) - result)
            own = self._rounding(deviation, 2) + self._rounding(along.average(deviation), SUM_ROUNDINGS)
            self._centering_errors[node.value, node.over] = operand.error + along.average(operand.error) + own
        return reference_of(node).error(along, result, operand, self._rounding)

    def _of_gather(self, node: Gather, source: Estimate, index: Estimate) -> np.ndarray:
        is_real = node.kind is Kind.REAL and node.fill is not None
        fill = self._narrowing(np.asarray(node.fill.value)) if node.fill and is_real else NO_ERROR
        picked = self._evaluator.gather(node, source.error, index.value, fill)
        return np.where(index.error > 0, np.inf, picked)

    def _of_scatter(self, node: Scatter, terms: Estimate, index: Estimate) -> np.ndarray:
        if index.error.any():
            return np.asarray(np.inf)
        spread, magnitude, count = (
            self._evaluator.scatter(node, array, index.value)
            for array in (terms.error, np.abs(terms.value), np.ones_like(terms.error))
        )
        # Atomic additions form one chain, with none of the accuracy of a tree.
        return spread + self._rounding(magnitude, np.maximum(count, SUM_ROUNDINGS))
