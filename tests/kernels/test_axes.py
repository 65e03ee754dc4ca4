"""Reductions over any axes, ops that need several kernels, and axes of size zero or one."""

import numpy as np
import pytest

from tests.kernels import data
from tests.kernels.data import normal
from tests.kernels.harness import cases, check, load, run
from tests.kernels.specs import BATCH_NORM, EMBED, GROUP_NORM, LAYER_NORM, RMS_NORM

AXES = [(1,), (1, 2), (0, -1), (0,), (0, 1, 2)]


@cases(
    "axes, shape, lay_out",
    [(axes, (2, 128, 64), data.dense) for axes in AXES[:3]] + [((1,), (3, 5, 7), data.transposed)],
    AXES,
    [(2, 128, 64), (3, 5, 7), (33, 100, 24)],
    [data.dense, data.transposed, data.ragged],
)
def test_layer_norm_over_any_axes(device, axes, shape, lay_out):
    spanned = [shape[axis] for axis in axes]
    spec = f"norm over_axes {{ axes: {list(axes)} }}"
    check(device, spec, lay_out(normal(shape)), normal(spanned), normal(spanned))


REDUCTIONS = ["sum", "mean", "var", "max", "min", "l2"]


@cases("axes", ["A", "ABC"], ["C", "B", "AC"])
def test_every_reduction(device, axes):
    kept = ", ".join(axis for axis in "ABC" if axis not in axes)
    outputs = ", ".join(f"{name}_of: [{kept}]" for name in REDUCTIONS)
    body = "; ".join(f"{name}_of = {name}(x, {', '.join(axes)})" for name in REDUCTIONS)
    check(device, f"op reduce(x: [A, B, C]) -> ({outputs}) {{ {body} }}", normal((70, 9, 20)))


def test_ties_share_the_gradient_and_a_nan_is_kept(device):
    x = data.array([[1, 5, 5, 2], [3, 3, 3, 3], [0, 0, 0, 0]])
    spec = "op peaks(x: [A, B]) -> (top: [A], bottom: [A], length: [A]) {\n"
    spec += "top = max(x, B); bottom = min(x, B); length = l2(x, B) }"
    check(device, spec, x)
    x[1, 2] = np.nan
    assert all(list(np.isnan(result)) == [False, True, False] for result in run(device, spec, x))


@cases("lay_out", [data.dense], [data.transposed])
def test_global_response_norm(device, lay_out):
    spec = """op response(x: [N, ..., C], gamma: [C], beta: [C]) -> y {
        g = l2(x, ...)
        y = gamma * (x * g / (mean(g, C) + 1e-6)) + beta + x
    }"""
    check(device, spec, lay_out(normal((3, 7, 7, 40))), normal(40), normal(40))


CROSSED = """op crossed(x: [A, B]) -> y {
    h = x * rsqrt(mean(x * x, B) + 1e-5)
    y = (h - mean(h, A)) * rsqrt(var(h, A) + 1e-5) + x
}"""


def test_rows_then_columns(device):
    check(device, CROSSED, normal((45, 72)))


def test_in_place_where_a_later_kernel_reads_the_input(device):
    values = normal((45, 72))
    x = device.put(values)
    load(CROSSED)(x, out=x)
    np.testing.assert_array_equal(device.get(x), run(device, CROSSED, values)[0])


def test_an_output_in_another_axis_order(device):
    spec = "op turn(x: [A, B], w: [B, A]) -> y: [B, A] { y = x * w - mean(x, B) }"
    check(device, spec, normal((19, 24)), normal((24, 19)))


def test_positions_and_sizes(device):
    spec = """op masked_mean(x: [B, T, D], lengths: int[B]) -> y: [B, D] {
        y = sum(where(index(T) < lengths, x, 0), T) / maximum(lengths, 1) + size(B, T)
    }"""
    check(device, spec, normal((4, 21, 16)), data.array([0, 1, 20, 21], "i32"))


def test_tensors_with_no_axes(device):
    check(device, "op scalars(a: [], b: []) -> y { y = a * tanh(b) }", data.array(2.0), data.array(0.5))


def test_a_scaled_total(device):
    check(
        device,
        "op total(x: [A, B], s: []) -> y: [] { y = sum(x, A, B) * s }",
        normal((9, 20)),
        data.array(0.5),
    )


@cases("shape", [(1,), (1, 1, 8)], [(8,), (5, 1, 1)])
def test_axes_of_size_one(device, shape):
    check(device, LAYER_NORM, normal(shape), normal(shape[-1]), normal(shape[-1]))


def test_the_stride_of_an_axis_of_size_one_means_nothing(device):
    x = np.lib.stride_tricks.as_strided(normal((4, 8)), (4, 1, 8, 1), (32, 12, 4, 28))
    check(device, "op unit(x: [A, B, C, D]) -> y { y = x - mean(x, B, C) }", x)


def test_no_rows(device):
    result = check(device, RMS_NORM, normal((3, 0, 2520)), normal(2520))
    assert result.outputs[0].shape == result.gradients["x"].shape == (3, 0, 2520)
    assert not result.gradients["weight"].any()


def test_reductions_over_no_elements(device):
    spec = (
        "op empty(x: [A, B]) -> (s: [A], m: [A], top: [A]) { s = sum(x, B); m = mean(x, B); top = max(x, B) }"
    )
    np.testing.assert_array_equal(run(device, spec, normal((2, 0))), [[0, 0], [np.nan] * 2, [-np.inf] * 2])


@cases("shape", [(0, 5, 9)], [(4, 5, 0)])
def test_an_empty_batch_leaves_the_statistics(device, shape):
    before = [normal(5) for _ in range(4)]
    after = [device.put(vector) for vector in before]
    load(BATCH_NORM)(device.put(normal(shape)), *after)
    np.testing.assert_array_equal([device.get(vector) for vector in after], before)


@pytest.mark.parametrize(
    "spec, shapes",
    [(GROUP_NORM, [(0, 64, 3, 3), (64,), (64,)]), (LAYER_NORM, [(4, 0), (0,), (0,)])],
    ids=["no images", "no width"],
)
def test_other_empty_inputs(device, spec, shapes):
    assert check(device, spec, *map(normal, shapes)).outputs[0].shape == shapes[0]


def test_no_indices(device):
    assert not check(device, EMBED, normal((5, 8)), data.indices(0, 5)).gradients["table"].any()
