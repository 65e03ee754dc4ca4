"""The steps that turn a graph from Dynamo into calls of ops and of PyTorch's products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch.fx import Graph, GraphModule, Node

from normgen.torch.compiling import batching, effects, logits, operands, overlap, padding, products, tidying
from normgen.torch.compiling.compilation import Compilation
from normgen.torch.compiling.effects import is_view
from normgen.torch.compiling.modes import Modes, note_modes
from normgen.torch.compiling.nodes import name_of, tensors_of
from normgen.torch.compiling.regions import RegionFinder
from normgen.torch.compiling.replacing import Segment, replace_regions
from normgen.torch.compiling.sites import CallSite, call_sites
from normgen.torch.compiling.sums import with_stored_sums
from normgen.torch.compiling.traits import Kind, kind_of, traits_of
from normgen.torch.report import Report


@dataclass(frozen=True)
class Settings:
    """How a graph is to be rewritten."""

    everywhere: bool = False  # take regions on the CPU too, and those that are too small to pay
    for_inductor: bool = False  # or else the graph runs as it is
    show: Callable[[Sequence[CallSite]], None] | None = None  # gets the regions before their nodes go


def rewrite(module: GraphModule, settings: Settings, modes: Modes, compilation: Compilation) -> Report:
    """Changes the graph in place, and starts to compile its kernels. `modes` hold when it begins."""
    graph = module.graph
    _prepare(graph, settings, modes)
    visible = effects.visible_memory(graph)
    finder = RegionFinder(visible, settings.everywhere, not settings.for_inductor, compilation.expect_plans)
    unguarded = effects.unguarded_memory(graph)
    segments = [
        Segment(nodes, end, effects.effect_edges(nodes, unguarded)) for nodes, end in effects.segments(graph)
    ]
    regions = [region for segment in segments for region in finder.find(segment.nodes, segment.effects)]
    regions = with_stored_sums(graph, regions, finder)
    layouts, sites = call_sites(graph, regions, visible, finder.left, compilation)
    report = _report(graph, sites, finder.left)
    if settings.show is not None:
        settings.show(sites)
    # With the logits gone, the activations are the peak, and a little time buys much of that.
    replace_regions(graph, sites, layouts, segments, recomputes=any(map(logits.is_fused_loss, graph.nodes)))
    graph.lint()
    module.recompile()
    return report


def _prepare(graph: Graph, settings: Settings, modes: Modes) -> None:
    tidying.fix_real_numbers(graph)
    tidying.compute_sizes(graph)
    note_modes(graph, modes)
    effects.note_memory(graph)
    overlap.note_written(graph, effects.written_memory(graph.nodes))
    tidying.remove_idle_nodes(graph)
    effects.remove_writes(graph)
    visible, written = effects.visible_memory(graph), effects.changing_memory(graph)
    # Inductor makes its own choices about the products.
    steps: list[Callable[[list[Node]], None]] = [
        partial(products.split_products, visible=visible, written=written)
    ]
    if not settings.for_inductor:
        steps = [
            partial(logits.fuse_losses, written=written),
            padding.pad_linears,
            *steps,
            partial(operands.arrange_operands, visible=visible),
            partial(batching.batch_casts, written=written),
            partial(batching.batch_increments, buffers=batching.lone_buffers(graph)),
        ]
    for step in steps:
        for nodes, _ in effects.segments(graph):
            step(nodes)
    tidying.remove_unread_nodes(graph)


def _report(graph: Graph, sites: Sequence[CallSite], left: Mapping[Node, str]) -> Report:
    """Products, views and nodes without a tensor are nobody's loss."""
    report = Report({site.region.members[-1].name: site.call.definition.op.name for site in sites})
    for node in graph.nodes:
        if logits.is_fused_loss(node):
            report.swapped[node.name] = "linear_loss"
        reason = left.get(node) or (traits_of(node).refusal if kind_of(node) is not Kind.PRODUCT else "")
        if reason and tensors_of(node) and not is_view(node):
            report.left[node.name] = (
                f"{name_of(node) or getattr(node.target, '__name__', node.target)}: {reason}"
            )
    return report
