"""Which memory the nodes of a graph share and overwrite, and the order that they must keep for it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normgen.torch.compiling import private
from normgen.torch.compiling.modes import modes_of
from normgen.torch.compiling.nodes import (
    EXAMPLE,
    Step,
    count,
    example,
    function_of,
    is_part,
    memory_order,
    meta_like,
    name_of,
    path_of,
    tensor_operands,
    tensors_of,
)
from normgen.torch.compiling.traits import TRAITS, Kind, Traits, kind_of, traits_of, written_by
from normgen.torch.private import FakeTensor
from normgen.torch.translation.memory import storage

MEMORY = "normgen.memory"
Memory = frozenset[Hashable]
_CHANGE_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_", "detach_", "requires_grad_"),
    "shallow_copy_data_",  # an assignment to `data`, which older versions of PyTorch do with `Tensor.set_`
}
_REPLACE_ALL = {"copy_", "zero_", "fill_"}
_MOST_SLICES = 8
_ANY_INPUT = "any input"


def note_memory(graph: Graph) -> None:
    """Tensors that share memory in the examples get the same name for it."""
    for node in graph.nodes:
        dense = (of for of in tensors_of(node) if type(of) is FakeTensor and of.layout is torch.strided)
        node.meta[MEMORY] = frozenset(map(storage, dense))
    # Such a node changes its operand's example too, which then misleads about earlier nodes.
    changing = [node for node in graph.nodes if _changes_in_place(node)]
    misleading = memory_of(operand for node in changing for operand in node.all_input_nodes[:1])
    for node in graph.nodes if misleading else ():
        if node.op.startswith("call") and misleading & memory_of([node, *node.all_input_nodes]):
            node.meta[TRAITS] = Traits(
                Kind.FOREIGN, "one of its tensors changes its shape or its history in place"
            )
    _join_copies(graph)


def _changes_in_place(node: Node) -> bool:
    return (name_of(node) or getattr(node.target, "__name__", "")) in _CHANGE_IN_PLACE


def _join_copies(graph: Graph) -> None:
    """Where a node returns its operand, and only its example is a copy."""
    names: dict[Hashable, Hashable] = {}
    for node in graph.nodes:
        if traits_of(node).returns_operand:
            names |= zip(node.meta[MEMORY], memory_of(tensor_operands(node)[:1]), strict=True)
        node.meta[MEMORY] = frozenset(names.get(memory, memory) for memory in node.meta[MEMORY])


def memory_of(nodes: Iterable[Node]) -> Memory:
    return frozenset().union(*(node.meta[MEMORY] for node in nodes))


def is_view(node: Node) -> bool:
    """Whether it only gives another view of its first operand's memory, or picks one of its tensors."""
    if is_part(node):
        return True
    operands, own = tensor_operands(node), memory_of([node])
    is_known = kind_of(node) in (Kind.FUSIBLE, Kind.OPAQUE) and not traits_of(node).written
    return is_known and bool(operands and own) and own <= memory_of(operands[:1])


def relies_on_strides(node: Node) -> bool:
    """Any public operator of PyTorch takes all strides, but for such views as `as_strided`."""
    if kind_of(node) is Kind.FUSIBLE:
        return node.op == "call_function" and is_view(node) and "view" in name_of(node)
    is_private = any(name.startswith("_") or "strided" in name for name in traits_of(node).operators)
    return kind_of(node) is Kind.FOREIGN or is_private or (is_view(node) and not is_part(node))


def written_memory(nodes: Iterable[Node]) -> Memory:
    return memory_of(operand for node in nodes for operand in written_by(node))


def unguarded_memory(graph: Graph) -> Memory:
    """That of the inputs but parameters and buffers. Dynamo does not guard which of them overlap."""
    return memory_of(node for node in graph.find_nodes(op="placeholder") if not private.is_static(node))


def changing_memory(graph: Graph) -> Memory:
    """That which the graph may overwrite in any call, even one whose inputs overlap."""
    written, unguarded = written_memory(graph.nodes), unguarded_memory(graph)
    return written | unguarded if written & unguarded else written


def visible_memory(graph: Graph) -> Memory:
    """That which the caller gets, or which some node overwrites or addresses."""
    returned = memory_of(graph.output_node().all_input_nodes)
    return returned | written_memory(graph.nodes) | _addressed_memory(graph)


def _addressed_memory(graph: Graph) -> Memory:
    """`as_strided` and its kin can reach all of it, whichever view they are given."""
    addressing = (node for node in graph.nodes if name_of(node).startswith("as_strided"))
    return memory_of(operand for node in addressing for operand in tensor_operands(node))


