"""A statement as text that parses to the same formula."""

from normgen.frontend import syntax

# The loosest first. A unary operator is spelt with a space before it.
_LEVELS = ["or", "and", " not", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %", " -", "**"]
_BINARY = {operator: level for level, row in enumerate(_LEVELS) if row[0] != " " for operator in row.split()}
_NOT, _SIGN, _ATOM = _LEVELS.index(" not"), _LEVELS.index(" -"), len(_LEVELS)


def statement_text(statement: syntax.Statement) -> str:
    places = f"[{_listed(statement.places)}]" if statement.places else ""
    target = ", ".join(name.text for name in statement.targets)
    return f"{target}{places} {'<-' if statement.is_update else '='} {_text(statement.value)}"


def _listed(parts: tuple[syntax.Expression | syntax.Keyword, ...]) -> str:
    return ", ".join(_keyword(part) if isinstance(part, syntax.Keyword) else _text(part) for part in parts)


def _keyword(keyword: syntax.Keyword) -> str:
    otherwise = "" if keyword.otherwise is None else f" else {_text(keyword.otherwise)}"
    return f"{keyword.name.text} = {_text(keyword.value)}{otherwise}"


def _text(expression: syntax.Expression, at_least: int = 0) -> str:
    """In brackets, unless it binds at least so tightly."""
    text, level = _with_level(expression)
    return text if level >= at_least else f"({text})"


def _with_level(expression: syntax.Expression) -> tuple[str, int]:
    match expression:
        case syntax.Name(text):
            return text, _ATOM
        case syntax.Number(value):
            return repr(value), _SIGN if repr(value).startswith("-") else _ATOM
        case syntax.Unary("not", operand):
            return f"not {_text(operand, _NOT)}", _NOT
        case syntax.Unary(operator, operand):
            return f"{operator}{_text(operand, _SIGN + 1)}", _SIGN
        case syntax.Chain((first, *others), operators):
            level = _BINARY[operators[0].text]
            leftmost = level + (level in (_BINARY["<"], _BINARY["**"]))
            rest = (f" {o.text} {_text(each, level + 1)}" for o, each in zip(operators, others, strict=True))
            return _text(first, leftmost) + "".join(rest), level
        case syntax.Call(function, arguments, keywords):
            return f"{function.text}({_listed(arguments + keywords)})", _ATOM
        case syntax.Pick(source, places):
            return f"{_text(source, _ATOM)}[{_listed(places)}]", _ATOM
    raise TypeError(f"cannot write {expression!r}")
