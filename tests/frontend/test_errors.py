"""Each mistake gets one report, with its code, its smallest span and a fix."""

from pathlib import Path

import pytest

from normgen import frontend
from normgen.diagnostics import Code
from normgen.errors import SpecError
from tests.frontend.support import marked, op_text, refusal

FIXTURES = Path(__file__).parent / "errors"


@pytest.mark.parametrize("code", Code)
def test_each_code_reads_as_its_fixture(code):
    spec = FIXTURES / f"{code.name.lower()}.norm"
    with pytest.raises(SpecError) as caught:
        frontend.check(frontend.read_spec(spec), spec.name)
    assert f"{caught.value}\n" == spec.with_suffix(".txt").read_text(encoding="utf-8")
    assert str(caught.value).startswith(f"error[{code}]")
    assert str(caught.value).count("error[") == 1


@pytest.mark.parametrize(
    ("body", "code", "place", "advice"),
    [
        ("y = x.mean(D)", "E001", ".", "mean(x, D)"),
        ("y = x * \u03b3", "E001", "\u03b3", "ASCII"),
        ("y = x \\\n + w", "E001", "\\", "a line continues"),
        ("y = x w", "E002", "w", "expected an operator or the end of the line"),
        ("y = x * / w", "E002", "/", "expected a value"),
        ("y = (x]", "E002", "]", "close the `(`"),
        ("y = x)", "E002", ")", "found `)`"),
        ("y = x if eps else w", "E002", "if", "where("),
        ("y = x // the result", "E002", "result", "`#`"),
        ("y = x\n// the result", "E002", "result", "`#`"),
        ("y = x * (index(D) // size(D) if w else 1)", "E002", "if", "where("),
        ("h = x\nreturn h", "E002", "h", "no `return`"),
        ("y = x\ny += 1", "E002", "+", "assigned once"),
        ("y = x[0]", "E002", "0", "x[K = i]"),
        ("y = x * 1e999", "E004", "1e999", "`inf`"),
        ("y = x * 9223372036854775808", "E004", "9223372036854775808", "i64"),
        ("y = x[D = 0 else w]", "E004", "w", "constant"),
        ("x = 1\ny = x", "E005", "x", "x <- value"),
        ("eps = 1\ny = x", "E005", "eps", "already has a value"),
        ("y = x - mean(x, D, D)", "E005", "D", "twice"),
        ("inf = 1\ny = x", "E006", "inf", "constant"),
        ("y = h\nh = x", "E011", "h", "before it is assigned"),
        ("y = x / D", "E011", "D", "size(D)"),
        ("y = x[K = 0]", "E012", "K", "`...` and `D`"),
        ("y = x - mean(x, *rest)", "E012", "*rest", "unknown axis"),
        ("y = sum(x, D, G = 0)", "E012", "G", "`G: axis`"),
        ("y = rms(x, D)", "E013", "rms", "`use std`"),
        ("y = pow(x, 2)", "E013", "pow", "**"),
        ("y = log10(x)", "E013", "log10", "write `log(v) / log(10)`"),
        ("y = median(x, D)", "E013", "median", "there is no built-in `median`"),
        ("y = erfcx(x)", "E013", "erfcx", "there is no built-in `erfcx`"),
        ("y = selu(x)", "E013", "selu", "there is no built-in `selu`"),
        ("y = maen(x, D)", "E013", "maen", "did you mean `mean`?"),
        ("y = x * index(eps)", "E014", "eps", "`eps: axis`"),
        ("y = x / size(eps)", "E014", "eps", "`eps: axis`"),
        ("y = x[eps = 0]", "E012", "eps", "`eps: axis`"),
        ("y = add(x, w)", "E013", "add", "unknown function"),
        ("y = x - mean(x)", "E014", "mean(x)", "mean(v, D)"),
        ("y = x - mean(x, -1)", "E014", "-1", "name the axes"),
        ("y = mean(x, dim=D)", "E014", "dim", "mean(v, D)"),
        ("y = softmax(x, axis=-1)", "E014", "axis", "softmax(v, D)"),
        ("y = x - mean(x, D, keepdim=True)", "E014", "keepdim", "broadcast"),
        ("y = x / var(x, D, unbiased=1)", "E014", "unbiased", "size(D) - 1"),
        ("y = clamp(x, min=0)", "E014", "min", "no keywords"),
        ("y = x * cumsum(x, ...)", "E014", "...", "one axis"),
        ("y = x * argtop(x, D, D)", "E014", "D", "K: axis"),
        ("y = clamp(x, 0)", "E014", "clamp(x, 0)", "3 arguments, not 2"),
        ("y = cast(x, bf16)", "E014", "bf16", "bf16(v)"),
        ("y = cast(x, eps)", "E014", "eps", "not an input"),
        ("y = x * index(...)", "E014", "...", "one axis"),
        ("y = x * mean(w, D)[D = 0]", "E015", "D", "no axes"),
        ("y = x[D = index(D) / 2]", "E017", "index(D) / 2", "i64("),
        ("y = x\nw <- x", "E020", "w", "reduce over the axis `...`"),
        ("y = x\nw <- w\nw <- 0", "E021", "w", "twice"),
        ("y = x\nw[D = 0] <- 1\nw[D = 1] <- 2", "E021", "w", "twice"),
        ("y = x\nw[D = 0 else 0] <- 1", "E017", "0", "`else skip`"),
        ("y = x\nw[D = 0] <- x", "E020", "w", "positions that vary"),
        ("y = x ^ 2", "E028", "^", "`**`"),
        ("y = x // w", "E028", "//", "`#`"),
        ("y = x * ~(x > 0)", "E028", "~(x > 0)", "`not`"),
    ],
)
def test_mistakes_in_a_body(body, code, place, advice):
    assert marked(op_text(body)) == [(code, place)]
    assert advice in refusal(op_text(body))


