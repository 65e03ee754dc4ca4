"""`build` lines, in a file and on their own."""

import pytest

from normgen import frontend
from normgen.errors import SpecError
from normgen.ir.dtypes import DType
from normgen.ir.op import Example
from tests.frontend.support import marked

OP = """op f(x: [N, (G K), ...], r: [N, (G K), ...], w: [K] = 1, i: int[N, 1], m: bool[],
             G = 4, eps = 1e-5) -> y {
    y = x
}
"""


def test_a_line_is_an_example_call():
    arguments = "x: bf16[?, 8, 3] channels_last, r: [2, ?, ?], w: none, i: int, m: bool[], G = 2, eps = 1"
    op = frontend.check(f"build f({arguments})\n{OP}build f()")["f"]
    assert op.builds[0].inputs == {
        "x": Example(DType.BF16, (None, 8, 3), channels_last=True),
        "r": Example(None, (2, None, None)),
        "w": Example(absent=True),
        "i": Example(DType.I64),
        "m": Example(DType.BOOL, ()),
    }
    assert op.builds[0].parameters == {"G": 2, "eps": 1.0}
    assert vars(op.builds[1]) == {"inputs": {}, "parameters": {}}
    assert vars(frontend.parse_build(op, arguments)) == vars(op.builds[0])


@pytest.mark.parametrize(
    ("arguments", "code", "place"),
    [
        ("x: f32[-1, 4]", "E002", "-"),
        ("x: f32[2.5, 4]", "E004", "2.5"),
        ("G = 0.5", "E004", "0.5"),
        ("x: f32, x: f16", "E005", "x"),
        ("x: f17", "E007", "f17"),
        ("z: f32", "E025", "z"),
        ("eps: f32", "E025", "eps"),
        ("x = 1", "E025", "x"),
        ("x: none", "E025", "none"),
        ("x: i32", "E025", "i32"),
        ("i: f32", "E025", "f32"),
        ("m: u8", "E025", "u8"),
        ("x: [8]", "E025", "[8]"),
        ("w: [2, 2]", "E025", "[2, 2]"),
        ("i: [2, 2]", "E025", "[2, 2]"),
        ("x: [2, 8], r: [3, 8]", "E025", "[3, 8]"),
        ("x: [2, 8, 5], r: [2, 8]", "E025", "[2, 8]"),
        ("x: [2, 8], w: [3]", "E025", "[2, 8]"),
        ("x: [2, 8], G = 3", "E025", "[2, 8]"),
        ("x: [2, 8] channels_last", "E025", "channels_last"),
        ("x: [2, 8, 3] nhwc", "E025", "nhwc"),
    ],
)
def test_a_call_that_could_not_happen_is_refused(arguments, code, place):
    assert marked(f"{OP}build f({arguments})") == [(code, place)]


@pytest.mark.parametrize("arguments", ["x: f32[2, 8", "x: f32) build f(", "x: f32)\nbuild f(", ") }", "x # "])
def test_loose_arguments_must_be_one_call(arguments):
    with pytest.raises(SpecError, match="E002"):
        frontend.parse_build(frontend.check(OP)["f"], arguments)
