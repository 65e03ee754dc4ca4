"""Puts the calls of ops in the place of their regions' nodes, and the graph back in order."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from normgen.torch.compiling import effects, private, products
from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.effects import is_view, memory_of
from normgen.torch.compiling.layouts import Layouts
from normgen.torch.compiling.nodes import count, example
from normgen.torch.compiling.ordering import sort
from normgen.torch.compiling.recomputing import linear_after, recompute_input
from normgen.torch.compiling.sites import CallSite
from normgen.torch.compiling.traits import Kind, kind_of, traits_of

_SEEDS = 2**63 - 1
_LIGHT = 1 << 20  # elements; holding so few for longer costs no memory to speak of


@dataclass
class Segment:
    """Nodes that may change places, as long as each follows its operands and its `effects`."""

    nodes: list[Node]
    end: Node
    effects: Mapping[Node, list[Node]] = field(default_factory=dict)


def replace_regions(
    graph: Graph, sites: Sequence[CallSite], layouts: Layouts, segments: Sequence[Segment], recomputes: bool
) -> None:
    """If it `recomputes`, linear layers keep no input that an op can cheaply give them again."""
    owners = {node: site.region for site in sites for node in site.region.members}
    last_writes = _last_writes(graph)
    light = {node for node in graph.nodes if _is_light(node)}
    overwritten = {site.region: _overwritten(site, last_writes) for site in sites}
    linears = {site.region: linear for site in sites if recomputes and (linear := linear_after(site))}
    for mark in [node for node in graph.nodes if products.marks_bias(node) and node in owners]:
        products.settle_bias(mark, is_taken=True)
    layouts.apply()
    calls = {site.region: _insert_call(site, overwritten[site.region]) for site in sites}
    copies_for = {
        calls[site.region]: set(calls[site.region].all_input_nodes) - set(site.operands) for site in sites
    }
    for site in sites:
        _hand_over(site.region, calls[site.region], owners, overwritten[site.region])
    for mark in [node for node in graph.nodes if products.marks_bias(node) and node not in owners]:
        products.settle_bias(mark, is_taken=False)
    for node in reversed(graph.nodes):
        if node in owners and not node.users:
            graph.erase_node(node)
    for region, linear in linears.items():
        recompute_input(linear, calls[region])
    after = defaultdict[Node, list[Node]](list)
    stand_ins = {node: calls[region] for node, region in owners.items()}
    for segment in segments:
        for node, earlier in segment.effects.items():
            after[stand_ins.get(node, node)] += [stand_ins.get(of, of) for of in earlier]
    for call, copies in copies_for.items():
        after |= {copy: [earlier for earlier in after[call] if earlier is not call] for copy in copies}
    light |= {of for region, call in calls.items() if region.size < _LIGHT for of in (call, *call.users)}
    sort(graph, {segment.end for segment in segments}, after, light)


def _is_light(node: Node) -> bool:
    return kind_of(node) is Kind.FUSIBLE and all(count(of) < _LIGHT for of in (node, *node.all_input_nodes))


def _last_writes(graph: Graph) -> dict[Hashable, Node]:
    """Of each memory. A norm's writes to its statistics do not count, as they do not for autograd."""
    writers = [
        node for node in graph.nodes if not (traits_of(node).statistics or private.only_reads(node.target))
    ]
    return {memory: node for node in writers for memory in effects.written_memory([node])}


def _overwritten(site: CallSite, last_writes: Mapping[Hashable, Node]) -> set[Node]:
    """The tensors that the op keeps for backward, and that the graph overwrites afterwards."""
    first = site.region.members[0]
    return {
        node
        for node in site.kept
        if any(last_writes.get(memory, first) > first for memory in memory_of([node]))
    }


def _insert_call(site: CallSite, overwritten: set[Node]) -> Node:
    last = site.region.members[-1]
    graph = last.graph
    with graph.inserting_before(last):
        arguments = [_argument(operand, site.region, overwritten) for operand in site.operands]
        if site.formula.is_random:
            device = example(site.operands[0]).device
            arguments.append(graph.call_function(torch.randint, (_SEEDS, ()), {"device": device}))
        return graph.call_function(site.call.function, tuple(arguments))


def _argument(operand: Node, region: Region, overwritten: set[Node]) -> Node:
    graph, argument = operand.graph, operand
    if operand in region.cut_off:  # the op would give it a gradient of zeros, on which an optimizer acts
        argument = graph.call_method("detach", (argument,))
    return graph.call_method("clone", (argument,)) if operand in overwritten else argument


def _hand_over(region: Region, call: Node, owners: Mapping[Node, Region], overwritten: set[Node]) -> None:
    """Gives each reader of a value an output of its own, as far as there are enough."""
    graph, outputs = call.graph, defaultdict[Node, list[Node]](list)
    with graph.inserting_before(call.next):
        for place, output in enumerate(region.outputs):
            part = graph.call_function(operator.getitem, (call, place))
            is_copied = output.node in overwritten
            outputs[output.node].append(graph.call_method("clone", (part,)) if is_copied else part)
    remaining = set[Node]()  # the members that PyTorch still runs
    for node in reversed(region.members):
        readers = [user for user in node.users if user not in owners or user in remaining]
        if node in outputs:
            for turn, reader in enumerate(sorted(readers)):
                reader.replace_input_with(node, outputs[node][turn % len(outputs[node])])
        elif readers:
            assert is_view(node), "PyTorch must not repeat an op's work, such as a write"
            remaining.add(node)