@pytest.mark.parametrize(
    ("signature", "outputs", "code", "place"),
    [
        ("x: [D] w: [D]", "y", "E002", "w"),
        ("x: [(G, K)]", "y", "E002", ","),
        ("x: [D], not: [D]", "y", "E002", "not"),
        ("x: [D], w: [D] = None", "y", "E004", "None"),
        ("x: [D], m: u8[D] = 256", "y", "E004", "256"),
        ("x: [(G K)], G = 0", "y", "E004", "0"),
        ("x: [D], x: [D]", "y", "E005", "x"),
        ("x: [D]", "(y, x)", "E005", "x"),
        ("x: [D], deterministic = 1", "y", "E006", "deterministic"),
        ("x: int[D]", "y", "E007", "y"),
        ("x: [D, D]", "y", "E008", "D"),
        ("x: [..., *more]", "y", "E008", "*more"),
        ("x: [D]", "y: [D, E]", "E009", "E"),
        ("x: [D]", "y: [..., D]", "E009", "..."),
        ("x: [D] = 0", "y", "E010", "f"),
        ("x: [D], w: like(x)", "y", "E010", "x"),
        ("x: [D]", "y: like(z)", "E011", "z"),
        ("x: [N, D]", "y: [N]", "E020", "y"),
    ],
)
def test_mistakes_in_a_signature(signature, outputs, code, place):
    assert marked(op_text("y = x", signature, outputs)) == [(code, place)]


@pytest.mark.parametrize(
    ("text", "code", "place"),
    [
        ("nrom a {\n kind: rms\n}", "E002", "nrom"),
        ("norm a {\n kind: rms\nnorm b {}", "E002", "{"),
        ("norm a {}\n}", "E002", "}"),
        ("norm a { kind = rms }", "E002", "="),
        ("norm a {}\nnorm a {}", "E005", "a"),
        ("norm a { eps: 1; eps: 2 }", "E005", "eps"),
        ("norm a { axes: [1, 1] }", "E005", "1"),
        ("norm a { kind: rmsnorm; groups: 2 }", "E023", "rmsnorm"),
        ("norm a { axes: [4096] }", "E023", "4096"),
        ("norm a { eps: 0,001 }", "E023", "001"),
        ("norm a { eps: -1e-5 }", "E023", "-1e-5"),
        ("norm a { kind: batch; momentum: 9 }", "E023", "9"),
        ("norm a { affine: weight, none }", "E023", "none"),
        ("norm a { affine: none; weight_offset: 1 }", "E023", "weight_offset"),
        ("gather a {}", "E023", "a"),
    ],
)
def test_mistakes_in_declarations(text, code, place):
    assert marked(text) == [(code, place)]


def test_all_mistakes_of_a_file_come_at_once_and_in_order():
    text = """
        build second(x: f32[4])
        build third(x: f32[4])
        op first(x: [..., D], w: flaot16[D]) -> y {
            a = mean(x * x, D
            b = x * * 2
            c = exq(x) + nothing + sum(x, d)
            y = a + b + c * w + nothing
        }
        op second(x: [D) -> y {
            y = x +
        }
        norm fourth { kind: rsm; eps 3; colour: red }
    """
    assert marked(text) == [
        ("E024", "third"),
        ("E007", "flaot16"),
        ("E002", "("),
        ("E002", "*"),
        ("E013", "exq"),
        ("E011", "nothing"),
        ("E012", "d"),
        ("E002", ")"),
        ("E002", ""),
        ("E023", "rsm"),
        ("E002", "3"),
        ("E022", "colour"),
    ]


def test_two_options_on_a_line_need_a_separator():
    assert "expected `,` or the end of the line, found `eps`" in refusal("norm a { kind: rms eps: 1 }")


def test_a_long_line_is_cut_around_the_mistake():
    text = op_text("y = " + "x + " * 200 + "oops" + " + x" * 200)
    assert marked(text) == [("E011", "oops")]
    assert max(map(len, refusal(text).splitlines())) < 200
