"""Values at which norm kernels are known to go wrong."""

import numpy as np

from tests.kernels import data
from tests.kernels.data import array, normal
from tests.kernels.harness import cases, check, run
from tests.kernels.specs import ADD_RMS_NORM, LAYER_NORM, RMS_NORM, RMS_NORM_FP8, STATELESS_BATCH_NORM


def test_a_large_mean_with_a_small_spread(device):
    (y,) = check(device, LAYER_NORM, array([40000, 40001, 40002, 40003])).outputs
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@cases("shape", [(3, 768), (3000, 4)], [(2, 40_000), (64, 8, 500)])
def test_a_large_mean_and_an_outlier_first(device, shape):
    x = normal(shape, mean=10_000)
    spec = LAYER_NORM if shape[0] < 10 else STATELESS_BATCH_NORM
    check(device, spec, x)
    x[0, 0] = -1e6
    check(device, spec, x)


def test_a_constant_row_gives_zeros(device):
    assert not run(device, LAYER_NORM, np.full((3, 768), 1234.567, np.float32))[0].any()


@cases("lay_out", [data.dense], [data.channels_last])
def test_constant_channels_give_zeros(device, lay_out):
    x = np.broadcast_to(array([1e10, 1.1e10, -0.9e10])[:, None], (7, 3, 1001))
    assert not run(device, STATELESS_BATCH_NORM, lay_out(x))[0].any()


def test_no_square_is_formed_in_f16(device):
    x = array(np.full((1, 64), 8000), "f16")
    assert (run(device, ADD_RMS_NORM, x, x, array(np.ones(64), "f16"))[0] == 1).all()


def test_one_plus_a_small_bf16_weight(device):
    (y,) = run(
        device, "norm gemma { kind: rms; weight_offset: 1 }", array([1, 1]), array([2**-9] * 2, "bf16")
    )
    np.testing.assert_allclose(y, 1 + 2**-9, rtol=2e-6)


def test_a_zero_weight_has_a_gradient(device):
    gradients = check(device, RMS_NORM, normal((5, 4)), array([1, 0, 1, 1])).gradients
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    assert gradients["weight"][1] != 0


def test_a_nan_stays_in_its_channel(device):
    x = normal((4, 2))
    x[1, 0] = np.nan
    (y,) = check(
        device, "norm block { kind: batch; mode: stateless; activation: relu }", x, backward=False
    ).outputs
    assert np.isnan(y[:, 0]).all()
    assert np.isfinite(y[:, 1]).all()


def test_a_row_of_zeros_in_fp8(device):
    y, scale = run(device, RMS_NORM_FP8, array(np.zeros((7, 256)), "bf16"), normal(256, "bf16"))
    assert not array(y).any()
    assert np.isfinite(scale).all()
