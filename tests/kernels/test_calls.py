"""Refused calls and pullbacks, on arrays that kernels would write to."""

import numpy as np
import pytest

import normgen
from tests.kernels.data import normal, positive
from tests.kernels.harness import load, same_bits
from tests.kernels.specs import ADD_RMS_NORM, BATCH_NORM, GROUP_NORM, RMS_NORM


def test_statistics_of_the_wrong_length_are_refused_untouched(device):
    before = [normal((4, 3, 5)), normal(3), normal(3), normal(3), positive(1)]
    after = [device.put(values) for values in before]
    with pytest.raises(normgen.CallError, match="running_var"):
        load(BATCH_NORM)(*after)
    assert all(same_bits(device.get(now), then) for now, then in zip(after, before, strict=True))


def test_groups_must_divide_the_channels(device):
    with pytest.raises(normgen.CallError, match=r"(?s)(?=.*\b6\b)(?=.*\b4\b)"):
        load(GROUP_NORM)(device.put(normal((2, 6, 5))), groups=4)


def test_inputs_in_two_places_are_refused(device):
    with pytest.raises(normgen.CallError, match="weight"):
        load(RMS_NORM)(device.put(normal((2, 8))), normal(8))


@pytest.mark.parametrize("dy_given", [True, False])
def test_the_gradient_of_the_stream_alone_passes_through(device, dy_given):
    shape = (11, 768)
    inputs = normal(shape, "bf16"), normal(shape, "bf16"), normal(768, "bf16")
    _, pullback = load(ADD_RMS_NORM).vjp(*map(device.put, inputs))
    dy = device.put(np.zeros_like(inputs[0])) if dy_given else None
    gradients = pullback(dy, device.put(np.ones_like(inputs[0])))
    assert (device.get(gradients.x) == 1).all()
    assert (device.get(gradients.residual) == 1).all()
    assert not device.get(gradients.weight).any()


def test_backward_sees_state_as_it_was(device):
    spec = """op decay(x: [N, C], scale: [C]) -> y {
        y = x * scale
        scale <- scale + mean(x, N)
    }"""
    x, before = normal((40, 8)), normal(8)
    scale = device.put(before)
    y, pullback = load(spec).vjp(device.put(x), scale)
    assert same_bits(device.get(y), x * before)
    np.testing.assert_allclose(device.get(scale), before + x.mean(0), atol=1e-5)
    np.testing.assert_array_equal(
        device.get(pullback(device.put(np.ones_like(x))).x), np.tile(before, (40, 1))
    )
