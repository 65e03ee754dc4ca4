"""Rewrites the values of a program, which speak of a whole axis, for a rank that holds one shard of it.

The loss is the sum of the ranks' losses. So the gradient of a tensor that lacks the axis, whether it is
loaded or stored, is a rank's share, and the shares add up to the whole.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from normgen.ir.dtypes import holder_of
from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import (
    Concat,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Param,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
)
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Role, Tensor
from normgen.ir.scans import SCANS
from normgen.passes.shard.header import END, TOTAL, size_in
from normgen.passes.shard.merges import RANK
from normgen.passes.simplify import build


@dataclass(frozen=True)
class Crossing:
    """A value that needs every rank."""

    local: Node  # the same over this rank's shard alone
    result: Tensor


class RankValues:
    def __init__(self, program: Program, axis: str, roots: Iterable[Node]) -> None:
        self._program, self._axis = program, axis
        roles = Role.GRADIENT, Role.ACCUMULATOR
        self._gradients = {tensor.load() for tensor in program.tensors.values() if tensor.role in roles}
        self.labels = dict(program.labels)
        self.crossings: dict[Node, Crossing] = {}  # by the load of the result
        self.whole = rewrite(roots, self._whole, self.labels)  # each value, as the unsharded op has it

    def _whole(self, node: Node) -> Node:
        axis = self._axis
        match node:
            case Size(of) if axis in of:
                return build("mul", size_in(TOTAL), Size(of - {axis}) if len(of) > 1 else 1)
            case Param(name) if name == axis:
                return size_in(TOTAL)
            case Index(along) if along == axis:
                return apply("add", node, apply("sub", size_in(END), Size(node.axes)))
            case Reduce(over=over) | Scatter(over=over) if axis in over:
                return self._cross(node)
            case Load() if node in self._gradients and axis not in node.axes:
                return self._cross(node)
        return node

    def _cross(self, local: Node) -> Node:
        kind = local.function if isinstance(local, Reduce) else "sum"
        axes = tuple(axis for axis in self._program.axes if axis in local.axes)
        dtype = holder_of(local.kind, self._program.real)
        result = Tensor(f"merged.{kind}{len(self.crossings)}", axes, dtype, Role.EXCHANGED)
        self.crossings[result.load()] = Crossing(local, result)
        return result.load()

    def share(self, gradient: Node) -> Node:
        """This rank's share of a gradient that lacks the axis: its outermost sums stop at the shard."""
        nodes = walk([gradient])
        linear: set[Node] = set()  # in the gradients that come in
        shares: dict[Node, Node] = {}
        for node in nodes:
            if node in self._gradients or not linear.isdisjoint(node.operands):
                linear.add(node)
            if self._axis not in node.axes:
                shares[node] = self._share(node, shares, linear)
        return shares[gradient]

    def _share(self, node: Node, shares: dict[Node, Node], linear: set[Node]) -> Node:
        whole = self.whole
        match node:
            case Const(0):
                return node
            case Load() if node in self._gradients:
                return node
            case Reduce("sum", over=over) | Scatter(over=over, function="sum") if self._axis in over:
                return self.crossings[whole[node]].local
            case Reduce("sum", value):
                return node.with_operands(shares[value])
            case Scan(function, value) if SCANS[function].is_linear:
                return node.with_operands(shares[value])
            case Split() | Concat():
                return node.with_operands(*(shares[operand] for operand in node.operands))
            case Scatter(value, positions=positions, function="sum") | Gather(
                value, positions=positions, fill=Const(0)
            ):
                return node.with_operands(shares[value], *(whole[at] for at in positions))
            case Map("add" | "sub" | "neg" as function, operands):
                return apply(function, *(shares[operand] for operand in operands))
            case Map("where", (condition, a, b)):
                return apply("where", whole[condition], shares[a], shares[b])
            case Map("mul" | "mul_or_zero" | "div" as function, (a, b)) if a in linear:
                return apply(function, shares[a], whole[b])
            case Map("mul" | "mul_or_zero" as function, (a, b)):
                return apply(function, whole[a], shares[b])
        return apply("div", whole[node], Size(frozenset({RANK})))
