"""Scales the terms of means, variances and sums, so that a result that fits its dtype does not overflow."""

from normgen.ir.graph import Label, rewrite
from normgen.ir.nodes import Axes, Node, Reduce
from normgen.ir.overflow import may_overflow, scaled_down
from normgen.schedule.loop_ir.effects import operands_of, rewritten
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.lowering.context import Lowering

ANY_COUNT = 2**32  # stands for a size that has no bound


def most_terms(space: Space, over: Axes) -> int:
    return min(space.limit(over) or ANY_COUNT, ANY_COUNT)


def scale_reductions(lowering: Lowering, with_sums: bool) -> None:
    space = lowering.space

    def rule(node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.over and may_overflow(node)):
            return node
        if node.function == "sum" and not with_sums:
            return node
        return scaled_down(node, most_terms(space, node.over))

    new = rewrite(operands_of(lowering.writes), rule, space.labels)
    for old, scaled in new.items():
        if isinstance(old, Reduce) and not isinstance(scaled, Reduce):
            label = space.labels.get(old, Label())
            space.labels.setdefault(scaled.operands[0], Label("", label.statement))
    lowering.writes = rewritten(lowering.writes, new)
