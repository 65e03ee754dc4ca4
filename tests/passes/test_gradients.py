"""Derived gradients against finite differences and, at ties and singularities, against stated values."""

import random

import numpy as np
import pytest

from normgen.ir.dtypes import DType
from normgen.ir.graph import walk
from normgen.ir.nodes import Scatter
from normgen.ir.primitives import PRIMITIVES
from tests.passes.helpers import ADD_RMS_NORM, BATCH_NORM, LAYER_NORM, Case, formula

STEP = 1e-6
REDUCTIONS = ("sum", "mean", "var", "max", "min", "l2")
WIDE = "x: [N, C, D], z: [N, C, D], w: [D], c: [C], r: [N], s: []"


def check_against_differences(text, seed=0):
    case = Case(text, DType.F64)
    arrays = case.arrays(seed)
    gradients, reference = case.gradients(arrays), case.run(case.reference, arrays)

    def loss(name, step):
        outputs = case.run(case.forward, arrays | {name: arrays[name] + step})
        return sum((outputs[output] * arrays[f"d.{output}"]).sum() for output in case.cotangents)

    for name in case.wrt:
        gradient = gradients[f"d.{name}"]
        assert np.isfinite(gradient).all(), text
        np.testing.assert_allclose(gradient, reference[f"d.{name}"], rtol=1e-11, atol=1e-11, err_msg=text)
        for direction in np.random.default_rng(seed + 1).normal(size=(2, *gradient.shape)):
            difference = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
            assert (gradient * direction).sum() == pytest.approx(difference, rel=1e-5, abs=1e-6), (name, text)


@pytest.mark.parametrize(
    ("positions", "is_roll"),
    [
        ("D = (index(D) + 2) % size(D)", True),
        ("D = (7 + index(D)) % size(D), N = (index(N) - 1) % size(N)", True),
        ("(C D) = (index((C D)) - 4) % size(C, D)", True),
        ("(D C) = (index((D C)) + 1) % size(C, D)", True),
        ("D = (index(D) + index(N)) % size(D)", True),
        ("(C D) = (index((D C)) + 1) % size(C, D)", False),
        ("D = (index(D) + index(D) // 2) % size(D)", False),
        ("D = (index(D) + 2) % size(D) // 2", False),
        ("D = (index(D) + 2) % size(C)", False),
        ("D = (index(D) + index(N)) % size(D), N = (index(N) + index(D)) % size(N)", False),
    ],
)
def test_only_a_roll_is_rolled_back(positions, is_roll):
    text = formula(f"y = (x * w)[{positions}] * z", WIDE)
    check_against_differences(text)
    assert any(isinstance(node, Scatter) for node in walk(Case(text).backward.stores.values())) != is_roll


def gradients_at(body, dy=None, **arrays):
    case = Case(formula(body, ", ".join(f"{name}: [D]" for name in arrays)), sizes={"D": len(arrays["x"])})
    arrays = {name: np.float32(values) for name, values in arrays.items()}
    arrays["d.y"] = np.ones_like(arrays["x"]) if dy is None else np.float32(dy)
    return {name[2:]: gradient for name, gradient in case.gradients(arrays).items()}


