"""A norm with the sums and the activation around it, as one op."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch.fx import Node

import normgen
from normgen.torch.offload.effects import is_temporary
from normgen.torch.offload.formula import Formula
from normgen.torch.offload.nodes import (
    CONVOLUTIONS,
    DTYPE_NAMES,
    PERMUTATIONS,
    example,
    is_real,
    name_of,
    only_user,
    same_sizes,
)


@dataclass(frozen=True)
class Fusion:
    formula: Formula
    adds_residual: bool = False  # the source is a sum, which the op computes too
    shortcut: Node | None = None  # a sum of the norm and another tensor
    activation: Node | None = None  # may come after permutations of the result

    @property
    def result(self) -> Node:
        """The node whose place the op takes."""
        return self.shortcut or self.formula.end

    @property
    def members(self) -> set[Node]:
        """The nodes whose work the op does."""
        core = self.formula.core
        ends = (core.source if self.adds_residual else None), self.shortcut, self.activation
        return {*self.formula.names, *core.casts, *filter(None, ends)}

    @cached_property
    def absorbed(self) -> set[Node]:
        """The nodes that nothing needs once the op is there."""
        absorbed = {self.result}
        for node in sorted([*self.formula.names, *self.formula.core.casts], reverse=True):
            if absorbed.issuperset(node.users):
                absorbed.add(node)
        return absorbed

    @property
    def stream_users(self) -> list[Node]:
        """The nodes that read the residual sum, which the op then has to return."""
        users = self.formula.core.source.users if self.adds_residual else ()
        return [user for user in users if user not in self.absorbed]

    @property
    def inputs(self) -> dict[str, tuple[Node, str]]:
        """The op's inputs in order, with their shapes."""
        core = self.formula.core
        tensors: dict[str, Any] = {"h": core.source}
        if self.adds_residual:
            tensors = {"x": core.source.args[0], "residual": core.source.args[1]}
        if self.shortcut:
            tensors["shortcut"] = next(node for node in self.shortcut.args if node is not self.formula.end)
        return {name: (node, core.shape) for name, node in tensors.items()} | self.formula.inputs

    @property
    def steps(self) -> list[str]:
        before = ["add"] if self.adds_residual else []
        after = ["add"] if self.shortcut else []
        if self.activation:
            after.append(_activation_name(self.activation))
        return [*before, self.formula.core.kind, *after]

    def operator(self, dtype: torch.dtype) -> "normgen.Operator":
        """The op, which returns its result in `dtype`, and then the residual sum if anything reads it."""
        core, lines = self.formula.core, list(self.formula.lines)
        outputs = [f"y: {DTYPE_NAMES[dtype]}{core.shape}"]
        stream_dtype = DTYPE_NAMES[example(core.source).dtype]
        if self.adds_residual:
            lines.insert(0, f"h = {stream_dtype}(x + residual)")
        if self.stream_users:
            outputs.append(f"h: {stream_dtype}{core.shape}")
        value = self.formula.names[self.formula.end] + (" + shortcut" if self.shortcut else "")
        lines.append(
            f"y = {_activation_name(self.activation)}({value})" if self.activation else f"y = {value}"
        )
        name = "_".join(self.steps).replace(" ", "_").lower()
        inputs = [f"{name}: {shape}" for name, (_, shape) in self.inputs.items()]
        body = "".join(f"    {line}\n" for line in lines)
        signature = f"{name}({', '.join([*inputs, *core.parameters])}) -> ({', '.join(outputs)})"
        return _load(f"op {signature} {{\n{body}}}\n", name)

    @property
    def dtype_read(self) -> torch.dtype:
        """The result's dtype, or the narrower one that autocast gives it on the way to all its users."""
        last = self.activation or self.result
        dtypes = {
            example(user).dtype
            if name_of(user) in {*CONVOLUTIONS, "linear"} and is_real(user)
            else example(last).dtype
            for user in last.users
        }
        return dtypes.pop() if len(dtypes) == 1 else example(last).dtype


@cache
def _load(text: str, name: str) -> "normgen.Operator":
    return normgen.loads(text)[name]


def fusions(formula: Formula) -> Iterator[Fusion]:
    """The ways to run a formula, from the one that takes in most to the formula alone."""
    endings = []
    user = only_user(formula.end)
    if user and is_sum(user) and (activation := _activation_after(user)):
        endings.append(Fusion(formula, shortcut=user, activation=activation))
    if activation := _activation_after(formula.end):
        endings.append(Fusion(formula, activation=activation))
    for ending in (*endings, Fusion(formula)):
        if is_sum(formula.core.source):
            fusion = replace(ending, adds_residual=True)
            if all(user > fusion.result for user in fusion.stream_users):
                yield fusion
        yield ending


def is_sum(node: Node) -> bool:
    """Whether a node adds two tensors of its own shape, and overwrites nothing that can be seen."""
    name, operands = name_of(node), node.all_input_nodes
    if name not in ("add", "iadd", "add_") or node.kwargs or not len(node.args) == len(operands) == 2:
        return False
    if not all(map(is_real, (node, *operands))) or (name != "add" and not is_temporary(operands[0])):
        return False
    return all(same_sizes(example(operand).shape, example(node).shape) for operand in operands)


def _activation_after(node: Node) -> Node | None:
    user = only_user(node)
    if user is None or not user.args or user.args[0] is not node or not is_real(user):
        return None
    if name_of(user) in PERMUTATIONS:
        return _activation_after(user)
    return user if _activation_name(user) and example(user).dtype == example(node).dtype else None


def _activation_name(node: Node) -> str:
    name = name_of(node).removesuffix("_")
    if name not in ("relu", "silu", "gelu") or "out" in node.kwargs:
        return ""
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name
