"""The shape of the programs, which decides how fast their kernels are."""

import os
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest

from normgen import frontend
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.ir.graph import walk
from normgen.ir.nodes import Reduce
from normgen.ir.printer import show
from normgen.passes import programs
from normgen.passes.axes import model_axes
from normgen.passes.specialize import variant
from tests.passes.helpers import (
    ADD_RMS_NORM,
    BATCH_NORM,
    LAYER_NORM,
    Case,
    formula,
    loads,
    reductions,
    statements,
)

EMBED = formula("y = table[V = ids]", "table: [V, D], ids: int[...]", "y: [..., D]")


def are_independent(sums):
    return not any(isinstance(node, Reduce) for total in sums for node in walk([total.value]))


def test_layer_norm_forward():
    assert show(Case(LAYER_NORM, DType.BF16, bias=None).forward) == (
        "program f in f32\n"
        "  load x: bf16[..., D]\n"
        "  load weight: bf16[D]\n"
        "  store y: bf16[..., D]\n"
        "  mean_pivot = pivot(x, D)\n"
        "  mean_offset = offset(x, D)\n"
        "  centered = x - mean_pivot - mean_offset\n"
        "  t1 = var(x, D)\n"
        "  rstd = rsqrt(t1 + eps)\n"
        "  y = centered * rstd * weight\n"
    )


@pytest.mark.parametrize(
    ("written", "compiled"),
    [
        ("x * 1 + 0", "x"),
        ("x * (2 * 3 + sqrt(4))", "x * 8.0"),
        ("x ** 2", "x * x"),
        ("x ** -3", "1.0 / (x * x * x)"),
        ("x ** 0.5 + x ** -0.5", "sqrt(x) + rsqrt(x)"),
        ("1 / sqrt(x)", "rsqrt(x)"),
        ("x / sqrt(x)", "x / sqrt(x)"),
        ("x * 0", "x * 0.0"),
        ("detach(x) * cast(x, x)", "x * x"),
        ("f32(x * 3)", "x * 3.0"),
        ("cast(x * 3, x)", "bf16(x * 3.0)"),
        ("f16(x)", "f16(x)"),
        ("x + bf16(1.001)", "x + 1.0"),
        ("x + index(D) * 1.0 * 3", "x + index(D) * 1.0 * 3.0"),
        ("where(not x > 0, 1, x)", "where(x > 0.0, x, 1.0)"),
    ],
)
def test_simplification(written, compiled):
    assert statements(Case(formula(f"y = {written}"), DType.BF16).forward) == [f"y = {compiled}"]


@pytest.mark.parametrize("variance", ["mean(d * d, D)", "mean(d ** 2, D)", "sum(d * d, D) / size(D)"])
@pytest.mark.parametrize("mean", ["mean(x, D)", "sum(x, D) / size(D)"])
def test_variance_is_recognised(mean, variance):
    case = Case(formula(f"d = x - {mean}; y = d / sqrt({variance} + 1e-5)"))
    assert [node.function for node in reductions(case.forward)] == ["pivot", "offset", "var"]
    assert statements(case.forward)[-1] == "y = d * rstd"
    assert len(reductions(case.backward)) == 2 and are_independent(reductions(case.backward))


def test_other_means_of_squares_are_left_alone():
    case = Case(formula("d = x - mean(x, D); y = x * mean(d * d, ..., D)"))
    assert [node.function for node in reductions(case.forward)] == ["pivot", "offset", "mean"]


def test_layer_norm_backward_has_two_row_sums_and_two_column_sums():
    sums = reductions(Case(LAYER_NORM).backward)
    assert sorted(sorted(total.over) for total in sums) == [["..."], ["..."], ["D"], ["D"]]
    assert are_independent(sums)


@pytest.mark.parametrize("text", [BATCH_NORM, BATCH_NORM.replace("* rsqrt", "/ sqrt")])
def test_batch_norm_backward_has_two_sums(text):
    sums = reductions(Case(text).backward)
    assert len(sums) == 2 and are_independent(sums)


def test_the_sum_of_centred_values_is_dropped():
    sums = reductions(Case(formula("d = x - mean(x, D); y = d / (l2(d, D) + 1e-5)")).backward)
    assert len(sums) == 2 and are_independent(sums)


def test_batch_norm_spends_two_products_and_two_sums_on_each_element():
    dx = Case(BATCH_NORM).backward.stores["d.x"]
    per_element = [node for node in walk([dx], stop=lambda node: node.axes < dx.axes) if node.axes == dx.axes]
    functions = sorted(node.function for node in per_element if node.operands)
    assert functions == ["add", "add", "mul", "mul", "sub", "sub"]  # the subtractions centre x


