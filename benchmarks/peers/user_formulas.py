"""The ops of `rows/user_ops.norm` and `rows/users.py` as their authors would write them in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional


def _unit_rms(v: Tensor) -> Tensor:
    wide = v.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)


def _over_pixels(v: Tensor) -> Tensor:
    return v.unsqueeze(-1).unsqueeze(-1)


def _mixture(experts: Tensor, rows: Tensor, gates: Tensor) -> Tensor:
    return (experts[rows].float() * gates.unsqueeze(-1)).sum(1)


def moe_combine(experts: Tensor, rows: Tensor, gates: Tensor) -> Tensor:
    return _mixture(experts, rows, gates).to(experts.dtype)


def moe_add_rms(
    experts: Tensor, rows: Tensor, gates: Tensor, shared: Tensor, residual: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    stream = (_mixture(experts, rows, gates) + shared + residual).to(residual.dtype)
    return (_unit_rms(stream) * weight).to(experts.dtype), stream


def mean_of_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids].float().mean(1).to(table.dtype)


def layer_mix(layers: Tensor, shares: Tensor) -> Tensor:
    normed = functional.layer_norm(layers.float(), layers.shape[-1:])
    return (normed * _over_pixels(shares)).sum(0).to(layers.dtype)


def rms_nvfp4(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = (_unit_rms(x) * weight).view(len(x), -1, 16)
    scale = (blocks.abs().amax(2, keepdim=True) * (100 / 6)).clamp_max(448).to(torch.float8_e4m3fn)
    scaled = torch.where(scale.float() > 0, blocks * 100 / scale.float(), 0).view(len(x), -1, 2)
    size = scaled.abs()
    large = torch.where(size < 4, size.round() + 2, ((size / 2).round() + 4).clamp_max(7))
    code = torch.where(size < 2, (2 * size).round(), large) + 8 * (scaled < 0)
    return (code[..., 0] + 16 * code[..., 1]).to(torch.uint8), scale.squeeze(2)


def sinkhorn(x: Tensor) -> Tensor:
    plan = torch.exp(x - x.amax(2, keepdim=True).detach())
    for dim in [2, 1] * 20:
        plan = plan / (plan.sum(dim, keepdim=True) + 1e-6)
    return plan


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, 1)
    return (functional.silu(gate) * up).to(x.dtype)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def softmax(x: Tensor) -> Tensor:
    return functional.softmax(x, -1)


def plain_batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return functional.embedding(ids, table)


def bilinear_warp(image: Tensor, across: Tensor, down: Tensor) -> Tensor:
    _, height, width = across.shape
    grid = torch.stack([across * (2 / (width - 1)) - 1, down * (2 / (height - 1)) - 1], 3)
    return functional.grid_sample(image.unflatten(2, (height, width)), grid, align_corners=True)


def double_centre(x: Tensor) -> Tensor:
    return x - x.mean(0, keepdim=True) - x.mean(1, keepdim=True) + x.mean()


def global_response_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x.float(), dim=(2, 3), keepdim=True)
    response = length / (length.mean(1, keepdim=True) + 1e-6)
    return (x * (1 + _over_pixels(weight) * response) + _over_pixels(bias)).to(x.dtype)


def dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (alpha * x).tanh() * weight + bias


def demodulate(weight: Tensor, style: Tensor) -> Tensor:
    styled = weight * style.view(len(style), 1, -1, 1)
    return styled * torch.rsqrt(styled.pow(2).sum((2, 3), keepdim=True) + 1e-8)


def adaptive_group_silu(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normed = functional.group_norm(x, 32, weight, bias)
    return functional.silu(normed * (1 + _over_pixels(scale)) + _over_pixels(shift))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Tensor:
    front, back = (_unit_rms(heads) * weight).chunk(2, 2)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return torch.cat([front * cos - back * sin, back * cos + front * sin], 2).to(heads.dtype)


def qk_norm_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor
) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos, sin, q_weight), _rotated(k, cos, sin, k_weight)


def sandwich(x: Tensor, residual: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    stream = residual + _unit_rms(x) * (1 + before.float())
    return (_unit_rms(stream) * (1 + after.float())).to(x.dtype), stream.to(x.dtype)


def resize_by_2(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)


def resize_by_4(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=4, mode="bilinear", align_corners=True)


def bucket_bias(x: Tensor, buckets: Tensor, table: Tensor) -> Tensor:
    return functional.silu(x + table[buckets].unsqueeze(1)).to(x.dtype)
