"""The ops of `rows/library.py` as their authors would write them in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.user_formulas import moe_add_rms, silu_and_mul, softmax

__all__ = ["silu_and_mul", "softmax"]


def rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def norm_and_rotate(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = rms(x, weight).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def qk_norm_rotary_kv_write(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, *rest: Tensor) -> Tensor:
    cos, sin, slots, k_cache, v_cache, q_weight, k_weight = rest
    cos, sin = cos[positions].unsqueeze(1), sin[positions].unsqueeze(1)
    k_cache.flatten(0, 1).index_copy_(0, slots, norm_and_rotate(k, k_weight, cos, sin))
    v_cache.flatten(0, 1).index_copy_(0, slots, v)
    return norm_and_rotate(q, q_weight, cos, sin)


def rms_norm_nvfp4(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = rms(x, weight).view(len(x), -1, 16)
    scale = (blocks.abs().amax(2, keepdim=True) * (1 / 6)).clamp_max(448).to(torch.float8_e4m3fn)
    scaled = (blocks * torch.where(scale.float() > 0, 1 / scale.float(), 0)).view(len(x), -1, 2)
    size = scaled.abs()
    large = torch.where(size < 4, size.round() + 2, ((size / 2).round() + 4).clamp_max(7))
    code = torch.where(size < 2, (2 * size).round(), large) + 8 * (scaled < 0)
    return (code[..., 0] + 16 * code[..., 1]).to(torch.uint8), scale.squeeze(2).view(torch.uint8)


def rms_norm_mxfp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = rms(x, weight).view(len(x), -1, 32)
    exponent = ((blocks.abs().amax(2, keepdim=True) / 448).view(torch.int32) + 0x7FFFFF) >> 23
    y = (blocks * torch.exp2(127.0 - exponent)).to(torch.float8_e4m3fn)
    return y.view(x.shape).view(torch.uint8), exponent.squeeze(2).to(torch.uint8)


def new_stream(x: Tensor, residual: Tensor) -> Tensor:
    return (x + residual).bfloat16()


def _write_tiles(scales: Tensor, plain: Tensor) -> None:
    """For whole tiles."""
    scales.copy_(plain.view(-1, 4, 32, plain.shape[1] // 4, 4).transpose(1, 3).flatten())


def add_rms_norm_nvfp4(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return *rms_norm_nvfp4(stream := new_stream(x, residual), weight), stream


def add_rms_norm_mxfp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return *rms_norm_mxfp8(stream := new_stream(x, residual), weight), stream


def rms_norm_nvfp4_tiled(x: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
    y, plain = rms_norm_nvfp4(x, weight)
    _write_tiles(scales, plain)
    return y


def rms_norm_mxfp8_tiled(x: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
    y, plain = rms_norm_mxfp8(x, weight)
    _write_tiles(scales, plain)
    return y


def add_rms_norm_nvfp4_tiled(
    x: Tensor, residual: Tensor, scales: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    return rms_norm_nvfp4_tiled(stream := new_stream(x, residual), scales, weight), stream


def add_rms_norm_mxfp8_tiled(
    x: Tensor, residual: Tensor, scales: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    return rms_norm_mxfp8_tiled(stream := new_stream(x, residual), scales, weight), stream


def topk_router(logits: Tensor, K: int) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(K)
    return best.softmax(-1), experts.int()


def moe_combine_add_rms_norm(
    experts: Tensor, rows: Tensor, gates: Tensor, residual: Tensor, weight: Tensor, shared: Tensor
) -> tuple[Tensor, Tensor]:
    return moe_add_rms(experts, rows, gates, shared, residual, weight)


def log_softmax(x: Tensor) -> Tensor:
    return functional.log_softmax(x, -1)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    loss = functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
    return loss.to(logits.dtype)


def embedding_bag(table: Tensor, ids: Tensor) -> Tensor:
    return functional.embedding_bag(ids, table)


def adaptive_group_norm_silu(x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normed = functional.group_norm(x, 32, weight, bias)
    return functional.silu(normed * (1 + scale[..., None, None]) + shift[..., None, None])


def local_response_norm(x: Tensor) -> Tensor:
    return functional.local_response_norm(x, 5)


def bilinear_warp(image: Tensor, row: Tensor, column: Tensor) -> Tensor:
    height, width = image.shape[2:]
    grid = torch.stack([column * (2 / (width - 1)) - 1, row * (2 / (height - 1)) - 1], -1)
    return functional.grid_sample(image, grid, align_corners=True)


def cumulative_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = x.float()
    count = torch.arange(1, x.shape[2] + 1, device=x.device) * x.shape[1]
    mean = wide.sum(1, keepdim=True).cumsum(2) / count
    variance = wide.square().sum(1, keepdim=True).cumsum(2) / count - mean * mean
    return ((wide - mean) * torch.rsqrt(variance + 1e-8) * weight[:, None] + bias[:, None]).to(x.dtype)


def _sums(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add(0, ids, rows)


def _of(totals: Tensor, ids: Tensor) -> Tensor:
    """Plain indexing has a far slower gradient."""
    return totals.index_select(0, ids)


def graph_norm(x: Tensor, batch: Tensor, weight: Tensor, bias: Tensor, G: int) -> Tensor:
    wide = x.float()
    sizes = _sums(torch.ones_like(wide[:, :1]), batch, G).clamp_min(1)
    centered = wide - _of(_sums(wide, batch, G) / sizes, batch)
    rstd = torch.rsqrt(_sums(centered * centered, batch, G) / sizes + 1e-5)
    return (centered * _of(rstd, batch) * weight + bias).to(x.dtype)


def segment_softmax(x: Tensor, segments: Tensor, G: int) -> Tensor:
    wide = x.float()
    top = wide.new_full((G, x.shape[1]), -torch.inf)
    top = top.scatter_reduce(0, segments[:, None].expand_as(wide), wide.detach(), "amax")
    weights = (wide - _of(top, segments)).exp()
    return (weights / _of(_sums(weights, segments, G), segments)).to(x.dtype)


def packed_group_norm(x: Tensor, sequences: Tensor, weight: Tensor, bias: Tensor, S: int) -> Tensor:
    groups = x.float().view(len(x), 32, -1)
    sizes = _sums(torch.ones_like(groups[:, 0, :1]), sequences, S).clamp_min(1)
    centered = groups - _of(_sums(groups.mean(2), sequences, S) / sizes, sequences)[..., None]
    rstd = torch.rsqrt(_sums(centered.square().mean(2), sequences, S) / sizes + 1e-5)
    return ((centered * _of(rstd, sequences)[..., None]).view(x.shape) * weight + bias).to(x.dtype)
