"""The table of scans: for each, its associative operator in CUDA and NumPy, its error and its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from normgen.ir.error_rules import Approximation
from normgen.ir.nodes import Node, Scan
from normgen.ir.reductions import SUM_ROUNDINGS, Rounding

Accumulate = Callable[[np.ndarray], np.ndarray]  # the scan itself, along its axis


@dataclass(frozen=True)
class ScanOperator:
    """All that the compiler knows of one scan. PyTorch has a method of the same name."""

    verb: str  # for messages
    primitive: str  # that combines two results
    identity: float
    cuda: str  # a struct of templates/include/reducers.cuh, with the same operator and identity
    numpy: np.ufunc
    error: Callable[[Accumulate, Approximation, Rounding], np.ndarray]  # how far a kernel's reals can be off
    tangent: Callable[[Scan, Node], Node]  # of the result, from that of the operand
    gradient: Callable[[Scan, Node], Node]  # of the operand, from that of the result
    is_linear: bool = False


SCANS: dict[str, ScanOperator] = {
    "cumsum": ScanOperator(
        verb="sum",
        primitive="add",
        identity=0,
        cuda="Plus",
        numpy=np.add,
        error=lambda scan, terms, rounding: (
            scan(terms.error) + rounding(scan(np.abs(terms.value)), SUM_ROUNDINGS)
        ),
        tangent=lambda scan, tangent: scan.with_operands(tangent),
        gradient=lambda scan, gradient: Scan("cumsum", gradient, scan.axis, not scan.from_the_end),
        is_linear=True,
    ),
}
