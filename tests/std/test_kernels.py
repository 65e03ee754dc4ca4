"""The kernels of each built-in op against the reference evaluator, forward and backward."""

import ml_dtypes
import numpy as np
import pytest

import normgen
from normgen.tools.verification import verify
from tests.kernels.harness import cases
from tests.std.cases import CASES

DTYPES = [
    pytest.param(np.float32, id="f32"),
    pytest.param(ml_dtypes.bfloat16, id="bf16", marks=pytest.mark.thorough),
]


@pytest.mark.parametrize("dtype", DTYPES)
@cases("name", list(CASES)[::3], CASES)
def test_kernels_match_the_reference(name, dtype, device):
    case = CASES[name]
    verify(getattr(normgen.std, name), case.arrays(dtype), case.keywords, device.put, device.get)
