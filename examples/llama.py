"""Runs llama.norm on the GPU, forward and backward, and compares it with the float64 reference."""

from pathlib import Path

import cupy
import ml_dtypes
import numpy as np

import normgen

add_rms_norm = normgen.load(Path(__file__).with_name("llama.norm")).add_rms_norm


def step(x, residual, weight, dy, dh):
    (y, h), pullback = add_rms_norm.vjp(x, residual, weight)
    grads = pullback(dy, dh)
    return {"y": y, "h": h, "dx": grads.x, "dweight": grads.weight}


rng = np.random.default_rng(0)
x, residual, dy, dh = rng.standard_normal((4, 512, 4096)).astype(ml_dtypes.bfloat16)
weight = rng.standard_normal(4096).astype(ml_dtypes.bfloat16)
arrays = (x, residual, weight, dy, dh)

on_gpu = step(*map(cupy.asarray, arrays))  # CuPy arrays run the generated kernels
reference = step(*arrays)  # NumPy arrays run the reference evaluator

for name, result in on_gpu.items():
    actual, expected = result.get().astype(np.float64), reference[name].astype(np.float64)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"{name:8} {result.dtype}{list(result.shape)}  relative error {error:.1e}")
