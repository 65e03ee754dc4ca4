"""What the short forms and the composite functions compute, against formulas in NumPy."""

import numpy as np
import pytest

import normgen
from tests.frontend.support import op_text

SHAPE = (2, 6, 4, 8)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def norm(options):
    return normgen.loads(f"norm f {{ {options} }}").f


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def along(values, axes):
    """Lays a weight out to broadcast against an array of `SHAPE`."""
    return values.reshape([size if axis in axes else 1 for axis, size in enumerate(SHAPE)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("axes", [[-1], [0], [1], [1, 2], [2, 1], [0, -1], [-1, 1], [-3], [0, 1, 2, 3]])
def test_layer_and_rms_over_any_axes(axes):
    places = tuple(sorted(axis % len(SHAPE) for axis in axes))
    x = random(*SHAPE)
    weight, bias = (random(*(SHAPE[axis] for axis in places), seed=seed) for seed in (1, 2))
    expected = standardized(x, places) * along(weight, places) + along(bias, places)
    assert_close(norm(f"axes: {axes}")(x, weight, bias), expected)
    expected = x / np.sqrt((x * x).mean(places, keepdims=True) + 1e-6) * along(weight, places)
    assert_close(norm(f"kind: rms; axes: {axes}")(x, weight), expected)


@pytest.mark.parametrize("channel", [0, 1, 2, -1, -2])
@pytest.mark.parametrize("kind", ["batch; mode: stateless", "instance", "group; groups: 2"])
def test_image_norms_at_any_channel(kind, channel):
    x, weight, at = random(*SHAPE), random(SHAPE[channel]), channel % len(SHAPE)
    if kind.startswith("group"):
        split = x.reshape(*SHAPE[:at], 2, -1, *SHAPE[at + 1 :])
        expected = standardized(split, tuple(set(range(1, split.ndim)) - {at})).reshape(SHAPE)
    else:
        expected = standardized(x, tuple(set(range(kind == "instance", x.ndim)) - {at}))
    assert_close(norm(f"kind: {kind}; channel: {channel}")(x, weight), expected * along(weight, [at]))


def test_groups_is_a_keyword():
    x = random(2, 6, 5)
    assert_close(norm("kind: group")(x, groups=3), standardized(x.reshape(2, 3, 10), 2).reshape(x.shape))


def test_batch_norm_updates_its_statistics_and_then_uses_them():
    x, mean, var = random(5, 3, 4), np.zeros(3), np.ones(3)
    assert_close(norm("kind: batch; momentum: 0.25")(x, None, None, mean, var), standardized(x, (0, 2)))
    assert_close(mean, 0.25 * x.mean((0, 2)))
    assert_close(var, 0.75 + 0.25 * x.var((0, 2), ddof=1))
    y = norm("kind: batch; mode: eval; affine: none")(x, mean, var)
    assert_close(y, (x - mean[:, None]) / np.sqrt(var[:, None] + 1e-5))


X, R, B = random(3, 8), random(3, 8, seed=1), random(8)
OF_X, OF_SUM = standardized(X, 1), standardized(X + R, 1)


@pytest.mark.parametrize(
    ("options", "inputs", "expected"),
    [
        ("residual: true", (X, R), (OF_SUM, X + R)),
        ("residual: true; post_ln: true", (X, R), OF_SUM),
        ("residual: true; residual_bias: true", (X, R, B), (OF_SUM, X + R + B)),
        ("residual_bias: true", (X, B), (OF_X, X + B)),
        ("residual_bias: true; post_ln: true", (X, B), (OF_X, OF_X + B)),
        ("residual: after; activation: relu", (X, R), np.maximum(OF_X + R, 0)),
    ],
)
def test_residuals_and_the_stream(options, inputs, expected):
    assert_close(norm(f"affine: none; {options}")(*inputs), expected)


def test_the_stream_keeps_the_dtype_of_the_residual():
    y, stream = norm("kind: rms; residual: true")(X.astype(np.float16), R.astype(np.float32))
    assert (y.dtype, stream.dtype) == (np.float16, np.float32)


def test_an_offset_is_added_to_a_weight_that_is_given():
    op = norm("weight_offset: 1")
    assert_close(op(X, B), OF_X * (1 + B))
    assert_close(op(X), OF_X)


@pytest.mark.parametrize("dim", [0, 1, 3, -1, -2])
def test_gather_along_any_dim(dim):
    x = (random(*SHAPE) * 100).astype(np.int16)
    shape = list(SHAPE)
    shape[dim] = 5
    index = np.random.default_rng(0).integers(SHAPE[dim], size=shape)
    y = normgen.loads(f"gather pick {{ dim: {dim} }}").pick(x, index)
    np.testing.assert_array_equal(y, np.take_along_axis(x, index, dim), strict=True)


def test_l2_has_a_zero_gradient_at_zero():
    op = normgen.loads(op_text("y = l2(x, D)", "x: [N, D]", "y: [N]")).f
    y, pullback = op.vjp(np.array([[0.0, 0.0], [3.0, 4.0]]))
    assert_close(y, [0, 5])
    assert_close(pullback(np.ones(2)).x, [[0, 0], [0.6, 0.8]])


def dropouts(shape):
    body = "y = dropout(x, p, seed); z = dropout(x, p, seed)"
    return normgen.loads(op_text(body, f"x: {shape}, p, seed: int", "(y, z)")).f


def test_a_mask_depends_on_seed_dropout_and_position_alone():
    y, z = dropouts("[N, ..., D]")(np.ones((4, 5, 6, 10)), p=0.25, seed=7)
    assert_close(np.unique(y), [0, 4 / 3])
    assert 0.2 < (y == 0).mean() < 0.3
    assert (y != z).any()
    np.testing.assert_array_equal(dropouts("[D]")(np.ones(y.size), p=0.25, seed=7)[0], y.ravel())
    assert (dropouts("[D]")(np.ones(y.size), p=0.25, seed=8)[0] != y.ravel()).any()


def test_dropping_everything_gives_zeros_both_ways():
    (y, _), pullback = dropouts("[D]").vjp(B, p=1.0, seed=1)
    np.testing.assert_array_equal(y, np.zeros(8))
    np.testing.assert_array_equal(pullback(B, None).x, np.zeros(8))