def test_only_statistics_are_saved():
    case = Case(LAYER_NORM, DType.BF16)
    saved = {"saved.mean_pivot", "saved.mean_offset", "saved.rstd"}
    assert set(case.training.forward.stores) == {"y"} | saved
    assert loads(case.backward) == {"d.y", "x", "weight"} | saved
    assert loads(case.reference) == {"d.y", "x", "weight"}
    assert {(case.backward.tensors[n].axes, case.backward.tensors[n].dtype) for n in saved} == {
        (("...",), DType.F32)
    }
    assert list(programs.training(case.op, case.variant, ("bias",)).forward.stores) == ["y"]


def test_the_users_names_survive():
    case = Case(formula("scale = rsqrt(mean(x * x, D)); n = x * scale; y = n * w", "x: [..., D], w: [D]"))
    assert "saved.scale" in loads(case.backward)
    assert "d_n = d.y * w" in statements(case.backward)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32])
def test_backward_reads_an_exact_output_for_its_inputs(dtype):
    assert loads(Case(ADD_RMS_NORM, dtype).backward) == {"d.y", "d.h", "h", "weight", "saved.rstd"}


def test_backward_reads_no_rounded_or_needless_output():
    rounded = Case(ADD_RMS_NORM.replace("cast(x + residual, residual)", "x + residual"), DType.BF16)
    assert {"x", "residual"} <= loads(rounded.backward) and "h" not in loads(rounded.backward)
    assert loads(Case(formula("y = tanh(x * x)")).backward) == {"d.y", "x"}


def test_a_scan_in_bf16_is_read_back_with_its_lost_digits_unless_it_is_compared():
    signature = "a: [N, D], x: [N, D]"
    case = Case(formula("y = linear_scan(a, x, D)", signature), DType.BF16)
    assert loads(case.backward) == {"d.y", "a", "y", "saved.y"}
    assert case.backward.tensors["saved.y"].dtype is DType.I16
    compared = formula("y = linear_scan(a, x, D); z = x * max(y, D)", signature, "(y, z)")
    assert "y" not in loads(Case(compared, DType.BF16).backward)


def test_a_position_that_is_cast_is_saved_in_that_dtype():
    case = Case(formula("at = i8(argmax(x, D) + argmin(x, D)); y = where(index(D) == at, x, 0)"))
    assert {name: case.backward.tensors[name].dtype for name in loads(case.backward) - {"d.y"}} == {
        "saved.at": DType.I8
    }


def test_the_gradient_of_a_chosen_log_probability_reduces_nothing():
    case = Case(formula("y = log_softmax(x, D)[D = at else 0]", "x: [N, D], at: int[N]", "y: [N]"))
    assert not reductions(case.backward)
    arrays = case.arrays() | {"at": np.array([1, -1, 5, 4])}
    share = np.exp(arrays["x"]) / np.exp(arrays["x"]).sum(1, keepdims=True)
    expected = ((np.arange(5) == arrays["at"][:, None]) - share) * (arrays["d.y"] * [1, 0, 0, 1])[:, None]
    np.testing.assert_allclose(case.gradients(arrays)["d.x"], expected, atol=1e-6)


def test_a_computed_maximum_is_found_again_beside_the_values_that_it_is_compared_with():
    assert "max" in [node.function for node in reductions(Case(formula("y = x * max(exp(x), D)")).backward)]
    assert "max" not in [
        node.function for node in reductions(Case(formula("y = x * max(abs(x), D)")).backward)
    ]


def test_state_that_backward_reads_is_copied():
    case = Case(formula("y = x * m; m <- m * 2; n <- n + 1", "x: [N, C], m: [C], n: [C]"))
    assert set(case.training.forward.stores) == {"y", "new.m", "new.n", "old.m"}
    assert loads(case.backward) == {"d.y", "x", "old.m"}


def test_the_gradient_of_a_gather_is_a_scatter():
    assert statements(Case(EMBED).backward) == ["d.table = sum(d.y, ..., V = ids else skip)"]


@pytest.mark.parametrize(
    "body, is_idle",
    [
        ("e = exp(x - max(x, D)); y = e / sum(e, D)", True),
        ("top = max(x, D); y = x - top - log(sum(exp(x - top), D))", True),
        ("e = exp((x - max(x, D)) / 3); y = e / sum(e, D)", True),
        ("y = exp(x - max(x, D))", False),
        ("e = exp(x - max(x, D)); y = e / (sum(e, D) + 1)", False),
        ("top = max(x, D); y = x - 2 * top - log(sum(exp(x - top), D))", False),
    ],
)
def test_a_maximum_that_changes_no_result_takes_no_gradient(body, is_idle):
    finds_the_maximum = any("==" in line for line in statements(Case(formula(body)).backward))
    assert finds_the_maximum != is_idle


