"""The syntax tree. Its nodes are named tuples, which cost far less to define than dataclasses."""

from __future__ import annotations

from typing import NamedTuple

from normgen.diagnostics import Span


class Name(NamedTuple):
    """A name, or a group of axes (`...`, `*name`)."""

    text: str
    span: Span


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


class Call(NamedTuple):
    function: Name
    arguments: tuple[Expression, ...]
    span: Span


class Pick(NamedTuple):
    """`source[axis = position else fill]`."""

    source: Expression
    axis: Name
    position: Expression
    fill: Literal | None
    span: Span


Expression = Name | Number | Unary | Chain | Call | Pick
Literal = Name | Number


class Statement(NamedTuple):
    target: Name
    is_update: bool
    value: Expression
    text: str = ""


class Shape(NamedTuple):
    slots: tuple[tuple[Name, ...], ...]
    span: Span


class Type(NamedTuple):
    dtype: Name | None = None
    like: Name | None = None
    shape: Shape | None = None


class Entry(NamedTuple):
    """An input, a parameter or an output."""

    name: Name
    type: Type
    default: Literal | None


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

    @property
    def name(self) -> Name:
        return self.header.name


class ShortForm(NamedTuple):
    keyword: str
    name: Name
    options: tuple[Option, ...]
    is_whole: bool  # no option had a syntax error
    span: Span


class Unparsed(NamedTuple):
    """A declaration whose first line has a syntax error."""

    name: Name


Declaration = Op | ShortForm | Build | Unparsed
