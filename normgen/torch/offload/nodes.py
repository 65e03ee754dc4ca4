"""Reads the nodes of a graph of PyTorch calls, each of which carries a fake tensor as its example."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

EXAMPLE = "example_value"
DTYPE_NAMES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
PERMUTATIONS = {"permute", "transpose", "movedim"}


class Unmatched(Exception):
    """Something is left to PyTorch. The message says why."""


def name_of(node: Node) -> str:
    """The name of the tensor method, operator or PyTorch function that a node calls, or else nothing."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    homes = (operator, torch, torch.nn.functional)
    return name if any(vars(home).get(name) is node.target for home in homes) else ""


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    """A call's arguments by name, given its parameters in order."""
    parameters = names.split()
    if len(node.args) > len(parameters) or not set(node.kwargs) <= set(parameters):
        raise Unmatched(f"`{name_of(node)}` has an argument that normgen does not know")
    return dict.fromkeys(parameters) | defaults | dict(zip(parameters, node.args, strict=False)) | node.kwargs


def is_real(node: object) -> bool:
    """Whether this is the node of an ordinary floating-point tensor."""
    value = node.meta.get(EXAMPLE) if isinstance(node, Node) else None
    return (
        type(value) is FakeTensor
        and value.dtype in DTYPE_NAMES
        and value.layout == torch.strided
        and value.device.type in ("cuda", "cpu")
    )


def example(node: Any) -> Tensor:
    if not is_real(node):
        raise Unmatched("an operand is not a plain floating-point tensor on a GPU or the CPU")
    return node.meta[EXAMPLE]


def number(argument: Any) -> int | float:
    """A constant. A symbolic one is fixed at its present value, under a guard."""
    value = argument.meta.get(EXAMPLE) if isinstance(argument, Node) else argument
    if isinstance(value, torch.SymFloat | torch.SymInt) and value.node.has_hint():
        value = guard_scalar(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise Unmatched("a setting is not a finite constant")
    return value


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions, from the outermost in memory to the innermost."""

    def hint(size: Any) -> int:
        return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size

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


def before_widening(node: Node) -> Node:
    casts = widenings(node)
    return casts[-1].all_input_nodes[0] if casts else node
