"""Derived axes, sums of axes, factors and memory orders: their mistakes, and what a call checks."""

import numpy as np
import pytest

import normgen
from normgen import frontend
from normgen.passes.axes import model_axes
from normgen.tools.examples import example_calls
from tests.frontend.support import marked, refusal

HEAD = "op f(x: [N, D], w: [F], n: int = 1, P: axis = 2) -> y"


def only(text):
    (op,) = frontend.check(text).values()
    return op


@pytest.mark.parametrize(
    ("body", "code", "place", "advice"),
    [
        ("a, b = split(x, D = A + B); y = x", "E009", "D = A + B", "only one may follow"),
        ("a, b = split(x, D = F + F + U); y = x", "E014", "split(x, D = F + F + U)", "one for each term"),
        ("y = split(x, D = F + U)", "E014", "split(x, D = F + U)", "a name of its own"),
        ("a, b = split(x, D); y = x", "E014", "split(x, D)", "D = F + U"),
        ("a, b = split(x, D = 2 + U); y = x", "E014", "2", "P: axis = 2"),
        ("a, b = split(x, D = F - U); y = x", "E014", "F - U", "add up axes"),
        ("a, b = split(x, D = n + P); y = x", "E012", "n", "n: axis"),
        ("a, b = split(w, D = F + U); y = x", "E015", "D", "one of its axes"),
        ("a, b = split(x, D = N + U); y = x", "E014", "x", "another axis"),
        ("y = concat(x, D = F + U)", "E014", "concat(x, D = F + U)", "L = S + T"),
        ("y = concat(0, w, D = F + U) + x", "E014", "w", "order of the terms"),
        ("y = x * (N D)", "E002", "(N D)", "operator"),
        ("y = cumsum(x, (N F))", "E015", "(N F)", "one of its axes"),
        ("y = x[(N N) = 0]", "E005", "(N N)", "remove one"),
        ("y = x[D = argtop(x, D, (P F))]", "E014", "(P F)", "an axis for the places"),
        ("y = linear_scan(w, 1, D) + x", "E015", "D", "one of its axes"),
        ("y = x + uniform(n, D)", "E018", "n", "seed: int"),
    ],
)
def test_mistakes_in_a_body(body, code, place, advice):
    text = f"{HEAD} {{\n{body}\n}}"
    assert marked(text) == [(code, place)] and advice in refusal(text)


@pytest.mark.parametrize(
    ("entries", "output", "code", "place"),
    [
        ("I: axis = D // 2", "", "E004", "D"),
        ("I: axis = size(D) / 2", "", "E004", "/"),
        ("n: int = 1, I: axis = n + 1", "", "E004", "n"),
        ("I: axis = size(E)", "", "E012", "E"),
        ("I: axis = J, J: axis = I + 1", "", "E009", "I"),
        ("eps = 1 + 2", "", "E004", "1 + 2"),
        ("", ": [N, D] order(D)", "E008", "order(D)"),
        ("P = 2", ": [N, (D P)] order(P, N, D)", "E008", "order(P, N, D)"),
        ("", ": [N, D] channels_last", "E008", "channels_last"),
        ("", ": [N, D] contigous", "E008", "contigous"),
        ("", ": contiguous", "E007", "contiguous"),
        ("w: [D]", ": [N, D] like_order(w)", "E008", "w"),
        ("w: [N, D] = 0", ": [N, D] like_order(w)", "E008", "w"),
    ],
)
def test_mistakes_in_a_signature(entries, output, code, place):
    assert marked(f"op f(x: [N, D], {entries}) -> y{output} {{\ny = x\n}}") == [(code, place)]


def test_a_size_that_nests_too_deep_is_refused():
    assert marked(f"op f(x: [D], I: axis = {'- ' * 2000}size(D)) -> y {{ y = x }}")[0][0] == "E003"


