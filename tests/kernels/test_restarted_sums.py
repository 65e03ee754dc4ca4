"""What is not finite stays in its stretch of a sum that starts afresh, as in the gradient of `cummax`."""

import numpy as np
import pytest
import torch

import normgen
from normgen.cli import main
from tests.kernels.harness import check, run

SPECIAL = np.float32([np.inf, -np.inf, np.nan])


def with_special_values(length):
    values = np.random.default_rng(0).integers(-4, 5, (2, length)).astype(np.float32)
    values[:, length // 3 :: length // 5] = np.resize(SPECIAL, values[:, length // 3 :: length // 5].shape)
    return values


def rising(length):
    return (np.random.default_rng(1).normal(size=(2, length)) + np.arange(length) / 4).astype(np.float32)


def gradient_in_pytorch(function, x, dy):
    source = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(getattr(torch, function)(source, 1).values, source, torch.tensor(dy))[
        0
    ].numpy()


@pytest.mark.parametrize("function, length", [("cummax", 15), ("cummin", 700), ("cummax", 70_001)])
def test_the_gradient_of_a_running_extreme_is_that_of_pytorch(device, function, length):
    x, dy = rising(length) * (1 if function == "cummax" else -1), with_special_values(length)
    spec = f"op f(x: [N, T]) -> y {{ y = {function}(x, T) }}"
    found = check(device, spec, x, lay_dy=lambda _: dy)
    np.testing.assert_array_equal(found.gradients["x"], gradient_in_pytorch(function, x, dy))


def test_a_false_condition_starts_a_linear_scan_afresh(device):
    x, goes_on = with_special_values(300), np.arange(600).reshape(2, 300) % 10 != 0
    (y,) = run(device, "op f(x: [N, T], on: bool[N, T]) -> y { y = linear_scan(on, x, T) }", x, goes_on)
    np.testing.assert_array_equal(y, x.reshape(2, 30, 10).cumsum(2).reshape(x.shape))


def test_the_written_out_gradient_is_the_same(tmp_path, capsys):
    (path := tmp_path / "peak.norm").write_text("op f(x: [N, T]) -> y { y = cummax(x, T) }")
    assert main(["expand", str(path), "--backward"]) == 0
    backward = normgen.loads(capsys.readouterr().out).f_backward
    x, dy = rising(40), with_special_values(40)
    np.testing.assert_array_equal(backward(x, dy), gradient_in_pytorch("cummax", x, dy))