def redirect(old: Node, new: Node, chosen: Callable[[Node], bool] = lambda user: True) -> None:
    """Makes users read `new` for `old`. One that read both has fewer operands, and so other traits."""
    for user in filter(chosen, list(old.users)):
        if user in new.users and traits_of(user).written:
            del user.meta[TRAITS]
        user.replace_input_with(old, new)


def remove_writes(graph: Graph) -> None:
    """A write in place to a temporary becomes a new tensor, where no other view of it is read afterwards."""
    holders, addressed = defaultdict[Hashable, list[Node]](list), _addressed_memory(graph)
    for node in graph.nodes:
        for memory in memory_of([node]):
            holders[memory].append(node)
    for node in graph.nodes:
        if traits_of(node).returns_operand and traits_of(node).written and node.users:
            _read_input_in_place(node)
        if traits_of(node).overwrites_whole or _fills_a_slice(node):
            target = tensor_operands(node)[0]
            (memory,) = memory_of([target])
            earlier = [holder for holder in holders[memory] if holder < node]
            if memory not in addressed and _is_private(node, earlier) and _write_to_copy(node):
                redirect(target, node, node.__lt__)
                later = holders[fresh := object()] = [node, *holders[memory][len(earlier) :]]
                holders[memory] = earlier
                for holder in later:
                    holder.meta[MEMORY] = frozenset({fresh})


def _read_input_in_place(writer: Node) -> None:
    """A write to an input of the graph then has no users, so that an op can do it as it does for state."""
    if (target := tensor_operands(writer)[0]).op == "placeholder":
        redirect(writer, target)
        del writer.meta[TRAITS]


def _fills_a_slice(node: Node) -> bool:
    """Whether it writes so much of a tensor that a copy of the whole costs little more."""
    if name_of(node) != "setitem" or traits_of(node).written != (0,) or not isinstance(node.args[2], Node):
        return False
    target: Any = node.args[0]
    value = node.args[2]
    return tensor_operands(node) == [target, value] and count(value) * _MOST_SLICES >= count(target)


def _is_private(writer: Node, holders: list[Node]) -> bool:
    """Whether only the writer's own operand would show the write. `holders` have that memory before it."""
    target, known = tensor_operands(writer)[0], (Kind.FUSIBLE, Kind.PRODUCT, Kind.OPAQUE)
    tensor = meta_like(example(target))
    if (
        not holders
        or writer.args[0] is not target
        or not tensor.permute(memory_order(tensor)).is_contiguous()
    ):
        return False
    # An op would cut the history that autograd keeps for a tensor even when all of it is replaced.
    if example(target).requires_grad and (not modes_of(writer).grad or name_of(writer) in _REPLACE_ALL):
        return False
    for holder in holders:
        source = tensor_operands(holder)[0] if is_part(holder) else holder
        if kind_of(source) not in known or len(memory_of([holder])) > 1:
            return False
        if any(kind_of(user) is Kind.FOREIGN for user in holder.users if user < writer):
            return False
        if holder is not target and any(user > writer for user in holder.users):
            return False
    return True


def _write_to_copy(node: Node) -> bool:
    """Whether the node was changed, which it is if an op can then do it."""
    before, write = (node.op, node.target, dict(node.meta)), function_of(node)
    node.meta[EXAMPLE] = example(tensor_operands(node)[0])
    del node.meta[TRAITS]

    def on_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        write(copy := target.clone(), *args, **kwargs)
        return copy

    node.op, node.target = "call_function", Step(f"on_copy.{path_of(node)}", on_copy)
    if kind_of(node) is not Kind.FUSIBLE or "out" in node.kwargs:
        node.op, node.target, node.meta = before
        return False
    return True


def effect_edges(nodes: Sequence[Node], unguarded: Memory) -> dict[Node, list[Node]]:
    """For each node, those that must run before it because one of the two writes what the other uses."""

    def names(operands: Iterable[Node]) -> set[Hashable]:
        return {_ANY_INPUT if memory in unguarded else memory for memory in memory_of(operands)}

    edges: dict[Node, list[Node]] = {}
    writer: dict[Hashable, Node] = {}
    readers = defaultdict[Hashable, list[Node]](list)
    for node in nodes:
        read = names(node.all_input_nodes)
        edges[node] = [writer[memory] for memory in read if memory in writer]
        for memory in read:
            readers[memory].append(node)
        for memory in names(written_by(node)):
            edges[node] += [reader for reader in readers.pop(memory) if reader is not node]
            writer[memory] = node
    return edges


def segments(graph: Graph) -> list[tuple[list[Node], Node]]:
    """The runs of nodes whose effects are known, each with the foreign node or the output that ends it."""
    found, nodes = [], list[Node]()
    for node in graph.nodes:
        if kind_of(node) is Kind.FOREIGN:
            found += [(nodes, node)] if nodes else []
            nodes = []
        elif node.op != "placeholder":
            nodes.append(node)
    return found
