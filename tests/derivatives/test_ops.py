"""Derivatives and batches are ops: they are written as specs, and their kernels keep the error bounds."""

import random

import numpy as np
import pytest

import normgen
from normgen.cli import main
from normgen.passes.derive import with_gradients
from normgen.tools.derivatives import backward_spec
from tests.derivatives.support import (
    SEEDS,
    WITH_GRADIENTS,
    declaration,
    derived,
    example,
    random_example,
    widened,
)
from tests.kernels import data
from tests.kernels.harness import cases
from tests.kernels.random_constructs import random_case_with_parts
from tests.kernels.test_fuzz import check_some_plan
from tests.std.cases import as_tuple


def _by_name(op, arrays):
    return dict(zip((each.name for each in declaration(op).inputs), arrays, strict=False))


def _outputs(op, arrays, keywords):
    results = as_tuple(op(*map(np.array, arrays), **keywords))
    return dict(zip((each.name for each in declaration(op).outputs), results, strict=True))


def _check_written(op, arrays, keywords):
    """Returns the derivative and its inputs."""
    wrt, outputs = with_gradients(declaration(op))
    written = normgen.loads(backward_spec([declaration(op)]))[f"{op.__name__}_backward"]
    given = [name for name in wrt if name in _by_name(op, arrays)]
    results, pullback = op.vjp(*map(np.array, arrays), wrt=given, **keywords)
    pairs = zip(declaration(op).outputs, as_tuple(results), strict=True)
    cotangents = [data.normal(y.shape, "f64") if each.name in outputs else None for each, y in pairs]
    inputs = [*arrays, *[None] * (len(declaration(op).inputs) - len(arrays))]
    inputs += [each for each in cotangents if each is not None]
    found, expected = (
        dict(zip(wrt, as_tuple(written(*inputs, **keywords)), strict=True)),
        pullback(*cotangents),
    )
    for name in given:
        scale = np.nanmax(np.abs(expected[name]), initial=1)
        np.testing.assert_allclose(found[name], expected[name], 1e-7, 1e-9 * scale, err_msg=written.__doc__)
    return written, inputs


@cases("name", WITH_GRADIENTS[2::3], WITH_GRADIENTS)
def test_the_written_derivative_is_the_pullback_and_has_a_derivative(name):
    op, arrays, keywords = example(name)
    written, inputs = _check_written(op, arrays, keywords)
    _check_written(written, inputs, keywords)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_written_derivative_of_a_random_op(seed):
    op, arrays, keywords = random_example(seed)
    if not with_gradients(declaration(op))[1]:
        assert backward_spec([declaration(op)]) == "# fuzzed has no gradient."
        return
    try:
        _check_written(op, list(map(widened, arrays)), keywords)
    except normgen.SpecError as error:
        if "another mask" not in str(error) or "dropout" not in op.__doc__:
            raise
        pytest.skip("no input has all the axes of its mask, which is a stated limit")


def test_a_mask_is_kept_though_an_earlier_one_has_no_gradient():
    op = normgen.loads("""
        op twice(x: [D, ...], z: [..., D], seed: int, p = 0.3) -> (a, b: like(z)) {
            a = detach(dropout(x, 0.5, seed))
            b = dropout(z * sum(x, D), p, seed)
        }""").twice
    _check_written(op, [data.normal((4, 5, 3), "f64"), data.normal((5, 3, 4), "f64")], {"seed": 3})


def test_a_mask_whose_order_would_change_is_refused():
    op = normgen.loads("""
        op f(a: [A], b: [B], seed: int) -> (signs: i8[B, A], y: [A, B]) {
            y = dropout(a * b, 0.5, seed)
            signs = sign(y)
        }""").f
    with pytest.raises(normgen.SpecError, match="another mask"):
        backward_spec([declaration(op)])


def test_the_command_prints_the_signature_of_the_manual(tmp_path, capsys):
    (path := tmp_path / "f.norm").write_text("""
        op f(x: [N, D], ids: int[N], d_y: [D] = 1, eps = 0.5) -> (y, at: i32[N]) {
            y = x * d_y + eps
            at = ids
        }
        op g(ids: int[N]) -> y: i32 { y = ids }""")
    assert main(["expand", str(path), "--backward"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "op f_backward(x: [N, D], ids: int[N], d_y: [D] = 1, eps = 0.5, d_y_2: [N, D]) -> (d_x: like(x),",
        "        d_d_y: like(d_y)) {",
        "    d_x = d_y_2 * d_y",
        "    d_d_y = sum(d_y_2 * x, N)",
        "}",
        "",
        "# g has no gradient.",
    ]


def _derived_call(kind, op, arrays, keywords, choose):
    """A derived op and its inputs."""
    given, results = _by_name(op, arrays), _outputs(op, arrays, keywords)
    wrt, outputs = with_gradients(declaration(op))
    wrt, inputs = (
        tuple(name for name in wrt if name in given),
        [given.get(each.name) for each in declaration(op).inputs],
    )

    def like(array):
        return np.asarray(data.normal(array.shape, "f32").astype(array.dtype))

    if kind == "batched" or not outputs:
        names = {
            choose.choice([*given]),
            *(name for name in given if choose.random() < 0.5),
            *declaration(op).updates,
        }
        stacked = {name: np.stack([given[name], np.flip(given[name]), given[name]]) for name in names}
        op = derived(op, "batched", tuple(name for name in given if name in names))
        return op, list((given | stacked).values())
    if kind == "backward":
        return derived(op, "backward", outputs, wrt), [*inputs, *(like(results[name]) for name in outputs)]
    return derived(op, "tangent", outputs, wrt), [*inputs, *(like(given[name]) for name in wrt)]


KINDS = ["backward", "tangent", "batched"]
ALWAYS = [("layer_norm", "backward"), ("batch_norm", "backward"), ("group_norm_silu", "tangent")]


@cases("name,kind", ALWAYS, WITH_GRADIENTS, KINDS)
def test_the_kernels_of_a_derived_op(device, monkeypatch, name, kind):
    op, arrays, keywords = example(name)
    arrays = [each.astype(np.float32) if each.dtype == np.float64 else each for each in arrays]
    check_some_plan(
        device, monkeypatch, 1, *_derived_call(kind, op, arrays, keywords, random.Random(1)), keywords
    )


@cases("seed", SEEDS[2:4], SEEDS)
def test_the_kernels_of_one_derived_from_a_random_op(device, monkeypatch, seed):
    (op, arrays, keywords), choose = random_example(seed), random.Random(seed)
    try:
        call = _derived_call(choose.choice(["backward", *KINDS]), op, arrays, keywords, choose)
        check_some_plan(device, monkeypatch, seed, *call, keywords)
    except Exception as error:
        error.add_note(f"{op.__doc__}\n{[(each.shape, each.dtype) for each in arrays]}")
        raise


@cases("seed", SEEDS[:1], SEEDS)
def test_the_second_derivative_of_a_random_op_of_the_full_language(device, monkeypatch, seed):
    """The backward is the op here, so its own pullback is the second derivative."""
    case = random_case_with_parts(seed)
    op = normgen.loads(case.spec).fuzzed
    if not with_gradients(declaration(op))[1]:
        pytest.skip("no output has a gradient")
    try:
        call = _derived_call("backward", op, [*case.inputs.values()], case.keywords, random.Random(seed))
        check_some_plan(device, monkeypatch, seed, *call, case.keywords)
    except Exception as error:
        error.add_note(str(case))
        raise
