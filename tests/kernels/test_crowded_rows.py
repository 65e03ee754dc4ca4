"""Gradients of small tables whose rows many tokens read, which threads add up along runs of equal ids."""

import re

import numpy as np

from normgen.runtime.inspection import vjp_passes, with_knobs
from normgen.schedule.costs import kernel
from normgen.tools.verification import Verifier
from tests.kernels import data
from tests.kernels.harness import cases, load

SPECS = {
    "bias": "op f(x: [T, D], table: [E, D], ids: int[T]) -> y { y = silu(x + table[E = ids else 0]) }",
    "interleaved": """op f(x: [T, (D P)], table: [E, (D P)], ids: int[T], P = 2) -> y: [T, D] {
        h = x + table[E = ids else 0]
        y = h[P = 0] * sigmoid(h[P = 1])
    }""",
    "two ids": """op f(x: [T, D], table: [E, D], ids: int[T]) -> y {
        y = x * table[E = ids else 0] + tanh(table[E = ids // 2 else 1])
    }""",
    "modulated norm": """op f(x: [T, D], table: [E, D], ids: int[T]) -> y {
        y = x * rsqrt(mean(x * x, D)) * (1 + table[E = ids else 0])
    }""",
}


@cases(
    "name, width, order, dtype",
    [
        ("bias", 256, np.sort, "bf16"),
        ("interleaved", 136, data.dense, "f32"),
        ("two ids", 67, np.sort, "f32"),
        ("modulated norm", 1040, np.sort, "bf16"),
    ],
    SPECS,
    [134, 256, 1040],
    [np.sort, data.dense],
    ["bf16", "f32", "f64"],
)
def test_against_the_reference(device, monkeypatch, name, width, order, dtype):
    monkeypatch.setattr(kernel, "UNKNOWN_RUNS", 100)  # so that runs win at these sizes too
    op = with_knobs(load(SPECS[name]), {}, {})
    ids = order(data.indices(2501, 42, start=-2))
    inputs = data.normal((2501, width), dtype), data.normal((40, width), dtype), ids
    Verifier(op, inputs, {}, device.put, device.get).check_vjp(op)
    kernels = vjp_passes(op, *map(device.put, inputs))[1].plan.kernels
    assert any(re.search(r"(?s)ng::Adder.*for \(int (step|tile) ", each.source) for each in kernels)
