"""An integer result that does not fit i64 wraps around, as in NumPy and PyTorch."""

import numpy as np
import pytest

from tests.kernels.harness import load, run

TOP = 2**63 - 1
A = np.array([TOP, -TOP - 1, 2**62, 3_037_000_500, -7, 0])
RESULTS = {
    "a + 1 > a": A + 1 > A,
    "a - 1 < a": A - 1 < A,
    "a * a >= 0": A * A >= 0,
    "-a > 0": -A > 0,
    "a * 2 // 2": A * 2 // 2,
    "a * 6364136223846793005 + 1 >> 33": A * 6364136223846793005 + 1 >> 33,
    "index(N) * 4611686018427387904 >= 0": np.arange(len(A)) * 2**62 >= 0,
    f"a + ({TOP} + 2)": A - TOP,
    f"a + {TOP} + {TOP}": A - 2,
    "a * 4294967296 * 4294967297": A * 2**32,
    "cumsum(relu(a), N) >= 0": np.maximum(A, 0).cumsum() >= 0,
    "a * 0 + (sum(relu(a), N) >= 0)": A * 0 + (np.maximum(A, 0).sum() >= 0),
}


@pytest.mark.parametrize("formula", RESULTS)
def test_kernels_and_the_evaluator_wrap_alike(device, formula):
    spec = f"op f(a: i64[N]) -> y: i64[N] {{ y = {formula} }}"
    np.testing.assert_array_equal(load(spec)(A), RESULTS[formula])
    np.testing.assert_array_equal(run(device, spec, A)[0], RESULTS[formula])
