"""Forward-mode differentiation, from IR to IR, by the slopes that reverse mode uses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from normgen.ir.graph import Label, Labels, walk
from normgen.ir.nodes import (
    Cast,
    Concat,
    Const,
    Gather,
    Map,
    Node,
    Reduce,
    Scan,
    Scatter,
    Split,
    unknown_kind,
)
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.scans import SCANS, carried
from normgen.ir.segments import segment_slopes
from normgen.passes.differentiate import along_slope, carrying_gradient, through_reduction
from normgen.passes.finalize import suggest_name
from normgen.passes.sums import Sums
from normgen.passes.terms import Product


def tangents(values: Sequence[Node], seeds: Mapping[Node, Node], labels: Labels) -> list[Node]:
    """How each value changes, given how the loads among `seeds` do."""
    active, sums = carrying_gradient(values, seeds), Sums()
    found = {load: Product.of(seed) for load, seed in seeds.items()}
    for node in walk(values):
        if node in active and node not in seeds and (terms := _push_forward(node, found, sums)):
            found[node] = sums.add(terms)
            if (label := labels.get(node, Label())).name and found[node].node().operands:
                suggest_name(labels, found[node].node(), f"d_{label.name}", f"tangent of {label.statement}")
    return [found[value].node() if value in found else Const(0.0) for value in values]


def _push_forward(node: Node, found: Mapping[Node, Product], sums: Sums) -> list[Product]:
    """Terms that add up to the node's tangent."""
    if isinstance(node, Map):
        derivative = PRIMITIVES[node.function].derivative
        assert derivative is not None
        pairs = zip(node.arguments, derivative(node, *node.arguments), strict=True)
        return [along_slope(found[operand], slope) for operand, slope in pairs if slope and operand in found]
    if found.keys().isdisjoint(node.operands):
        return []
    if isinstance(node, Scan):
        carry, slopes = SCANS[node.function].slopes(node)
        steps = [
            along_slope(found[o], slope) for o, slope in zip(node.operands, slopes, strict=True) if o in found
        ]
        return [Product.of(carried(node, carry, sums.add(steps).node()))]
    if isinstance(node, Split | Concat):
        parts = (found[operand].node() if operand in found else Const(0.0) for operand in node.operands)
        return [Product.of(node.with_operands(*parts))]
    if (tangent := found.get(node.operands[0])) is None:
        return []
    match node:
        case Cast():
            return [tangent]
        case Reduce():
            return sums.over(through_reduction(node, tangent), node.over, guard_empty=False)
        case Gather(_, indexed, positions):
            return [Product.of(Gather(tangent.node(), indexed, positions, Const(0.0)))]
        case Scatter(_, indexed, positions, over):
            in_segments, at_each = segment_slopes(node)
            terms = along_slope(tangent, at_each).node()
            total = Scatter(terms, indexed, positions, over, "sum", False, node.in_runs)
            # An empty segment stays as it is.
            return [along_slope(Product.of(total), replace(in_segments, singular=True))]
    raise unknown_kind(node)
