"""Reads the nodes of a graph from Dynamo, each of which carries a fake value as its example."""

import operator
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normgen.torch.compiling import private
from normgen.torch.private import FakeTensor, without_dispatch_modes

EXAMPLE = "example_value"
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_HOMES = {"operator": operator, "torch": torch, "functional": torch.nn.functional, **private.NAMESPACES}
_ATTRIBUTES = {"T", "mT"}
_ANY_SIZE = 64


class Step:
    """A function of the backend's own that is a node's target. `name` says all that it does."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.__name__ = function.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def path_of(node: Node) -> str:
    """Such as `torch.relu`. It is the same in every process, and empty unless the function is PyTorch's."""
    target, name = node.target, getattr(node.target, "__name__", "")
    if node.op != "call_function":
        return f"Tensor.{target}" if node.op == "call_method" else ""
    if isinstance(target, Step):
        return target.name
    if private.is_aten(target):
        return ".".join(reversed(str(target).split(".")))
    if target is getattr:
        return f"Tensor.{node.args[1]}" if node.args[1] in _ATTRIBUTES else ""
    return next((f"{title}.{name}" for title, home in _HOMES.items() if vars(home).get(name) is target), "")


def name_of(node: Node) -> str:
    """The name of the tensor method, operator or PyTorch function that a node calls, or else nothing."""
    return path_of(node).replace(".aten", "").rpartition(".")[2]


def function_of(node: Node) -> Callable[..., Any]:
    if isinstance(name := node.target, str):
        return lambda first, *args, **kwargs: getattr(first, name)(*args, **kwargs)
    return name


def example(node: Node) -> Any:
    return node.meta.get(EXAMPLE)


def tensors_of(node: Node) -> list[Tensor]:
    value = example(node)
    return [of for of in (value if isinstance(value, tuple | list) else [value]) if isinstance(of, Tensor)]


def tensor_operands(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if tensors_of(operand)]


def is_tuple(node: Node) -> bool:
    return not isinstance(example(node), Tensor) and bool(tensors_of(node))


def is_part(node: Node) -> bool:
    """Whether it picks one of the tensors that a node returns."""
    return node.target is operator.getitem and isinstance(node.args[0], Node) and is_tuple(node.args[0])


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense, of no subclass, and of sizes that do not depend on the data."""
    if type(tensor) is not FakeTensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    numbers: list[Any] = [*tensor.shape, *tensor.stride()]
    return all(isinstance(number, int) or number.node.has_hint() for number in numbers)


def hint(size: Any) -> int:
    """A size that depends on the data has none."""
    return size if isinstance(size, int) else _ANY_SIZE if size.node.hint is None else int(size.node.hint)


def hints(sizes: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def count(node: Node) -> int:
    """Of the example's elements."""
    return sum(prod(hints(tensor.shape)) for tensor in tensors_of(node))


def bytes_of(node: Node) -> int:
    return sum(prod(hints(tensor.shape)) * tensor.element_size() for tensor in tensors_of(node))


def meta_like(tensor: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """At the example's sizes."""
    strides = hints(tensor.stride()) if strides is None else strides
    with without_dispatch_modes():
        return torch.empty_strided(hints(tensor.shape), strides, dtype=tensor.dtype, device="meta")


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions, from the outermost in memory to the innermost."""
    extents = list(zip(hints(tensor.stride()), hints(tensor.shape), strict=True))
    return tuple(sorted(range(tensor.dim()), key=extents.__getitem__, reverse=True))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(max(shape[dim], 1) for dim in order[order.index(at) + 1 :]) for at in range(len(shape)))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def set_argument(node: Node, place: int, name: str, value: Any) -> None:
    if place < len(node.args):
        node.update_arg(place, value)
    else:
        node.update_kwarg(name, value)


def allow_copy(node: Node) -> None:
    """A `view` becomes a `reshape`, which takes any strides."""
    if node.op == "call_method" and node.target in ("view", "view_as") and keeps_dtype(node):
        node.target = "reshape" if node.target == "view" else "reshape_as"
        node.kwargs = {"shape" if key == "size" else key: of for key, of in node.kwargs.items()}


def keeps_dtype(view: Node) -> bool:
    """`view` may take a dtype in place of a shape."""
    return not any(isinstance(of, torch.dtype) for of in (*view.args, *view.kwargs.values()))


def has_usual_shapes(linear: Node) -> bool:
    """Whether a linear layer broadcasts neither its weight nor its bias."""
    weight, bias = example(argument(linear, 1, "weight")), argument(linear, 2, "bias")
    return weight.dim() == 2 and (bias is None or hints(example(bias).shape) == hints(weight.shape[:1]))
