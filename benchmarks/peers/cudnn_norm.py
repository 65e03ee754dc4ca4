"""Layer, RMS and batch norm through cuDNN's graph API."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cudnn
import torch
from torch import Tensor

from benchmarks.peers.formulas import LAYER_EPS, MOMENTUM, RMS_EPS

TRAINING = cudnn.norm_forward_phase.TRAINING
Node = Callable[..., Sequence[Any]]  # adds one operation to a graph and returns its results

_built: dict[tuple, tuple[Any, list[Any], Tensor]] = {}


def _layer_forward(graph: Any, x: Any, weight: Any, bias: Any, eps: Any) -> Sequence[Any]:
    return graph.layernorm(norm_forward_phase=TRAINING, input=x, scale=weight, bias=bias, epsilon=eps)


def _layer_backward(graph: Any, dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Sequence[Any]:
    return graph.layernorm_backward(grad=dy, input=x, scale=weight, mean=mean, inv_variance=rstd)


def _rms_forward(graph: Any, x: Any, weight: Any, eps: Any) -> Sequence[Any]:
    return graph.rmsnorm(norm_forward_phase=TRAINING, input=x, scale=weight, epsilon=eps)


def _rms_backward(graph: Any, dy: Any, x: Any, weight: Any, rstd: Any) -> Sequence[Any]:
    return graph.rmsnorm_backward(grad=dy, input=x, scale=weight, inv_variance=rstd, has_dbias=False)


def _batch_forward(
    graph: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: Any, momentum: Any
) -> Sequence[Any]:
    running = {"in_running_mean": mean, "in_running_var": variance}
    return graph.batchnorm(input=x, scale=weight, bias=bias, epsilon=eps, momentum=momentum, **running)


def _batch_add_relu_forward(graph: Any, shortcut: Any, *operands: Any) -> Sequence[Any]:
    normed, *statistics = _batch_forward(graph, *operands)
    return graph.relu(graph.add(normed, shortcut)), *statistics


def _batch_backward(graph: Any, dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Sequence[Any]:
    return graph.batchnorm_backward(grad=dy, input=x, scale=weight, mean=mean, inv_variance=rstd)


@functools.cache
def _handle() -> Any:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


@functools.cache
def _host_scalar(value: float) -> Tensor:
    return torch.full((1,), value)


def _as_image(tensor: Tensor) -> Tensor:
    """cuDNN wants four dimensions. Rows and vectors become channels-last images of one pixel."""
    if tensor.ndim == 4:
        return tensor.detach()
    width = tensor.shape[-1]
    return tensor.detach().view(-1, 1, 1, width).permute(0, 3, 1, 2)


def _execute(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    tensors = [_as_image(tensor) for tensor in (*inputs, *outputs)]
    key = (node, inputs[0].shape, inputs[0].stride(), inputs[0].dtype)
    if key not in _built:
        f32 = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(intermediate_data_type=f32, compute_data_type=f32, handle=_handle())
        operands = [graph.tensor_like(tensor) for tensor in tensors[: len(inputs)]]
        results = [result for result in node(graph, *operands) if result is not None]
        for result, output in zip(results, tensors[len(inputs) :], strict=False):
            result.set_output(True).set_data_type(output.dtype)
            result.set_dim(output.shape).set_stride(output.stride())
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
        _built[key] = graph, operands + results, workspace
    graph, slots, workspace = _built[key]
    graph.execute(dict(zip(slots, tensors, strict=False)), workspace, handle=_handle())


class RowNorm(torch.autograd.Function):
    """Layer norm given a weight and a bias, RMS norm given a weight alone."""

    @staticmethod
    def forward(context: Any, x: Tensor, *affine: Tensor) -> Tensor:
        node, eps = (_layer_forward, LAYER_EPS) if len(affine) == 2 else (_rms_forward, RMS_EPS)
        y = torch.empty_like(x)
        statistics = [torch.empty(len(x), 1, device=x.device) for _ in affine]  # mean and rstd, or rstd
        _execute(node, [x, *affine, _host_scalar(eps)], [y, *statistics])
        context.kept = x, affine, statistics
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, affine, statistics = context.kept
        gradients = tuple(torch.empty_like(tensor) for tensor in (x, *affine))
        node = _layer_backward if len(affine) == 2 else _rms_backward
        _execute(node, [dy, x, affine[0], *statistics], gradients)
        return gradients


class BatchNorm(torch.autograd.Function):
    """In training. Given a shortcut, forward fuses its addition and a ReLU."""

    @staticmethod
    def forward(context: Any, x: Tensor, shortcut: Tensor | None, *vectors: Tensor) -> Tensor:
        weight, _, *running = vectors
        y, statistics = torch.empty_like(x), [torch.empty_like(weight), torch.empty_like(weight)]
        operands = [x, *vectors, _host_scalar(LAYER_EPS), _host_scalar(MOMENTUM)]
        if shortcut is None:
            _execute(_batch_forward, operands, [y, *statistics, *running])
        else:
            _execute(_batch_add_relu_forward, [shortcut, *operands], [y, *statistics, *running])
        context.kept = x, weight, statistics
        context.rectified = None if shortcut is None else y.detach()
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = context.kept
        d_shortcut = None
        if context.rectified is not None:
            dy = d_shortcut = torch.ops.aten.threshold_backward(dy, context.rectified, 0)
        dx, d_weight, d_bias = (torch.empty_like(tensor) for tensor in (x, weight, weight))
        _execute(_batch_backward, [dy, x, weight, *statistics], [dx, d_weight, d_bias])
        return dx, d_shortcut, d_weight, d_bias, None, None
