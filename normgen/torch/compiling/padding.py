"""Pads a large linear layer of odd width, such as a vocabulary's, to one that tensor cores take at speed."""

from collections.abc import Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from normgen.torch.compiling.editing import computed_node, follow, own_step
from normgen.torch.compiling.effects import MEMORY
from normgen.torch.compiling.modes import modes_of
from normgen.torch.compiling.nodes import EXAMPLE, argument, example, hint, hints, name_of, set_argument
from normgen.torch.compiling.traits import Kind, kind_of
from normgen.torch.losses import missing_width

LEAST_ROWS = 512  # with fewer, the copy of the weight takes about as long as the product
LEAST_WIDTH = 256


def pad(tensor: Tensor, widths: Sequence[int]) -> Tensor:
    return F.pad(tensor, widths)


def unpad(result: Tensor, width: int) -> Tensor:
    return result[..., :width].clone(memory_format=torch.contiguous_format)


_PAD, _UNPAD = own_step(pad), own_step(unpad)


def pad_linears(nodes: Sequence[Node]) -> None:
    """`nodes` are one segment. The regions before and after add and remove the padding for free."""
    for node in (node for node in nodes if name_of(node) == "linear" and kind_of(node) is Kind.PRODUCT):
        result, weight, bias = example(node), example(argument(node, 1, "weight")), argument(node, 2, "bias")
        is_plain = weight.dim() == 2 and all(isinstance(size, int) for size in weight.shape)
        is_plain &= result.is_contiguous() and (
            bias is None or hints(example(bias).shape) == hints(weight.shape[:1])
        )
        if is_plain and min(weight.shape) >= LEAST_WIDTH and prod(hints(result.shape[:-1])) >= LEAST_ROWS:
            _pad(node, *(missing_width(size, result.dtype) for size in weight.shape))


def _pad(linear: Node, outputs: int, inputs: int) -> None:
    """With so many more of each."""
    widths = {"input": (0, inputs), "weight": (0, inputs, 0, outputs), "bias": (0, outputs)}
    for place, (name, padding) in enumerate(widths.items()):
        if any(padding) and (operand := argument(linear, place, name)) is not None:
            set_argument(linear, place, name, computed_node(linear, _PAD, operand, padding))
    if outputs:
        result = example(linear)
        follow(linear, _UNPAD, hint(result.shape[-1]))
        with result.fake_mode, torch.set_grad_enabled(modes_of(linear).grad):
            linear.meta |= {EXAMPLE: F.pad(result, (0, outputs)), MEMORY: frozenset({object()})}
