"""Takes what is bound by memory out of the products: autocast's casts, biases, and the biases' gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normgen.torch.compiling.editing import computed_node, follow, own_step
from normgen.torch.compiling.effects import MEMORY, Memory, memory_of
from normgen.torch.compiling.modes import modes_of, needs_gradient
from normgen.torch.compiling.nodes import (
    argument,
    example,
    hints,
    name_of,
    set_argument,
    tensor_operands,
)
from normgen.torch.compiling.traits import CONVOLUTIONS, Kind, kind_of


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def add_bias(convolved: Tensor, bias: Tensor) -> Tensor:
    return convolved + bias.to(convolved.dtype).view(-1, *[1] * (convolved.dim() - 2))


def pass_gradient(biased: Tensor, bias: Tensor) -> Tensor:
    """`biased` itself, with the gradient that the bias would get from being added to it.

    A bias that is not finite is added once more, which changes nothing.
    """
    return biased + (bias - torch.where(bias.abs() < math.inf, bias, 0).detach()).to(biased.dtype)


CAST, _ADD_BIAS, _PASS_GRADIENT = map(own_step, (cast, add_bias, pass_gradient))


def marks_bias(node: Node) -> bool:
    """Whether it only lets a region's backward pass sum the gradient of a linear layer's bias."""
    return node.target is _PASS_GRADIENT


def adds_bias(node: Node) -> bool:
    """To the result of a convolution or a linear layer."""
    return node.target is _ADD_BIAS or marks_bias(node)


def split_products(nodes: Sequence[Node], visible: Memory, written: Memory) -> None:
    """`nodes` are one segment."""
    casts: dict[tuple[Node, torch.dtype], Node] = {}
    for node in (node for node in nodes if kind_of(node) is Kind.PRODUCT):
        bias = argument(node, 2, "bias")
        if isinstance(bias, Node) and name_of(node) in CONVOLUTIONS and _has_batch(node):
            set_argument(node, 2, "bias", None)
            total = follow(node, _ADD_BIAS, bias)
            total.meta[MEMORY], node.meta[MEMORY] = node.meta[MEMORY], frozenset({object()})
        elif isinstance(bias, Node) and name_of(node) == "linear" and needs_gradient(bias, node):
            # cuBLAS adds the bias for free, and picks slower kernels without one.
            is_vector = hints(example(bias).shape) == hints(example(node).shape[-1:])
            if is_vector and not memory_of([node, bias]) & visible:
                follow(node, _PASS_GRADIENT, bias)
        _cast_operands(node, casts, written)


def _has_batch(convolution: Node) -> bool:
    return example(convolution).dim() == example(argument(convolution, 1, "weight")).dim()


def _cast_operands(product: Node, casts: dict[tuple[Node, torch.dtype], Node], written: Memory) -> None:
    dtype, device = example(product).dtype, example(product).device.type
    if (device, dtype) not in modes_of(product).autocast:
        return
    for operand in tensor_operands(product):
        tensor = example(operand)
        if tensor.is_floating_point() and tensor.dtype is not dtype and tensor.device.type == device:
            if (operand, dtype) not in casts or memory_of([operand]) & written:
                casts[operand, dtype] = computed_node(product, CAST, operand, dtype)
            product.replace_input_with(operand, casts[operand, dtype])


def settle_bias(mark: Node, is_taken: bool) -> None:
    """If a region has taken the mark, the linear layer gives its bias no gradient. Or else the mark goes."""
    linear: Any = mark.args[0]
    graph: Graph = mark.graph
    if is_taken:
        with graph.inserting_before(linear):
            bias = argument(linear, 2, "bias")
            constant = graph.call_method("detach", (bias,))
        constant.meta = dict(bias.meta)
        set_argument(linear, 2, "bias", constant)
    else:
        mark.replace_all_uses_with(linear)
        graph.erase_node(mark)
