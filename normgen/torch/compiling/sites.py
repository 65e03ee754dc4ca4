"""Gives each region the call that runs it, and starts to compile all their kernels at once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from normgen.adapters.torch import private
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.binding.signature import Options
from normgen.binding.view import View, alignment_of
from normgen.device.gpu import open_gpu
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.calls import RegionCall
from normgen.torch.compiling.effects import Memory, is_view
from normgen.torch.compiling.layouts import Layouts
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import example, hint, hints, memory_order, meta_like, tensor_operands
from normgen.torch.compiling.products import marks_bias
from normgen.torch.compiling.programs import Savings
from normgen.torch.compiling.progress import Progress
from normgen.torch.compiling.replay import Formula
from normgen.torch.compiling.subgraph import Subgraph


@dataclass(frozen=True)
class CallSite:
    """A region, and how the graph is expected to call its op."""

    region: Region
    formula: Formula
    operands: list[Node]
    views: dict[str, View]  # of the op's inputs
    call: RegionCall
    function: Callable[..., Any]
    kept: list[Node]  # the operands and outputs that backward reads


def call_sites(
    graph: Graph, regions: Sequence[Region], visible: Memory, left: dict[Node, str], progress: Progress
) -> tuple[Layouts, list[CallSite]]:
    """A region that the compiler refuses goes to `left`, which changes how the others' tensors may lie."""
    while True:
        layouts, sites = Layouts(graph, regions, visible), []
        known: dict[Hashable, tuple[RegionCall, Callable[..., Any], list[str]]] = {}
        for region in regions:
            try:
                sites.append(_site(region, layouts, known, progress))
            except CallError as error:
                left |= dict.fromkeys(region.computing, str(error))
        if len(sites) == len(regions):
            return layouts, sites
        regions = [site.region for site in sites]


def _site(region: Region, layouts: Layouts, known: dict[Any, Any], progress: Progress) -> CallSite:
    """Regions that are alike share their call, and so its fast paths."""
    formula, outputs = region.formula, [output.node for output in region.outputs]
    assert formula is not None
    operands = [region.subgraph.inputs[place] for place in formula.inputs]
    views = [_view(operand, layouts) for operand in operands] + [View(DType.I64, (), ())] * formula.is_random
    needy = [needs_gradient(operand, region.members[0]) for operand in operands]
    orders = [
        layouts.orders.get(of) or memory_order(meta_like(example(of), layouts.strides(of))) for of in outputs
    ]
    key = (
        region.subgraph.key,
        *map(region.subgraph.places.get, outputs),
        formula.text,
        *views,
        *needy,
        *orders,
    )
    if key not in known:
        call = _call(region, formula, operands, orders)
        names = list(call.definition.signature.inputs)
        wrt = tuple(name for name, is_needy in zip(names, needy, strict=False) if is_needy)
        options = Options(wrt or None, deterministic=private.always_deterministic())
        jobs = call.jobs(dict(zip(names, views, strict=True)), options)
        if (device := example(operands[0]).device).type == "cuda":
            progress.add(call.start_compiling(jobs, open_gpu(device.index)))
        known[key] = call, call.function(), [name for job in jobs[1:] for name in job.program.tensors]
    call, function, kept = known[key]
    op = call.definition.op
    nodes = {
        each.name: node
        for each, node in (*zip(op.inputs, operands, strict=False), *zip(op.outputs, outputs, strict=True))
    }
    by_name = dict(zip(call.definition.signature.inputs, views, strict=True))
    return CallSite(
        region, formula, operands, by_name, call, function, [nodes[of] for of in kept if of in nodes]
    )


def _view(node: Node, layouts: Layouts) -> View:
    tensor: torch.Tensor = example(node)
    start = hint(tensor.storage_offset()) * tensor.element_size() if node not in layouts.orders else 0
    return View(
        DTYPE_OF_TORCH[tensor.dtype], hints(tensor.shape), tuple(layouts.strides(node)), alignment_of(start)
    )


def _call(
    region: Region, formula: Formula, operands: list[Node], orders: list[tuple[int, ...]]
) -> RegionCall:
    given = [*region.stored, *region.views]
    inert = tuple(at for at, operand in enumerate(operands) if _is_inert(operand, region))
    savings = Savings(len(region.stored), tuple(map(given.index, region.repeated)), inert)
    if not region.views:
        return RegionCall(formula, savings, orders)
    chain = set(region.views)
    for node in reversed(region.members):
        if node in chain and is_view(node) and (source := tensor_operands(node)[0]) in region.members:
            chain.add(source)
    viewing = Subgraph(sorted(chain))
    skipped = {node: tensor_operands(node)[0] for node in chain if marks_bias(node)}
    viewed = list(map(operands.index, viewing.inputs))
    return RegionCall(formula, savings, orders, viewed, viewing.function(region.views, skipped))


def _is_inert(operand: Node, region: Region) -> bool:
    """Whether it is a bias that a linear layer has added already."""
    readers = [user for user in operand.users if user in region.members]
    return all(marks_bias(reader) and reader.args[1] is operand for reader in readers)
