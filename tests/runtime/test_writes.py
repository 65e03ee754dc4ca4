"""Which state a call writes, and what a pullback makes of later writes."""

import numpy as np
import pytest

import normgen
from normgen import std
from tests.kernels.data import array, normal
from tests.kernels.harness import load


@pytest.mark.parametrize("first", [True, False])
def test_only_a_write_from_a_reduction_over_nothing_is_skipped(device, first):
    entries = ["x: [N]", "steps: i64[]", "average: []"]
    signature = ", ".join(entries if first else entries[::-1])
    op = load(f"op track({signature}) {{ steps <- steps + 1; average <- mean(x, N) }}")
    for put, get in (np.copy, np.copy), (device.put, device.get):
        state = {"steps": put(np.array(4)), "average": put(array(0.5))}
        op(x=put(normal(0)), **state)
        assert [get(each) for each in state.values()] == [5, 0.5]


@pytest.mark.parametrize("part", [np.s_[1:], np.s_[:, 3:4], np.s_[::-1], np.s_[2:3, 4:]])
def test_a_pullback_sees_a_write_to_any_part_of_its_array(part):
    x = normal((3, 8))
    y, pullback = std.rms_norm.vjp(x)
    std.softmax(normal(x[part].shape), out=x[part])
    with pytest.raises(normgen.CallError, match="needs `x` as it was"):
        pullback(y)


def test_a_pullback_is_not_troubled_by_a_write_between_its_elements_or_before_it():
    whole = normal((3, 16))
    x, beside = whole[:, :8], whole[:, 8:]
    _, earlier = std.rms_norm.vjp(x)
    std.softmax(normal((3, 8)), out=x)
    y, pullback = std.rms_norm.vjp(x)
    expected = pullback(y).x
    std.softmax(normal((3, 8)), out=beside)
    np.testing.assert_array_equal(pullback(y).x, expected)
    with pytest.raises(normgen.CallError, match="needs `x` as it was"):
        earlier(y)


def test_equal_gradients_are_arrays_of_their_own():
    (y, h), pullback = std.add_rms_norm.vjp(normal((3, 8)), normal((3, 8)))
    grads = pullback(y, h)
    half = grads.x * 0.5
    grads.x *= 0.5
    grads.residual *= 0.5
    np.testing.assert_array_equal([grads.x, grads.residual], [half, half])
