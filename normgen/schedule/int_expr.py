"""Integer expressions over the sizes of a call, which Python evaluates and C can read."""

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
    left: IntExpr
    right: IntExpr


IntExpr = int | str | Operation  # a string is a symbol

SMS = "sms"  # the symbol for the number of SMs of the GPU that runs the launch
CLUSTERED_SMS = "clustered_sms"  # how many of them a plan's clusters can fill, with one block on each


def gpu_symbols(sms: int, clustered_sms: int | None = None) -> dict[str, int]:
    """Without `clustered_sms`, grids and workspaces come out no smaller than they will be."""
    return {SMS: sms, CLUSTERED_SMS: sms if clustered_sms is None else clustered_sms}


def _combine(function: str, left: IntExpr, right: IntExpr) -> IntExpr:
    if isinstance(left, int) and isinstance(right, int):
        return _FUNCTIONS[function](left, right)
    if right == _IDENTITY.get(function):
        return left
    if function in "+*" and left == _IDENTITY[function]:
        return right
    if function == "*" and 0 in (left, right):
        return 0
    return Operation(function, left, right)


def plus(left: IntExpr, right: IntExpr) -> IntExpr:
    return _combine("+", left, right)


def times(left: IntExpr, right: IntExpr) -> IntExpr:
    return _combine("*", left, right)


def floor_div(left: IntExpr, right: IntExpr) -> IntExpr:
    return _combine("/", left, right)


def ceil_div(left: IntExpr, right: IntExpr) -> IntExpr:
    return _combine("ceil_div", left, right)


def least(left: IntExpr, right: IntExpr) -> IntExpr:
    return _combine("least", left, right)


def most(left: IntExpr, right: IntExpr) -> IntExpr:
    return _combine("most", left, right)


def product(factors: Iterable[IntExpr]) -> IntExpr:
    result: IntExpr = 1
    for factor in factors:
        result = times(result, factor)
    return result


def total(terms: Iterable[IntExpr]) -> IntExpr:
    """Equal terms are counted, so that hundreds of them still make a short expression."""
    result: IntExpr = 0
    for term, count in Counter(terms).items():
        result = plus(result, times(term, count))
    return result


def same_product(one: IntExpr, other: IntExpr) -> bool:
    """Whether the two are equal but for the order of their factors."""
    return one == other or _factors(one) == _factors(other)


def _factors(expression: IntExpr) -> tuple[int, Counter[IntExpr]]:
    if isinstance(expression, Operation) and expression.function == "*":
        left, right = _factors(expression.left), _factors(expression.right)
        return left[0] * right[0], left[1] + right[1]
    return (expression, Counter()) if isinstance(expression, int) else (1, Counter([expression]))


def evaluate(expression: IntExpr, symbols: Mapping[str, int]) -> int:
    if isinstance(expression, Operation):
        return _FUNCTIONS[expression.function](
            evaluate(expression.left, symbols), evaluate(expression.right, symbols)
        )
    return expression if isinstance(expression, int) else symbols[expression]


def substitute(expression: IntExpr, symbols: Mapping[str, int]) -> IntExpr:
    if isinstance(expression, Operation):
        return _combine(
            expression.function, substitute(expression.left, symbols), substitute(expression.right, symbols)
        )
    return expression if isinstance(expression, int) else symbols.get(expression, expression)


def to_c(expression: IntExpr, spell: Callable[[str], str] = str) -> str:
    """The expression in C, given functions `ceil_div`, `least` and `most` and a name for each symbol."""
    if not isinstance(expression, Operation):
        return str(expression) if isinstance(expression, int) else spell(expression)
    left, right = to_c(expression.left, spell), to_c(expression.right, spell)
    if expression.function in "+*/":
        return f"({left} {expression.function} {right})"
    return f"{expression.function}({left}, {right})"
