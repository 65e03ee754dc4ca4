"""What the checker builds from correct specs."""

import math

import pytest

from normgen import frontend
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import Label
from normgen.ir.nodes import Cast, Const, Gather, Load, Param, Reduce, Size
from normgen.ir.op import Input, Parameter
from normgen.ir.primitives import apply
from tests.frontend.support import TOUR, checked, meaning, value_of

X = Load("x", frozenset({"...", "D"}), Kind.REAL)
W = Load("w", frozenset({"D"}), Kind.REAL)


def test_a_formula_becomes_nodes():
    squares = Reduce("mean", apply("mul", X, X), frozenset({"D"}))
    rstd = apply("rsqrt", apply("add", squares, Param("eps", Kind.REAL)))
    assert value_of("x * rsqrt(mean(x * x, D) + eps) * w") is apply("mul", apply("mul", X, rstd), W)


@pytest.mark.parametrize(
    ("plain", "bracketed"),
    [
        ("x - w - eps", "(x - w) - eps"),
        ("x / w * eps", "(x / w) * eps"),
        ("x + w * eps", "x + (w * eps)"),
        ("-x ** 2", "-(x ** 2)"),
        ("-2 ** x", "-(2 ** x)"),
        ("x ** -w * 2", "(x ** (-w)) * 2"),
        ("x ** w ** 2", "x ** (w ** 2)"),
        ("-x[D = 0] ** 2", "-((x[D = 0]) ** 2)"),
        ("not x < w and w or x", "((not (x < w)) and w) or x"),
        ("0 < x <= w", "(0 < x) and (x <= w)"),
        ("x<-1", "x < (-1)"),
        ("+x", "x"),
    ],
)
def test_precedence_is_pythons(plain, bracketed):
    assert value_of(plain) is value_of(bracketed)


@pytest.mark.parametrize(
    "body",
    [
        "h = x - w; y = mean(h, D) * x;",
        "h = x -\n w\ny = mean(h, D) * x",
        "h = x  # data\n\n  - w\ny =\n mean(h, D)\n * x",
        "h = (\nx - w\n)\ny = mean(\nh,\nD,\n) * x",
    ],
)
def test_lines_continue_at_brackets_and_operators(body):
    assert checked(body).outputs[0].value is value_of("mean(x - w, D) * x")


def test_a_signature_may_spread_over_lines():
    text = "op f(\n x: [..., D,],\n eps = 1e-6,\n)\n-> (y,)\n{ y = x[\nD = 0] * x }"
    assert meaning(frontend.check(text)) == meaning(
        {"f": checked("y = x[D = 0] * x", "x: [..., D], eps = 1e-6")}
    )


def test_words_that_begin_declarations_and_functions_are_free_names():
    text = """op norm(op: [gather], build: [gather], like = 2, int = 3) -> class {
        norm = op * like
        mean = mean(norm, gather)
        gather = build
        class = gather - mean * int
    }
    build norm(op: f16[4])"""
    op = frontend.check(text)["norm"]
    assert [tensor.name for tensor in op.inputs] == ["op", "build"]
    assert op.outputs[0].shape == (("gather",),)
    assert len(op.builds) == 1


def test_inputs_and_parameters():
    op = checked(
        "y = x * G", "x: [N, (G K), 1, *s], m: bool[N] = 1, i: int[], G = 4, seed: int, p, low = -inf"
    )
    assert op.inputs == (
        Input("x", (("N",), ("G", "K"), (), ("*s",)), "float"),
        Input("m", (("N",),), DType.BOOL, 1),
        Input("i", (), "int"),
    )
    assert op.parameters == (
        Parameter("G", Kind.INT, 4),
        Parameter("seed", Kind.INT),
        Parameter("p", Kind.REAL),
        Parameter("low", Kind.REAL, -math.inf),
    )
    assert op.outputs[0].value.operands[1] is Size(frozenset({"G"}))


