"""The reference values, each with a bound on how far a correct kernel can be from it.

One fixed tolerance would either hide faults or fail correct kernels at a cast or a kink. So every
operation passes on its operands' errors and adds its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from normgen.ir.dtypes import DType, Kind
from normgen.ir.error_rules import NO_ERROR, Approximation, distance, may_be_zero
from normgen.ir.evaluate import Evaluator, as_stored, compute_cast, run
from normgen.ir.nodes import (
    Axes,
    Cast,
    Concat,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Param,
    Put,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
    Top,
    unknown_kind,
)
from normgen.ir.numerics import WORKING, round_to
from normgen.ir.primitives import PRIMITIVES, operand_kinds
from normgen.ir.program import Program, Tensor
from normgen.ir.ranking import in_doubt
from normgen.ir.reductions import SUM_ROUNDINGS, reference_of
from normgen.ir.scans import SCANS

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
        if self.dtype.is_code and actual.dtype == np.uint8:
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
        low, high = _rounded_range(Approximation(self.value, self.error), self.dtype)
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
    deterministic: bool = False,
) -> dict[str, Bounded]:
    """Bounds for each store, from what `evaluate` takes and the old state of each write at positions.

    A bad index gives its NaN or 0 and no error.
    """
    evaluator = Evaluator(program, arrays, sizes, parameters)
    estimator, results = _Estimator(evaluator), {}

    def estimate(node: Node, operands: Sequence[Approximation]) -> Any:
        return operands if isinstance(node, Put) else estimator.estimate(node, operands)

    with np.errstate(all="ignore"):
        for tensor, found in run(program, estimate):
            if put := program.puts.get(tensor.name):
                value, error = _patched(evaluator, put, tensor, found, deterministic)
            else:
                value, error = (evaluator.laid_out(array, tensor) for array in found)
            rounded = round_to(value, tensor.dtype)
            results[tensor.name] = Bounded(value.astype(np.float64), np.array(error), tensor.dtype, rounded)
    return results


def _patched(
    evaluator: Evaluator, put: Put, tensor: Tensor, operands: Sequence[Approximation], deterministic: bool
) -> Approximation:
    """An element that several write may be as far off as any of them is from the last."""
    places, (values, errors) = evaluator.written(put, tensor, [at.value for at in operands[1:]], operands[0])
    value = np.array(evaluator.arrays[tensor.owner], WORKING[tensor.dtype.kind], order="C")
    if tensor.dtype.kind is not put.kind:
        errors, values = (
            _cast_error(tensor.dtype, Approximation(values, errors)),
            compute_cast(values, tensor.dtype),
        )
        errors = np.broadcast_to(errors, values.shape)
    error = np.zeros(value.shape)
    unique, last = np.unique(places[::-1], return_index=True)
    value.flat[unique], error.flat[unique] = values[::-1][last], errors[::-1][last]
    if not deterministic:
        np.maximum.at(error.reshape(-1), places, distance(values, value.flat[places]) + errors)
    if any(position.error.any() for position in operands[1:]):
        error[...] = np.inf
    return Approximation(value, error)


def _unbounded(error: np.ndarray) -> np.ndarray:
    return np.where(error > 0, np.inf, 0.0)


def _cast_error(dtype: DType, operand: Approximation) -> np.ndarray:
    if not operand.error.any():
        return NO_ERROR
    (low, high), value = _rounded_range(operand, dtype), compute_cast(operand.value, dtype)
    error = np.maximum(distance(low, value), distance(high, value))
    return np.where(np.isinf(operand.error), np.inf, np.where(operand.error > 0, error, 0.0))


def _rounded_range(estimate: Approximation, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that rounding to `dtype` can give."""
    value, error = estimate
    if dtype is DType.BOOL:
        return (value != 0) & ~may_be_zero(estimate), (value != 0) | (error > 0)
    if dtype is DType.F8E8M0:
        return compute_cast(np.maximum(np.abs(value) - error, 0), dtype), compute_cast(
            np.abs(value) + error, dtype
        )
    return compute_cast(value - error, dtype), compute_cast(value + error, dtype)


