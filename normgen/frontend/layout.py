"""Cuts the tokens into declarations, and those into lines that are parsed one by one.

What runs for every token compares its `value`, since comparing a `Token` itself is several times as slow.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise

from lark import Token

from normgen.diagnostics import Code, Mistake, Span
from normgen.frontend.limits import MAX_TOKENS

KEYWORDS = ("op", "norm", "gather", "build", "fn", "use")
# These are plain names to the lexer, and begin a declaration only where no name could stand.
_SOFT = {"fn": "_FN", "use": "USE"}
# Tokens that only this module reads; no rule of the grammar has them.
LAYOUT_TOKENS = ("RBRACE", "SEMICOLON", "STRAY")

_OPERATORS = {"PLUS", "MINUS", "STAR", "SLASH", "POWER", "COMPARE", "AND", "OR", "NOT"}
_OPERATORS |= {"DIVIDE", "SHIFT", "BAR", "CARET", "AMPERSAND", "TILDE"}
_JOINS_BOTH_LINES = _OPERATORS | {"EQUAL", "UPDATE", "ARROW", "COLON", "COMMA"}
_DEPTH_CHANGE = {"LPAR": 1, "LSQB": 1, "RPAR": -1, "RSQB": -1}

Line = list[Token]


@dataclass
class Block:
    """The lines of one declaration, or of stray text that begins with no keyword."""

    head: Line = field(default_factory=list)
    body: list[Line] = field(default_factory=list)
    closing_brace: Token | None = None


def span(token: Token) -> Span:
    assert token.start_pos is not None
    return Span(token.start_pos, token.start_pos + len(token))


def one_line(line: Line) -> str:
    """The text of some tokens, with no comment or line break."""
    pieces = [line[0].value]
    for before, token in pairwise(line):
        at_bracket = before.line != token.line and (before in ("(", "[") or token in (")", "]"))
        if before.end_pos != token.start_pos and not at_bracket:
            pieces.append(" ")
        pieces.append(token.value)
    return "".join(pieces)


def blocks(tokens: Iterable[Token]) -> Iterator[Block]:
    """Raises a mistake at a declaration that is too large, and reads no further."""
    return map(_block, _declarations(tokens))


def _declarations(tokens: Iterable[Token]) -> Iterator[list[Token]]:
    current: list[Token] = []
    before, depth = None, 0
    for token, after in pairwise(chain(tokens, [None])):
        assert token is not None
        if token.value in KEYWORDS:
            leads = before is None or before.line != token.line or before in (";", "}")
            named = after is not None and (after.type == "NAME" or after in KEYWORDS)
            if token in _SOFT:
                is_path = after is not None and after.type == "STRING"
                named = (named or is_path) and depth <= 0 and after is not None and after.line == token.line
            if current and not (leads and named):
                token.type = "NAME"
            elif current:
                yield current
                current = []
            if not current:
                token.type, depth = _SOFT.get(token, token.type), 0
        depth += _DEPTH_CHANGE.get(token.type, 0)
        if current or token.value != ";":
            current.append(token)
        if len(current) > MAX_TOKENS:
            message = f"this declaration is over the limit of {MAX_TOKENS:,} tokens"
            raise Mistake(Code.LIMIT, message, span(current[0]), "split it into smaller ops")
        if token.value == "}" and current[0] in KEYWORDS:
            yield current
            current = []
        before = token
    if current:
        yield current


def _block(tokens: list[Token]) -> Block:
    block = Block(closing_brace=tokens.pop() if len(tokens) > 1 and tokens[-1] == "}" else None)
    line, depth = block.head, 0
    for position, token in enumerate(tokens):
        in_body = line is not block.head
        after = tokens[position + 1].value if position + 1 < len(tokens) else ""
        if line and (token.value == ";" or _begins_line(line[-1], token, after, depth, in_body)):
            line, depth = [], 0
            block.body.append(line)
        if token.value == "return" and not line and tokens[0] == "fn" and after not in ("=", "<-", ","):
            token.type = "RETURN"
        if token.type == "UPDATE" and not (depth == 0 and _is_target(line)):
            line += _less_than_minus(token)
        elif token.value != ";":
            line.append(token)
        depth += _DEPTH_CHANGE.get(token.type, 0)
    block.body = [line for line in block.body if line]
    return block


def _is_target(line: Line) -> bool:
    """Whether it is a name, perhaps with positions."""
    return bool(line) and line[0].type != "RETURN" and (len(line) == 1 or (line[1], line[-1]) == ("[", "]"))


def _begins_line(before: Token, token: Token, after: str, depth: int, in_body: bool) -> bool:
    if before.value == "{" and not in_body:
        return True
    if in_body and token.type == "NAME" and before.value == "," and after == ":" and depth == 0:
        return True
    if before.line == token.line or token == "{":
        return False
    # Only a list continues with `name =`, so an open bracket above mostly spoils only its own statement.
    continues = before in ("[", "(", ",") if after == "=" else before == "["
    if in_body and token.type == "NAME" and after in ("=", ":") and not continues:
        return True
    return depth <= 0 and before.type not in _JOINS_BOTH_LINES and token.type not in _JOINS_BOTH_LINES


def _less_than_minus(arrow: Token) -> Line:
    start = span(arrow).start
    less = Token("COMPARE", "<", start, arrow.line, end_pos=start + 1)
    return [less, Token("MINUS", "-", start + 1, arrow.line, end_pos=start + 2)]
