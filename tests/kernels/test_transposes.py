"""Kernels whose tensors are contiguous along different axes, which threads transpose in their registers."""

import re

import pytest

from normgen.ir.dtypes import DType
from normgen.runtime.inspection import call_pass, vjp_passes
from tests.kernels import data
from tests.kernels.harness import cases, check, load
from tests.runtime.recording import RecordingDevice

SPECS = {
    "norm": """use std
    op turned(x: [C, T], w: [C]) -> y: [(T C)] { y = standardize(x, C) * w }""",
    "cast": """op turned(x: [C, T], w: [C]) -> (y, z: [(T C)], top: []) {
        y = x * w; z = x + w; top = max(abs(x), C, T)
    }""",
    "sums": """op turned(x: [C, T], w: [C]) -> (z: [(T C)], total: [T]) { z = x * w; total = sum(x, C) }""",
}


@cases(
    "name, shape, dtype",
    [(name, (128, 1032), "bf16") for name in SPECS]
    + [("norm", (20, 333), "f32"), ("cast", (1004, 72), "f16")],
    SPECS,
    [(8, 4096), (20, 333), (128, 1032), (96, 2050), (1004, 72), (1, 64), (520, 264)],
    ["bf16", "f32", "f64"],
)
def test_against_the_reference(device, name, shape, dtype):
    check(device, SPECS[name], data.normal(shape, dtype), data.normal(shape[0], dtype))


@pytest.mark.parametrize("name", SPECS)
def test_the_input_is_read_once_and_every_store_is_a_vector(name):
    gpu = RecordingDevice(90)
    inputs = gpu.array(128, 1 << 18, dtype=DType.BF16), gpu.array(128, dtype=DType.BF16)
    (source,) = (k.source for k in call_pass(load(SPECS[name]), *inputs).plan.kernels if "x_ptr" in k.source)
    assert not re.search(r"store_one\([yz]_ptr", source)


def test_the_gradient_of_a_transposing_norm_reads_its_input_once():
    gpu = RecordingDevice(90)
    inputs = gpu.array(128, 1 << 18, dtype=DType.BF16), gpu.array(128, dtype=DType.BF16)
    kernels = vjp_passes(load(SPECS["norm"]), *inputs)[1].plan.kernels
    assert sum("dy_ptr" in kernel.source for kernel in kernels) == 1


GROUPS = """use std
op turned(x: [N, (G K), T], w: [(G K)], G = 4) -> y: [N, T, (G K)] contiguous {
    y = standardize(x, K, T) * w
}"""


@cases("shape", [(2, 40, 136)], [(2, 40, 136), (3, 12, 75), (1, 120, 1024), (2, 24, 8)])
def test_channels_in_groups_that_fill_no_vector(device, shape):
    check(device, GROUPS, data.normal(shape, "bf16"), data.normal(shape[1], "bf16"))


def test_a_vector_crosses_such_groups():
    gpu = RecordingDevice(90)
    inputs = gpu.array(256, 40, 4096, dtype=DType.BF16), gpu.array(40, dtype=DType.BF16)
    assert "store<16>(y_ptr" in call_pass(load(GROUPS), *inputs).plan.kernels[-1].source
