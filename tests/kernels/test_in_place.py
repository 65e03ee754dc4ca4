"""Outputs that are the memory of an input which is read at other places."""

import numpy as np
import pytest

from tests.kernels.data import normal
from tests.kernels.harness import cases, load, run

ROTARY = """op rotary(x: [T, H, {pairs}], cos: [T, F], sin: [T, F], P = 2) -> y {{
    y = x * cos + x[P = 1 - index(P)] * sin * (2 * index(P) - 1)
}}"""


@pytest.mark.parametrize("pairs", ["(P F)", "(F P)"])
@cases("half", [64, 20], [3, 32, 300])
def test_rotary_in_place(device, pairs, half):
    spec = ROTARY.format(pairs=pairs)
    inputs = normal((37, 5, 2 * half), "bf16"), normal((37, half)), normal((37, half))
    (wanted,), (x, cos, sin) = run(device, spec, *inputs), map(device.put, inputs)
    load(spec)(x, cos, sin, out=x)
    np.testing.assert_array_equal(device.get(x), wanted)
