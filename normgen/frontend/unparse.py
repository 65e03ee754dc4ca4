"""A statement as text that parses to the same formula."""

from normgen.frontend import syntax
from normgen.ir import notation
from normgen.ir.notation import Printed


def statement_text(statement: syntax.Statement) -> str:
    target = Printed(", ".join(name.text for name in statement.targets))
    if statement.places:
        target = notation.subscript(target, map(_printed, statement.places))
    return f"{target} {'<-' if statement.is_update else '='} {_printed(statement.value)}"


def _printed(part: syntax.Expression | syntax.Keyword) -> Printed:
    match part:
        case syntax.Name(text):
            return Printed(text)
        case syntax.Number(value):
            return notation.number(value)
        case syntax.Unary(operator, operand):
            return notation.prefix(operator, _printed(operand))
        case syntax.Chain((first, *others), operators):
            rest = zip((operator.text for operator in operators), map(_printed, others), strict=True)
            return notation.infix(_printed(first), *rest)
        case syntax.Call(function, arguments, keywords):
            return notation.call(function.text, *map(_printed, arguments), *map(_printed, keywords))
        case syntax.Subscript(source, places):
            return notation.subscript(_printed(source), map(_printed, places))
        case syntax.Keyword():
            otherwise = "" if part.otherwise is None else f" else {_printed(part.otherwise)}"
            return Printed(f"{part.name.text} = {_printed(part.value)}{otherwise}")
    raise TypeError(f"cannot write {part!r}")