def test_a_build_line_is_checked_against_the_sums():
    text = f"{HEAD} {{ a, b = split(x, D = F + U); y = x }}\nbuild f(x: f32[?, 4], w: f32[6])"
    assert "`D = F + U` cannot hold with D = 4, F = 6" in refusal(text)


@pytest.mark.parametrize(
    ("entries", "body", "shapes", "fault"),
    [
        ("w: [F]", "a, b = split(x, D = F + U)", [4, 6], "`D = F \\+ U` cannot hold with D = 4, F = 6"),
        ("w: [F]", "a, b = split(x, D = F + F)", [9, 4], "`D = F \\+ F` cannot hold with D = 9, F = 4"),
        ("", "a, b = split(x, D = F + F)", [9], "`D = F \\+ F` cannot hold with D = 9"),
        ("I: axis = size(D) - 5", "", [3], "`I` would be -2 with D = 3"),
        ("w: [I], I: axis = size(D) // 2", "", [8, 5], "`I` is 5 in an input, but D = 8 makes it 4"),
        ("I: axis = size(D) * 4611686018427387904", "", [4], "passes the limit"),
    ],
)
def test_a_call_checks_the_sizes(entries, body, shapes, fault):
    op = normgen.loads(f"op f(x: [D], {entries}) -> y {{ {body}\ny = x }}").f
    with pytest.raises(normgen.CallError, match=fault):
        op(*map(np.ones, shapes))


def test_a_derived_axis_is_no_keyword_and_may_be_a_factor():
    op = normgen.loads("op f(x: [(I K)], w: [D], I: axis = size(D) + 1) -> y: [I] { y = sum(x, K) * I }").f
    assert op(np.ones(12), np.ones(2)).tolist() == [12] * 3
    with pytest.raises(normgen.CallError, match="unknown keyword `I`"):
        op(np.ones(12), np.ones(2), I=3)


def test_a_derived_axis_is_compiled_in_if_all_that_it_follows_from_are():
    op = only("""op f(x: [N, D], P: axis = 2, I: axis = size(D) // P, J: axis = size(N) + 1) -> y: [N, J] {
        a, b = split(x, D = I + U); y = sum(a, I) + sum(b, U) }""")
    assert model_axes(op) == {"D", "P", "I", "U"}


def test_a_function_has_axes_of_its_own_and_takes_factors():
    text = """fn halves(v, D) { return split(v, D = F + F) }
    fn swapped(v, D) { a, b = split(v, D = F + F); return concat(b, a * pi, D = F + F) }
    op f(x: [G, K]) -> (y, z: []) { pi = 2; y = swapped(x, (G K)); a, b = halves(x, G); z = 0 * pi }"""
    for spec in (text, frontend.expand(text)):
        y, _ = normgen.loads(spec).f(np.arange(4.0).reshape(2, 2))
        assert y.tolist() == [[2, 3], [0, np.pi]]


def test_a_files_own_names_hide_the_new_ones():
    text = """fn split(v) { return v, -v }
    fn prod(a, b) { return a * b }
    op f(x: [D], pi = 3) -> order { a, concat = split(x); order = prod(a, concat) * pi }"""
    assert normgen.loads(text).f(np.array([2.0])).tolist() == [-12]


@pytest.mark.parametrize(
    "header",
    [
        "x: [N, D], w: [F]) -> y { a, b, c = split(x, D = F + F + U)",
        "x: [N, D], w: [F]) -> y { a, b, c = split(x, D = F + F + F)",
        "x: [N, D]) -> y { a, b, c = split(x, D = F + F + F)",
        "x: [N, D], P: axis = 70, I: axis = (size(D) - P) // 3 + 1) -> y { a = index(I)",
    ],
)
def test_made_up_sizes_meet_the_rules(header):
    op = only(f"op f({header}; y = x }}")
    (call,) = example_calls(op)
    for extents in (each.extents for each in (call, call.sized(4000), call.sized(4000, ragged=True))):
        op.sizes.apply(extents)
        assert min(extents.values()) > (0,)
