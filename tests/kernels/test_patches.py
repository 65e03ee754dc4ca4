"""Results with a sparse scatter under them, which are stored without it and then again where it adds."""

import numpy as np
import pytest

from normgen.ir.dtypes import DType
from normgen.runtime.inspection import vjp_passes
from normgen.schedule.lowering.context import LoweringOption
from tests.kernels import data
from tests.kernels.harness import cases, check, insist, load
from tests.runtime.recording import RecordingDevice

FORMULAS = {
    "distillation": "y = sum(w * log_softmax(x, V)[V = ids else 0], K)",
    "two lists": "y = sum(tanh(x)[V = ids else 0] * w + x[V = ids // 2 + 7 else 1] ** 2, K) + mean(x * x, V)",
    "no other term": "y = x[V = ids else 0] * w",
    "a sum of the gradient": "y = (x - mean(x, V))[V = ids else 0] * w",
    "all rows alike": "y = (x * x)[V = ids[T = 0] else 0] * w",
}


def spec_of(name):
    shape = "[T]" if FORMULAS[name].startswith("y = sum") else "[T, K]"
    return f"op f(x: [T, V], ids: int[T, K], w: [T, K]) -> y: {shape} {{ {FORMULAS[name]} }}"


@cases("name, dtype", [(name, "bf16") for name in FORMULAS], FORMULAS, ["f32", "f64"])
def test_against_the_reference(device, monkeypatch, name, dtype):
    insist(monkeypatch, LoweringOption.PATCHED)
    ids = np.random.default_rng(0).integers(-3, 1403, (5, 20))
    ids[:, 3:6], ids[0, :3] = ids[:, :1], (-1, 1400, 1399)  # repeated, and outside
    spec = f"{spec_of(name)}  # patched"
    inputs = data.normal((5, 1400), dtype), ids, data.normal((5, 20), dtype)
    check(device, spec, *inputs)
    kernels = vjp_passes(load(spec), *map(device.put, inputs))[1].plan.kernels
    assert sum("dx_ptr" in kernel.source for kernel in kernels) > 1


@pytest.mark.parametrize("result", ["x[V = ids]", "x[V = ids] * rsqrt(mean(x[V = ids] ** 2, D))"])
def test_a_vocabulary_gets_no_sums_of_its_size(result):
    gpu, op = RecordingDevice(90), load(f"op f(x: [V, D], ids: int[T]) -> y: [T, D] {{ y = {result} }}")
    table = gpu.array(128_256, 2048, dtype=DType.BF16)
    *_, backward = op.explain(table, gpu.array(4096, dtype=DType.I64), arch=90)
    assert backward["workspace_bytes"] < 128_256 * 2048 * 2 / 4


@pytest.mark.parametrize("name", FORMULAS)
def test_a_large_gradient_is_written_once(name):
    gpu = RecordingDevice(90)
    x, w = (gpu.array(512, width, dtype=DType.BF16) for width in (150_000, 64))
    *_, backward = load(spec_of(name)).explain(x, gpu.array(512, 64, dtype=DType.I64), w, arch=90)
    assert backward["moved_bytes"] < 1.1 * 2 * 512 * 150_000 * 2
