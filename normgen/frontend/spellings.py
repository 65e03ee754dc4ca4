"""Dtypes and numbers, as a spec writes them."""

import math

from normgen.diagnostics import Code, Mistake, listing, suggestion
from normgen.frontend import syntax
from normgen.ir.dtypes import DType

CONSTANTS = {"pi": math.pi}  # a name of the spec's own hides one

_NAMES = {dtype.value: dtype for dtype in DType}
_NUMPY_NAMES = {dtype.numpy.name: dtype for dtype in DType}
_ALIASES = {
    **_NUMPY_NAMES,
    "fp64": DType.F64,
    "double": DType.F64,
    "fp32": DType.F32,
    "float": DType.F32,
    "fp16": DType.F16,
    "half": DType.F16,
    "long": DType.I64,
}


def find_dtype(text: str) -> DType | None:
    return _NAMES.get(text.lower()) or _ALIASES.get(text.lower())


def means_any_integer(name: syntax.Name) -> bool:
    return name.text.lower() == "int"


def dtype_of(name: syntax.Name) -> DType:
    """The dtype that a name spells, with `int` as i64."""
    dtype = DType.I64 if means_any_integer(name) else find_dtype(name.text)
    if dtype is None:
        known = [*_NAMES, "int"]
        fix = suggestion(name.text, [*known, *_NUMPY_NAMES], f"the dtypes are {listing(known)}")
        raise Mistake(Code.BAD_DTYPE, f"unknown dtype `{name.text}`", name.span, fix)
    return dtype


def number_of(literal: syntax.Expression) -> int | float:
    if not isinstance(literal, syntax.Number):
        found = f"`{literal.text}`" if isinstance(literal, syntax.Name) else "a formula"
        message = f"expected a number, found {found}"
        raise Mistake(Code.BAD_NUMBER, message, literal.span, "write a constant, such as `0` or `1e-6`")
    return literal.value


def integer_of(literal: syntax.Expression, name: str, is_size: bool = False) -> int:
    value = number_of(literal)
    if not isinstance(value, int):
        fix = "write it with no point or exponent"
        raise Mistake(Code.BAD_NUMBER, f"`{name}` takes an integer", literal.span, fix)
    if is_size and value < 1:
        raise Mistake(Code.BAD_NUMBER, f"`{name}` is the size of an axis", literal.span, "give 1 or more")
    return value
