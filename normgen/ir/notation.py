"""Prints expressions in the language's notation, with only the brackets that they need."""

from collections.abc import Iterable
from typing import NamedTuple

# The loosest first, as in grammar/norm.lark. A prefix operator has a space before it.
_LEVELS = ["or", "and", " not", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %", " - + ~", "**"]
INFIX = {symbol: level for level, row in enumerate(_LEVELS) if row[0] != " " for symbol in row.split()}
PREFIX = {symbol: level for level, row in enumerate(_LEVELS) if row[0] == " " for symbol in row.split()}
ATOM = len(_LEVELS)


class Printed(NamedTuple):
    """An expression's text, and the precedence of its outermost operator."""

    text: str
    precedence: int = ATOM

    def __str__(self) -> str:
        return self.text

    def binding(self, at_least: int) -> str:
        """In brackets, unless it binds at least so tightly."""
        return self.text if self.precedence >= at_least else f"({self.text})"


def number(value: float) -> Printed:
    return Printed(repr(value), PREFIX["-"] if repr(value).startswith("-") else ATOM)


def prefix(symbol: str, operand: Printed) -> Printed:
    level = PREFIX[symbol]
    return Printed(
        f"not {operand.binding(level)}" if symbol == "not" else symbol + operand.binding(level + 1), level
    )


def infix(first: Printed, *rest: tuple[str, Printed]) -> Printed:
    """Each of `rest` is an operator with its right operand, and all of those operators bind alike."""
    level = INFIX[rest[0][0]]
    leftmost = level + (level in (INFIX["<"], INFIX["**"]))  # these do not associate to the left
    others = (f" {symbol} {operand.binding(level + 1)}" for symbol, operand in rest)
    return Printed(first.binding(leftmost) + "".join(others), level)


def operation(symbol: str, *operands: Printed) -> Printed:
    """Of one operand or two."""
    return prefix(symbol, *operands) if len(operands) == 1 else infix(operands[0], (symbol, operands[1]))


def call(function: object, *arguments: object) -> Printed:
    return Printed(f"{function}({', '.join(map(str, arguments))})")


def subscript(source: Printed, places: Iterable[object]) -> Printed:
    return Printed(f"{source.binding(ATOM)}[{', '.join(map(str, places))}]")
