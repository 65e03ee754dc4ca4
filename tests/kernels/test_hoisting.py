"""Small tables of dear values, which get a kernel of their own."""

import numpy as np
import pytest

import normgen
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import call_pass
from normgen.schedule.lowering.context import LoweringOption
from tests.kernels import data
from tests.kernels.harness import check, insist, load, run
from tests.runtime.recording import RecordingDevice

ROTARY = """op turned(x: [T, H, (F P)], positions: int[M, T], frequency: f32[F], P = 2) -> y {
    angle = positions[M = index(F) % 3] * frequency
    y = x * cos(angle) + x[P = 1 - index(P)] * (2 * index(P) - 1) * sin(angle)
}"""


def test_sines_of_gathered_positions_are_computed_once_for_all_heads():
    gpu = RecordingDevice(90)
    inputs = gpu.array(4096, 32, 128, dtype=DType.BF16), gpu.array(3, 4096, dtype=DType.I64), gpu.array(64)
    table, turning = call_pass(load(ROTARY), *inputs).plan.kernels
    assert "ng::sin" in table.source and "ng::sin" not in turning.source


def test_a_hoisted_table_is_right_and_reports_a_bad_position(device, monkeypatch):
    insist(monkeypatch, LoweringOption.HOISTED)
    spec, x, frequency = f"{ROTARY}\n# hoisted", data.normal((40, 32, 64), "bf16"), data.normal(32)
    check(device, spec, x, data.indices((3, 40), 100), frequency)
    with pytest.raises(normgen.BadIndex):
        run(device, spec, x, np.zeros((2, 40), np.int64), frequency)
        normgen.synchronize()
