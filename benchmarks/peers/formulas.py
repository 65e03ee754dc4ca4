"""The timed ops in PyTorch: the reference for every check, and what eager and torch.compile run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers import library_formulas, sequence_formulas, serving_formulas, user_formulas
from benchmarks.rows.row import Row

LAYER_EPS, RMS_EPS, MOMENTUM, GROUPS = 1e-5, 1e-6, 0.1, 32

Formula = Callable[..., Tensor | tuple[Tensor, ...]]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, LAYER_EPS)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, RMS_EPS)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    stream = x + residual
    return layer_norm(stream, weight, bias), stream


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    stream = x + residual
    return rms_norm(stream, weight), stream


def layer_norm_residual_bias_post(
    x: Tensor, weight: Tensor, bias: Tensor, residual_bias: Tensor
) -> tuple[Tensor, Tensor]:
    normed = layer_norm(x, weight, bias)
    return normed, normed + residual_bias


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    grouped = (x.float() * functional.silu(gate.float())).view(len(x), 8, -1)
    rstd = (grouped.square().mean(2, keepdim=True) + 1e-5).rsqrt()
    return (grouped * rstd).view_as(x).to(x.dtype) * weight


def rms_norm_fp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    normed = rms_norm(x.float(), weight.float())
    scale = normed.abs().amax(1, keepdim=True).clamp_min(1e-12) / 448
    return (normed / scale).to(torch.float8_e4m3fn), scale


def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def channel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2).contiguous()


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, True, MOMENTUM, LAYER_EPS)


def batch_norm_add_relu(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    return (batch_norm(x, weight, bias, mean, variance) + residual).relu()


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.group_norm(x, GROUPS, weight, bias, LAYER_EPS)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(group_norm(x, weight, bias))


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.instance_norm(x, weight=weight, bias=bias, eps=LAYER_EPS)


def gather_axis1(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index)


def index_select(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index)


def embedding_layer_norm(
    table: Tensor, ids: Tensor, positions: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    return layer_norm(functional.embedding(ids, table) + positions, weight, bias)


_FORMULAS: dict[str, Formula] = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "add_layer_norm": add_layer_norm,
    "add_rms_norm": add_rms_norm,
    "layer_norm_residual_bias_post": layer_norm_residual_bias_post,
    "gated_rms_norm": gated_rms_norm,
    "rms_norm_fp8": rms_norm_fp8,
    "adaptive_layer_norm": adaptive_layer_norm,
    "channel_layer_norm": channel_layer_norm,
    "batch_norm": batch_norm,
    "batch_norm_add_relu": batch_norm_add_relu,
    "group_norm": group_norm,
    "group_norm_silu": group_norm_silu,
    "instance_norm": instance_norm,
    "gather_last": gather_axis1,  # its row has two axes
    "gather_axis1": gather_axis1,
    "index_select": index_select,
    "embedding_layer_norm": embedding_layer_norm,
}


def _input_gradient(formula: Formula, x: Tensor, *others: Tensor) -> Tensor:
    *parameters, d_y = others
    return torch.autograd.grad(formula(x, *parameters), x, d_y, create_graph=True)[0]


def formula_of(row: Row) -> Formula:
    if row.is_derivative:
        return functools.partial(_input_gradient, _FORMULAS[row.op])
    if row.pytorch:
        names: dict[str, Any] = {"torch": torch, "functional": functional}
        exec(row.pytorch, names)
        return names[row.op]
    if row.family in ("library", "sequence"):
        formulas = library_formulas if row.family == "library" else sequence_formulas
        return functools.partial(getattr(formulas, row.op), **row.keywords)
    if row.family == "serving" and row.op not in _FORMULAS:
        return getattr(serving_formulas, row.op)
    return getattr(user_formulas, row.op) if row.family == "user" else _FORMULAS[row.op]
