"""Reads the nodes of a graph of PyTorch calls, each of which carries a fake tensor as its example."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normgen.torch.compiling.private import LINALG
from normgen.torch.private import FakeTensor, tree_leaves
from normgen.torch.translation.refusal import Untranslatable

EXAMPLE = "example_value"
_ANY_SIZE = 64
_REALS = torch.float64, torch.float32, torch.float16, torch.bfloat16
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
PERMUTATIONS = {"permute", "transpose", "movedim"}
VIEWS = {*PERMUTATIONS, "view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "unsqueeze"}


def name_of(node: Node) -> str:
    """The name of the tensor method, operator or PyTorch function that a node calls, or else nothing."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    homes = (operator, torch, torch.nn.functional, LINALG)
    return name if any(vars(home).get(name) is node.target for home in homes) else ""


def tensor_operands(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if _has_tensors(operand)]


def tensor_users(node: Node) -> list[Node]:
    """All but those that ask for a size."""
    is_size = [isinstance(user.meta.get(EXAMPLE), torch.Size | torch.SymInt | int) for user in node.users]
    return [user for user, asks in zip(node.users, is_size, strict=True) if not asks]


def _has_tensors(node: Node) -> bool:
    return any(isinstance(value, Tensor) for value in tree_leaves(node.meta.get(EXAMPLE)))


def is_real(node: object) -> bool:
    """Whether this is the node of an ordinary floating-point tensor."""
    value = node.meta.get(EXAMPLE) if isinstance(node, Node) else None
    return (
        type(value) is FakeTensor
        and value.dtype in _REALS
        and value.layout == torch.strided
        and value.device.type in ("cuda", "cpu")
    )


def example(node: Any) -> Tensor:
    if not is_real(node):
        raise Untranslatable("an operand is not a plain floating-point tensor on a GPU or the CPU")
    return node.meta[EXAMPLE]


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


def hint(size: Any) -> int:
    """A size that depends on the data has none."""
    return size if isinstance(size, int) else _ANY_SIZE if size.node.hint is None else int(size.node.hint)


def count(node: Node) -> int:
    """Of the example's elements."""
    return prod(map(hint, example(node).shape))


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions, from the outermost in memory to the innermost."""
    extents = [(hint(stride), hint(size)) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)]
    return tuple(sorted(range(tensor.dim()), key=extents.__getitem__, reverse=True))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def cast_operand(node: Node) -> Node | None:
    """What a node casts, if it changes nothing but the floating-point dtype."""
    operand = node.args[0] if name_of(node) in CASTS else None
    if not isinstance(operand, Node) or not is_real(operand) or not is_real(node):
        return None
    moves = "memory_format" in node.kwargs or example(operand).device != example(node).device
    return None if moves else operand


def widenings(node: Node) -> list[Node]:
    """The casts that lose nothing and end in this node, from it backwards."""
    operand = cast_operand(node)
    if operand and torch.promote_types(example(operand).dtype, example(node).dtype) == example(node).dtype:
        return [node, *widenings(operand)]
    return []