class _Estimator:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._real = evaluator.program.real
        self._unit = _UNIT_ROUNDOFF[self._real]
        self._limits = np.finfo(self._real.numpy)
        self._centering_errors: dict[tuple[Node, Axes], np.ndarray] = {}

    def estimate(self, node: Node, operands: Sequence[Approximation]) -> Approximation:
        value = self._evaluator.compute(node, [operand.value for operand in operands])
        match node:
            case Map():
                error = self._of_map(node, value, operands)
            case Cast(to=DType() as dtype):
                operand = self._convert(operands[0], Kind.REAL) if dtype.kind is Kind.REAL else operands[0]
                error = _cast_error(dtype, operand)
            case Reduce() if node.kind is Kind.INT:
                along = self._evaluator.along(node.over)
                error = along.total(operands[0].error) if operands[0].error.any() else NO_ERROR
                error = _unbounded(error) if node.function == "prod" else error
            case Reduce():
                error = self._of_reduction(node, value, self._convert(operands[0], Kind.REAL))
            case Gather():
                error = self._of_gather(node, *operands)
            case Scatter():
                error = self._of_scatter(node, value, *operands)
            case Scan():
                error = self._of_scan(node, [self._convert(operand, node.kind) for operand in operands])
            case Split() | Concat():
                errors = [self._convert(operand, node.kind).error for operand in operands]
                error = self._evaluator.rearranged(node, errors)
            case Top() if operands[0].error.any():
                doubts = self._evaluator.by_place(
                    node, lambda *each: in_doubt(Approximation(*each)), *operands[0]
                )
                error = np.where(doubts, np.inf, 0.0)
            case Top() | Load() | Param() | Const() | Size() | Index():
                error = self._narrowing(value) if node.kind is Kind.REAL else NO_ERROR
            case _:
                raise unknown_kind(node)
        return Approximation(value, self._settled(value, error, operands))

    def _settled(self, value: np.ndarray, error: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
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

    def _convert(self, operand: Approximation, kind: Kind) -> Approximation:
        value = operand.value.astype(WORKING[kind], copy=False)
        if kind is Kind.BOOL and operand.value.dtype.kind != "b":
            return Approximation(value, may_be_zero(operand).astype(np.float64))
        if kind is Kind.REAL and operand.value.dtype.kind == "i":
            return Approximation(value, operand.error + self._narrowing(value))
        return Approximation(value, operand.error)

    def _rounding(self, magnitude: np.ndarray, roundings: float | np.ndarray) -> np.ndarray:
        """Includes the smallest normal number, below which a result has no relative accuracy."""
        magnitude = np.where(np.isfinite(magnitude), magnitude, 0.0)
        return roundings * self._unit * magnitude + np.where(magnitude > 0, float(self._limits.tiny), 0.0)

    def _of_map(self, node: Map, value: np.ndarray, operands: Sequence[Approximation]) -> np.ndarray:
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

    def _of_reduction(self, node: Reduce, result: np.ndarray, operand: Approximation) -> np.ndarray:
        along = self._evaluator.along(node.over)
        if node.function == "offset":
            # Centring is one operation: it loses bits of the spread, however large the mean is.
            deviation = np.abs(operand.value - along.pivot(operand.value) - result)
            own = self._rounding(deviation, 2) + self._rounding(along.average(deviation), SUM_ROUNDINGS)
            self._centering_errors[node.value, node.over] = operand.error + along.average(operand.error) + own
        return reference_of(node).error(along, result, operand, self._rounding)

    def _of_gather(self, node: Gather, source: Approximation, *positions: Approximation) -> np.ndarray:
        is_real = node.kind is Kind.REAL and node.fill is not None
        fill = self._narrowing(np.asarray(node.fill.value)) if node.fill and is_real else NO_ERROR
        indexed = self._evaluator.gather(node, source.error, [at.value for at in positions], fill)
        return np.where(sum(at.error for at in positions) > 0, np.inf, indexed)

    def _of_scatter(
        self, node: Scatter, result: np.ndarray, terms: Approximation, *positions: Approximation
    ) -> np.ndarray:
        segments = self._evaluator.segments(node, [at.value for at in positions])
        if node.kind is Kind.INT:
            error = segments.total(terms.error)
            error = _unbounded(error) if node.function == "prod" else error
        else:
            error = segments.error(node.function, result, self._convert(terms, Kind.REAL), self._rounding)
        strays = self._evaluator.along(node.over).total(sum((at.error for at in positions), NO_ERROR))
        return np.where(strays > 0, np.inf, error)

    def _of_scan(self, node: Scan, operands: Sequence[Approximation]) -> np.ndarray:
        rounding = self._rounding if node.kind is Kind.REAL else lambda *_: NO_ERROR
        run, steps = partial(self._evaluator.scan, node), self._evaluator.steps(node)
        return SCANS[node.function].error(run, steps, operands, rounding)
