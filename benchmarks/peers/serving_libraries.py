"""The forward kernels of FlashInfer and Helion, each as a function of a row's inputs.

Those that add a residual or rotate write their results over their inputs. Helion's package holds no tuned
kernel: its repository has the plain ones under `pretuned_kernels`, and vLLM ships the quantizing ones.
None of them runs Helion's autotuner.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from benchmarks.peers.formulas import LAYER_EPS, RMS_EPS, Formula
from benchmarks.rows.row import Row
from benchmarks.rows.serving import BLOCK, HEAD, KV_HEADS, Q_HEADS

Results = Tensor | tuple[Tensor, ...]


@functools.cache
def widened(parameter: Tensor) -> Tensor:
    """For kernels that take only f32 parameters. A model would store them so: the cast is not timed."""
    return parameter.detach().float()


def _fp8_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.float8_e4m3fn)


def _scales(y: Tensor, block: int) -> Tensor:
    return y.new_empty(len(y), y.shape[1] // block, dtype=torch.float32)


def _detached(function: Callable[..., Results], library: object) -> Formula:
    return lambda *inputs: function(library, *(tensor.detach() for tensor in inputs))


def _add_rms_norm(flashinfer: ModuleType, x: Tensor, residual: Tensor, weight: Tensor) -> Results:
    flashinfer.fused_add_rmsnorm(x, residual, weight, RMS_EPS)
    return x, residual


def _rms_norm_static_fp8(flashinfer: ModuleType, x: Tensor, weight: Tensor, scale: Tensor) -> Results:
    y = _fp8_like(x)
    flashinfer.norm.rmsnorm_quant(y, x, weight, scale, RMS_EPS)
    return y


def _add_rms_norm_static_fp8(
    flashinfer: ModuleType, x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor
) -> Results:
    y = _fp8_like(x)
    flashinfer.norm.fused_add_rmsnorm_quant(y, x, residual, weight, scale, RMS_EPS)
    return y, residual


def _add_rms_norm_and_block_fp8(
    flashinfer: ModuleType, x: Tensor, residual: Tensor, weight: Tensor
) -> Results:
    y, scales, normed = _fp8_like(x), _scales(x, BLOCK).view(-1, len(x)), torch.empty_like(x)
    flashinfer.norm.fused_add_rmsnorm_fp8_block_quant(y, scales, normed, x, residual, weight, RMS_EPS)
    return y, scales, normed, residual


FLASHINFER: dict[str, Callable[..., Results]] = {
    "layer_norm": lambda flashinfer, x, weight, bias: flashinfer.layernorm(x, weight, bias, LAYER_EPS),
    "rms_norm": lambda flashinfer, x, weight: flashinfer.rmsnorm(x, weight, RMS_EPS),
    "gemma_rms_norm": lambda flashinfer, x, weight: flashinfer.gemma_rmsnorm(x, weight, RMS_EPS),
    "add_rms_norm": _add_rms_norm,
    "rms_norm_static_fp8": _rms_norm_static_fp8,
    "add_rms_norm_static_fp8": _add_rms_norm_static_fp8,
    "add_rms_norm_and_block_fp8": _add_rms_norm_and_block_fp8,
    "silu_and_mul": lambda flashinfer, x: flashinfer.silu_and_mul(x),
}


def load_flashinfer(row: Row) -> Formula:
    function = _detached(FLASHINFER[row.op], importlib.import_module("flashinfer"))
    if row.op == "layer_norm":
        return lambda x, weight, bias: function(x, widened(weight), widened(bias))
    return function


# Each op's kernel under `pretuned_kernels`, and its arguments after the row's inputs.
HELION = {
    "layer_norm": ("layer_norm", ()),
    "rms_norm": ("rms_norm", (RMS_EPS,)),
    "softmax": ("softmax", ()),
    "mean_cross_entropy": ("cross_entropy", ()),
}


def load_helion(row: Row) -> Formula:
    name, extras = HELION[row.op]
    kernel = getattr(importlib.import_module(f"pretuned_kernels.{name}.{name}"), name)
    return _detached(lambda kernel, *inputs: kernel(*inputs, *extras), kernel)


def _token_fp8(kernel: Callable, x: Tensor) -> Results:
    y, scales = _fp8_like(x), _scales(x, x.shape[1])
    kernel(y, x, scales)
    return y, scales


def _block_fp8(kernel: Callable, x: Tensor) -> Results:
    y, scales = _fp8_like(x), _scales(x, BLOCK)
    kernel(x, y, scales, BLOCK, 1e-12, -448.0, 448.0, False)
    return y, scales


def _rms_norm_fp8(
    kernel: Callable, x: Tensor, weight: Tensor, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    y, scales = _fp8_like(x), _scales(x, x.shape[1])
    kernel(y, x, weight, scales, RMS_EPS, None, residual)
    return y, scales


def _add_rms_norm_fp8(kernel: Callable, x: Tensor, residual: Tensor, weight: Tensor) -> Results:
    return *_rms_norm_fp8(kernel, x, weight, residual), residual


def _add_rms_norm_block_fp8(kernel: Callable, x: Tensor, residual: Tensor, weight: Tensor) -> Results:
    y, scales = _fp8_like(x), _scales(x, BLOCK)
    kernel(y, x, weight, scales, RMS_EPS, None, residual, BLOCK, False)
    return y, scales, residual


def _silu_and_mul_block_fp8(kernel: Callable, x: Tensor) -> Results:
    y = x.new_empty(len(x), x.shape[1] // 2, dtype=torch.float8_e4m3fn)
    scales = _scales(y, BLOCK)
    kernel(y, x, scales, BLOCK)
    return y, scales


def _packed_qk_norm_rotary(
    kernel: Callable, qkv: Tensor, positions: Tensor, angles: Tensor, *weights: Tensor
) -> Results:
    kernel(qkv.flatten(1), Q_HEADS, KV_HEADS, KV_HEADS, HEAD, RMS_EPS, *weights, angles, True, positions)
    return qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)[:2]


# Each op's kernel in vLLM, and the function that calls it.
VLLM_HELION: dict[str, tuple[str, Callable[..., Results]]] = {
    "token_fp8": ("dynamic_per_token_scaled_fp8_quant", _token_fp8),
    "block_fp8": ("per_token_group_fp8_quant", _block_fp8),
    "rms_norm_fp8": ("rms_norm_dynamic_per_token_quant", _rms_norm_fp8),
    "add_rms_norm_fp8": ("rms_norm_dynamic_per_token_quant", _add_rms_norm_fp8),
    "add_rms_norm_block_fp8": ("rms_norm_per_block_quant", _add_rms_norm_block_fp8),
    "silu_and_mul_static_fp8": ("silu_mul_fp8", lambda kernel, x, scale: kernel(x, scale)),
    "silu_and_mul_block_fp8": ("silu_and_mul_per_block_quant", _silu_and_mul_block_fp8),
    "packed_qk_norm_rotary": ("fused_qk_norm_rope", _packed_qk_norm_rotary),
}


def load_vllm_helion(row: Row) -> Formula:
    name, call = VLLM_HELION[row.op]
    return _detached(call, getattr(importlib.import_module(f"vllm.kernels.helion.ops.{name}"), name))
