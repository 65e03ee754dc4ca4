"""Which memory the nodes of a graph overwrite, and so whether some of them can run as one, later."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from normgen.torch.compiling.nodes import EXAMPLE, example, is_real, name_of, only_user
from normgen.torch.private import tree_leaves

_IN_PLACE_OPERATORS = {
    name for name in vars(operator) if name.startswith("i") and name[1:] in vars(operator)
} | {"iand", "ior", "setitem"}
_RESHAPES_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_"}


def storages(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    values = tree_leaves([node.meta.get(EXAMPLE) for node in nodes])
    tensors = [value for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def is_temporary(node: Node) -> bool:
    """Whether one node alone can see this node's memory."""
    is_new = node.op.startswith("call_") and not storages([node]) & storages(node.all_input_nodes)
    return is_new and only_user(node) is not None


def reshapes_in_place(node: Node) -> bool:
    """Such a node changes the example of its operand, which then misleads about earlier nodes."""
    return name_of(node) in _RESHAPES_IN_PLACE


def _written(node: Node) -> list[Node]:
    name, operands = name_of(node), node.all_input_nodes
    if not node.op.startswith("call_"):
        return []
    if not name or "out" in node.kwargs or name.startswith("_foreach"):
        return operands
    if name in ("batch_norm", "instance_norm"):
        return [
            operand for operand in operands[1:] if is_real(operand) and not example(operand).requires_grad
        ]
    # The functions with an `inplace` flag return their operand when it is set.
    flagged = any(flag is True for flag in (*node.args, *node.kwargs.values()))
    returns_operand = flagged and operands and node.meta.get(EXAMPLE) is operands[0].meta.get(EXAMPLE)
    return operands[:1] if name in _IN_PLACE_OPERATORS or name.endswith("_") or returns_operand else []


def can_merge(members: set[Node], reads: list[Node], state: Iterable[Node], saved: list[Node]) -> bool:
    """Whether `members` may all run where the last one is.

    They read `reads` and overwrite `state`, and the backward pass will read `saved`.
    """
    read, overwritten, kept = storages([*reads, *members]), storages(state), storages(saved)
    node, last = min(members), max(members)
    while node is not last:
        if node not in members:
            changes_mode = node.op.startswith("call_") and not storages([node, *node.all_input_nodes])
            if changes_mode and not isinstance(node.meta.get(EXAMPLE), torch.SymInt | torch.SymFloat):
                return False
            if storages(_written(node)) & read or storages(node.all_input_nodes) & overwritten:
                return False
        node = node.next
    while kept and (node := node.next).op != "output":
        if name_of(node) and storages(_written(node)) & kept:
            return False
    return True
