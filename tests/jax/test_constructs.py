"""Indexed writes, segments, orders, windows and small floats, under `jit` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normgen
from normgen.jax import wrap
from tests.constructs import OPS, arguments
from tests.jax.test_results import check


@pytest.mark.parametrize("name", list(OPS))
def test_results_and_gradients(either, name):
    inputs, keywords = arguments(name)
    check(OPS[name], *inputs, **keywords)


def test_a_write_with_no_output_returns_the_new_state_and_keeps_the_old(either):
    (k, slot, old), _ = arguments("store")
    cache, expected = jnp.array(old), old.copy()
    OPS.store(k, slot, expected)
    for function in (wrap(OPS.store), jax.jit(wrap(OPS.store))):
        nothing, state = function(k, slot, cache)
        assert nothing is None
        np.testing.assert_allclose(state["cache"], expected, rtol=1e-5)
        np.testing.assert_array_equal(cache, old)


def test_a_donated_cache_is_written_where_it_lies(either):
    (k, slot, old), _ = arguments("store")
    cache = jnp.array(old) + 0
    address = cache.unsafe_buffer_pointer()
    _, state = jax.jit(wrap(OPS.store), donate_argnums=2)(k, slot, cache)
    assert state["cache"].unsafe_buffer_pointer() == address
    assert np.sum(np.any(state["cache"] != old, axis=1)) == np.sum(slot >= 0)


def test_no_gradient_flows_through_a_write(evaluator):
    (k, slot, cache), _ = arguments("store")
    gradient = jax.grad(lambda k: wrap(OPS.store)(k, slot, cache)[1]["cache"].sum() + k.sum())(k)
    np.testing.assert_array_equal(gradient, np.ones_like(k))


def test_the_count_of_segments_varies_between_calls(either):
    (x, batch), _ = arguments("centred")
    function = jax.jit(wrap(OPS.centred), static_argnames="G")
    for count in (4, 9):
        expected = jnp.maximum(jax.ops.segment_max(x, batch, count), -9)
        np.testing.assert_array_equal(function(x, batch, G=count)[1], expected)


def test_a_write_under_vmap_and_in_a_scan(evaluator):
    (k, slot, cache), _ = arguments("exchange")
    steps, function, expected = np.stack([k, 2 * k, 3 * k]), wrap(OPS.exchange), cache.copy()

    def step(cache, k):
        y, state = function(k, slot, cache)
        return state["cache"], y

    last, outputs = jax.lax.scan(step, cache, steps)
    np.testing.assert_allclose(outputs, [OPS.exchange(each, slot, expected) for each in steps], rtol=1e-6)
    np.testing.assert_array_equal(last, expected)
    caches, _ = jax.vmap(step, (None, 0))(cache, steps)
    np.testing.assert_array_equal(caches[-1], expected)


@pytest.mark.parametrize("function", [OPS.unpack, wrap(OPS.unpack)], ids=["numpy", "jax"])
@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, np.float32])
def test_4_bit_floats_that_are_not_packed_are_refused(function, dtype):
    (_, scale, weight), _ = arguments("unpack")
    with pytest.raises(normgen.CallError, match=r"`q`.* two to a byte"):
        function(np.ones((5, 16), dtype), scale, weight)
