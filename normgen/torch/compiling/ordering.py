"""Puts the nodes of a rewritten graph in the order in which they run."""

from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter

from torch.fx import Graph, Node


def sort(
    graph: Graph, ends: Collection[Node], after: Mapping[Node, list[Node]], light: Collection[Node]
) -> None:
    """Moves nodes behind their operands and those of `after`, but past none of `ends`.

    They keep their order otherwise, except that the `light` ones wait until they are needed. The GPU is idle
    when a step begins, so the host should issue the first large kernels before it turns to small ones.
    """
    nodes = list[Node]()
    for node in list(graph.nodes):
        if node in ends:
            for each in _in_order(nodes, after, light):
                node.prepend(each)
            nodes = []
        elif node.op != "placeholder":
            nodes.append(node)


def _in_order(nodes: list[Node], after: Mapping[Node, list[Node]], light: Collection[Node]) -> list[Node]:
    """A node's turn is its place, or that of the first node that waits for it."""
    places = {node: place for place, node in enumerate(nodes)}
    # Sorted, since the order must be the same in every process: it decides which seed an op draws.
    needs = {
        node: sorted(of for of in {*node.all_input_nodes, *after.get(node, ())} - {node} if of in places)
        for node in nodes
    }
    possible = list(TopologicalSorter(needs).static_order())
    turns: dict[Node, int] = {}
    for node in reversed(possible):
        turn = turns.setdefault(node, places[node])
        turns[node] = turn if node in light else min(turn, places[node])
        turns |= {needed: min(turns.get(needed, len(nodes)), turns[node]) for needed in needs[node]}
    return sorted(possible, key=turns.__getitem__)