@pytest.mark.parametrize("dtype", list(DType))
def test_a_gather_moves_every_bit(dtype):
    case = Case(EMBED, table=dtype)
    assert case.forward.tensors["y"].dtype is case.forward.tensors["table"].dtype
    assert (
        case.forward.tensors["y"].dtype.value[0] != "f" and case.forward.tensors["y"].dtype.size == dtype.size
    )
    bits = np.random.default_rng(0).integers(256, size=(6, 5 * dtype.size), dtype=np.uint8)
    bits[0] = 0xFF  # a NaN with a payload
    table = (bits & 1 if dtype is DType.BOOL else bits).view(dtype.numpy)
    y = case.run(case.forward, {"table": table, "ids": np.int64([5, 0, 0])})["y"]
    assert y.dtype == table.dtype and y.tobytes() == table[[5, 0, 0]].tobytes()


def test_fills_are_moved_as_bits_too():
    assert statements(Case(EMBED, DType.F16).forward) == [
        "y = where(ids >= 0 and ids < size(V), table[V = ids], 32256)"
    ]
    case = Case(EMBED.replace("ids]", "ids else -1.5]"), DType.BF16)
    assert (case.run(case.forward, case.arrays() | {"ids": np.int64([-1, 6, 99])})["y"] == -1.5).all()


def test_a_gather_into_another_dtype_converts():
    case = Case(EMBED.replace("ids]", "ids else 0.5]"), table=DType.I16)
    forward = programs.forward(case.op, variant(case.op, case.dtypes, {"y": DType.F32}))
    y = case.run(forward, {"table": np.full((6, 5), -3, np.int16), "ids": np.int64([0, 6, 1])})["y"]
    assert y.dtype == np.float32 and y[:, 0].tolist() == [-3, 0.5, -3]


def test_output_dtypes():
    text = formula("a = x; b = x; c = x", "i: int[D], x: [D], w: [D] = 1", "(a, b: like(w), c: f16[D])")
    case = Case(text, x=DType.BF16)
    assert [dtype.value for _, dtype in case.variant.outputs] == ["bf16", "f32", "f16"]
    chosen = variant(case.op, case.dtypes | {"w": None}, dict.fromkeys("abc", DType.F64))
    assert [dtype.value for _, dtype in chosen.outputs] == ["f64", "bf16", "f16"]


def test_only_float_outputs_that_a_gradient_can_cross_are_differentiable():
    text = formula("a = x; b = x; c = detach(x); d = x", "x: [D]", "(a: f8e4m3[D], b: i8[D], c, d)")
    assert Case(text).training.differentiable == ("d",)


def test_an_integer_has_no_gradient():
    case = Case(EMBED)
    with pytest.raises(CallError, match="`ids` has no gradient"):
        programs.training(case.op, case.variant, ("ids",))


@pytest.mark.parametrize(
    ("text", "model", "batch"),
    [
        (LAYER_NORM, "D", "..."),
        (BATCH_NORM, "C", "C"),
        (EMBED, "D", "... D"),
        (formula("y = x - mean(x, N, H, W)", "x: [N, C, H, W]"), "", "C"),
        (formula("y = x - mean(x, K, ...)", "x: [N, (G K), ...], G = 2"), "G K", "N G"),
        (formula("y = x * mask / l2(x, D)", "x: [B, T, D], mask: [B, T]"), "D", "B T"),
    ],
)
def test_axis_roles(text, model, batch):
    case = Case(text)
    for program in (case.forward, case.backward):
        assert (program.model_axes, program.batch_axes) == (set(model.split()), set(batch.split()))


@pytest.mark.parametrize("step", ["{0} * {0}", "{0} + {0} * w", "({0} - mean({0}, D)) / l2({0}, D)"])
def test_backward_grows_in_step_with_the_formula(step):
    def size(length):
        lines = [f"v{n + 1} = {step.format(f'v{n}')}" for n in range(length)]
        text = formula("; ".join([*lines, f"y = v{length}"]), "v0: [..., D], w: [D]")
        return len(walk(Case(text).backward.stores.values()))

    assert size(40) < 2.5 * size(20)


def test_programs_do_not_depend_on_the_hash_seed():
    script = (
        "from tests.passes.helpers import *\n"
        "for text in (LAYER_NORM, BATCH_NORM, ADD_RMS_NORM):\n"
        "    print(show(Case(text).training.forward), show(Case(text).backward))"
    )
    printed = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    }
    assert len(printed) == 1


@pytest.mark.parametrize(("over", "compiled_in"), [("N, H, W", {"C"}), ("H, W", {"C", "W"})])
def test_the_order_of_inputs_changes_no_specialisation(over, compiled_in):
    for inputs in permutations(["x: [N, C, H, W]", "w: [C]", "mask: [H, W]"]):
        text = f"op f({', '.join(inputs)}) -> y {{ y = (x - mean(x * mask, {over})) * w }}"
        assert model_axes(frontend.check(text, "<test>")["f"]) == compiled_in
