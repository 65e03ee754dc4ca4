"""Batch, group and instance norm, channels first and last."""

import numpy as np
import pytest

from tests.kernels import data
from tests.kernels.data import normal, positive
from tests.kernels.harness import cases, check, thorough
from tests.kernels.specs import BATCH_NORM, EVAL_BATCH_NORM, GROUP_NORM, STATELESS_BATCH_NORM

FIRST, LAST = LAYOUTS = [data.dense, data.channels_last]
DTYPES = ["f32", "bf16", "f16"]


def affine(shape, dtype="f32"):
    return normal(shape[1], dtype), normal(shape[1], dtype)


def statistics(shape):
    return normal(shape[1]), positive(shape[1])


BATCHES = [
    (8, 16, 7, 7),
    (4, 3, 20, 20),
    (600, 24),
    (2, 8, 96, 96),
    (6, 64, 14, 14),
    (3, 5, 9),
    (2, 6, 3, 4, 5),
]


@cases(
    "shape, lay_out, dtype",
    [
        (BATCHES[0], FIRST, "bf16"),
        (BATCHES[0], LAST, "bf16"),
        (BATCHES[1], FIRST, "f32"),
        (BATCHES[1], LAST, "f16"),
        (BATCHES[2], FIRST, "f32"),
        (BATCHES[3], FIRST, "f32"),
        (BATCHES[3], LAST, "f32"),
    ],
    BATCHES,
    LAYOUTS,
    [*DTYPES, "f64"],
)
def test_batch_norm(device, shape, lay_out, dtype):
    check(device, BATCH_NORM, lay_out(normal(shape, dtype)), *affine(shape), *statistics(shape))


@cases("lay_out", [LAST], LAYOUTS)
def test_batch_norm_in_evaluation(device, lay_out):
    shape = (4, 16, 7, 7)
    check(device, EVAL_BATCH_NORM, lay_out(normal(shape, "f16")), *affine(shape), *statistics(shape))


@cases("lay_out", [LAST], LAYOUTS)
def test_batch_norm_with_residual_and_relu(device, lay_out):
    spec = "norm block { kind: batch; residual: after; activation: relu }"
    shape = (6, 32, 14, 14)
    x, residual = lay_out(normal(shape, "bf16")), lay_out(normal(shape, "bf16"))
    check(device, spec, x, residual, *affine(shape), *statistics(shape))


# The shape, then the count of groups.
GROUPS = [(2, 40, 16, 16, 4), (3, 16, 7, 7, 2), (1, 8, 96, 96, 2), (5, 12, 3), (2, 6, 33, 6), (2, 8, 9, 1)]


@cases(
    "sizes, lay_out, dtype",
    [
        (GROUPS[0], FIRST, "f16"),
        (GROUPS[0], LAST, "f16"),
        (GROUPS[1], FIRST, "f32"),
        (GROUPS[2], LAST, "f32"),
    ],
    GROUPS,
    LAYOUTS,
    DTYPES,
)
def test_group_norm_and_silu(device, sizes, lay_out, dtype):
    *shape, groups = sizes
    spec = "norm group_silu { kind: group; activation: silu }"
    check(device, spec, lay_out(normal(shape, dtype)), *affine(shape, dtype), groups=groups)


@cases(
    "shape, lay_out", [((2, 3, 12, 12, 12), FIRST), ((3, 16, 50), LAST)], BATCHES[:2] + BATCHES[3:], LAYOUTS
)
def test_instance_norm(device, shape, lay_out):
    check(device, "norm instance { kind: instance }", lay_out(normal(shape)), *affine(shape))


@cases("lay_out, lay_dy", [(FIRST, LAST)], [FIRST, LAST, data.shifted, data.padded], [FIRST, data.broadcast])
def test_x_and_dy_in_different_layouts(device, lay_out, lay_dy):
    shape = (8, 16, 7, 7)
    check(device, STATELESS_BATCH_NORM, lay_out(normal(shape)), *affine(shape), lay_dy=lay_dy)


def test_channels_last_is_kept(device):
    shape = (2, 8, 5, 6)
    x = LAST(normal(shape))
    result = check(device, GROUP_NORM, x, *affine(shape), groups=2)
    assert result.outputs[0].strides == result.gradients["x"].strides == x.strides


def test_a_batch_of_one_updates_finite_statistics(device):
    mean, variance = statistics((1, 3))
    result = check(device, BATCH_NORM, normal((1, 3)), *affine((1, 3)), mean, variance)
    assert (result.state["running_mean"] != mean).all()
    assert np.isfinite(result.state["running_var"]).all()


# On a GPU these are what the small shapes above are on the emulator: too much for one block, or for all.
@thorough
@pytest.mark.parametrize("lay_out", LAYOUTS)
@pytest.mark.parametrize("shape", [(32, 64, 28, 28), (64, 512, 7, 7), (16384, 96), (8, 3, 224, 224)], ids=str)
def test_large_batch_norm(device, shape, lay_out):
    x = lay_out(normal(shape, "bf16"))
    check(device, BATCH_NORM, x, *affine(shape), *statistics(shape))


@thorough
@pytest.mark.parametrize("lay_out", LAYOUTS)
@pytest.mark.parametrize("shape, groups", [((2, 320, 32, 32), 32), ((1, 8, 1024, 1024), 2)], ids=str)
def test_large_group_norm(device, shape, groups, lay_out):
    check(device, GROUP_NORM, lay_out(normal(shape)), *affine(shape), groups=groups)
