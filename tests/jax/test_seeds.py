"""Seeds that JAX traces, against the same seeds as Python numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normgen
from normgen import std
from normgen.jax import custom_call, wrap

X = np.random.default_rng(0).uniform(1, 2, (6, 32)).astype(np.float32)


def branch(op):
    """What is left of `x` after the op's dropout."""
    return lambda x, seed: wrap(op)(x, jnp.zeros_like(x), seed=seed, p=0.5)[1]


@pytest.mark.parametrize("name", ["dropout_add_rms_norm", "dropout_add_layer_norm"])
def test_one_program_serves_every_seed_with_its_own_mask_and_gradient(either, name, monkeypatch):
    op, lowered, create = getattr(std, name), [], custom_call._Callback.__init__
    monkeypatch.setattr(custom_call._Callback, "__init__", lambda *each: lowered.append(1) or create(*each))

    @jax.jit
    def step(seed):
        outputs, pullback = jax.vjp(lambda x: wrap(op)(x, X[::-1], seed=seed, p=0.25), X)
        return outputs, pullback((X, X))[0]

    for seed in (0, 7, -3, 2**31 - 1):
        (y, h), gradient = step(seed)
        expected, pullback = op.vjp(X, X[::-1], seed=seed, p=0.25)
        np.testing.assert_allclose([y, h, gradient], [*expected, pullback(X, X)["x"]], atol=1e-5)
    assert len(lowered) == 2  # forward and backward


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, jnp.uint32, jnp.int16])
def test_keys_and_other_integers_are_seeds(evaluator, make):
    drop = jax.jit(branch(std.dropout_add_rms_norm))
    first, again, other = (np.asarray(drop(X, make(seed))) == 0 for seed in (1, 1, 2))
    assert (first == again).all()
    assert 0.3 < first.mean() < 0.7
    assert 0.3 < (first != other).mean() < 0.7


def test_a_seed_for_each_step_of_a_scan_and_each_element_of_a_batch(evaluator):
    drop, seeds = branch(std.dropout_add_rms_norm), jnp.arange(3)
    expected = np.stack([drop(X, int(seed)) for seed in seeds])
    np.testing.assert_array_equal(jax.vmap(drop, (None, 0))(X, seeds), expected)
    np.testing.assert_array_equal(jax.lax.map(lambda seed: drop(X, seed), seeds), expected)


def test_a_seed_of_64_bits_keeps_them_all(evaluator):
    drop = branch(std.dropout_add_rms_norm)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(drop(X, jnp.int64(2**40 + 5)), drop(X, 2**40 + 5))


def test_an_input_that_is_a_seed_takes_a_key(evaluator):
    noise = wrap(normgen.loads("op noise(x: [N], seed: int[]) -> y { y = x + uniform(seed, N) }").noise)
    bits = jax.random.bits(jax.random.key(4))
    np.testing.assert_array_equal(noise(X[0], jax.random.key(4)), noise(X[0], bits.view(jnp.int32)))


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        (lambda: jnp.float32(1), "`seed` is f32"),
        (lambda: jnp.arange(3), r"`seed: \[\]` of shape \[3\]"),
        (lambda: jax.random.split(jax.random.key(0)), "one key"),
    ],
)
def test_what_is_no_seed(evaluator, seed, message):
    with pytest.raises(normgen.CallError, match=message):
        branch(std.dropout_add_rms_norm)(X, seed())
