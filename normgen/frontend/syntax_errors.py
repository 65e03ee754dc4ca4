"""Words for what the parser rejects. No name of a token or a rule reaches the user."""

import unicodedata
from itertools import pairwise

from lark import Token

from normgen.diagnostics import Code, Mistake, Span
from normgen.frontend.layout import Line, span
from normgen.frontend.limits import MAX_TOKEN_LENGTH

_NO_QUOTES = 'remove the quotes; only a path has them, as in `use "common.norm"`'
_NO_COMMENT = "a comment starts with `#`"
_STRAY_CHARACTERS = (
    ("\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f", "curly quote", _NO_QUOTES),
    ("\"'`\u00ab\u00bb", "quote", _NO_QUOTES),
    ("\u2212", "Unicode minus", "type the ASCII `-`"),
    ("\u2010\u2011\u2012\u2013\u2014", "dash", "type the ASCII `-`"),
    ("\u00d7\u00b7\u2217\u22c5", "multiplication sign", "type the ASCII `*`"),
    ("\u2192", "arrow", "type `->`"),
    ("\u2190", "arrow", "type `<-`"),
    ("\\", "backslash", "remove it: a line continues inside brackets, and before or after an operator"),
    ("!", "character", "write `not`"),
    (".", "character", "call a function as in `mean(x, D)`; a group of axes is `...`"),
    ("@", "character", "multiply and reduce, as in `sum(a * b, D)`"),
)

_PUNCTUATION = {
    "EQUAL": "`=`",
    "UPDATE": "`<-`",
    "COLON": "`:`",
    "COMMA": "`,`",
    "LPAR": "`(`",
    "LSQB": "`[`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "ARROW": "`->`",
    "LBRACE": "`{`",
    "QUESTION": "`?`",
}
_CLOSER = {"(": ")", "[": "]"}

_FORMS = {
    "op": "an op begins like `op scale(x: [..., D], weight: [D], eps = 1e-6) -> y {`",
    "norm": "a norm reads like `norm name { kind: rms }`",
    "gather": "a gather reads like `gather name { dim: 1 }`",
    "build": "a build line reads like `build name(x: bf16[?, 4096], weight: f32)`",
    "fn": "a function begins like `fn rms(v, *A, eps = 1e-6) {`",
    "use": 'write `use std`, or a path as in `use "common.norm"`',
    "statement": "a statement is `name = value` or `input <- value`, as in `y = x[K = i] - mean(x, K)`",
    "option": "an option is `key: value`, one to a line",
}


def check_token(token: Token) -> None:
    if token.type == "STRING":
        raise _stray(token[0], span(token).start)
    if len(token) > MAX_TOKEN_LENGTH:
        message = f"this name or number is over the limit of {MAX_TOKEN_LENGTH} characters"
        raise Mistake(Code.LIMIT, message, span(token), "shorten it")
    if token.type == "STRAY" or not token.isascii():
        offset = next((offset for offset, c in enumerate(token) if not c.isascii()), 0)
        raise _stray(token[offset], span(token).start + offset)


def _stray(character: str, position: int) -> Mistake:
    kind, fix = "character", "remove it: outside comments, a spec is ASCII letters, digits and operators"
    if (plain := unicodedata.normalize("NFKC", character)) != character and plain.isascii():
        fix = "write a power with `**`" if character in "\u00b2\u00b3" else f"type the ASCII `{plain}`"
    elif character.isalpha():
        fix = "spell the name in ASCII letters, digits and `_`"
    kind, fix = next((entry[1:] for entry in _STRAY_CHARACTERS if character in entry[0]), (kind, fix))
    message = f"unexpected {kind}" + (f" `{character}`" if character.isprintable() else "")
    if not (character.isascii() and character.isprintable()):
        message += " (" + f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip() + ")"
    return Mistake(Code.STRAY_CHARACTER, message, Span(position, position + 1), fix)


def unexpected(line: Line, position: int, expected: set[str], form: str) -> Mistake:
    """The parser stopped at `line[position]`, or at the end of the line."""
    opened = _open_bracket(line[:position])
    if position == len(line):
        if opened is not None:
            fix = f"add the missing `{_CLOSER[opened]}`"
            return Mistake(Code.SYNTAX, f"this `{opened}` is never closed", span(opened), fix)
        end = span(line[-1]).end
        found, place = "the end of the line", Span(end, end)
    else:
        found, place = f"`{line[position]}`", span(line[position])
    message = f"expected {_describe(expected, opened, form)}, found {found}"
    return Mistake(Code.SYNTAX, message, place, _fix(line, position, opened, form))


def _open_bracket(tokens: Line) -> Token | None:
    opened = []
    for token in tokens:
        if token in _CLOSER:
            opened.append(token)
        elif token in _CLOSER.values():
            opened.pop()
    return opened[-1] if opened else None


def _has_words_after_slashes(tokens: Line) -> bool:
    return any(
        token == "//" and after.type == "NAME" and _open_bracket(tokens[:place]) is None
        for place, (token, after) in enumerate(pairwise(tokens))
    )


def _describe(expected: set[str], opened: Token | None, form: str) -> str:
    closer = f"`{_CLOSER[opened]}`" if opened else "the end of the line"
    if {"NUMBER", "MINUS"} <= expected:
        return "a value" if "LPAR" in expected or form == "option" else "a number"
    if form == "statement" and not expected & {"EQUAL", "NAME"}:
        return f"an operator or {closer}"
    if form == "option" and "COMMA" in expected:
        return f"`,` or {closer}"
    if "ELLIPSIS" in expected:
        return "an axis"
    # The tables merge the contexts of a rule, so they offer closers that do not fit this one.
    unfit = {"RPAR", "RSQB"} - {"RPAR" if opened == "(" else "RSQB"} if opened else {"RPAR", "RSQB"}
    unfit |= {"LBRACE"} if opened else set()
    words = [word for name, word in (("NAME", "a name"), ("NUMBER", "a number")) if name in expected]
    words += [word for name, word in _PUNCTUATION.items() if name in expected - unfit]
    if len(words) < 2:
        return words[0] if words else closer
    return f"{', '.join(words[:-1])} or {words[-1]}"


def _fix(line: Line, position: int, opened: Token | None, form: str) -> str:
    found = line[position] if position < len(line) else ""
    before = line[position - 1] if position else ""
    after = line[position + 1] if position + 1 < len(line) else ""
    if (found == "/" and after == "*") or found == "//":
        return _NO_COMMENT
    if form == "statement" and _has_words_after_slashes(line[:position]):
        return f"`//` divides integers; {_NO_COMMENT}"
    if found == before and found in ("&", "|"):
        return f"write `{'and' if found == '&' else 'or'}`"
    if found in ("and", "or", "not", "else") and (form != "statement" or after == "="):
        return f"`{found}` is a keyword; choose another name"
    if form == "statement" and line[0] == "return" and line[0].type == "NAME":
        return "an op has no `return`; assign the outputs that its signature names"
    if line[0].type == "RETURN" and found == ",":
        return "list the values with no brackets, as in `return a, b`"
    if form == "statement" and found == "if":
        return "choose between values with `where(condition, a, b)`"
    if form == "statement" and found == "=" and opened == "(":
        return "a comparison is `==`"
    if form == "statement" and position == 1 and after == "=":
        return "each value is assigned once; give the new one its own name"
    if opened is not None and found in (")", "]", "->", "{") and found != _CLOSER[opened]:
        return f"close the `{opened}` on line {opened.line} with `{_CLOSER[opened]}` first"
    return _FORMS[form]
