"""Checks at each call that no argument has come to share memory with a parameter or a buffer.

Dynamo does not guard that, and the backend moves reads of the one past writes of the other.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph, Node

from normgen.errors import CallError
from normgen.torch.compiling import private
from normgen.torch.compiling.effects import MEMORY, Memory, memory_of, unguarded_memory

_WRITTEN = "normgen.written"


def note_written(graph: Graph, written: Memory) -> None:
    for node in _tensor_inputs(graph):
        node.meta[_WRITTEN] = node.meta.get(_WRITTEN) or bool(node.meta[MEMORY] & written)


def note_written_by(graph: Graph, operands: Iterable[Any], body: Graph) -> None:
    """Of the graph's inputs, those that it passes to a body which writes them."""
    pairs = zip(operands, body.find_nodes(op="placeholder"), strict=True)
    written = (operand for operand, inner in pairs if inner.meta.get(_WRITTEN))
    note_written(graph, memory_of(operand for operand in written if operand.op == "placeholder"))


def overlap_check(graph: Graph) -> Callable[[tuple[Any, ...]], None] | None:
    """A function of the graph's inputs that raises if they overlap. None if no overlap could matter."""
    places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    inputs = _tensor_inputs(graph)
    known = unguarded_memory(graph) if inputs else frozenset()
    arguments = [node for node in inputs if not private.is_static(node)]
    held = [node for node in inputs if known.isdisjoint(node.meta[MEMORY])]
    sides = [(arguments, _written(held)), (_written(arguments), held)]
    watched = [[[places[node] for node in nodes] for nodes in side] for side in sides if all(side)]

    def check(tensors: tuple[Any, ...]) -> None:
        for some, others in watched:
            addresses = {tensors[place].untyped_storage().data_ptr() for place in some} - {0}
            if not addresses.isdisjoint([tensors[place].untyped_storage().data_ptr() for place in others]):
                raise CallError(
                    "an argument shares memory with a parameter or a buffer, and the compiled code writes "
                    "one of them; it did not in the call that compiled it, so pass a copy"
                )

    return check if watched else None


def _tensor_inputs(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if node.meta.get(MEMORY)]


def _written(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.meta[_WRITTEN]]
