"""Other libraries' kernels, each as a differentiable function of a row's inputs.

The libraries are imported on first use, so that a missing one costs only its own column.
"""

import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import serving_libraries as serving
from benchmarks.peers.formulas import GROUPS, LAYER_EPS, MOMENTUM, RMS_EPS, Formula, formula_of
from benchmarks.rows.row import BACKWARD, Array, Row


@dataclass(frozen=True)
class Peer:
    module: str  # that must be installed
    load: Callable[[Row], Formula]
    ops: Collection[str] | None = None  # None: any formula
    forward_only: Collection[str] = ()
    has_second_derivatives: bool = False
    takes: Callable[[Array], bool] = lambda x: True  # of a row's first input

    def covers(self, row: Row, direction: str) -> bool:
        if row.is_derivative:
            return self.has_second_derivatives
        is_named_op = not row.spec or row.family == "serving"  # other specs may reuse a name
        has_op = self.ops is None or (row.op in self.ops and is_named_op)
        has_op = has_op and self.takes(next(iter(row.inputs.values())))
        return has_op and not (direction == BACKWARD and row.op in self.forward_only)


def _compiled(formula: Formula) -> Formula:
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config

    dynamo_config.recompile_limit = 64
    # The same backward pass runs many times, so it may not reuse the memory of what forward saved.
    autograd_config.donated_buffer = False
    return torch.compile(formula, dynamic=False, fullgraph=True)


def _compile(row: Row) -> Formula:
    return _compiled(formula_of(row))


def _compile_as_gather(row: Row) -> Formula:
    """The gradient of this spelling is much faster than that of `index_select`."""
    return _compiled(lambda x, index: x.gather(0, index.unsqueeze(1).expand(-1, x.shape[1])))


def _cudnn(row: Row) -> Formula:
    from benchmarks.peers.cudnn_norm import BatchNorm, RowNorm

    if row.op == "batch_norm":
        return lambda x, *vectors: BatchNorm.apply(x, None, *vectors)
    return BatchNorm.apply if row.op == "batch_norm_add_relu" else RowNorm.apply


def _liger(row: Row) -> Formula:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.group_norm import LigerGroupNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.softmax import LigerSoftmaxFunction
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    rms_options = (RMS_EPS, 0.0, "llama", False)  # no weight offset; dy is not overwritten
    return {
        "layer_norm": lambda *inputs: LigerLayerNormFunction.apply(*inputs, LAYER_EPS),
        "rms_norm": lambda *inputs: LigerRMSNormFunction.apply(*inputs, *rms_options, None),
        "add_rms_norm": lambda *inputs: LigerFusedAddRMSNormFunction.apply(*inputs, *rms_options),
        "group_norm": lambda x, weight, bias: LigerGroupNormFunction.apply(
            x, weight, bias, len(weight), GROUPS, LAYER_EPS
        ),
        "softmax": LigerSoftmaxFunction.apply,
        "silu_and_mul": LigerFusedGateUpSiLUMulFunction.apply,
    }[row.op]


def _gems(row: Row) -> Formula:
    from flag_gems import ops

    class BatchNorm(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor) -> Tensor:
            y, mean, rstd = ops.batch_norm(x, weight, bias, *running, True, MOMENTUM, LAYER_EPS)
            context.kept = (x, weight, *running, mean, rstd)
            return y

        @staticmethod
        def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            gradients = ops.batch_norm_backward(dy, *context.kept, True, LAYER_EPS, [True, True, True])
            return (*gradients, None, None)

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor, index: Tensor) -> Tensor:
            context.kept = (x, 1, index)
            return ops.gather(x, 1, index)

        @staticmethod
        def backward(context: Any, dy: Tensor) -> tuple[Tensor, None]:
            return ops.gather_backward(dy, *context.kept, False), None

    if row.op == "batch_norm":
        return BatchNorm.apply
    return Gather.apply


def _quack(row: Row) -> Formula:
    kernels = importlib.import_module("quack.rmsnorm")  # the package hides this module behind a function

    functions: dict[str, Formula] = {
        "layer_norm": lambda x, weight, bias: kernels.layernorm_fwd(
            x.detach(), serving.widened(weight), serving.widened(bias), LAYER_EPS
        ),
        "rms_norm": lambda x, weight: kernels.rmsnorm(x, weight, eps=RMS_EPS),
        "add_rms_norm": lambda x, residual, weight: kernels.rmsnorm(
            x, weight, residual=residual, eps=RMS_EPS, prenorm=True
        ),
    }
    return functions[row.op]


def _serving_peer(module: str, load: Callable[[Row], Formula], ops: Collection[str], *dtypes: str) -> Peer:
    """One with only forward kernels, for row-major inputs of these dtypes."""
    return Peer(module, load, ops, forward_only=ops, takes=lambda x: x.dtype in dtypes and not x.order)


# Those that take longest to compile come first.
PEERS = {
    "compile": Peer("triton", _compile),
    "gather": Peer("triton", _compile_as_gather, ("index_select",)),
    "helion": _serving_peer("pretuned_kernels", serving.load_helion, serving.HELION, "f32", "f16", "bf16"),
    "vllm_helion": _serving_peer("vllm", serving.load_vllm_helion, serving.VLLM_HELION, "bf16"),
    "gems": Peer("flag_gems", _gems, ("batch_norm", "gather_last", "gather_axis1")),
    "quack": Peer("quack", _quack, ("layer_norm", "rms_norm", "add_rms_norm"), forward_only=("layer_norm",)),
    "liger": Peer(
        "liger_kernel",
        _liger,
        # Its cross entropy waits for the GPU, so no graph can capture it.
        ("layer_norm", "rms_norm", "add_rms_norm", "group_norm", "softmax", "silu_and_mul"),
    ),
    # Its 4-bit norms need a Blackwell GPU.
    "flashinfer": _serving_peer("flashinfer", serving.load_flashinfer, serving.FLASHINFER, "f16", "bf16"),
    "cudnn": Peer("cudnn", _cudnn, ("layer_norm", "rms_norm", "batch_norm", "batch_norm_add_relu")),
    "eager": Peer("torch", formula_of, has_second_derivatives=True),
}