@pytest.mark.parametrize("name", [n for n, p in PRIMITIVES.items() if p.callable_in_spec and n != "detach"])
def test_each_function(name):
    needs_positive = name in ("rsqrt", "sqrt", "log", "log2", "log1p")
    first = "x * x + 0.1" if needs_positive else "x > 0" if name == "where" else "x"
    arguments = [first, "z", "w"][: PRIMITIVES[name].arity]
    check_against_differences(formula(f"y = z * {name}({', '.join(arguments)})", WIDE))


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = x {operator} {other}" for operator in "+-*/" for other in "xzwcs"),
        *(f"y = (x * x + 1) ** {power}" for power in (0, 1, 2, 3, 4, 7, -1, -2, 0.5, -0.5, 1.7, "z", "w")),
        *(f"y = z * {f}(x, {over})" for f in REDUCTIONS for over in ("D", "N, D")),
        "y = -x + 2 ** z + 1 / sqrt(w * w + 1)",
        "y = x + sum(w, D) * mean(c, C)",
        "y = x * index(D) / size(N, C)",
        "y = x * (z > 0) * 3e-30 * 1e30",
        "d = x - mean(x, D); y = d / (l2(d, D) + 0.1) * w",
        "d = x - mean(x, D); y = d * rsqrt(sum(d ** 2, D) / (size(D) - 1))",
        "m = mean(x, D); y = (x - m) * rsqrt(mean(x * x, D) - m * m + 1)",
        "h = x * w + c; y = (h - mean(h, N, D)) / sqrt(var(h, N, D) + s * s) * c + r",
        "a = (x - mean(x, D)) * rsqrt(var(x, D)) * w; y = (a - mean(a, D)) * rsqrt(var(a, D))",
        "g = l2(x, N, D); y = x * (g / (mean(g, C) + 1e-6)) * c + x",
        "e = exp(x - max(x, D)); y = e / sum(e, D)",
        "y = dropout(x * w, 0.4, seed) * z",
        "y = x[D = size(D) - 1 - index(D)] * z",
        "y = (x * w)[D = index(D) + 2 else 0] + z[D = index(D) - 1 else 3] + x[C = 1 + index(C) else 0]",
        "y = x * x[D = 0] + w[D = index(C)]",
        "y = x[D = index(D) * index(C) else 0]",
        "y = z * mean(x, D)[C = minimum(index(N), 2)]",
    ],
)
def test_formulas(body):
    check_against_differences(formula(body, f"{WIDE}, seed: int"))


@pytest.mark.parametrize(
    "text",
    [
        LAYER_NORM,
        BATCH_NORM,
        ADD_RMS_NORM,
        formula("y = table[V = ids]", "table: [V, D], ids: int[...]", "y: [..., D]"),
        formula("y = x[K = i]", "x: [N, K], i: int[N, J]", "y: [N, J]"),
        formula("y = x[K = i]", "x: [N, K], i: int[N, K]"),
        formula("y = sum(x, D)", "x: [N, D], like_this: [N, J]", "y: [N, J]"),
        formula("y = x * m; m <- m + mean(x, N)", "x: [N, C], m: [C]"),
        formula(
            "y = silu((x - mean(x, K, ...)) * rsqrt(var(x, K, ...) + 1e-5) * w)",
            "x: [N, (G K), ...], w: [(G K)], G = 2",
        ),
    ],
)
def test_ops(text):
    check_against_differences(text)


