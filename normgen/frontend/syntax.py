"""The syntax tree. Its nodes are named tuples, which cost far less to define than dataclasses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from normgen.diagnostics import Span


class Name(NamedTuple):
    """A name, a group of axes (`...`, `*name`), or factors that count as one axis (`(G K)`)."""

    text: str
    span: Span

    @property
    def factors(self) -> tuple[Name, ...]:
        """Just itself, unless it has several."""
        return tuple(Name(text, self.span) for text in self.text.strip("()").split())


class Number(NamedTuple):
    value: int | float
    span: Span


class Unary(NamedTuple):
    operator: str
    operand: Expression
    span: Span


class Chain(NamedTuple):
    """Operators of one precedence, kept flat so that a long sum is not a deep tree."""

    operands: tuple[Expression, ...]
    operators: tuple[Name, ...]
    span: Span


class Keyword(NamedTuple):
    """`name = value else otherwise`: an argument of a function, or a position along an axis."""

    name: Name
    value: Expression
    otherwise: Literal | None


class Call(NamedTuple):
    function: Name
    arguments: tuple[Expression, ...]
    keywords: tuple[Keyword, ...]
    span: Span


class Subscript(NamedTuple):
    source: Expression
    places: tuple[Keyword, ...]
    span: Span


Expression = Name | Number | Unary | Chain | Call | Subscript
Literal = Name | Number


class Statement(NamedTuple):
    targets: tuple[Name, ...]  # several for the values of a function or a `split`
    is_update: bool
    value: Expression
    places: tuple[Keyword, ...] = ()  # of an update
    text: str = ""
    written: Statement | None = None  # the op's own statement, if this one comes from expanding its calls


class Return(NamedTuple):
    values: tuple[Expression, ...]
    span: Span


def parts_of(whole: Statement | Return | Expression) -> Iterator[Expression]:
    """Every expression in it, from left to right."""
    stack = [whole]
    while stack:
        match part := stack.pop():
            case Statement(value=inner, places=places) | Subscript(inner, places):
                stack += reversed([inner, *(place.value for place in places)])
            case Call(_, arguments, keywords):
                stack += reversed([*arguments, *(keyword.value for keyword in keywords)])
            case Return(several) | Chain(several):
                stack += reversed(several)
            case Unary(_, inner):
                stack.append(inner)
        if not isinstance(part, Statement | Return):
            yield part


class Shape(NamedTuple):
    slots: tuple[tuple[Name, ...], ...]
    span: Span


class Type(NamedTuple):
    dtype: Name | None = None
    like: Name | None = None
    shape: Shape | None = None


class Order(NamedTuple):
    """The memory order of an output."""

    word: Name
    slots: tuple[tuple[Name, ...], ...]
    span: Span


class Entry(NamedTuple):
    """An input, a parameter or an output."""

    name: Name
    type: Type
    default: Expression | None
    order: Order | None = None


class Header(NamedTuple):
    name: Name
    entries: tuple[Entry, ...]
    outputs: tuple[Entry, ...]
    text: str = ""


class Option(NamedTuple):
    key: Name
    values: tuple[Literal, ...]


class Example(NamedTuple):
    """An input of a `build` line. A size of None is `?`."""

    name: Name
    dtype: Name | None
    sizes: tuple[int | None, ...] | None
    layout: Name | None
    span: Span


class Setting(NamedTuple):
    """A parameter of a `build` line."""

    name: Name
    value: Literal


class Build(NamedTuple):
    op: Name
    arguments: tuple[Example | Setting, ...]


class Op(NamedTuple):
    header: Header
    statements: tuple[Statement, ...]
    unparsed: frozenset[str]  # the words of statements with a syntax error, which may assign any of them
    span: Span

    @property
    def name(self) -> Name:
        return self.header.name


class Formal(NamedTuple):
    """A parameter of a function."""

    name: Name
    takes_axes: bool
    default: Literal | None


class Function(NamedTuple):
    name: Name
    formals: tuple[Formal, ...]
    span: Span
    body: tuple[Statement | Return, ...] = ()
    is_whole: bool = True  # no line had a syntax error


class Use(NamedTuple):
    target: str
    is_path: bool
    span: Span


class ShortForm(NamedTuple):
    keyword: str
    name: Name
    options: tuple[Option, ...]
    is_whole: bool  # no option had a syntax error
    span: Span


class Unparsed(NamedTuple):
    """A declaration whose first line has a syntax error."""

    keyword: str
    name: Name


Declaration = Op | Function | Use | ShortForm | Build | Unparsed
