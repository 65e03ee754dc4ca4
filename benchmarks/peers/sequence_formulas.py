"""The ops of `rows/sequences.py` as their authors would write them in PyTorch."""

import torch
from torch import Tensor
from torch._higher_order_ops import associative_scan
from torch.nn import functional


def partial_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, cos, sin = cos.shape[1], cos.unsqueeze(1), sin.unsqueeze(1)
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def interleaved_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, cos, sin = 2 * cos.shape[1], cos.unsqueeze(1), sin.unsqueeze(1)
    a, b = x[..., 0:turned:2], x[..., 1:turned:2]
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
    return pairs if turned == x.shape[-1] else torch.cat([pairs, x[..., turned:]], -1)


def rotary_by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With a cosine for each feature that turns, as most language models have it."""
    turned, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
    a, b = turned.chunk(2, -1)
    return torch.cat([turned * cos.unsqueeze(1) + torch.cat([-b, a], -1) * sin.unsqueeze(1), rest], -1)


def rotary_by_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[1]
    cos, sin = (each[:, None, : width // 2].repeat_interleave(2, -1) for each in (cos, sin))
    turned, rest = x[..., :width], x[..., width:]
    partners = torch.stack([-turned[..., 1::2], turned[..., 0::2]], -1).flatten(-2)
    return torch.cat([turned * cos + partners * sin, rest], -1)


def joined_rms_norm(text: Tensor, image: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(torch.cat([text, image], 1), weight.shape, weight, 1e-6)


def causal_conv_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Inductor fuses shifted slices, but leaves a convolution to the library."""
    channels, width = weight.shape
    if not torch.compiler.is_compiling():
        whole = functional.conv1d(x, weight.unsqueeze(1), bias, padding=width - 1, groups=channels)
        return functional.silu(whole[..., : x.shape[2]])
    padded = functional.pad(x, (width - 1, 0))
    taps = (padded[..., tap : tap + x.shape[2]] * weight[:, tap, None] for tap in range(width))
    return functional.silu(sum(taps, bias[:, None]))


def soft_capped_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    capped = 30 * torch.tanh(logits.float() / 30)
    return functional.cross_entropy(capped, labels, reduction="none").to(logits.dtype)


def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    logs = (functional.log_softmax(logits.float(), -1) for logits in (student, teacher))
    return functional.kl_div(*logs, reduction="none", log_target=True).sum(-1).to(student.dtype)


def _then(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return first[0] * second[0], first[1] * second[0] + second[1]


def _scanned(gate: Tensor, x: Tensor) -> Tensor:
    return associative_scan(_then, (gate.float(), x.float()), 2)[1]


class _Recurrence(torch.autograd.Function):
    """PyTorch's own scan, both ways. The gradient that PyTorch derives for it takes minutes here.

    Results are copied, since PyTorch 2.11 compiles zero gradients for a cast that changes nothing.
    """

    @staticmethod
    def forward(ctx, gate: Tensor, x: Tensor) -> Tensor:
        states = _scanned(gate.detach(), x.detach()).to(x.dtype, copy=True)
        ctx.save_for_backward(gate, states)
        return states

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, states = (each.detach() for each in ctx.saved_tensors)
        total = _scanned(functional.pad(gate, (-1, 1)).flip(2), gradient.flip(2)).flip(2)
        return (total * functional.pad(states, (1, -1))).to(gate.dtype), total.to(states.dtype, copy=True)


def recurrence(gate: Tensor, x: Tensor) -> Tensor:
    """In eager mode, one round for each doubling of the steps."""
    if torch.compiler.is_compiling():
        return _Recurrence.apply(gate, x)
    steps = gate.float(), x.float()
    for gap in (2**power for power in range((x.shape[2] - 1).bit_length())):
        earlier = functional.pad(steps[0], (gap, -gap), value=1), functional.pad(steps[1], (gap, -gap))
        steps = _then(earlier, steps)
    return steps[1].to(x.dtype)


def pcen(x: Tensor, *per_band: Tensor) -> Tensor:
    smoothing, gain, bias, power = (each[:, None] for each in per_band)
    share = torch.where(torch.arange(x.shape[2], device=x.device) == 0, 1, smoothing)
    average = recurrence((1 - smoothing).expand_as(x).contiguous(), share * x)
    return (x * (average + 1e-6) ** -gain + bias) ** power - bias**power
