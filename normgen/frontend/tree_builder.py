"""Builds the syntax tree as the parser reduces: one method for each rule of the grammar."""

import math
from typing import Any

from lark import Token, Transformer, v_args

from normgen.diagnostics import Code, Mistake, Span
from normgen.frontend import syntax
from normgen.frontend.layout import span
from normgen.frontend.syntax import Expression, Literal, Name, Number

_LARGEST_INTEGER = 2**63 - 1


def _name(token: Token) -> Name:
    return Name(token.value, span(token))


def _optional_name(token: Token | None) -> Name | None:
    return None if token is None else _name(token)


def _number(token: Token) -> Number:
    value = int(token) if token.replace("_", "").isdigit() else float(token)
    if isinstance(value, int) and value > _LARGEST_INTEGER:
        raise Mistake(Code.BAD_NUMBER, "this integer does not fit i64", span(token), "add `.0` for a real")
    if math.isinf(value):
        raise Mistake(Code.BAD_NUMBER, "this number does not fit f64", span(token), "write `inf`")
    return Number(value, span(token))


def _as_literal(default: Expression) -> Expression:
    """Where only a number can stand, it may have a plus sign, and `inf` any letter case."""
    match default:
        case Name(text, whole) if text.lower() == "inf":
            return Number(math.inf, whole)
        case syntax.Unary("+" | "-" as sign, Name() | Number() as operand, whole):
            if isinstance(number := _as_literal(operand), Number):
                return Number(-number.value if sign == "-" else number.value, whole)
    return default


def _slot(slot: Token | Name | list[Name]) -> tuple[Name, ...]:
    if isinstance(slot, list):
        return tuple(slot)
    if isinstance(slot, Name):
        return (slot,)
    if slot.type == "NAME":
        return (_name(slot),)
    if slot == "1":
        return ()
    fix = f"name the axis, as in `[..., D]`; a parameter `D = {slot}` then fixes its size"
    raise Mistake(Code.BAD_SHAPE, "the only number that a shape may hold is `1`", span(slot), fix)


def _size(token: Token) -> int | None:
    if token == "?":
        return None
    value = _number(token).value
    if not isinstance(value, int):
        raise Mistake(Code.BAD_NUMBER, f"`{token}` is not a size", span(token), "write an integer, or `?`")
    return value


