"""Text to syntax tree. Each line is parsed alone, so every syntax error of a file is found at once."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from lark import Lark, Token, UnexpectedToken
from lark.lark import PostLex

from normgen.diagnostics import Code, Diagnostics, Mistake, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.layout import KEYWORDS, LAYOUT_TOKENS, Block, Line, blocks, one_line, span
from normgen.frontend.syntax_errors import check_token, unexpected
from normgen.frontend.tree_builder import TreeBuilder
from normgen.resources import GRAMMAR


class _KeepLayoutTokens(PostLex):
    always_accept = LAYOUT_TOKENS

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def _parser() -> Lark:
    grammar = (GRAMMAR / "norm.lark").read_text(encoding="utf-8")
    return Lark(
        grammar,
        parser="lalr",
        lexer="basic",
        start=["declaration", "statement", "option"],
        postlex=_KeepLayoutTokens(),
        transformer=TreeBuilder(),
    )


def count_tokens(text: str) -> int:
    return sum(1 for _ in _parser().lex(text))


def _tokens(text: str, start: int) -> Iterator[Token]:
    for token in _parser().lex(text):
        if start:
            place = span(token)
            token.start_pos, token.end_pos = start + place.start, start + place.end
        yield token


def parse(text: str, diagnostics: Diagnostics, start: int = 0) -> list[syntax.Declaration]:
    """The spans of the text begin at `start`."""
    declarations = []
    try:
        for block in blocks(_tokens(text, start)):
            if (declaration := _declaration(block, diagnostics)) is not None:
                declarations.append(declaration)
    except Mistake as too_large:
        diagnostics.add(too_large)
        diagnostics.raise_if_any()
    return declarations


def _declaration(block: Block, diagnostics: Diagnostics) -> syntax.Declaration | None:
    keyword = block.head[0]
    if keyword not in KEYWORDS:
        _report_stray_text(keyword, diagnostics)
        return _unparsed(block.head)
    head = _line(block.head, str(keyword), diagnostics)
    if keyword in ("build", "use"):
        if head is not None and (block.body or block.closing_brace):
            _report_stray_text(block.body[0][0] if block.body else block.closing_brace, diagnostics)
        return head

    form = "statement" if keyword in ("op", "fn") else "option"
    lines = [(line, _line(line, form, diagnostics)) for line in block.body] if block.head[-1] == "{" else []
    if head is None:
        return _unparsed(block.head)
    if block.closing_brace is None:
        brace = span(block.head[-1])
        diagnostics.add(
            Mistake(Code.SYNTAX, "this `{` is never closed", brace, f"end the {keyword} with `}}`")
        )
    whole = span(keyword).to(span(block.closing_brace or keyword))
    if keyword == "op":
        statements = tuple(tree._replace(text=one_line(line)) for line, tree in lines if tree is not None)
        unparsed = frozenset(str(token) for line, tree in lines if tree is None for token in line)
        return syntax.Op(head._replace(text=one_line(block.head[:-1])), statements, unparsed, whole)
    body = tuple(tree for _, tree in lines if tree is not None)
    if keyword == "fn":
        return head._replace(span=whole, body=body, is_whole=len(body) == len(lines))
    return syntax.ShortForm(str(keyword), head, body, len(body) == len(lines), whole)


def _unparsed(head: Line) -> syntax.Unparsed | None:
    named = len(head) > 1 and head[1].type == "NAME"
    return syntax.Unparsed(str(head[0]), syntax.Name(str(head[1]), span(head[1]))) if named else None


def _report_stray_text(token: Token | None, diagnostics: Diagnostics) -> None:
    assert token is not None
    with diagnostics.collecting():
        check_token(token)
        fix = f"a declaration begins with {listing(KEYWORDS, 'or')}, and a comment with `#`"
        message = f"expected a declaration, found `{token}`"
        raise Mistake(Code.SYNTAX, message, span(token), suggestion(token, KEYWORDS, fix))


def _line(line: Line, form: str, diagnostics: Diagnostics) -> Any:
    """The tree of a line of the given form, or None once its mistake is reported."""
    with diagnostics.collecting():
        return _parse_line(line, form)
    return None


def _parse_line(line: Line, form: str) -> Any:
    for token in line:  # first, because a stray character explains the syntax errors around it
        if not (form == "use" and token.type == "STRING"):
            check_token(token)
    parser = _parser().parse_interactive("", start=form if form in ("statement", "option") else "declaration")
    position = 0
    try:
        for token in line:
            parser.feed_token(token)
            position += 1
        return parser.feed_eof(line[-1])
    except UnexpectedToken as error:
        raise unexpected(line, position, set(error.expected), form) from None
