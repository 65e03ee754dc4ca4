"""Adds nodes to a graph, with all that the backend knows of the others."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normgen.torch.compiling.effects import MEMORY, Memory
from normgen.torch.compiling.modes import MODES, modes_of
from normgen.torch.compiling.nodes import EXAMPLE, Step, example
from normgen.torch.translation.memory import storage


def own_step(function: Any) -> Step:
    return Step(f"normgen.{function.__name__}", function)


def _new_node(beside: Node, step: Step, args: tuple[Any, ...], value: Tensor, memory: Memory) -> Node:
    node = beside.graph.call_function(step, args)
    node.meta |= {EXAMPLE: value, MODES: modes_of(beside), MEMORY: memory}
    return node


def follow(node: Node, step: Step, *settings: Any) -> Node:
    """A new node with this one's example and memory, which its users then read in its place."""
    with node.graph.inserting_after(node):
        new = _new_node(node, step, (node, *settings), example(node), node.meta[MEMORY])
    node.replace_all_uses_with(new, lambda user: user is not new)
    return new


def computed_node(before: Node, step: Step, operand: Node, *settings: Any) -> Node:
    """Its example comes from running the step on the operand's."""
    tensor = example(operand)
    with tensor.fake_mode, torch.set_grad_enabled(modes_of(before).grad):
        value = step(tensor, *settings)
    memory = operand.meta[MEMORY] if storage(value) == storage(tensor) else frozenset({object()})
    with before.graph.inserting_before(before):
        return _new_node(before, step, (operand, *settings), value, memory)
