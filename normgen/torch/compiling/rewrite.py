"""Replaces the norms of a graph from TorchDynamo with calls of ops."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from normgen.torch.compiling.costs import accepts_any_layout, check_gain
from normgen.torch.compiling.effects import can_merge, reshapes_in_place
from normgen.torch.compiling.fusion import Fusion, fusions
from normgen.torch.compiling.nodes import EXAMPLE, example, memory_order
from normgen.torch.compiling.regions import Region, regions_at
from normgen.torch.report import Report
from normgen.torch.translation.refusal import Untranslatable


def rewrite(module: GraphModule, everywhere: bool = False) -> Report:
    """Changes the graph in place. With `everywhere`, also where Inductor is expected to be faster."""
    report, studied = Report(), set[Node]()
    misleading = any(map(reshapes_in_place, module.graph.nodes))
    for node in list(module.graph.nodes):
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            body = node.args[0].target
            inner = rewrite(getattr(module, body), everywhere)
            report.swapped.update({f"{body}.{name}": text for name, text in inner.swapped.items()})
            report.left.update({f"{body}.{name}": text for name, text in inner.left.items()})
        elif node.users and node not in studied and (regions := regions_at(node)):
            studied |= regions[-1].members
            try:
                if misleading:
                    raise Untranslatable("the graph changes a tensor's shape in place")
                fusion = _choose(regions, everywhere)
                report.swapped[node.name] = fusion.description
                _replace(fusion)
            except Untranslatable as reason:
                report.left[node.name] = f"norm: {str(reason).splitlines()[0]}"
    module.graph.lint()
    module.recompile()
    return report


def _choose(regions: list[Region], everywhere: bool) -> Fusion:
    refusals = []
    for fusion in (fusion for region in regions for fusion in fusions(region)):
        try:
            if fusion.replay.uses_running_stats:
                raise Untranslatable(
                    "in evaluation it is elementwise, and Inductor fuses it with its neighbours"
                )
            if not _keeps_effects(fusion):
                raise Untranslatable("an operand is overwritten, or the gradient mode changes")
            if not everywhere:
                check_gain(fusion)
            fusion.replay.guard_sizes()
        except Untranslatable as refusal:
            refusals.append(refusal)
        else:
            return fusion
    raise refusals[0]


def _keeps_effects(fusion: Fusion) -> bool:
    reads, state = fusion.replay.operands, fusion.replay.state
    saved = [node for node in (*reads, fusion.region.source) if node not in state]
    return can_merge(fusion.members, reads, state, saved if example(fusion.result).requires_grad else [])


def _replace(fusion: Fusion) -> None:
    source, result, graph, replay = fusion.region.source, fusion.result, fusion.result.graph, fusion.replay
    obsolete = fusion.absorbed | ({source} if fusion.adds_residual else set())
    replaced = [result, source] if fusion.stream_users else [result]
    orders = [None if accepts_any_layout(node) else memory_order(example(node)) for node in replaced]
    with graph.inserting_before(result):
        call = graph.call_function(_caller(replay.op, replay.spec.keywords, orders), tuple(replay.operands))
        for place, node in enumerate(replaced):
            output = graph.call_function(operator.getitem, (call, place))
            output.meta = dict(node.meta)
            node.replace_all_uses_with(output, lambda user: user not in obsolete)
    call.meta = result.meta | {EXAMPLE: tuple(map(example, replaced))}
    for node in sorted(obsolete, reverse=True):
        graph.erase_node(node)


def _caller(
    op: Any, keywords: dict[str, float], orders: list[tuple[int, ...] | None]
) -> Callable[..., tuple[Tensor, ...]]:
    def call(*operands: Tensor) -> tuple[Tensor, ...]:
        outputs = op(*operands, **keywords)
        return tuple(map(_in_order, outputs if len(orders) > 1 else [outputs], orders))

    call.__name__ = f"normgen_{op.__name__}"
    return call


def _in_order(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """An op keeps the layout of its input, but a later `view` may count on the one that PyTorch gave."""
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
