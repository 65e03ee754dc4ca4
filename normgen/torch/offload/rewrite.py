"""Replaces the norms of a graph from TorchDynamo with calls of ops."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from normgen.torch.offload.cores import core_at
from normgen.torch.offload.costs import accepts_any_layout, check_gain
from normgen.torch.offload.effects import can_merge, reshapes_in_place
from normgen.torch.offload.formula import Formula, longest_formula
from normgen.torch.offload.fusion import Fusion, fusions
from normgen.torch.offload.nodes import EXAMPLE, Unmatched, example, memory_order
from normgen.torch.offload.report import Report


def rewrite(module: GraphModule, everywhere: bool = False) -> Report:
    """Changes the graph in place. With `everywhere`, also where Inductor is expected to be faster."""
    report = Report()
    misleading = any(map(reshapes_in_place, module.graph.nodes))
    for node in list(module.graph.nodes):
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            body = node.args[0].target
            inner = rewrite(getattr(module, body), everywhere)
            report.swapped.update({f"{body}.{name}": text for name, text in inner.swapped.items()})
            report.left.update({f"{body}.{name}": text for name, text in inner.left.items()})
        elif node.users:
            try:
                if (core := core_at(node)) and (formula := longest_formula(core)):
                    if misleading:
                        raise Unmatched("the graph changes a tensor's shape in place")
                    fusion = _choose(formula, everywhere)
                    report.swapped[node.name] = " + ".join(fusion.steps)
                    _replace(fusion)
            except Unmatched as reason:
                report.left[node.name] = f"norm: {reason}"
    module.graph.lint()
    module.recompile()
    return report


def _choose(formula: Formula, everywhere: bool) -> Fusion:
    refusals = []
    for fusion in filter(_keeps_effects, fusions(formula)):
        try:
            if not everywhere:
                check_gain(fusion)
        except Unmatched as refusal:
            refusals.append(refusal)
        else:
            return fusion
    raise refusals[0] if refusals else Unmatched("an operand is overwritten, or the gradient mode changes")


def _keeps_effects(fusion: Fusion) -> bool:
    core = fusion.formula.core
    reads = [node for node, _ in fusion.inputs.values()]
    saved = [node for name, (node, _) in fusion.inputs.items() if name not in core.inputs] + [core.source]
    return can_merge(fusion.members, reads, core.state, saved if example(fusion.result).requires_grad else [])


def _replace(fusion: Fusion) -> None:
    source, result, graph = fusion.formula.core.source, fusion.result, fusion.result.graph
    op, stream_users = fusion.operator(fusion.dtype_read), fusion.stream_users
    operands = tuple(node for node, _ in fusion.inputs.values())
    obsolete = fusion.absorbed | ({source} if fusion.adds_residual else set())
    if activation := fusion.activation:
        activation.replace_all_uses_with(activation.all_input_nodes[0])
        graph.erase_node(activation)
    replaced = [result, source] if stream_users else [result]
    orders = [None if accepts_any_layout(node) else memory_order(example(node)) for node in replaced]
    with graph.inserting_before(result):
        call = graph.call_function(_caller(op, orders), operands)
        for place, node in enumerate(replaced):
            output = graph.call_function(operator.getitem, (call, place))
            output.meta = dict(node.meta)
            node.replace_all_uses_with(output, lambda user: user not in obsolete)
    call.meta = result.meta | {EXAMPLE: tuple(map(example, replaced))}
    for node in sorted(obsolete, reverse=True):
        graph.erase_node(node)


def _caller(op: Any, orders: list[tuple[int, ...] | None]) -> Callable[..., tuple[Tensor, ...]]:
    def call(*operands: Tensor) -> tuple[Tensor, ...]:
        outputs = op(*operands)
        return tuple(map(_in_order, outputs if len(orders) > 1 else [outputs], orders))

    call.__name__ = f"normgen_{op.__name__}"
    return call


def _in_order(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """An op keeps the layout of its input, but a later `view` may count on the one that PyTorch gave."""
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
