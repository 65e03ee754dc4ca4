"""Integer formulas over the sizes of a call, which Python evaluates and C can read."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.floordiv,
    "ceil_div": lambda a, b: -(-a // b),
    "least": min,
    "most": max,
}
_IDENTITY = {"+": 0, "*": 1, "/": 1, "ceil_div": 1}


@dataclass(frozen=True)
class Operation:
    function: str
    left: Formula
    right: Formula


Formula = int | str | Operation  # a string is a symbol

SMS = "sms"  # the symbol for the number of SMs of the GPU that runs the launch
CLUSTERED_SMS = "clustered_sms"  # how many of them a plan's clusters can fill, with one block on each


def gpu_symbols(sms: int, clustered_sms: int | None = None) -> dict[str, int]:
    """Without `clustered_sms`, grids and workspaces come out no smaller than they will be."""
    return {SMS: sms, CLUSTERED_SMS: sms if clustered_sms is None else clustered_sms}


def _combine(function: str, left: Formula, right: Formula) -> Formula:
    if isinstance(left, int) and isinstance(right, int):
        return _FUNCTIONS[function](left, right)
    if right == _IDENTITY.get(function):
        return left
    if function in "+*" and left == _IDENTITY[function]:
        return right
    if function == "*" and 0 in (left, right):
        return 0
    return Operation(function, left, right)


def plus(left: Formula, right: Formula) -> Formula:
    return _combine("+", left, right)


def times(left: Formula, right: Formula) -> Formula:
    return _combine("*", left, right)


def floor_div(left: Formula, right: Formula) -> Formula:
    return _combine("/", left, right)


def ceil_div(left: Formula, right: Formula) -> Formula:
    return _combine("ceil_div", left, right)


def least(left: Formula, right: Formula) -> Formula:
    return _combine("least", left, right)


def most(left: Formula, right: Formula) -> Formula:
    return _combine("most", left, right)


def product(factors: Iterable[Formula]) -> Formula:
    result: Formula = 1
    for factor in factors:
        result = times(result, factor)
    return result


def total(terms: Iterable[Formula]) -> Formula:
    """Equal terms are counted, so that hundreds of them still make a short formula."""
    result: Formula = 0
    for term, count in Counter(terms).items():
        result = plus(result, times(term, count))
    return result


def same_product(one: Formula, other: Formula) -> bool:
    """Whether the two are equal but for the order of their factors."""
    return one == other or _factors(one) == _factors(other)


def _factors(formula: Formula) -> tuple[int, Counter[Formula]]:
    if isinstance(formula, Operation) and formula.function == "*":
        left, right = _factors(formula.left), _factors(formula.right)
        return left[0] * right[0], left[1] + right[1]
    return (formula, Counter()) if isinstance(formula, int) else (1, Counter([formula]))


def evaluate(formula: Formula, symbols: Mapping[str, int]) -> int:
    if isinstance(formula, Operation):
        return _FUNCTIONS[formula.function](evaluate(formula.left, symbols), evaluate(formula.right, symbols))
    return formula if isinstance(formula, int) else symbols[formula]


def substitute(formula: Formula, symbols: Mapping[str, int]) -> Formula:
    if isinstance(formula, Operation):
        return _combine(
            formula.function, substitute(formula.left, symbols), substitute(formula.right, symbols)
        )
    return formula if isinstance(formula, int) else symbols.get(formula, formula)


def to_c(formula: Formula, spell: Callable[[str], str] = str) -> str:
    """The formula in C, given functions `ceil_div`, `least` and `most` and a name for each symbol."""
    if not isinstance(formula, Operation):
        return str(formula) if isinstance(formula, int) else spell(formula)
    left, right = to_c(formula.left, spell), to_c(formula.right, spell)
    if formula.function in "+*/":
        return f"({left} {formula.function} {right})"
    return f"{formula.function}({left}, {right})"
