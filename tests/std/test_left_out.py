"""What the library leaves out stays out, and what it must not leave out is reported."""

import numpy as np
import pytest

import normgen
from normgen import std
from tests.kernels.data import array, normal
from tests.sharded.threads import Host


@pytest.fixture(params=["evaluator", "kernels"])
def host(request):
    return Host if request.param == "evaluator" else request.getfixturevalue("device")


def results_of(host, op, *inputs):
    """The output, and the gradients for ones."""
    y, pullback = op.vjp(*map(host.put, inputs))
    gradients = vars(pullback(host.put(np.ones_like(host.get(y)))))
    return [host.get(each) for each in (y, *gradients.values()) if each is not None]


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("moe_combine", [normal((3, 8)), np.array([[-1, 3]]), array([[np.nan, np.inf]])]),
        ("cross_entropy", [array([[-np.inf] * 2, [np.nan, np.inf]]), np.array([-100, -100])]),
        ("bilinear_warp", [normal((1, 2, 3, 3)), array([[[np.inf, 1]]]), array([[[1, -np.inf]]])]),
    ],
)
def test_results_and_gradients_are_zero(host, op, inputs):
    assert not any(each.any() for each in results_of(host, getattr(std, op), *inputs))


def kv_write(host, slots, caches, **scales):
    q, angles = np.ones((2, 1, 4), np.float32), np.ones((1, 2), np.float32)
    inputs = [q, q, 3 * q, np.zeros(2, np.int64), angles, 0 * angles, np.array(slots)]
    std.qk_norm_rotary_kv_write(*map(host.put, inputs), *caches, **scales)
    normgen.synchronize()


@pytest.mark.parametrize("slot", [17, 8, -2])
def test_a_slot_outside_the_cache_is_reported_and_not_written(host, slot):
    caches = [host.put(np.zeros((2, 4, 1, 4), np.float32)) for _ in "kv"]
    with pytest.raises(normgen.BadIndex):
        kv_write(host, [-1, slot], caches)
    assert not any(host.get(cache).any() for cache in caches)


def test_caches_in_fp8_with_scales():
    caches = [array(np.zeros((2, 4, 1, 4)), "f8e4m3") for _ in "kv"]
    kv_write(Host, [5, -1], caches, k_scale=array([0.5]), v_scale=array(0.25))
    expected = np.zeros((2, 2, 4, 1, 4))
    expected[0, 1, 1], expected[1, 1, 1] = 2, 12
    np.testing.assert_array_equal([array(cache) for cache in caches], expected)