def test_factors_may_be_known_through_other_splits():
    assert checked("y = x", "x: [(A B)], v: [(B C)], w: [C]").axes == ("A", "B", "C")


def test_every_output_gets_a_shape_and_a_dtype():
    outputs = "(a, b: f16, c: like(t), d: like(w)[N, 1], e: [N, K])"
    op = checked(
        "a = t; b = w; c = x; d = sum(x, D); e = index(K)", "x: [N, D], t: [D, N], w: [D], K", outputs
    )
    assert [(output.shape, output.dtype) for output in op.outputs] == [
        ((("N",), ("D",)), None),
        ((("D",),), DType.F16),
        ((("D",), ("N",)), "t"),
        ((("N",), ()), "w"),
        ((("N",), ("K",)), None),
    ]


@pytest.mark.parametrize(
    ("expression", "kind"),
    [
        ("1 - index(D) * size(...)", Kind.INT),
        ("where(x > 0, 1, minimum(2, 3))", Kind.INT),
        ("(x > 0) + (x < 0)", Kind.INT),
        ("i8(x)", Kind.INT),
        ("x != 0", Kind.BOOL),
        ("size(D) / 2", Kind.REAL),
        ("1e3", Kind.REAL),
        ("sum(index(D), D)", Kind.INT),
        ("mean(index(D), D)", Kind.REAL),
        ("index(D)[D = 0 else -inf]", Kind.REAL),
    ],
)
def test_integers_stay_exact_until_they_meet_a_real(expression, kind):
    assert value_of(expression).kind is kind


def test_casts_and_gathers():
    assert value_of("bf16(x)") is Cast(X, DType.BF16, Kind.REAL)
    assert value_of("cast(x, w)") is Cast(X, "w", Kind.REAL)
    assert value_of("x[D = 3 else -1]") is Gather(X, ("D",), (Const(3),), Const(-1))


def test_a_gather_result_holds_axes_that_no_tensor_does():
    op = checked("y = sum(t[V = i] * w, K)", "t: [V, D], i: int[N, K], w: [N, K]", "y: [N, D]")
    assert op.outputs[0].value.axes == {"N", "D"}


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("y = t[V = i]", "any"),
        ("y = t[V = i else 0][D = 1 - index(D)]", "any"),
        ("y = t[V = i] * 2", "float"),
        ("y = (t * 2)[V = i]", "float"),
        ("y = t[V = i64(t[V = i][D = 0])]", "float"),
        ("y = t[V = i]; t <- 0", "float"),
        ("y = t[V = cast(i, t) > 0]", "float"),
    ],
)
def test_a_tensor_that_is_only_gathered_and_stored_takes_any_dtype(body, dtype):
    assert checked(body, "t: [V, D], i: int[N]", "y: [N, D]").inputs[0].dtype == dtype


def test_labels_carry_names_and_statements_without_comments():
    op = checked("h = exp(x) *  # scale */\n   w\ny = h\nw <- sum(\n  h, ...\n)")
    statement = "h = exp(x) * w"
    assert op.labels == {
        apply("exp", X): Label("", statement),
        op.outputs[0].value: Label("h", statement),
        op.updates["w"]: Label("w", "w <- sum(h, ...)"),
    }


def test_the_text_of_an_op_is_the_same_op():
    for name, op in frontend.check(TOUR).items():
        again = frontend.check(op.text)[name]
        assert (again.inputs, again.outputs, again.updates) == (op.inputs, op.outputs, op.updates)
        assert "#" not in op.text


def test_expand_rewrites_only_the_short_forms():
    expanded = frontend.expand(TOUR)
    assert meaning(frontend.check(expanded)) == meaning(frontend.check(TOUR))
    assert expanded.startswith(TOUR[: TOUR.index("norm image")] + "op image(")
    assert expanded.endswith(TOUR[TOUR.index("\nbuild") :])
    assert "kind:" not in expanded
