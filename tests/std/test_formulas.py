"""The built-in ops, on the reference evaluator, against PyTorch in float64."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import normgen
from tests.std.cases import CASES, EPS, RUNNING, STATE, Case, as_tensor, as_tuple


def assert_matches(actual: np.ndarray, expected: torch.Tensor, label: str):
    assert f"torch.{actual.dtype}" == str(expected.dtype), label
    assert actual.shape == expected.shape, label
    relative = 2e-7 if expected.dtype == torch.float32 else 1e-10
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.detach().double().numpy(), relative, 1e-11, err_msg=label
    )


def compare(op, case):
    arrays = case.arrays()
    wrt = tuple(name for name, array in arrays.items() if array.dtype.kind == "f" and name not in STATE)
    tensors = {name: as_tensor(array).requires_grad_(name in wrt) for name, array in arrays.items()}
    expected = as_tuple(case.formula(*tensors.values()))

    plain = op(*case.arrays().values(), **case.keywords)
    training, pullback = op.vjp(*arrays.values(), wrt=wrt, **case.keywords)
    for outputs in (plain, training):
        for position, (actual, wanted) in enumerate(zip(as_tuple(outputs), expected, strict=True)):
            assert_matches(actual, wanted, f"output {position}")
    for name, array in arrays.items():
        assert_matches(array, tensors[name], f"{name} after the call")

    rng = np.random.default_rng(1)
    cotangents = [rng.standard_normal(output.shape) if output.requires_grad else None for output in expected]
    pairs = [(output, seed) for output, seed in zip(expected, cotangents, strict=True) if seed is not None]
    if not pairs:
        return  # only quantized values and their scales
    sum((output * torch.from_numpy(seed)).sum() for output, seed in pairs).backward()
    gradients = pullback(*cotangents)
    for name in wrt:
        wanted = torch.zeros_like(tensors[name]) if tensors[name].grad is None else tensors[name].grad
        assert_matches(getattr(gradients, name), wanted, f"gradient of {name}")


def test_every_op_has_a_case_and_a_line_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    assert sorted(CASES) == dir(normgen.std) == sorted(re.findall(r"^\| `(\w+)`", manual, re.MULTILINE))


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name):
    compare(getattr(normgen.std, name), CASES[name])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("batch_norm", (7, 6)),
        *[(name, (2, 6, 9)) for name in ("batch_norm", "group_norm", "instance_norm")],
        *[(name, (2, 6, 3, 2, 4)) for name in ("batch_norm", "group_norm", "instance_norm")],
    ],
)
def test_image_norms_take_any_number_of_spatial_axes(name, shape):
    compare(getattr(normgen.std, name), replace(CASES[name], inputs=CASES[name].inputs | {"x": shape}))


@pytest.mark.parametrize(
    ("name", "neutral"),
    [
        ("layer_norm", {"weight": 1, "bias": 0}),
        ("gemma_rms_norm", {"weight": 0}),
        ("batch_norm", {"weight": 1, "bias": 0}),
        ("group_norm", {"weight": 1, "bias": 0}),
    ],
)
def test_weight_and_bias_may_be_none(name, neutral):
    case = CASES[name]
    arrays = case.arrays()
    filled = arrays | {key: np.full_like(arrays[key], value) for key, value in neutral.items()}
    expected = case.formula(*map(torch.tensor, filled.values()))
    actual = getattr(normgen.std, name)(*(arrays | dict.fromkeys(neutral)).values(), **case.keywords)
    assert_matches(actual, expected, "y")


def test_cross_entropy_takes_masked_logits_and_pytorch_s_defaults():
    def logits(rng):
        return np.where(np.arange(8) % 3 == 2, -np.inf, rng.normal(size=(4, 8)))

    inputs = {"logits": logits, "labels": lambda rng: np.array([0, -100, 7, 4])}
    compare(normgen.std.cross_entropy, Case(inputs, partial(F.cross_entropy, reduction="none"), {}))


def to_bf16(tensor):
    return tensor.to(torch.bfloat16).double()


def bf16_inputs(name):
    arrays = CASES[name].arrays(ml_dtypes.bfloat16).values()
    return list(arrays), [torch.from_numpy(array.astype(np.float64)) for array in arrays]


def test_llama_rounds_before_the_weight():
    arrays, (x, weight) = bf16_inputs("llama_rms_norm")
    normed = CASES["rms_norm"].formula(x)
    actual = normgen.std.llama_rms_norm(*arrays, eps=EPS).astype(np.float64)
    np.testing.assert_array_equal(actual, to_bf16(to_bf16(normed) * weight))
    assert not np.array_equal(actual, to_bf16(normed * weight))


@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_fused_add_normalizes_the_rounded_stream(norm):
    arrays, (x, residual, *affine) = bf16_inputs(f"add_{norm}")
    y, h = getattr(normgen.std, f"add_{norm}")(*arrays, eps=EPS)
    stream = to_bf16(x + residual)
    np.testing.assert_array_equal(h.astype(np.float64), stream)
    np.testing.assert_array_equal(y.astype(np.float64), to_bf16(CASES[norm].formula(stream, *affine)))


@pytest.mark.parametrize("name", ["layer_norm_residual_bias", "layer_norm_residual_bias_post"])
def test_lightseq_overwrites_its_input_with_the_stream(name):
    arrays = CASES[name].arrays()
    expected_y, expected_stream = CASES[name].formula(*map(torch.tensor, arrays.values()))
    y, _ = getattr(normgen.std, name)(*arrays.values(), eps=EPS, out=(None, arrays["x"]))
    assert_matches(y, expected_y, "y")
    assert_matches(arrays["x"], expected_stream, "x")


@pytest.mark.parametrize("name", ["rms_norm_fp8", "rms_norm_int8"])
def test_a_row_of_zeros_quantizes_to_zeros(name):
    y, scale = getattr(normgen.std, name)(np.zeros((1, 8), np.float32))
    assert not y.astype(np.float32).any()
    assert 0 < scale.item() < np.inf


def test_masked_batch_norm_ignores_nan_in_the_padding():
    case = CASES["masked_batch_norm"]
    clean, padded = case.arrays(), case.arrays()
    padded["x"] = np.where(padded["mask"][:, None], padded["x"], np.nan)
    results = []
    for arrays in (clean, padded):
        y, pullback = normgen.std.masked_batch_norm.vjp(*arrays.values(), wrt=("x", "weight"))
        gradients = pullback(np.cos(y))
        results.append([y, gradients.x, gradients.weight, arrays["running_mean"], arrays["running_var"]])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, equal_nan=False)


def test_masked_batch_norm_keeps_its_statistics_when_all_is_padding():
    case = CASES["masked_batch_norm"]
    arrays = case.arrays()
    arrays["mask"][:] = False
    assert not normgen.std.masked_batch_norm(*arrays.values()).any()
    for name in RUNNING:
        np.testing.assert_array_equal(arrays[name], case.arrays()[name])
