"""Translates a norm's nodes into the lines of an op, one for one, with every rounding in its place."""

from typing import Any

import torch
from torch.fx import Node

from normgen.torch.offload.cores import Core, axis_names, reduction
from normgen.torch.offload.nodes import (
    CASTS,
    DTYPE_NAMES,
    Unmatched,
    cast_operand,
    example,
    is_real,
    name_of,
    number,
    only_user,
    same_sizes,
)

_ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "truediv": "{} / {}",
    "__rdiv__": "{1} / {0}",
    "square": "{0} * {0}",
    "reciprocal": "1 / {}",
    "sqrt": "sqrt({})",
    "rsqrt": "rsqrt({})",
}
_POWERS = {2: "{0} * {0}", 0.5: "sqrt({})", -0.5: "rsqrt({})"}
TRANSLATED = {*_ARITHMETIC, *CASTS, "pow", "mean", "var"}


class Formula:
    """How the node `end` follows from a core's source and from vectors such as a weight."""

    def __init__(self, core: Core, end: Node) -> None:
        self.core, self.end = core, end
        self.inputs = dict(core.inputs)
        self.lines = list(core.lines)
        self.names: dict[Node, str] = {}  # each node's value before it is rounded to the node's dtype
        self._vectors: dict[Node, str] = {}
        self._rounded(end)
        operands = [example(core.source), *(example(node) for node, _ in self.inputs.values())]
        if any(operand.device != operands[0].device for operand in operands):
            raise Unmatched("its operands are on several devices")
        wide = any(example(node).dtype == torch.float64 for node in self.names)
        if wide and all(operand.dtype != torch.float64 for operand in operands):
            raise Unmatched("it computes in float64 from narrower inputs")

    @property
    def is_norm(self) -> bool:
        has_root = any("sqrt(" in line for line in self.lines)
        return has_root and same_sizes(example(self.end).shape, example(self.core.source).shape)

    def _rounded(self, node: Any) -> str:
        if not is_real(node):
            return f"({number(node)!r})"
        if node is self.core.source:
            return "h"
        if node not in self.names:
            if not self._follows_from_source(node) and not _adjusts_one_tensor(node):
                return self._vector(node)
            text = self._expression(node)
            self.names[node] = f"v{len(self.names)}"
            self.lines.append(f"{self.names[node]} = {text}")
        dtype = example(node).dtype
        is_exact = dtype.itemsize >= max(4, example(self.core.source).dtype.itemsize)
        return self.names[node] if is_exact else f"{DTYPE_NAMES[dtype]}({self.names[node]})"

    def _expression(self, node: Node) -> str:
        name = name_of(node)
        if node is self.core.node and self.core.lines:
            return "normed"
        if operand := cast_operand(node):
            return self._rounded(operand)
        if name in ("mean", "var"):
            operand, dims = reduction(node)
            if dims == self.core.dims and same_sizes(example(operand).shape, example(self.core.source).shape):
                return f"{name}({self._rounded(operand)}, {axis_names(dims)})"
        elif name == "pow" and len(node.args) == 2 and (exponent := number(node.args[1])) in _POWERS:
            return _POWERS[exponent].format(self._rounded(node.args[0]))
        elif name in _ARITHMETIC and not node.kwargs and len(node.args) <= 2:
            return _ARITHMETIC[name].format(*map(self._rounded, node.args))
        raise Unmatched(f"normgen has no formula for its `{name}`")

    def _follows_from_source(self, node: Node) -> bool:
        pending, seen = [node], set()
        while pending:
            node = pending.pop()
            if node is self.core.source or node is self.core.node:
                return True
            if node not in seen and node > self.core.source and name_of(node) in TRANSLATED:
                seen.add(node)
                pending += node.all_input_nodes[:1] if name_of(node) in CASTS else node.all_input_nodes
        return False

    def _vector(self, node: Node) -> str:
        """Makes an input of a tensor that spans just the reduced dimensions."""
        if node not in self._vectors:
            sizes, dims, rank = example(self.core.source).shape, self.core.dims, example(node).dim()
            own = range(-rank, 0)
            spans = bool(dims) and -dims[0] <= rank <= len(sizes)
            if not spans or not same_sizes(example(node).shape, [sizes[d] if d in dims else 1 for d in own]):
                raise Unmatched("an operand does not span just the normalised dimensions")
            shape = ", ".join(axis_names((dim,)) if dim in dims else "1" for dim in own)
            self._vectors[node] = f"w{len(self._vectors)}"
            self.inputs[self._vectors[node]] = node, f"[{shape}]"
        return self._vectors[node]


def _adjusts_one_tensor(node: Node) -> bool:
    """As `weight.float()` and `1 + weight` do."""
    offsets = name_of(node) == "add" and any(isinstance(operand, int | float) for operand in node.args)
    return offsets or cast_operand(node) is not None


def longest_formula(core: Core) -> Formula | None:
    """Follows a core's result as far as it can be translated and nothing else reads it on the way."""
    formula = Formula(core, core.node)
    longest = formula if formula.is_norm else None
    while (user := only_user(formula.end)) and name_of(user) in TRANSLATED and is_real(user):
        try:
            longer = Formula(core, user)
        except Unmatched:
            break
        if formula.end not in longer.names:
            break
        formula = longer
        if formula.is_norm:
            longest = formula
    return longest