@v_args(inline=True)
class TreeBuilder(Transformer):
    def op_header(
        self, name: Token, entries: tuple[syntax.Entry, ...], outputs: tuple[syntax.Entry, ...] | None
    ) -> syntax.Header:
        return syntax.Header(_name(name), entries, outputs or ())

    def fn_header(self, name: Token, *formals: syntax.Formal) -> syntax.Function:
        return syntax.Function(_name(name), formals, span(name))

    def formal(self, star: Token | None, name: Token, default: Literal | None) -> syntax.Formal:
        return syntax.Formal(_name(name), star is not None, default)

    def use(self, keyword: Token, target: Token) -> syntax.Use:
        is_path = target.type == "STRING"
        return syntax.Use(target[1:-1] if is_path else str(target), is_path, span(keyword).to(span(target)))

    def entries(self, *entries: syntax.Entry) -> tuple[syntax.Entry, ...]:
        return entries

    outputs = entries

    def entry(self, name: Token, declared: syntax.Type | None, default: Expression | None) -> syntax.Entry:
        return syntax.Entry(_name(name), declared or syntax.Type(), default and _as_literal(default))

    def output(
        self, name: Token, declared: syntax.Type | None, order: syntax.Order | None, default: Literal | None
    ) -> syntax.Entry:
        return syntax.Entry(_name(name), declared or syntax.Type(), default, order)

    def order(self, word: Token, *parts: Any) -> syntax.Order:
        slots = () if parts[0] is None else tuple(map(_slot, parts[1:-1]))
        return syntax.Order(_name(word), slots, span(word).to(span(parts[-1] or word)))

    def type(self, dtype: Token | Name, shape: syntax.Shape | None) -> syntax.Type:
        if isinstance(dtype, Name):
            return syntax.Type(like=dtype, shape=shape)
        return syntax.Type(dtype=_name(dtype), shape=shape)

    def shape_type(self, shape: syntax.Shape) -> syntax.Type:
        return syntax.Type(shape=shape)

    def like(self, word: Token, tensor: Token) -> Name:
        if word != "like":
            fix = f"write `like({tensor})`, or a shape in square brackets"
            fix = "a memory order comes after the shape" if word.endswith("order") else fix
            raise Mistake(Code.SYNTAX, f"expected `like`, found `{word}`", span(word), fix)
        return _name(tensor)

    def shape(self, *parts: Any) -> syntax.Shape:
        opening, *slots, closing = parts
        return syntax.Shape(tuple(map(_slot, slots)), span(opening).to(span(closing)))

    def split(self, *factors: Token) -> list[Name]:
        return [_name(factor) for factor in factors]

    def group(self, *tokens: Token) -> Name:
        return Name("".join(tokens), span(tokens[0]).to(span(tokens[-1])))

    def literal(self, sign: Token | None, token: Token) -> Literal:
        whole = span(sign or token).to(span(token))
        if token.type == "NAME" and token.lower() != "inf":
            return Name((sign or "") + token, whole)
        value = math.inf if token.type == "NAME" else _number(token).value
        return Number(-value if sign == "-" else value, whole)

    def short_header(self, keyword: Token, name: Token) -> Name:
        return _name(name)

    def option(self, key: Token, *values: Literal) -> syntax.Option:
        return syntax.Option(_name(key), values)

    def build(self, op: Token, *arguments: syntax.Example | syntax.Setting) -> syntax.Build:
        return syntax.Build(_name(op), arguments)

    def example(
        self,
        name: Token,
        dtype: Token | None,
        sizes: tuple[tuple[int | None, ...], Span],
        layout: Token | None,
    ) -> syntax.Example:
        return syntax.Example(_name(name), _optional_name(dtype), sizes[0], _optional_name(layout), sizes[1])

    def dtype_example(self, name: Token, dtype: Token) -> syntax.Example:
        return syntax.Example(_name(name), _name(dtype), None, None, span(dtype))

    def setting(self, name: Token, value: Literal) -> syntax.Setting:
        return syntax.Setting(_name(name), value)

    def sizes(self, *tokens: Token) -> tuple[tuple[int | None, ...], Span]:
        return tuple(map(_size, tokens[1:-1])), span(tokens[0]).to(span(tokens[-1]))

    def assignment(self, *parts: Any) -> syntax.Statement:
        return syntax.Statement(tuple(map(_name, parts[:-1])), False, parts[-1])

    def update(self, target: Token, *parts: Any) -> syntax.Statement:
        return syntax.Statement((_name(target),), True, parts[-1], parts[:-1])

    def returning(self, keyword: Token, *values: Expression) -> syntax.Return:
        return syntax.Return(values, span(keyword))

    def chain(self, *parts: Any) -> Expression:
        return syntax.Chain(parts[::2], tuple(map(_name, parts[1::2])), parts[0].span.to(parts[-1].span))

    def unary(self, operator: Token, operand: Expression) -> Expression:
        whole = span(operator).to(operand.span)
        if operator == "-" and isinstance(operand, Number):
            return Number(-operand.value, whole)
        return syntax.Unary(str(operator), operand, whole)

    def name(self, token: Token) -> Expression:
        return Number(math.inf, span(token)) if token.value == "inf" else _name(token)

    def number(self, token: Token) -> Number:
        return _number(token)

    def parenthesized(self, opening: Token, inner: Expression, closing: Token) -> Expression:
        return inner._replace(span=span(opening).to(span(closing)))

    def call(self, function: Token, *parts: Any) -> syntax.Call:
        count = sum(not isinstance(part, syntax.Keyword) for part in parts[:-1])
        if late := [part for part in parts[count:-1] if not isinstance(part, syntax.Keyword)]:
            raise Mistake(Code.SYNTAX, "this argument follows a keyword", late[0].span, "put keywords last")
        return syntax.Call(
            _name(function), parts[:count], parts[count:-1], span(function).to(span(parts[-1]))
        )

    def factors(self, *tokens: Token) -> Name:
        return Name(f"({' '.join(tokens[1:-1])})", span(tokens[0]).to(span(tokens[-1])))

    def keyword(self, name: Token | Name, value: Expression, otherwise: Literal | None) -> syntax.Keyword:
        return syntax.Keyword(name if isinstance(name, Name) else _name(name), value, otherwise)

    def subscript(self, source: Expression, *parts: Any) -> syntax.Subscript:
        return syntax.Subscript(source, parts[:-1], source.span.to(span(parts[-1])))
