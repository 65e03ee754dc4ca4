"""Finds the statement of a spec that a kernel's work comes from."""

import re
from collections.abc import Iterable
from functools import cached_property
from textwrap import shorten

from normgen.ir.graph import Labels, walk
from normgen.ir.nodes import Gather, Load, Node, Placing
from normgen.ir.op import Op

_LONGEST_QUOTE = 60
_OF_A_GRADIENT = re.compile(r"(?:gradient of |through )*(?=\w+\s*[=,<\[])")  # as `differentiate` labels it


class Statements:
    """Those of one op. Each is known by its text."""

    def __init__(self, op: Op) -> None:
        self._op = op.origin or op
        self._last = [*self._op.lines][-1]

    def quoted(self, statement: str) -> str:
        """An empty one stands for the op's last."""
        number, text = self._op.lines[statement or self._last]
        return f"line {number}, `{shorten(text, _LONGEST_QUOTE, placeholder=' ...')}`"

    def of_nodes(self, nodes: list[Node], labels: Labels) -> dict[Node, str]:
        """For nodes that come operands first. One that has no label takes a user's, or else an operand's."""
        found = {node: self._of_label(node, labels) for node in nodes}
        for node in reversed(nodes):
            for operand in node.operands:
                found[operand] = found[operand] or found[node]
        for node in nodes:
            found[node] = found[node] or next(filter(None, map(found.get, node.operands)), "")
        return found

    def placing(self, axes: Iterable[str], tensor: str = "") -> str:
        """The first with positions along one of the axes. One that gathers the tensor goes first."""
        along = [node for node in self._placings if not set(node.indexed).isdisjoint(axes)]
        own = [node for node in along if isinstance(node, Gather) and _loads(node.source, tensor)]
        return next((self._of_label(node, self._op.labels) for node in own or along), "")

    def reading(self, tensor: str) -> str:
        """The first that reads an input."""
        users = (node for node in walk(self._op.values) if any(_is_load(o, tensor) for o in node.operands))
        return next((self._of_label(node, self._op.labels) for node in users), "")

    @cached_property
    def _placings(self) -> list[Placing]:
        return [node for node in walk(self._op.values) if isinstance(node, Placing)]

    def _of_label(self, node: Node, labels: Labels) -> str:
        text = labels[node].statement if node in labels else ""
        prefix = _OF_A_GRADIENT.match(text)
        statement = text[prefix.end() :] if prefix else ""
        return statement if statement in self._op.lines else ""


def _is_load(node: Node, tensor: str) -> bool:
    return isinstance(node, Load) and node.tensor == tensor


def _loads(value: Node, tensor: str) -> bool:
    return any(_is_load(node, tensor) for node in walk([value]))
