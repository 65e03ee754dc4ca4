"""Sizes that depend on data, as that of `x[mask]` does, while a graph is traced.

PyTorch refuses to compare one. Here it passes for a large number, but for being equal to any size that it
must be equal to. The call is checked again when the graph runs.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

_LARGE = 1 << 20


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: _wrapped(function(left.symbol, _unwrapped(right)))


def _comparison(function: Callable[[int, int], bool]) -> Callable[[Any, Any], bool]:
    return lambda left, right: function(_guess(left), _guess(right))


class Unknown:
    def __init__(self, symbol: torch.SymInt) -> None:
        self.symbol = symbol

    __add__ = __radd__ = _arithmetic(operator.add)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda right, left: left - right)
    __rmod__ = _arithmetic(lambda right, left: left % right)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(lambda right, left: left // right)
    __mod__ = _arithmetic(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __eq__(self, other: object) -> bool:
        return _guess(self) == _guess(other) or min(_guess(self), _guess(other)) > 1

    def __bool__(self) -> bool:
        return bool(_guess(self))

    def __neg__(self) -> "Unknown":
        return self * -1

    def __abs__(self) -> "Unknown":
        return -self if self < 0 else self

    def __repr__(self) -> str:
        return repr(self.symbol)


def comparable(sizes: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(_wrapped, sizes))


def any_unknown(sizes: Iterable[Any]) -> bool:
    return any(isinstance(size, Unknown) for size in comparable(sizes))


def for_pytorch(sizes: Iterable[Any]) -> list[Any]:
    return list(map(_unwrapped, sizes))


def _unknowns(size: torch.SymInt) -> list[Any]:
    node: Any = size.node
    return list(filter(node.shape_env.is_unbacked_symint, node.expr.free_symbols))


def _wrapped(size: Any) -> Any:
    return Unknown(size) if isinstance(size, torch.SymInt) and _unknowns(size) else size


def _unwrapped(size: Any) -> Any:
    return size.symbol if isinstance(size, Unknown) else size


def _guess(size: Any) -> int:
    if not isinstance(symbol := _unwrapped(size), torch.SymInt):
        return symbol
    expression = symbol.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _LARGE)))
