"""PyTorch's six functions, with its signatures and results.

A call that normgen does not take, because it is wrong or on exotic tensors, is handed to PyTorch. So
mistakes raise PyTorch's own errors.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normgen import std
from normgen.adapters.torch import private
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.errors import BadIndex
from normgen.torch import functional_specs
from normgen.torch.shortcut import cold, warm

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_DTYPES = tuple(DTYPE_OF_TORCH)
_F32_EPS, _F64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps

# The functions that autocast runs in f32 on a GPU differ between releases of PyTorch.
_AUTOCAST_WIDENS = {name: private.autocast_widens(name) for name in ("layer_norm", "rms_norm", "group_norm")}


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    shape = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    keywords = {"eps": eps, "out_dtype": _autocast_dtype("layer_norm", input)}
    if (y := warm(key := ("layer_norm", shape), (input, weight, bias), keywords)) is None:
        if not _fit_rows(input, shape, weight, bias):
            return F.layer_norm(input, normalized_shape, weight, bias, eps)
        y = cold(_row_op(*key), key, (input, weight, bias), keywords)
    return y.contiguous()


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    shape = tuple(normalized_shape) if type(normalized_shape) is list else normalized_shape
    chosen = eps if eps is not None else _F64_EPS if input.dtype is torch.float64 else _F32_EPS
    keywords = {"eps": chosen, "out_dtype": _autocast_dtype("rms_norm", input)}
    if (y := warm(key := ("rms_norm", shape), (input, weight), keywords)) is None:
        if not _fit_rows(input, shape, weight):
            return F.rms_norm(input, normalized_shape, weight, eps)
        y = cold(_row_op(*key), key, (input, weight), keywords)
    return y.contiguous()


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`."""
    tensors: tuple[Tensor | None, ...] = (input, weight, bias, running_mean, running_var)
    if not training:
        name, keywords = "batch_norm_eval", {"eps": eps}
    elif running_mean is None and running_var is None:
        name, keywords, tensors = "batch_norm_stateless", {"eps": eps}, tensors[:3]
    else:
        name, keywords = "batch_norm", {"eps": eps, "momentum": momentum}
    if not eps > 0 or (y := warm(name, tensors, keywords)) is None:
        if not (
            _fit_channels(input, weight, bias, running_mean, running_var)
            and _statistics_fit(running_mean, running_var, required=not training)
            and not (training and input.shape[0] * prod(input.shape[2:]) == 1)
            and eps > 0
        ):
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        y = cold(getattr(functional_specs if len(tensors) == 3 else std, name), name, tensors, keywords)
    return _in_a_memory_format(y)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`."""
    keywords = {"groups": num_groups, "eps": eps, "out_dtype": _autocast_dtype("group_norm", input)}
    if (y := warm("group_norm", (input, weight, bias), keywords)) is None:
        if not (
            _fit_channels(input, weight, bias)
            and num_groups > 0
            and input.shape[1] % num_groups == 0
            and input.numel() not in (0, num_groups)
        ):
            return F.group_norm(input, num_groups, weight, bias, eps)
        y = cold(std.group_norm, "group_norm", (input, weight, bias), keywords)
    return _in_a_memory_format(y)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`."""
    if not (
        _fit_channels(input, weight, bias, running_mean, running_var)
        and _statistics_fit(running_mean, running_var, required=not use_input_stats)
        and not (use_input_stats and prod(input.shape[2:]) == 1)
    ):
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if not use_input_stats:
        y = std.batch_norm_eval(input, weight, bias, running_mean, running_var, eps=eps)
    elif running_mean is None:
        y = std.instance_norm(input, weight, bias, eps=eps)
    else:
        op = functional_specs.instance_norm_tracking
        y = op(input, weight, bias, running_mean, running_var, momentum=momentum, eps=eps)
    return _in_a_memory_format(y)


def gather(
    input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    """As `torch.gather`. On a GPU a bad index raises `BadIndex` later, and the process can go on."""
    if sparse_grad or out is not None or not _can_gather(input, dim, index):
        return torch.gather(input, dim, index, sparse_grad=sparse_grad, out=out)
    source, places = torch.atleast_1d(input), torch.atleast_1d(index)
    axis = dim % source.dim()
    for other, size in enumerate(places.shape):
        if other != axis and size != source.shape[other]:
            source = source.narrow(other, 0, size)
    try:
        y = getattr(functional_specs, f"gather_{axis}")(source, places)
    except BadIndex:
        if input.is_cuda:
            raise
        return torch.gather(input, dim, index)
    return y.contiguous() if index.dim() else y.squeeze(0)


def _row_op(name: str, shape: Sequence[int]) -> Any:
    return getattr(std, name) if len(shape) == 1 else getattr(functional_specs, f"{name}_{len(shape)}")


def _is_dense(input: Tensor) -> bool:
    return (input.is_cuda or input.is_cpu) and input.layout is torch.strided and not input.is_nested


def _fit_rows(input: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    if not (isinstance(shape, (tuple, list)) and shape and _is_dense(input)):
        return False
    return input.shape[-len(shape) :] == tuple(shape) and _fit(input, tuple(shape), parameters)


def _fit(input: Tensor, shape: tuple[int, ...], parameters: Sequence[Tensor | None]) -> bool:
    dtype = input.dtype
    for parameter in parameters:
        if parameter is not None and not (
            parameter.shape == shape
            and (parameter.dtype is dtype or (parameter.dtype is torch.float32 and dtype in _HALVES))
            and parameter.device == input.device
        ):
            return False
    return dtype in _FLOATS


def _fit_channels(input: Tensor, *parameters: Tensor | None) -> bool:
    return _is_dense(input) and input.dim() >= 2 and _fit(input, input.shape[1:2], parameters)


def _statistics_fit(mean: Tensor | None, variance: Tensor | None, required: bool) -> bool:
    if mean is None or variance is None:
        return mean is None and variance is None and not required
    return not (mean.requires_grad or variance.requires_grad)


def _can_gather(input: Tensor, dim: int, index: Tensor) -> bool:
    if not (_is_dense(input) and _is_dense(index) and isinstance(dim, int)):
        return False
    rank = max(input.dim(), 1)
    sizes = enumerate(zip(index.shape or (1,), input.shape or (1,), strict=False))
    return (
        input.dtype in _DTYPES
        and index.dtype in (torch.int64, torch.int32)
        and index.device == input.device
        and max(index.dim(), 1) == rank
        and -rank <= dim < rank
        and all(axis == dim % rank or indexed <= size for axis, (indexed, size) in sizes)
    )


def _autocast_dtype(function: str, input: Tensor) -> str | None:
    widens = _AUTOCAST_WIDENS[function] and torch.is_autocast_enabled() and input.is_cuda
    return "f32" if widens and input.dtype in _HALVES else None


def _in_a_memory_format(y: Tensor) -> Tensor:
    """An op's result lies like its input, in any order. Callers of PyTorch expect one of two."""
    if y.is_contiguous():
        return y
    may_ask = y.dim() in (4, 5) and not private.transforms_are_active()  # `vmap` refuses the question
    return y if may_ask and y.is_contiguous(memory_format=_CHANNELS_LAST[y.dim()]) else y.contiguous()