def random_body(rng):
    """A few statements, each of which combines earlier values and keeps them of moderate size."""
    axes = {"x": "NCD", "z": "NCD", "w": "D", "c": "C", "r": "N", "s": ""}
    lines = []
    for number in range(rng.randint(3, 9)):
        a, b = rng.choice([*axes][-3:] if number else "xz"), rng.choice([*axes])
        over = ", ".join(rng.sample(axes[a], rng.randint(1, len(axes[a])))) if axes[a] else None
        choices = [f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * {a} * 0.3", f"tanh({a}) * {b}"]
        choices += [f"{a} / ({b} ** 2 + 1)", f"{b} / sqrt({a} * {a} + 1)", f"where({b} > 0.1, {a}, -{b})"]
        if over:
            choices += [f"{a} - mean({a}, {over})", f"{a} * rsqrt(var({a}, {over}) + 1)"] * 2
            choices += [f"{a} + {b} * sum({a}, {over}) * 0.1", f"{a} / (l2({a}, {over}) + 1)"]
        line = rng.choice(choices)
        used = [name for name in (a, b) if name in line.replace("(", " ").replace(",", " ").split()]
        axes[f"v{number}"] = "".join(axis for axis in "NCD" if any(axis in axes[name] for name in used))
        lines.append(f"v{number} = {line}")
    return "; ".join([*lines, f"y = z + {' + '.join(rng.sample([*axes], 2))} + v{len(lines) - 1}"])


@pytest.mark.parametrize("seed", range(60))
def test_random_formulas(seed):
    check_against_differences(formula(random_body(random.Random(seed)), WIDE), seed)


@pytest.mark.parametrize(
    ("body", "inputs", "wanted"),
    [
        ("y = relu(x)", {"x": [0, np.nan, -1]}, {"x": [0, 1, 0]}),
        ("y = abs(x)", {"x": [0, -2]}, {"x": [0, -1]}),
        ("y = maximum(x, z)", {"x": [1, np.nan, 0], "z": [1, 0, 2]}, {"x": [0.5, 1, 0], "z": [0.5, 1, 1]}),
        ("y = minimum(x, z)", {"x": [1, 0], "z": [1, 2]}, {"x": [0.5, 1], "z": [0.5, 0]}),
        ("y = clamp(x, 0, 1)", {"x": [0, 1, 2, np.nan]}, {"x": [1, 1, 0, 0]}),
        ("y = x * 0 + max(x, D)", {"x": [2, 1, 2]}, {"x": [1.5, 0, 1.5]}),
        ("y = x + l2(x, D)", {"x": [0, 0]}, {"x": [1, 1]}),
        ("y = x ** z", {"x": [0, 0], "z": [0, 2]}, {"x": [0, 0], "z": [0, 0]}),
        ("y = x * detach(x)", {"x": [3]}, {"x": [3]}),
        ("y = f8e4m3(x) * 2 + i32(x)", {"x": [1000]}, {"x": [2]}),
    ],
)
def test_ties_and_kinks(body, inputs, wanted):
    for name, gradient in gradients_at(body, **inputs).items():
        np.testing.assert_array_equal(gradient, wanted[name])


@pytest.mark.parametrize(
    "singular",
    [
        "sqrt(x)",
        "rsqrt(x)",
        "log(x)",
        "log2(x)",
        "1 / x",
        "x ** -2",
        "x ** 0.3",
        "log(x) ** 2",
        "x ** x",
        "x / sum(x, D)",
        "x / sqrt(sum(x, D))",
        "log(x) / sum(x + 1, D)",
        "rsqrt(var(x, D))",
    ],
)
def test_where_guards_a_singularity(singular):
    np.testing.assert_array_equal(gradients_at(f"y = where(x > 0, {singular}, x)", x=[0, 0])["x"], [1, 1])


def test_an_unguarded_singularity_is_not_hidden():
    assert gradients_at("y = sqrt(x)", x=[0, 0], dy=[1, 0])["x"].tolist() == [np.inf, 0]


@pytest.mark.parametrize(("text", "empty"), [(BATCH_NORM, "N"), (LAYER_NORM, "...")])
def test_an_empty_batch_gives_zero_weight_gradients(text, empty):
    case = Case(text, sizes={empty: 0})
    gradients = case.gradients(case.arrays())
    assert gradients["d.x"].size == 0
    assert gradients["d.weight"].size and not gradients["d.weight"].any() and not gradients["d.bias"].any()


def test_a_bad_index_gets_no_gradient_and_no_second_report():
    case = Case(formula("y = x[V = i] * w", "x: [V], i: int[J], w: [J]", "y: [J]"), sizes={"V": 2, "J": 3})
    ones = np.ones(3, np.float32)
    gradients = case.run(case.backward, {"x": ones[:2], "i": np.int64([-1, 1, 2]), "w": ones, "d.y": ones})
    assert gradients["d.x"].tolist() == [0, 1]
    np.testing.assert_array_equal(gradients["d.w"], [np.nan, 1, np.nan])


def test_a_missing_cotangent_is_zero_and_accumulation_adds():
    case = Case(ADD_RMS_NORM, DType.BF16)
    backward = case.training.backward({"h": DType.BF16}, {"weight": DType.F32})
    arrays = case.arrays() | {"acc.weight": np.float32([1.001, 2, 3, 4, 5])}
    gradients = case.run(backward, arrays)
    np.testing.assert_array_equal(gradients["d.x"], arrays["d.h"])
    np.testing.assert_array_equal(gradients["d.weight"], arrays["acc.weight"], strict=True)
