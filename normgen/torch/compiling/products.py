"""Takes what is bound by memory out of the products: autocast's casts, biases, and the biases' gradients."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normgen.torch.compiling.effects import MEMORY, Memory, is_view, memory_of
from normgen.torch.compiling.modes import MODES, modes_of, needs_gradient
from normgen.torch.compiling.nodes import (
    EXAMPLE,
    Step,
    argument,
    example,
    hint,
    hints,
    memory_order,
    meta_like,
    name_of,
    only_user,
    set_argument,
    tensor_operands,
)
from normgen.torch.compiling.traits import CONVOLUTIONS, TRAITS, Kind, Traits, kind_of, operator_of

_HEADS_INSIDE = 0, 2, 1, 3  # the order in memory of [batch, head, token, width] after a projection


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def add_bias(convolved: Tensor, bias: Tensor) -> Tensor:
    return convolved + bias.to(convolved.dtype).view(-1, *[1] * (convolved.dim() - 2))


def pack(matrices: Tensor, is_transposed: bool) -> Tensor:
    """A copy with one matrix after another."""
    return matrices.mT.contiguous().mT if is_transposed else matrices.contiguous()


def pass_gradient(biased: Tensor, bias: Tensor) -> Tensor:
    """`biased` itself, with the gradient that the bias would get from being added to it."""
    return biased + torch.where(bias.abs() < math.inf, bias - bias.detach(), 0).to(biased.dtype)


CAST, _ADD_BIAS, _PACK, _PASS_GRADIENT = (
    Step(f"normgen.{of.__name__}", of) for of in (cast, add_bias, pack, pass_gradient)
)


def marks_bias(node: Node) -> bool:
    """Whether it only lets a region's backward pass sum the gradient of a linear layer's bias."""
    return node.target is _PASS_GRADIENT


def split_products(nodes: Sequence[Node], visible: Memory, written: Memory) -> None:
    """`nodes` are one segment."""
    casts: dict[tuple[Node, torch.dtype], Node] = {}
    for node in (node for node in nodes if kind_of(node) is Kind.PRODUCT):
        bias = argument(node, 2, "bias")
        if isinstance(bias, Node) and name_of(node) in CONVOLUTIONS and _has_batch(node):
            set_argument(node, 2, "bias", None)
            total = _follow(node, _ADD_BIAS, bias)
            total.meta[MEMORY], node.meta[MEMORY] = node.meta[MEMORY], frozenset({object()})
        elif isinstance(bias, Node) and name_of(node) == "linear" and needs_gradient(bias, node):
            # cuBLAS adds the bias for free, and picks slower kernels without one.
            is_vector = hints(example(bias).shape) == hints(example(node).shape[-1:])
            if is_vector and not memory_of([node, bias]) & visible:
                _follow(node, _PASS_GRADIENT, bias)
        _cast_operands(node, casts, written)
        if operator_of(node) == "matmul":
            _pack_operands(node)
        elif operator_of(node) == "scaled_dot_product_attention":
            _spare_copies(node, visible)


def _has_batch(convolution: Node) -> bool:
    return example(convolution).dim() == example(argument(convolution, 1, "weight")).dim()


def _follow(product: Node, step: Step, bias: Node) -> Node:
    """A new node after the product, which its users then read."""
    with product.graph.inserting_after(product):
        node = _new_node(product, step, (product, bias), example(product), product.meta[MEMORY])
    product.replace_all_uses_with(node, lambda user: user is not node)
    return node


def _cast_operands(product: Node, casts: dict[tuple[Node, torch.dtype], Node], written: Memory) -> None:
    dtype, device = example(product).dtype, example(product).device.type
    if (device, dtype) not in modes_of(product).autocast:
        return
    for operand in tensor_operands(product):
        tensor = example(operand)
        if tensor.is_floating_point() and tensor.dtype is not dtype and tensor.device.type == device:
            if (operand, dtype) not in casts or memory_of([operand]) & written:
                with product.graph.inserting_before(product), tensor.fake_mode:
                    with torch.set_grad_enabled(modes_of(product).grad):
                        narrow = tensor.to(dtype)
                    casts[operand, dtype] = _new_node(product, CAST, (operand, dtype), narrow)
            product.replace_input_with(operand, casts[operand, dtype])


def _pack_operands(product: Node) -> None:
    """PyTorch copies an operand whose batch dimensions are not evenly spaced. A region can write it so."""
    operands = tensor_operands(product)
    for operand in operands if all(example(of).dim() > 3 for of in operands) else ():
        tensor = meta_like(example(operand))
        batch = [
            (size, step) for size, step in zip(tensor.shape[:-2], tensor.stride(), strict=False) if size > 1
        ]
        if any(outer != size * inner for (_, outer), (size, inner) in pairwise(batch)):
            is_transposed = tensor.stride(-2) < tensor.stride(-1)
            with product.graph.inserting_before(product), example(operand).fake_mode:
                with torch.set_grad_enabled(modes_of(product).grad):
                    packed = pack(example(operand), is_transposed)
                node = _new_node(product, _PACK, (operand, is_transposed), packed)
            product.replace_input_with(operand, node)


def _spare_copies(attention: Node, visible: Memory) -> None:
    """Attention takes any strides but along a head, and its result may lie as its query does."""
    swap = only_user(attention) or attention
    after = only_user(swap) or swap
    swaps_heads = name_of(swap) in ("transpose", "permute") and memory_order(example(swap)) == _HEADS_INSIDE
    copies = swaps_heads and name_of(after) in ("contiguous", "reshape", "flatten") and not is_view(after)
    for place, operand in enumerate(attention.args[:3]):
        if isinstance(operand, Node) and name_of(operand) == "contiguous" and only_user(operand) is attention:
            source = tensor_operands(operand)[0]
            is_hidden = not memory_of([source, operand, attention, after]) & visible
            is_harmless = place > 0 or (copies and memory_order(example(source)) == _HEADS_INSIDE)
            if is_hidden and is_harmless and _has_whole_heads(source):
                attention.replace_input_with(operand, source)
                attention.graph.erase_node(operand)
                if not place:  # PyTorch will most likely find that it need not copy
                    after.meta[TRAITS] = Traits(Kind.OPAQUE)


def _has_whole_heads(node: Node) -> bool:
    """Whether each is contiguous and aligned, as the fast kernels need."""
    *outer, last = hints(example(node).stride())
    return (
        last == 1
        and all(step and step % 8 == 0 for step in outer)
        and hint(example(node).storage_offset()) % 8 == 0
    )


def _new_node(
    beside: Node,
    target: Callable[..., Any],
    args: tuple[Any, ...],
    value: Tensor,
    memory: Memory | None = None,
) -> Node:
    node = beside.graph.call_function(target, args)
    node.meta |= {EXAMPLE: value, MODES: modes_of(beside), MEMORY: memory or frozenset({object()})}
    return node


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
