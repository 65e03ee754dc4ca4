"""One launch for many tiny nodes: autocast's casts of weights, and the counters of batch norms."""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normgen.adapters.torch import private as calls
from normgen.torch.compiling import private
from normgen.torch.compiling.effects import MEMORY, Memory, memory_of
from normgen.torch.compiling.modes import MODES, modes_of, needs_gradient
from normgen.torch.compiling.nodes import EXAMPLE, count, example, name_of
from normgen.torch.compiling.products import CAST
from normgen.torch.compiling.traits import TRAITS, Kind, Traits

# The gradients of a batch of weights all arrive when the last does, and DDP cannot start on them before.
_BATCH_ELEMENTS = 1 << 24
_PLAIN = {Tensor, torch.nn.Parameter}


def batch_casts(nodes: Sequence[Node], written: Memory) -> None:
    """`nodes` are one segment."""
    batches, elements = defaultdict[Any, list[list[Node]]](lambda: [[]]), Counter[Any]()
    for node in (node for node in nodes if node.target is CAST):
        weight: Any = node.args[0]
        if weight.op == "placeholder" and private.is_static(weight) and not memory_of([weight]) & written:
            kind = example(weight).dtype, example(weight).device, node.args[1], needs_gradient(node)
            if elements[kind] >= _BATCH_ELEMENTS:
                batches[kind].append([])
                elements[kind] = 0
            batches[kind][-1].append(node)
            elements[kind] += count(node)
    for casts in (batch for alike in batches.values() for batch in alike if len(batch) > 1):
        graph, first = casts[0].graph, casts[0]
        with graph.inserting_before(first):
            batch = graph.call_function(cast_each, (first.args[1], *(cast.args[0] for cast in casts)))
        batch.meta |= {EXAMPLE: tuple(map(example, casts)), MEMORY: memory_of(casts), MODES: modes_of(first)}
        for place, cast in enumerate(casts):
            cast.target, cast.args = operator.getitem, (batch, place)
        for node in (batch, *casts):
            node.meta[TRAITS] = Traits(Kind.OPAQUE)


def cast_each(dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
    if calls.is_watched() or calls.transforms_are_active() or not _PLAIN.issuperset(map(type, tensors)):
        return tuple(tensor.to(dtype) for tensor in tensors)
    return _apply(dtype, *tensors)


class _CastEach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)
        results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
        private.copy_each(results, tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        if any(map(calls.is_batched_by_autograd, given)):
            widened = (gradient.to(ctx.dtype) for gradient in given)
        else:
            widened = (gradient for gradient in (cast_each(ctx.dtype, *given) if given else ()))
        return None, *(None if gradient is None else next(widened) for gradient in gradients)


_apply = calls.direct_apply(_CastEach)


def lone_buffers(graph: Graph) -> set[Node]:
    """The parameters and buffers that have one user, and share their memory with no other input."""
    inputs = graph.find_nodes(op="placeholder")
    holders = Counter(memory for node in inputs for memory in memory_of([node]))
    unshared = (node for node in inputs if all(holders[memory] == 1 for memory in memory_of([node])))
    return {node for node in unshared if private.is_static(node) and len(node.users) == 1}


def batch_increments(nodes: Sequence[Node], buffers: set[Node]) -> None:
    """Of these buffers, in one segment."""
    batches = defaultdict[Any, list[Node]](list)
    for node in (node for node in nodes if name_of(node) == "add_" and not node.users and not node.kwargs):
        counter, step = node.all_input_nodes[0], node.args[-1]
        if counter in buffers and len(node.args) == 2 and type(step) is int:
            batches[example(counter).dtype, example(counter).device, step].append(node)
    for (*_, step), (*others, last) in batches.items():
        if others:
            counters = [node.args[0] for node in (*others, last)]
            last.op, last.target, last.args = "call_function", private.add_to_each, (counters, step)
            last.meta |= {EXAMPLE: None, TRAITS: Traits(Kind.OPAQUE, written=tuple(range(len(counters))))}
            for node in others:
                node.graph.erase_node(node)
