"""The ops of `rows/serving.py` in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.library_formulas import new_stream, norm_and_rotate, rms
from benchmarks.peers.user_formulas import silu_and_mul, softmax
from benchmarks.rows.serving import BLOCK, KV_HEADS, Q_HEADS

__all__ = ["softmax"]


def _fp8(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def token_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
    return _fp8(x / scale), scale


def block_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    y, scale = token_fp8(x.unflatten(1, (-1, BLOCK)))
    return y.flatten(1), scale.squeeze(2)


def gemma_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms(x, 1 + weight.float()).to(x.dtype)


def rms_norm_static_fp8(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return _fp8(rms(x, weight) / scale)


def add_rms_norm_static_fp8(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    return rms_norm_static_fp8(stream := new_stream(x, residual), weight, scale), stream


def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return *token_fp8(rms(stream := new_stream(x, residual), weight)), stream


def add_rms_norm_block_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return *block_fp8(rms(stream := new_stream(x, residual), weight)), stream


def add_rms_norm_and_block_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    stream = new_stream(x, residual)
    normed = rms(stream, weight).bfloat16()
    y, scale = block_fp8(normed)
    return y, scale.t().contiguous(), normed, stream


def silu_and_mul_static_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return _fp8(silu_and_mul(x.float()) / scale)


def silu_and_mul_block_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return block_fp8(silu_and_mul(x.float()))


def packed_qk_norm_rotary(
    qkv: Tensor, positions: Tensor, angles: Tensor, q_weight: Tensor, k_weight: Tensor
) -> tuple[Tensor, Tensor]:
    q, k, _ = qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
    cos, sin = angles[positions].unsqueeze(1).chunk(2, -1)
    return norm_and_rotate(q, q_weight, cos, sin), norm_and_rotate(k, k_weight, cos, sin)


def mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels)
