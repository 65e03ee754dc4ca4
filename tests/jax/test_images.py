"""Channels-last arrays, against the same op on channels-first ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normgen
from normgen import std
from normgen.jax import wrap

N, H, W, C = 2, 3, 5, 8
IMAGE, CHANNELS = (N, H, W, C), (C,)
STATE = {"weight": CHANNELS, "bias": CHANNELS, "running_mean": CHANNELS, "running_var": CHANNELS}
SHAPES = {
    "group_norm": {"x": IMAGE, "weight": CHANNELS, "bias": CHANNELS},
    "group_norm_silu": {"x": (N, 7, C)},
    "group_norm_add_relu": {"x": IMAGE, "residual": IMAGE},
    "adaptive_group_norm_silu": {"x": IMAGE, "scale": (N, C), "shift": (N, C)},
    "instance_norm": {"x": (N, 2, H, W, C), "weight": CHANNELS},
    "instance_norm_relu": {"x": IMAGE},
    "channel_layer_norm": {"x": IMAGE, "weight": CHANNELS},
    "global_response_norm": {"x": IMAGE, "weight": CHANNELS},
    "local_response_norm": {"x": IMAGE},
    "bilinear_warp": {"image": IMAGE, "row": (N, 4, 6), "column": (N, 4, 6)},
    "batch_norm": {"x": IMAGE} | STATE,
    "batch_norm_relu": {"x": (6, C)} | STATE,
    "batch_norm_add_relu": {"x": IMAGE, "residual": IMAGE} | STATE,
    "batch_norm_eval": {"x": IMAGE} | STATE,
    "masked_batch_norm": {"x": IMAGE} | STATE,
}


def both_ways(name):
    """The op's inputs, and a loss of them by each way to call it."""
    random, op = np.random.default_rng(0), getattr(std, name)
    arrays = {each: random.uniform(0.1, 2, shape).astype(np.float32) for each, shape in SHAPES[name].items()}
    keywords = {"groups": 2} if "group" in name else {}
    keywords |= {"mask": random.random((N, H, W)) > 0.3} if "masked" in name else {}

    def split(result):
        return result if isinstance(result, tuple) else (result, {})

    def direct(given):
        return split(wrap(op, channels_last=True)(**given, **keywords))

    def transposed(given):
        moved = {each: jnp.moveaxis(given[each], -1, 1) for each in given.keys() & {"x", "residual", "image"}}
        y, state = split(wrap(op)(**given | moved, **keywords))
        return jnp.moveaxis(y, 1, -1), state

    return arrays, direct, transposed


def with_gradients(function):
    def run(arrays):
        y, pullback, state = jax.vjp(function, arrays, has_aux=True)
        return y, state, pullback(jnp.cos(3 * y))

    return jax.jit(run)


def assert_close(found, expected):
    for actual, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert actual.shape == right.shape
        np.testing.assert_allclose(actual, right, atol=2e-5 * max(1, np.abs(right).max()))


@pytest.mark.parametrize("name", SHAPES)
def test_each_image_op_of_the_library(evaluator, name):
    arrays, direct, transposed = both_ways(name)
    assert_close(with_gradients(direct)(arrays), with_gradients(transposed)(arrays))


@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
def test_kernels_take_the_buffers_as_they_lie(kernels, name):
    arrays, direct, transposed = both_ways(name)
    compiled = with_gradients(direct).lower(arrays).compile()
    assert not re.search(r"\[2,\d,\d,\d\]\S* (transpose|copy)\(", compiled.as_text())
    with jax.default_device(jax.devices("cpu")[0]):
        expected = with_gradients(transposed)(arrays)
    assert_close(compiled(arrays), expected)


def test_under_vmap_and_a_second_derivative(evaluator):
    arrays, direct, transposed = both_ways("group_norm")

    def results(function):
        def penalty(x):
            slope = jax.grad(lambda x: jnp.sin(function(arrays | {"x": x})[0]).sum())(x)
            return (slope**2).sum()

        return jax.vmap(jax.grad(penalty))(jnp.stack([arrays["x"], arrays["x"] ** 2]))

    assert_close(results(direct), results(transposed))


def test_an_output_with_other_channels_and_a_declared_order(evaluator):
    spec = """op gate(x: [N, C, H, W], w: [C, 1, H, W]) -> y: [N, U, H, W] like_order(x) {
        a, b = split(x * w, C = U + U)
        y = a * b
    }"""
    x, w = jnp.arange(48.0).reshape(1, 3, 4, 4), jnp.arange(48.0).reshape(4, 1, 3, 4)
    scaled = x * jnp.moveaxis(w[:, 0], 0, -1)
    assert_close(wrap(normgen.loads(spec).gate, channels_last=True)(x, w), scaled[..., :2] * scaled[..., 2:])


@pytest.mark.parametrize(
    ("op", "value", "message"),
    [(std.rms_norm, True, r"this one's is `\[..., D\]`"), (std.group_norm, "NHWC", "True or False")],
)
def test_what_is_refused(op, value, message):
    with pytest.raises(normgen.CallError, match=message):
        wrap(op, channels_last=value)
