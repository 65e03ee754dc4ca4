"""Walking and rewriting the graph, without recursion and once per node."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from normgen.ir.nodes import Node, Reduce


@dataclass(frozen=True)
class Label:
    """What the spec calls a value, and the statement that it comes from. Either may be empty."""

    name: str = ""
    statement: str = ""


Labels = dict[Node, Label]


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the roots need, operands first. Nodes where `stop` holds count as leaves."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or (stop is not None and stop(node)):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(done)


def depths(nodes: Iterable[Node], step: Callable[[Node], int]) -> dict[Node, int]:
    """For nodes that come operands first, the most that `step` adds up to along a chain that ends in each."""
    found: dict[Node, int] = {}
    for node in nodes:
        found[node] = max((found.get(operand, 0) for operand in node.operands), default=0) + step(node)
    return found


def reduction_rounds(nodes: Iterable[Node]) -> dict[Node, int]:
    return depths(nodes, lambda node: isinstance(node, Reduce))


def rewrite(
    roots: Iterable[Node], rule: Callable[[Node], Node], labels: Labels | None = None
) -> dict[Node, Node]:
    """Maps each old node to `rule` of that node on rewritten operands. New nodes inherit `labels`."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = rule(node.with_operands(*(new[operand] for operand in node.operands)))
        if labels is not None and node in labels:
            labels.setdefault(new[node], labels[node])
    return new


def replace(
    roots: Iterable[Node], replacements: dict[Node, Node], labels: Labels | None = None
) -> dict[Node, Node]:
    """Maps each old node to itself with `replacements` put in, which are not themselves searched."""
    new: dict[Node, Node] = {}
    for node in walk(roots, stop=replacements.__contains__):
        new[node] = replacements.get(node) or node.with_operands(*(new[o] for o in node.operands))
        if labels is not None and node in labels:
            labels.setdefault(new[node], labels[node])
    return new
