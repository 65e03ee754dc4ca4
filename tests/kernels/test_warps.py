"""The gradient of an image that is sampled at coordinates, whose pixels list their sources in buckets."""

import numpy as np
import pytest

from normgen import std
from normgen.runtime.inspection import vjp_passes
from normgen.schedule.lowering.context import LoweringOption
from tests.kernels import data
from tests.kernels.harness import cases, check, insist, load
from tests.runtime.recording import RecordingDevice

BILINEAR = """op warp(x: [N, C, H, W], row: [N, I, J], column: [N, I, J]) -> y: [N, C, I, J] {
    top = i64(floor(row)); left = i64(floor(column))
    far = column - left
    upper = x[H = top, W = left else 0] * (1 - far) + x[H = top, W = left + 1 else 0] * far
    y = upper * (1 + top - row) + x[H = top + 1, W = left else 0] * (row - top)
}"""
NEAREST = """op warp(x: [N, C, H, W], row: [N, I, J], column: [N, I, J]) -> y: [N, C, I, J] {
    y = x[H = i64(row), W = i64(column) else 0] * row
}"""
ROWS = """op warp(x: [N, C, H, W], row: [N, I, J], column: [N, I, J]) -> y: [N, C, I, J, W] {
    y = x[H = i64(row) else 0] + x[H = i64(column) else 0]
}"""
SPECS = {"bilinear": BILINEAR, "nearest": NEAREST, "rows": ROWS}
# How far the coordinates reach, in sides of the image. A short reach overflows the buckets.
REACHES = (1.2, 0.1)


@cases(
    "name, reach, lay_out",
    [("bilinear", reach, data.dense) for reach in REACHES]
    + [("nearest", 0.1, data.channels_last), ("rows", 0.1, data.dense)],
    SPECS,
    REACHES,
    [data.dense, data.channels_last],
)
def test_against_the_reference(device, monkeypatch, name, reach, lay_out):
    insist(monkeypatch, LoweringOption.BUCKETS)
    spec, sampled = f"{SPECS[name]}  # {reach}", (2, 5, 7) if name == "rows" else (2, 9, 13)
    places = np.random.default_rng(0).uniform(-0.1, 1, (2, *sampled)) * reach * 12
    inputs = lay_out(data.normal((2, 20, 12, 12))), *map(data.array, places)
    check(device, spec, *inputs)
    kernels = vjp_passes(load(spec), *map(device.put, inputs))[1].plan.kernels
    assert any("bucket" in kernel.source for kernel in kernels)


@pytest.mark.parametrize("planes, listed", [(64, True), (3, False)])
def test_only_many_planes_pay_for_the_buckets(planes, listed):
    gpu = RecordingDevice(90)
    inputs = gpu.array(8, planes, 256, 256), gpu.array(8, 256, 256), gpu.array(8, 256, 256)
    kernels = vjp_passes(std.bilinear_warp, *inputs)[1].plan.kernels
    assert any("bucket" in kernel.source for kernel in kernels) == listed
