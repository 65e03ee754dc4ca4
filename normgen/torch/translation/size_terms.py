"""Writes an expression of sizes as a term."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy

from normgen.torch.translation.sizes import Axis, Sizes
from normgen.torch.translation.terms import Term, apply, size, term, times

_ON_INTEGERS = {
    **{"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"},
    **{"Max": "maximum", "Min": "minimum"},
}
_ON_REALS = {
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Pow": "**",
    "FloatPow": "**",
    "OpaqueUnaryFn_sqrt": "sqrt",
}
_FUNCTIONS = _ON_INTEGERS | _ON_REALS


def is_derivable(expression: Any) -> bool:
    """Whether the default of an axis can say it."""
    is_known = expression.is_Atom or expression.is_Pow or type(expression).__name__ in _ON_INTEGERS
    return is_known and not expression.is_Float and all(map(is_derivable, expression.args))


def size_term(expression: Any, sizes: Sizes, axes: Mapping[sympy.Symbol, Axis]) -> Term:
    """`axes` are what its symbols stand for. What the language has no function for is fixed."""

    def written(each: Any) -> Term:
        return size_term(each, sizes, axes)

    if expression.is_number:
        return term(int(expression) if expression.is_Integer else float(expression))
    if isinstance(expression, sympy.Symbol):
        return size((axes[expression],))
    if (expression.is_Mul or expression.is_Add) and (fraction := expression.as_numer_denom())[1] != 1:
        # Only `Sizes` writes a fraction of integers, and it is whole.
        return apply("/" if expression.has(sympy.Float) else "//", *map(written, fraction))
    if expression.is_Add:
        first, *others = sorted(expression.args, key=lambda of: (of.could_extract_minus_sign(), of.is_number))
        total = written(first)
        for each in others:
            total = total - written(-each) if each.could_extract_minus_sign() else total + written(each)
        return total
    operands, name = list(map(written, expression.args)), type(expression).__name__
    if name == "ToFloat":
        return operands[0]
    if name in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
        return reduce(times, operands[:1] * int(expression.args[1]))  # `**` would give a real
    if name not in _FUNCTIONS:
        return written(sizes.pin(expression))
    if len(operands) == 1:
        return apply(_FUNCTIONS[name], *operands)
    return reduce(lambda left, right: apply(_FUNCTIONS[name], left, right), operands)
