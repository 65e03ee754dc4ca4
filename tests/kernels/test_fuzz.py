"""Random ops, shapes, dtypes and strides. NORMGEN_FUZZ_CASES=n runs the first n seeds."""

import os

import pytest

from tests.kernels.harness import check
from tests.kernels.random_ops import random_case


@pytest.mark.parametrize("seed", range(int(os.environ.get("NORMGEN_FUZZ_CASES", 25))))
def test_a_random_op(device, seed):
    case = random_case(seed)
    try:
        check(device, case.spec, *case.inputs.values(), lay_dy=case.lay_dy, **case.keywords)
    except Exception as error:
        error.add_note(str(case))
        raise
