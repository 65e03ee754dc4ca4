"""Some nodes of a graph as a function of the tensors that they read."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from normgen.torch.compiling import private
from normgen.torch.compiling.modes import modes_of
from normgen.torch.compiling.nodes import (
    SYMBOLS,
    allow_copy,
    count,
    example,
    function_of,
    hint,
    hints,
    path_of,
    tensors_of,
)
from normgen.torch.private import tree_leaves, tree_map


class Subgraph:
    """`members` come in the graph's order. The inputs are the tensors that they read, the largest first."""

    def __init__(self, members: Sequence[Node]) -> None:
        self.members, inside = members, set(members)
        read = dict.fromkeys(of for node in members for of in node.all_input_nodes if of not in inside)
        self.inputs = sorted(filter(tensors_of, read), key=count, reverse=True)
        self.numbers = [node for node in read if not tensors_of(node)]
        self.places = {node: place for place, node in enumerate([*self.inputs, *members])}

    @cached_property
    def is_symbolic(self) -> bool:
        sizes = [size for node in self.inputs for tensor in tensors_of(node) for size in tensor.shape]
        return any(isinstance(of, SYMBOLS) for of in tree_leaves([sizes, *map(example, self.numbers)]))

    @cached_property
    def key(self) -> str:
        """Equal for subgraphs that do the same to inputs of the same kind, in any process."""

        def spelt(operand: Node) -> Any:
            return f"%{self.places[operand]}" if operand in self.places else _spelt(example(operand))

        calls = [(path_of(node), map_arg((node.args, node.kwargs), spelt)) for node in self.members]
        settings = torch.__version__, torch.get_default_dtype(), modes_of(self.members[0]).autocast
        inputs = [_spelt(example(node)) for node in self.inputs]
        return repr((settings, private.all_numbers_are_symbols(), inputs, calls, self._placements()))

    def _placements(self) -> list[tuple[torch.dtype, int]]:
        """Each tensor's dtype and device. Devices are numbered as they come, so all GPUs share a key."""
        tensors = [tensor for node in self.places for tensor in tensors_of(node)]
        devices = list(dict.fromkeys(tensor.device for tensor in tensors))
        return [(tensor.dtype, devices.index(tensor.device)) for tensor in tensors]

    def run(
        self,
        inputs: Sequence[Any],
        number: Callable[[Any], Any],
        after: Callable[[Node, Any], Any] = lambda node, value: value,
    ) -> dict[Node, Any]:
        """The value of each node. `number` stands in for a symbol, and `after` for a member's result."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.numbers:
            values[node] = tree_map(lambda of: number(of) if isinstance(of, SYMBOLS) else of, example(node))
        for node in self.members:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = after(node, function_of(node)(*args, **kwargs))
        return values

    def function(self, outputs: Sequence[Node], skipped: Mapping[Node, Node]) -> Callable[..., Any]:
        """Takes the inputs, and gives a tuple. Each of `skipped` has the value of the node that it names."""
        graph = Graph()
        copies = {node: graph.placeholder(f"input{place}") for place, node in enumerate(self.inputs)}
        for node in self.members:
            copies[node] = copies[skipped[node]] if node in skipped else graph.node_copy(node, copies.get)
            copies[node].meta = {}
            allow_copy(copies[node])
        graph.output(tuple(copies[node] for node in outputs))
        return GraphModule(torch.nn.Module(), graph).forward


def _spelt(value: Any) -> Any:
    if isinstance(value, Tensor):
        return str(value.dtype), value.device.type, _spelt(value.shape), hints(value.stride())
    if isinstance(value, tuple | list):
        return tuple(map(_spelt, value))
    if isinstance(value, torch.SymInt):
        return f"{value.node.expr} = {hint(value)}"
    return str(value) if isinstance(value, SYMBOLS) else value
