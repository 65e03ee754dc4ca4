"""Gives each region the call that runs it, and starts to compile all their kernels at once."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from normgen.adapters.torch import private
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.binding.jobs import Job
from normgen.binding.signature import Options
from normgen.binding.view import View, alignment_of
from normgen.codegen.plan import Plan
from normgen.device.base import Device
from normgen.device.cubins import awaited
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.calls import RegionCall
from normgen.torch.compiling.compilation import Compilation
from normgen.torch.compiling.costs import is_slower
from normgen.torch.compiling.effects import Memory, is_view
from normgen.torch.compiling.layouts import Layouts, Order
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import example, hint, hints, memory_order, meta_like, tensor_operands
from normgen.torch.compiling.products import marks_bias
from normgen.torch.compiling.programs import Savings
from normgen.torch.compiling.replay import Formula
from normgen.torch.compiling.reuse import Temporaries
from normgen.torch.compiling.subgraph import Subgraph
from normgen.torch.compiling.traits import traits_of, written_by


@dataclass(frozen=True)
class _Prepared:
    """A call, with its passes for the inputs that the graph is expected to give it."""

    call: RegionCall
    views: dict[str, View]
    jobs: list[Job]
    device: Device | None
    plans: list[Future[Plan]]


@dataclass(frozen=True)
class CallSite:
    """A region, and how the graph is expected to call its op."""

    region: Region
    formula: Formula
    operands: list[Node]
    prepared: _Prepared

    @property
    def call(self) -> RegionCall:
        return self.prepared.call

    @property
    def kept(self) -> list[Node]:
        """The operands and outputs that backward reads."""
        op, outputs = self.call.definition.op, [output.node for output in self.region.outputs]
        read = {name for job in self.prepared.jobs if job.recipe.backward for name in job.program.tensors}
        pairs: Any = *zip(op.inputs, self.operands, strict=False), *zip(op.outputs, outputs, strict=True)
        return [node for declared, node in pairs if declared.name in read]


def call_sites(
    graph: Graph, regions: Sequence[Region], visible: Memory, left: dict[Node, str], compilation: Compilation
) -> tuple[Layouts, list[CallSite]]:
    """A region whose op is refused or slow goes to `left`, which changes how the others' tensors may lie."""
    known: dict[Hashable, _Prepared] = {}
    while True:
        layouts, sites = Layouts(graph, regions, visible), []
        temporaries = Temporaries(graph, regions, visible)
        for region in regions:
            try:
                sites.append(_site(region, layouts, temporaries, known, compilation))
            except CallError as error:
                left |= dict.fromkeys(region.computing, str(error))
        faults = {site.region: fault for site in sites if (fault := _fault(site))}
        left |= {node: fault for region, fault in faults.items() for node in region.computing}
        sites = [site for site in sites if site.region not in faults]
        if len(sites) == len(regions):
            return layouts, sites
        regions = [site.region for site in sites]


def sites_to_weigh(graph: Graph, regions: Sequence[Region], visible: Memory) -> Callable[[Region], CallSite]:
    """For these regions, and for variants of them. It compiles nothing, and may raise CallError."""
    layouts, temporaries = Layouts(graph, regions, visible), Temporaries(graph, regions, visible)
    return partial(_site, layouts=layouts, temporaries=temporaries, known={}, compilation=None)


def _fault(site: CallSite) -> str:
    prepared = site.prepared
    try:
        plans = list(map(awaited, prepared.plans))
    except Exception as error:  # PyTorch can run what the compiler fails on
        return f"the compiler refuses it: {error!r}"
    if plans and prepared.device and is_slower(site.region, prepared.jobs, plans, prepared.device.target):
        return "its op would be slower than PyTorch"
    return ""


def _site(
    region: Region,
    layouts: Layouts,
    temporaries: Temporaries,
    known: dict[Hashable, _Prepared],
    compilation: Compilation | None,
) -> CallSite:
    """Regions that are alike share their call, and so its fast paths."""
    formula, outputs = region.formula, [output.node for output in region.outputs]
    assert formula is not None
    operands = [region.subgraph.inputs[place] for place in formula.inputs]
    views = [_view(operand, layouts) for operand in operands] + [View(DType.I64, (), ())] * formula.is_random
    needy = [needs_gradient(of, region.members[0]) and of not in region.cut_off for of in operands]
    orders = [
        layouts.orders.get(of) or memory_order(meta_like(example(of), layouts.strides(of))) for of in outputs
    ]
    device = example(operands[0]).device
    spent = temporaries.spent_by(region, operands)
    key = (
        region.subgraph.key,
        *map(region.subgraph.places.get, outputs),
        formula.text,
        device,
        *views,
        *needy,
        *orders,
        _reached(region, operands),
        spent,
    )
    if key not in known:
        call = _call(region, formula, operands, orders, spent)
        by_name = dict(zip(call.definition.signature.inputs, views, strict=True))
        wrt = tuple(name for name, is_needy in zip(by_name, needy, strict=False) if is_needy)
        jobs = call.jobs(by_name, Options(wrt or None, deterministic=private.always_deterministic()))
        jobs = [job for job in jobs if job.program.stores]
        gpu = compilation.gpu(device) if compilation else None
        plans = [compilation.start(call.definition, job, gpu) for job in jobs] if compilation and gpu else []
        known[key] = _Prepared(call, by_name, jobs, gpu, plans)
    return CallSite(region, formula, operands, known[key])


def _view(node: Node, layouts: Layouts) -> View:
    tensor: torch.Tensor = example(node)
    start = hint(tensor.storage_offset()) * tensor.element_size() if node not in layouts.orders else 0
    return View(
        DTYPE_OF_TORCH[tensor.dtype], hints(tensor.shape), tuple(layouts.strides(node)), alignment_of(start)
    )


def _call(
    region: Region, formula: Formula, operands: list[Node], orders: list[Order], spent: Sequence[int]
) -> RegionCall:
    given = [*region.stored, *region.views]
    inert = tuple(at for at, operand in enumerate(operands) if _is_inert(operand, region))
    norms = (node for node in region.members if traits_of(node).statistics)
    statistics = tuple(operands.index(of) for norm in norms for of in written_by(norm) if of in operands)
    savings = Savings(
        len(region.stored),
        tuple(map(given.index, region.repeated)),
        inert,
        statistics,
        _reached(region, operands),
    )
    if not region.views:
        return RegionCall(formula, savings, orders, spent=spent)
    chain = set(region.views)
    for node in reversed(region.members):
        if node in chain and is_view(node) and (source := tensor_operands(node)[0]) in region.members:
            chain.add(source)
    viewing = Subgraph(sorted(chain))
    skipped = {node: tensor_operands(node)[0] for node in chain if marks_bias(node)}
    viewed = list(map(operands.index, viewing.inputs))
    return RegionCall(formula, savings, orders, viewed, viewing.function(region.views, skipped))


def _reached(region: Region, operands: list[Node]) -> tuple[tuple[int, ...], ...]:
    return tuple(
        tuple(place for place, operand in enumerate(operands) if operand in inputs)
        for inputs in region.reached
    )


def _is_inert(operand: Node, region: Region) -> bool:
    """Whether it is a bias that a linear layer has added already."""
    readers = [user for user in operand.users if user in region.members]
    return all(marks_bias(reader) and reader.args[1] is operand for reader in readers)
