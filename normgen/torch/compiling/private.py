"""What the backend needs of PyTorch's private names. Inductor takes seconds to import, so that waits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import Node, Proxy
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["HigherOrderOperator"]

# The homes of the built-in functions of `torch.linalg`, `torch.special`, `torch.fft` and `torch.nn`.
NAMESPACES = {name: vars(torch._C)[f"_{name}"] for name in ("linalg", "special", "fft", "nn")}

# The targets of the nodes that change a mode.
enter_autocast, exit_autocast = _enter_autocast, _exit_autocast
enter_inference_mode, exit_inference_mode = _enter_inference_mode, _exit_inference_mode
set_grad_enabled = torch._C._set_grad_enabled

CHECKPOINT = "tag_activation_checkpoint"  # the name of an activation checkpoint's target

log_usage = torch._C._log_api_usage_once  # which making a module calls
copy_each, add_to_each = torch._foreach_copy_, torch._foreach_add_


def is_aten(target: Any) -> bool:
    return isinstance(target, OpOverload | OpOverloadPacket) and str(target).startswith("aten.")


def makes_dual(target: Any) -> bool:
    """Whether it gives a tensor a tangent. The function's home differs among PyTorch's versions."""
    return getattr(target, "__name__", "") in ("make_dual", "_make_dual")


def only_reads(target: Any) -> bool:
    """Whether a function that the backend cannot look into is known to write to none of its operands."""
    if isinstance(target, OpOverloadPacket):
        return all(only_reads(getattr(target, name)) for name in target.overloads())
    if isinstance(target, HigherOrderOperator):
        return target.__name__ == CHECKPOINT
    return isinstance(target, OpOverload) and not target._schema.is_mutable


def is_static(placeholder: Node) -> bool:
    """Whether this input of a graph is a parameter, a buffer or marked as keeping its address."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def share_marks(outer: Node, placeholder: Node) -> None:
    """Makes `is_static` say the same of both."""
    placeholder.meta["tensor_dict"] = outer.meta.get("tensor_dict", {})


def all_numbers_are_symbols() -> bool:
    """As under `dynamic=True`. Otherwise a symbol stands for a number that has been seen to change."""
    return not torch._dynamo.config.assume_static_by_default


def checkpoints_selectively(body: torch.fx.GraphModule) -> bool:
    return "_checkpoint_context_fn" in body.meta


def is_known(condition: Any, symbol: Any) -> bool:
    """Whether the guards of the graph that has this symbol imply a condition on its sizes."""
    return symbol.node.shape_env._maybe_evaluate_static(condition) == True  # noqa: E712


def computed_in_graph(expression: Any, symbols: Mapping[Any, Proxy]) -> Any:
    """Adds the nodes that work out a size, and gives the last one's proxy."""
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expression)


def register_backend(backend: Callable[..., Any], name: str) -> None:
    torch._dynamo.register_backend(backend, name=name)


def inductor_options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options(mode)


def compile_with_inductor(graph: Any, example_inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, example_inputs, config_patches=settings)
