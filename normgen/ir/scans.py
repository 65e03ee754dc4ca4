"""The table of scans: for each, its operator in CUDA, its NumPy form, its error and its slopes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from normgen.ir.error_rules import Approximation, distance, may_be_zero
from normgen.ir.nodes import Const, Gather, Index, Node, Scan
from normgen.ir.primitives import Slope, apply
from normgen.ir.reductions import SUM_ROUNDINGS, Rounding, constant_of

Run = Callable[..., np.ndarray]  # the scan itself, of an array for each operand
# (the scan, how many terms each result has, the operands) -> how far a kernel's results can be off.
ErrorOf = Callable[[Run, np.ndarray, Sequence[Approximation], Rounding], np.ndarray]
# How a result changes with the one before it, where None is one for one, and with each of its operands.
Slopes = tuple[Node | None, tuple[Slope, ...]]


@dataclass(frozen=True)
class ScanOperator:
    """All that the compiler knows of one scan."""

    verb: str  # for messages
    primitive: str  # that combines an earlier result with a later one
    identity: float
    cuda: str  # a struct of templates/include/reducers.cuh or scan.cuh, with the same operator and identity
    numpy: Run  # along the first dimension
    error: ErrorOf
    slopes: Callable[[Scan], Slopes]
    is_linear: bool = False
    selects: bool = False  # each result is one of the elements


# A `linear_scan` whose factor is a condition. Where that is false it drops the sum so far, even a NaN.
RESTARTED_SUM = "restarted_sum"


def identity_of(scan: Scan) -> Const:
    return constant_of(SCANS[scan.function].identity, scan.kind)


def neighbour(value: Node, scan: Scan, steps: int, fill: Const) -> Node:
    """The value so many steps further on, in the direction of the scan."""
    at = apply("add", Index(scan.axis), -steps if scan.from_the_end else steps)
    return Gather(value, (scan.axis,), (at,), fill)


def carried(scan: Scan, carry: Node | None, terms: Node, backwards: bool = False) -> Node:
    """Adds up the terms along the scan, and at each step multiplies the total so far by `carry`."""
    if carry is None:
        return Scan("cumsum", terms, scan.axis, scan.from_the_end != backwards)
    if backwards and scan.axis in carry.axes:
        carry = neighbour(carry, scan, 1, Const(0.0))
    restarts = SCANS[scan.function].selects or scan.function == RESTARTED_SUM
    function = RESTARTED_SUM if restarts else "linear_scan"
    return Scan(function, terms, scan.axis, scan.from_the_end != backwards, carry)


def _previous(scan: Scan) -> Node:
    return neighbour(scan, scan, -1, identity_of(scan))


def _of_sums(
    run: Run, steps: np.ndarray, operands: Sequence[Approximation], rounding: Rounding
) -> np.ndarray:
    (terms,) = operands
    return run(terms.error) + rounding(run(np.abs(terms.value)), SUM_ROUNDINGS)


def _passed_on(run: Run, operands: Sequence[Approximation]) -> tuple[np.ndarray, np.ndarray]:
    """The scan of the magnitudes, and how much the operands' errors can add to it."""
    sizes = [np.abs(operand.value.astype(np.float64)) for operand in operands]
    larger = (size + operand.error for size, operand in zip(sizes, operands, strict=True))
    magnitude = run(*sizes)
    return magnitude, distance(run(*larger), magnitude)


def _of_products(
    run: Run, steps: np.ndarray, operands: Sequence[Approximation], rounding: Rounding
) -> np.ndarray:
    magnitude, spread = _passed_on(run, operands)
    return spread + rounding(magnitude, 2 * steps)


def _of_recurrence(
    run: Run, steps: np.ndarray, operands: Sequence[Approximation], rounding: Rounding
) -> np.ndarray:
    """Each step rounds, and later steps carry that on as they do any term."""
    magnitude, spread = _passed_on(run, operands)
    return spread + run(rounding(magnitude, 4), np.abs(operands[1].value))


def _of_restarted_sums(
    run: Run, steps: np.ndarray, operands: Sequence[Approximation], rounding: Rounding
) -> np.ndarray:
    """Where a restart is in doubt, the terms before it may count or not."""
    (terms, errors), goes_on = operands
    sizes, in_doubt = np.abs(terms.astype(np.float64)), may_be_zero(goes_on)
    surely, perhaps = (goes_on.value != 0) & ~in_doubt, (goes_on.value != 0) | in_doubt
    spread = distance(run(sizes + errors, perhaps), run(sizes, surely))
    return spread + run(rounding(run(sizes, perhaps), 4), perhaps)


def _of_extremes(
    run: Run, steps: np.ndarray, operands: Sequence[Approximation], rounding: Rounding
) -> np.ndarray:
    ((value, error),) = operands
    return np.maximum(distance(run(value - error), run(value)), distance(run(value + error), run(value)))


def _extreme(verb: str, primitive: str, identity: float, cuda: str, wins: str) -> ScanOperator:
    """As in PyTorch, the last of equal elements takes the gradient."""

    def slopes(scan: Scan) -> Slopes:
        is_new = apply("or", apply(wins, scan.value, _previous(scan)), apply("ne", scan.value, scan.value))
        return apply("where", is_new, 0.0, 1.0), (Slope(only_where=is_new),)

    run = getattr(np, primitive).accumulate
    return ScanOperator(verb, primitive, identity, cuda, run, _of_extremes, slopes, selects=True)


def _recurrence(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    results = np.array(np.broadcast_arrays(terms, factors)[0])
    for step in range(len(results)):
        results[step] += factors[step] * (results[step - 1] if step else 0)
    return results


def _restarted_sum(terms: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    results = np.array(np.broadcast_arrays(terms, goes_on)[0])
    for step in range(1, len(results)):
        results[step] += np.where(goes_on[step] != 0, results[step - 1], 0)
    return results


SCANS: dict[str, ScanOperator] = {
    "cumsum": ScanOperator(
        "sum", "add", 0, "Plus", np.add.accumulate, _of_sums, lambda _: (None, (Slope(),)), is_linear=True
    ),
    "cumprod": ScanOperator(
        "multiply",
        "mul",
        1,
        "Times",
        np.multiply.accumulate,
        _of_products,
        lambda scan: (scan.value, (Slope((_previous(scan),)),)),
    ),
    "cummax": _extreme("take maxima", "maximum", -inf, "Greatest", "ge"),
    "cummin": _extreme("take minima", "minimum", inf, "Least", "le"),
    "linear_scan": ScanOperator(
        "scan",
        "add",
        0,
        "Compose",
        _recurrence,
        _of_recurrence,
        lambda scan: (scan.factor, (Slope(), Slope((_previous(scan),)))),
    ),
    RESTARTED_SUM: ScanOperator(
        "scan",
        "add",
        0,
        "Restart",
        _restarted_sum,
        _of_restarted_sums,
        lambda scan: (scan.factor, (Slope(), Slope(coefficient=0.0))),  # a condition takes no gradient
    ),
}
