"""Where taking a norm away from Inductor would cost more passes over memory than it saves."""

from typing import Any

import torch
from torch.fx import Node

from normgen.torch.compiling.fusion import Fusion, is_sum
from normgen.torch.compiling.nodes import (
    CONVOLUTIONS,
    PERMUTATIONS,
    cast_operand,
    example,
    is_real,
    memory_order,
    name_of,
    only_user,
)
from normgen.torch.compiling.private import inductor_config
from normgen.torch.translation.refusal import Untranslatable

_ELEMENTWISE = {
    *("add", "iadd", "sub", "mul", "imul", "div", "truediv", "neg", "pow", "where", "clamp", "masked_fill"),
    *("relu", "leaky_relu", "silu", "gelu", "sigmoid", "tanh", "exp"),
}
# Inductor keeps the layout of a graph whose convolutions have no more channels than this.
_FEW_CHANNELS = 64


def check_gain(fusion: Fusion) -> None:
    """Raises Untranslatable if the step would be slower with this op than without it."""
    region, has_channels = fusion.region, fusion.replay.has_channels
    source = example(region.source)
    operands = region.source.all_input_nodes if is_sum(region.source) else []
    fused_before = any(_is_elementwise(node) and only_user(node) for node in operands)
    if not has_channels and memory_order(source)[-1] in fusion.replay.spec.reduced:
        # Inductor runs a norm over rows and its elementwise neighbours as one kernel.
        unstored = fusion.absorbed.issuperset(region.source.users) and not fusion.adds_residual
        if fused_before or (unstored and _is_elementwise(region.source)):
            raise Untranslatable("Inductor fuses it with the elementwise work before it, such as a dropout")
        user = only_user(fusion.result)
        if user and _is_elementwise(user):
            raise Untranslatable("Inductor fuses it with the elementwise work after it")
    elif fusion.adds_residual and (fused_before or any(map(_adds_bias, operands))):
        raise Untranslatable("Inductor computes the sum in a kernel that it needs anyway")
    elif has_channels and source.dim() == 4 and not _is_channels_last(source) and _is_relaid(region.seed):
        raise Untranslatable(
            "Inductor moves these convolutions to channels-last; convert the model to offload it"
        )


def accepts_any_layout(node: Node) -> bool:
    """Whether the rest of the graph is the same whichever order this node's result has in memory."""
    for user in node.users:
        if name_of(user) in {*PERMUTATIONS, "dropout"}:
            if not accepts_any_layout(user):
                return False
        elif name_of(user) not in CONVOLUTIONS or not is_real(user) or not _is_channels_last(example(user)):
            return False
    return True


def _is_elementwise(node: Node) -> bool:
    if not is_real(node):
        return False
    if operand := cast_operand(node):
        return example(operand).dtype != example(node).dtype
    if name_of(node) == "dropout":
        given: dict[str, Any] = (
            {"p": 0.5} | dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        )
        return given["p"] != 0 and given.get("training", given.get("train")) is not False
    return name_of(node).removesuffix("_") in _ELEMENTWISE


def _adds_bias(node: Node) -> bool:
    """Inductor adds a convolution's bias in the elementwise kernel that follows."""
    return name_of(node) in CONVOLUTIONS and sum(map(is_real, node.all_input_nodes)) == 3


def _is_channels_last(tensor: torch.Tensor) -> bool:
    order = memory_order(tensor)
    return order[-1] == 1 or all(isinstance(size, int) and size == 1 for size in tensor.shape[2:])


def _is_relaid(norm: Node) -> bool:
    """Whether Inductor changes the layout around a norm. It would copy the op's tensors back and forth."""
    convolutions = [node for node in norm.graph.nodes if name_of(node) == "conv2d" and len(node.args) > 1]
    weights = [example(node.args[1]) for node in convolutions if is_real(node.args[1])]
    is_wide = any(max(weight.shape[:2]) > _FEW_CHANNELS for weight in weights)
    return inductor_config().layout_optimization and is_wide
