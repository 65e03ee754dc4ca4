"""Hands each product its operands as it will use them, so that a region makes any copy that is needed."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.fx import Node

from normgen.torch.compiling.editing import computed_node, follow, own_step
from normgen.torch.compiling.effects import Memory, is_view, memory_of
from normgen.torch.compiling.modes import modes_of
from normgen.torch.compiling.nodes import (
    EXAMPLE,
    argument,
    example,
    hint,
    hints,
    keeps_dtype,
    memory_order,
    meta_like,
    name_of,
    only_user,
    tensor_operands,
)
from normgen.torch.compiling.products import marks_bias
from normgen.torch.compiling.traits import TRAITS, Kind, Traits, kind_of, operator_of

_HEADS_INSIDE = 0, 2, 1, 3  # the order in memory of [batch, head, token, width] after a projection
_RESHAPES = "view", "reshape"


def pack(matrices: Tensor, is_transposed: bool) -> Tensor:
    """A copy with one matrix after another."""
    return matrices.mT.contiguous().mT if is_transposed else matrices.contiguous()


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(shape)


_PACK, _RESHAPE = own_step(pack), own_step(reshape)


def arrange_operands(nodes: Sequence[Node], visible: Memory) -> None:
    """`nodes` are one segment."""
    products = [node for node in nodes if kind_of(node) is Kind.PRODUCT]
    for node in products:
        if operator_of(node) == "matmul":
            _pack_operands(node)
        elif operator_of(node) == "scaled_dot_product_attention":
            _spare_copies(node, visible)
    linears = {node for node in products if name_of(node) == "linear" and _takes_rows(node, visible)}
    for source in dict.fromkeys(node.all_input_nodes[0] for node in sorted(linears)):
        readers = sorted(source.users)
        is_alone = all(reader in linears and reader.args[0] is source for reader in readers)
        if is_alone and kind_of(source) is Kind.FUSIBLE and not memory_of([source]) & visible:
            _flatten_rows(source, readers)


def _takes_rows(linear: Node, visible: Memory) -> bool:
    """Whether it has several dimensions of rows, of fixed sizes, and a contiguous result."""
    result = example(linear)
    is_plain = len(linear.args) > 1 and example(argument(linear, 1, "weight")).dim() == 2
    bias = argument(linear, 2, "bias")
    is_plain &= bias is None or example(bias).dim() < 2
    is_fixed = all(
        isinstance(size, int) and size
        for of in (linear, *linear.all_input_nodes)
        for size in example(of).shape
    )
    return (
        is_plain
        and is_fixed
        and result.dim() > 2
        and result.is_contiguous()
        and not memory_of([linear]) & visible
    )


def _flatten_rows(source: Node, linears: Sequence[Node]) -> None:
    """PyTorch would take a view before and after each, with nodes in autograd. Regions do that for free."""
    whole = source
    if name_of(source) in _RESHAPES and is_view(source) and keeps_dtype(source):
        whole = tensor_operands(source)[0]
    rows = computed_node(linears[0], _RESHAPE, whole, (-1, example(source).shape[-1]))
    for linear in linears:
        linear.update_arg(0, rows)
        result, last = example(linear), next(filter(marks_bias, linear.users), linear)
        if not ((user := only_user(last)) and name_of(user) in _RESHAPES and keeps_dtype(user)):
            follow(last, _RESHAPE, tuple(result.shape))
        with result.fake_mode, torch.set_grad_enabled(modes_of(linear).grad):
            linear.meta[EXAMPLE] = last.meta[EXAMPLE] = result.view(-1, result.shape[-1])
    if not source.users:
        source.graph.erase_node(source)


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
            product.replace_input_with(operand, computed_node(product, _PACK, operand, is_transposed))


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
