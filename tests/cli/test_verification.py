"""Verification passes an op that is right, and catches each way of being wrong."""

import numpy as np
import pytest

import normgen
from normgen.tools.verification import Mismatch, Verifier, verify

SPEC = """
op f(x: [N, C], weight: [C] = 1, seen: [C], eps = 1e-5) -> (y, scale: f32[C]) {
    m = mean(x, N)
    scale = rsqrt(var(x, N) + eps)
    y = (x - m) * scale * weight
    seen <- 0.9 * seen + 0.1 * m
}
"""
RIGHT = normgen.loads(SPEC).f


def inputs(rows: int = 24) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shapes = {"x": (rows, 5), "weight": (5,), "seen": (5,)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def verifier(**options) -> Verifier:
    return Verifier(RIGHT, inputs(), {"eps": 0.01}, np.copy, np.asarray, **options)


def changed(old: str, new: str) -> normgen.Operator:
    assert old in SPEC
    return normgen.loads(SPEC.replace(old, new)).f


def test_a_right_op_gives_its_results_and_leaves_the_callers_arrays():
    arrays = inputs()
    results = verify(RIGHT, arrays, {}, np.copy, np.asarray)
    assert results.keys() == {"y", "scale", "new.seen", "d.x", "d.weight"}
    assert np.array_equal(arrays["seen"], inputs()["seen"])
    assert np.allclose(results["new.seen"], 0.9 * arrays["seen"] + 0.1 * arrays["x"].mean(0))


def test_the_options_of_the_calls_reach_the_reference():
    x, _, seen = inputs().values()
    results = verify(
        RIGHT,
        [x.astype(np.float16), None, seen],
        {"out_dtype": "f32", "deterministic": True},
        np.copy,
        np.asarray,
        wrt=("x",),
        cotangents={"scale": np.zeros(5, np.float32)},
        accumulate={"x": np.ones(x.shape, np.float32)},
    )
    assert results["y"].dtype == np.float32
    assert np.array_equal(results["d.x"], np.ones(x.shape))


def test_state_must_stay_when_the_first_input_is_empty():
    assert verify(RIGHT, inputs(rows=0), {}, np.copy, np.asarray).keys() == {"y", "scale", "d.x", "d.weight"}


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("* weight", "* weight * 1.001", "`y`"),
        ("var(x, N)", "var(x, N) * 24 / 23", "`scale`"),
        ("0.9 * seen", "seen", "`new.seen`"),
        ("(y,", "(y: f64[N, C],", r"`y` is f64\[24, 5\]"),
        ("    seen <-", "    weight <- m\n    seen <-", "`weight` was overwritten"),
    ],
)
@pytest.mark.parametrize("check", [Verifier.check_call, Verifier.check_vjp])
def test_a_wrong_forward_pass_is_caught(check, old, new, culprit):
    with pytest.raises(Mismatch, match=culprit):
        check(verifier(), changed(old, new))


@pytest.mark.parametrize(("old", "name"), [("mean(x, N)", "x"), ("* weight", "weight")])
def test_a_wrong_gradient_is_caught(old, name):
    wrong = changed(old, old.replace(name, f"detach({name})"))
    verifier().check_call(wrong)
    with pytest.raises(Mismatch, match=rf"pullback(.|\n)*`d.{name}`"):
        verifier().check_vjp(wrong)
