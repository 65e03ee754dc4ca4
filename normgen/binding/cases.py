"""What the translation of PyTorch code assumed of its tensors.

A traced op has several cases, each with the text that holds under its conditions. They are plain data, so a
pickle or an exported program carries them, and checking them needs no framework.
"""

import ast
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import DType, Kind

# The dtype that PyTorch promotes these to. Each is the position of an input, or the name of a dtype.
Promotion = Sequence[int | str]

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}


class Case(NamedTuple):
    """The calls that take one path through the traced code. Inputs are known by their positions."""

    # Which calls these are.
    ranks: Sequence[int]
    dtypes: Sequence[tuple[Promotion, Sequence[str]]]  # each with the dtypes that it may be
    flags: Sequence[tuple[int, str, bool]]  # attributes of tensors, such as `is_cuda`, with their values
    # What they compute, or why that is not known.
    refusal: str = ""
    text: str = ""
    outputs: Sequence[Promotion] = ()
    # What they must meet besides.
    conditions: Sequence[str] = ()  # in Python, on sizes such as `x.shape[0]` and on `x.strides[0]`
    apart: Sequence[tuple[int, int]] = ()  # the code overwrites the first input, and then reads the second

    def takes_dtypes(self, dtypes: Sequence[DType]) -> bool:
        return all(promoted(promotion, dtypes) in map(DType, allowed) for promotion, allowed in self.dtypes)

    def unmet(self, views: Mapping[str, View]) -> str | None:
        """The first condition that these inputs fail. Their sizes may be symbols."""
        return next((condition for condition in self.conditions if not _holds(condition, views)), None)


def promoted(promotion: Promotion, dtypes: Sequence[DType]) -> DType:
    """It has only reals or only integers. `dtypes` are those of the inputs."""
    return reduce(_wider, (dtypes[each] if isinstance(each, int) else DType(each) for each in promotion))


def _wider(first: DType, second: DType) -> DType:
    if first is second or first.size != second.size:
        return first if first.size > second.size else second
    return DType.F32 if first.kind is Kind.REAL else DType.I16


def encode(cases: Sequence[Case]) -> str:
    """JSON, in which each text stands once."""
    texts = list(dict.fromkeys(case.text for case in cases))
    rows = [list((case._asdict() | {"text": texts.index(case.text)}).values()) for case in cases]
    return json.dumps([texts, rows], separators=(",", ":"))


def decode(encoded: str) -> list[Case]:
    texts, rows = json.loads(encoded)
    return [case._replace(text=texts[case.text]) for case in (Case(*row) for row in rows)]


def _holds(condition: str, views: Mapping[str, View]) -> bool:
    try:
        return bool(_value(_parsed(condition), views))
    except ZeroDivisionError:
        return False


@lru_cache(1024)
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _value(node: ast.expr, views: Mapping[str, View]) -> Any:
    """Not `eval`, since the text may come from a file."""
    match node:
        case ast.Constant(number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, views)
        case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]) if (
            type(symbol) in _OPERATORS
        ):
            return _OPERATORS[type(symbol)](_value(left, views), _value(right, views))
        case ast.BoolOp(ast.Or(), options):
            return any(_value(option, views) for option in options)
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape" | "strides" as field), ast.Constant(dim)):
            return getattr(views[name], field)[dim]
    raise CallError(f"a traced op has the condition `{ast.unparse(node)}`, which this release cannot check")
