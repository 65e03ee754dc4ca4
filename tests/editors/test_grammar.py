"""The TextMate grammar knows the words of the language, and no others."""

import json
import re
from pathlib import Path

import pytest

import normgen
from normgen.frontend import spellings
from normgen.frontend.calls import BUILT_INS
from normgen.frontend.layout import KEYWORDS
from normgen.frontend.orders import ORDERS
from normgen.frontend.parse import _parser
from normgen.ir.notation import INFIX

FOLDER = Path(__file__).parents[2] / "editors" / "vscode"
PACKAGE = json.loads((FOLDER / "package.json").read_text())
(ENTRY,) = PACKAGE["contributes"]["grammars"]
GRAMMAR = json.loads((FOLDER / ENTRY["path"]).read_text())


def words_of(scope):
    """The first list of words in the rule that gives the scope."""
    (rule,) = (rule for rule in GRAMMAR["patterns"] if f'"{scope}.norm"' in json.dumps(rule))
    return set(re.search(r"\(([\w|]+)\)", rule["match"])[1].split("|"))


def scopes(line):
    """As TextMate reads a line: at each place the earliest match wins, and of those the first rule."""
    found, position = [], 0
    rules = [(re.compile(rule["match"]), rule) for rule in GRAMMAR["patterns"]]
    while matches := [(match, rule) for pattern, rule in rules if (match := pattern.search(line, position))]:
        match, rule = min(matches, key=lambda each: each[0].start())
        named = rule.get("captures") or {"0": rule}
        found += [(match[int(group)], of["name"].removesuffix(".norm")) for group, of in named.items()]
        position = match.end()
    return {text: scope for text, scope in found if text}


def test_its_words_are_the_language_s():
    assert words_of("support.function.builtin") == set(BUILT_INS)
    assert words_of("storage.type.declaration") | words_of("keyword.control.import") == set(KEYWORDS)
    assert words_of("support.type.dtype") == {*spellings._NAMES, *spellings._ALIASES, "int", "axis"}
    assert words_of("storage.modifier.order") == set(ORDERS)
    assert words_of("constant.language.number") == {"inf", *spellings.CONSTANTS}
    literal = {terminal.pattern.value for terminal in _parser().terminals if terminal.pattern.value.isalpha()}
    assert literal - set(KEYWORDS) == words_of("keyword.operator.word") | words_of("keyword.control")


@pytest.mark.parametrize("operator", [*INFIX, "~", "not", "<-", "->"])
def test_each_operator_is_one_token(operator):
    assert scopes(f"a {operator} b")[operator].startswith("keyword.operator")


@pytest.mark.parametrize(
    "line, wanted",
    [
        (
            "op f(x: BF16[...]) {",
            {
                "op": "storage.type.declaration",
                "f": "entity.name.function",
                "BF16": "support.type.dtype",
                "...": "variable.language.axes",
            },
        ),
        (
            "mean2 = mean(x, D)  # sum(x)",
            {
                "=": "keyword.operator",
                "mean": "support.function.builtin",
                "# sum(x)": "comment.line.number-sign",
            },
        ),
        ("norm = sum + 1e-6", {"=": "keyword.operator", "+": "keyword.operator", "1e-6": "constant.numeric"}),
        ('use "a#b.norm"', {"use": "keyword.control.import", '"a#b.norm"': "string.quoted"}),
    ],
)
def test_a_line_is_coloured(line, wanted):
    assert scopes(line) == wanted


def test_the_package_names_files_that_exist():
    (language,) = PACKAGE["contributes"]["languages"]
    assert (ENTRY["language"], ENTRY["scopeName"]) == (language["id"], GRAMMAR["scopeName"])
    assert json.loads((FOLDER / language["configuration"]).read_text())["comments"]["lineComment"] == "#"
    assert (FOLDER / PACKAGE["main"]).is_file()
    assert PACKAGE["version"] == normgen.__version__
