"""Chooses the order in memory of each region's results: the one that their readers run fastest on.

A tensor keeps PyTorch's strides wherever the caller, or a node that may rely on them, sees it.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.effects import Memory, is_view, memory_of, relies_on_strides
from normgen.torch.compiling.nodes import (
    allow_copy,
    argument,
    count,
    dense_strides,
    example,
    hint,
    hints,
    is_part,
    memory_order,
    meta_like,
    name_of,
    set_argument,
    tensor_operands,
    tensors_of,
)
from normgen.torch.compiling.products import marks_bias
from normgen.torch.compiling.subgraph import Subgraph
from normgen.torch.compiling.traits import CONVOLUTIONS, Kind, kind_of, operator_of, traits_of
from normgen.torch.private import without_dispatch_modes

Order = tuple[int, ...]  # of dimensions, the outermost first
_PERMUTATIONS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "mT", "numpy_T"}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Layouts:
    """How the tensors of a graph will lie once `regions` are ops."""

    def __init__(self, graph: Graph, regions: Sequence[Region], visible: Memory) -> None:
        self._graph, self._visible = graph, visible
        self._makers = {node: region for region in regions for node in region.stored}
        self._members = {node for region in regions for node in region.members}
        self._pinned = self._pinned_memory(visible)
        self._relaid = dict.fromkeys(filter(self._gains_from_channels_last, graph.nodes))
        self.orders: dict[Node, Order] = {}  # of the stored values
        self._strides: dict[Node, Sequence[Sequence[int]]] = {}  # of each tensor, where not the example's
        for node in graph.nodes:
            self._lay_out(node)

    def strides(self, node: Node) -> Sequence[int]:
        """A guess, to compile ahead for. A call goes by the strides that it meets."""
        return self._strides[node][0] if node in self._strides else hints(example(node).stride())

    def apply(self) -> None:
        """Makes the other nodes of the graph fit."""
        for node in self._graph.nodes:
            if node.op == "call_method" and self._is_free(node):
                allow_copy(node)
        for node in self._relaid:
            if (images := argument(node, 0, "input")) not in self._makers:
                layout: dict[str, Any] = {"memory_format": _CHANNELS_LAST[example(node).dim()]}
                with self._graph.inserting_before(node):
                    relaid = self._graph.call_method("contiguous", (images,), layout)
                relaid.meta = dict(images.meta)
                set_argument(node, 0, "input", relaid)

    def _pinned_memory(self, visible: Memory) -> set[Hashable]:
        """The strides of a result follow from its operands', unless a region or `linear` makes it."""
        pinned = set(visible)
        for node in reversed(self._graph.nodes):
            is_ours = node in self._members and not is_view(node)
            passes_on = operator_of(node) != "linear" and not pinned.isdisjoint(memory_of([node]))
            if not is_ours and (passes_on or relies_on_strides(node)):
                pinned |= memory_of(tensor_operands(node))
        return pinned

    def _is_free(self, node: Node) -> bool:
        return self._pinned.isdisjoint(memory_of([node]))

    def _gains_from_channels_last(self, node: Node) -> bool:
        """Tensor cores want that order, so cuDNN would copy any other there and back."""
        if kind_of(node) is not Kind.PRODUCT or name_of(node) not in CONVOLUTIONS or not self._is_free(node):
            return False
        result, images = example(node), argument(node, 0, "input")
        if result.dim() not in _CHANNELS_LAST or result.dim() != example(argument(node, 1, "weight")).dim():
            return False
        is_given = _is_channels_last(memory_order(result))
        return (
            _uses_tensor_cores(result.dtype)
            and not is_given
            and (self._is_free(images) or images.op == "placeholder")
            and not memory_of([images]) & self._visible
        )

    def _lay_out(self, node: Node) -> None:
        operands = tensor_operands(node)
        if node in self._makers:
            self.orders[node] = self._order(node, self._makers[node])
            self._strides[node] = [dense_strides(hints(example(node).shape), self.orders[node])]
        elif node in self._relaid:
            self._strides[node] = [dense_strides(hints(example(node).shape), _channels_last(node))]
        elif operands and operands[0] in self._strides:
            if is_part(node):
                self._strides[node] = [self._strides[operands[0]][argument(node, 1, "")]]
            elif marks_bias(node):
                self._strides[node] = self._strides[operands[0]]
            elif node not in self._members or is_view(node):
                self._follow(node)

    def _follow(self, node: Node) -> None:
        """For a node of PyTorch's whose first operand lies in another way than its example."""
        subgraph = Subgraph([node])
        if is_view(node):
            with suppress(RuntimeError), without_dispatch_modes():  # a view that becomes a copy
                inputs = [meta_like(example(of), self.strides(of)) for of in subgraph.inputs]
                result = subgraph.run(inputs, hint)[node]
                self._strides[node] = [
                    of.stride() for of in (result if isinstance(result, tuple | list) else [result])
                ]
        elif isinstance(example(node), torch.Tensor) and self._lies_channels_last(
            tensor_operands(node)[0], node
        ):
            self._strides[node] = [dense_strides(hints(example(node).shape), _channels_last(node))]

    def _order(self, node: Node, region: Region) -> Order:
        usual = memory_order(example(node))
        if not self._is_free(node):
            return usual
        readers = [user for user in node.users if user not in region.members]
        for reader in (of for of in readers if kind_of(of) is Kind.PRODUCT and of.args[:1] == (node,)):
            if name_of(reader) in CONVOLUTIONS:
                wants_channels_last = reader in self._relaid or _is_channels_last(
                    memory_order(example(reader))
                )
                return _channels_last(node) if wants_channels_last else usual
            if operator_of(reader) == "linear":
                return tuple(range(len(usual)))
        if any(kind_of(reader) is Kind.PRODUCT for reader in readers):
            return usual
        permutes = any(_PERMUTATIONS.intersection(traits_of(member).operators) for member in region.members)
        models = [
            of
            for of in region.subgraph.inputs
            if (hints(example(of).shape) == hints(example(node).shape) or not permutes)
            and count(of) * 16 >= region.size
        ]
        if any(self._lies_channels_last(of, node) for of in models):
            return _channels_last(node)
        # A stream that others add to takes their order, in which its readers will mostly be too.
        addends = tensor_operands(node) if operator_of(node) in ("add", "add_") else []
        for tensor in (example(of) for of in addends if of in region.members and is_view(of)):
            if hints(tensor.shape) == hints(example(node).shape) and 0 not in hints(tensor.stride()):
                return memory_order(tensor)
        return usual

    def _lies_channels_last(self, operand: Node, result: Node) -> bool:
        """Whether it clearly does, and has the result's rank."""
        tensor = tensors_of(operand)[0]
        if tensor.dim() != example(result).dim() or tensor.dim() not in _CHANNELS_LAST:
            return False
        shape = hints(tensor.shape)
        return self.strides(operand)[1] == 1 and shape[1] > 1 and max(shape[2:]) > 1


def _channels_last(node: Node) -> Order:
    return (0, *range(2, example(node).dim()), 1)


def _is_channels_last(order: Order) -> bool:
    return len(order) in _CHANNELS_LAST and order[-1] == 1


def _uses_tensor_cores(dtype: torch.dtype) -> bool:
    """In cuDNN's convolutions."""
    if dtype is not torch.float32:
        return dtype.itemsize == 2
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the newer settings differ among cuDNN's operators
        newer: Mapping[str, object] = vars(torch.backends.cudnn)
        return getattr(newer["conv"], "fp32_precision", "") == "tf32"
