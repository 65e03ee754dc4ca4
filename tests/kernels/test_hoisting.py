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


def test_statistics_from_partial_results_are_folded_with_stacked_weights_before_the_last_kernel():
    spec = """
    fn normed(v, w, T) { return (v - mean(v, T)) * rsqrt(var(v, T) + 1e-5) * w }
    op branches(a: [T, C], b: [T, C], c: [T, C], w: f32[K, C]) -> y {
        y = normed(a, w[K = 0], T) + normed(b, w[K = 1], T) + normed(c, w[K = 2], T)
    }"""
    gpu = RecordingDevice(90)
    branches = (gpu.array(100_352, 192, dtype=DType.BF16) for _ in "abc")
    *_, merging, last = call_pass(load(spec), *branches, gpu.array(3, 192)).plan.kernels
    assert "ng::rsqrt" in merging.source and "ng::rsqrt" not in last.source and "w_ptr" not in last.source


def test_a_bias_by_relative_position_is_looked_up_once_for_all_windows():
    spec = "op f(s: [B, H, Q, K], table: [R, H], at: int[Q, K]) -> y { y = softmax(s + table[R = at], K) }"
    gpu = RecordingDevice(90)
    inputs = gpu.array(4096, 6, 49, 49), gpu.array(169, 6), gpu.array(49, 49, dtype=DType.I64)
    lookup, softmax = call_pass(load(spec), *inputs).plan.kernels
    assert "table_ptr" in lookup.source and "table_ptr" not in softmax.source


def test_a_hoisted_table_is_right_and_reports_a_bad_position(device, monkeypatch):
    insist(monkeypatch, LoweringOption.HOISTED)
    spec, x, frequency = f"{ROTARY}\n# hoisted", data.normal((40, 32, 64), "bf16"), data.normal(32)
    check(device, spec, x, data.indices((3, 40), 100), frequency)
    with pytest.raises(normgen.BadIndex):
        run(device, spec, x, np.zeros((2, 40), np.int64), frequency)
        normgen.synchronize()
