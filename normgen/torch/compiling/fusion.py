"""A norm with the sums and the activation around it, as one op."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.fx import Node

from normgen.torch.compiling.effects import is_temporary
from normgen.torch.compiling.nodes import (
    CONVOLUTIONS,
    VIEWS,
    count,
    example,
    is_real,
    name_of,
    only_user,
    same_sizes,
    tensor_operands,
)
from normgen.torch.compiling.regions import Region
from normgen.torch.compiling.replay import Replay
from normgen.torch.report import ACTIVATIONS, summary


@dataclass(frozen=True)
class Fusion:
    """A norm's region, with the neighbours that its op takes in."""

    region: Region
    adds_residual: bool = False  # the source is a sum, which the op computes too
    tail: tuple[Node, ...] = ()  # perhaps a sum with a shortcut, then perhaps views, then an activation

    @property
    def result(self) -> Node:
        """The node whose place the op takes."""
        return (self.region.end, *self.tail)[-1]

    @property
    def members(self) -> set[Node]:
        """The nodes whose work the op does."""
        return {*self.region.members, *self.tail, *([self.region.source] if self.adds_residual else [])}

    @cached_property
    def absorbed(self) -> set[Node]:
        """The nodes that nothing needs once the op is there."""
        absorbed = {self.result}
        for node in sorted([*self.region.members, *self.tail], reverse=True):
            if absorbed.issuperset(node.users):
                absorbed.add(node)
        return absorbed

    @property
    def stream_users(self) -> list[Node]:
        """The nodes that read the residual sum, which the op then has to return."""
        users = self.region.source.users if self.adds_residual else ()
        return [user for user in users if user not in self.absorbed]

    @property
    def description(self) -> str:
        steps = [summary([name_of(node) for node in sorted(self.region.members)])]
        if any(_varies_by_sample(operand, self.region) for operand in self.replay.operands):
            steps.append("scale and shift")
        for node in self.tail:
            steps += ["add"] if is_sum(node) else [_activation_name(node)] if _activation_name(node) else []
        return " + ".join(["add", *steps] if self.adds_residual else steps)

    @cached_property
    def replay(self) -> Replay:
        source, results = self.region.source, {self.result: self.dtype_read}
        first = tensor_operands(source) if self.adds_residual else [source]
        streams = {source: example(source).dtype} if self.adds_residual else {}
        return Replay(self.members, first, results | streams, 1 + bool(self.stream_users))

    @property
    def dtype_read(self) -> torch.dtype:
        """The result's dtype, or the narrower one that autocast gives it on the way to all its users."""
        last = self.result
        dtypes = {
            example(user).dtype
            if name_of(user) in {*CONVOLUTIONS, "linear"} and is_real(user)
            else example(last).dtype
            for user in last.users
        }
        return dtypes.pop() if len(dtypes) == 1 else example(last).dtype


def fusions(region: Region) -> Iterator[Fusion]:
    """The ways to run a region, from the one that takes in most to the region alone."""
    tails, user = [], only_user(region.end)
    if user and is_sum(user) and (activation := _activation_after(user)):
        tails.append((user, *activation))
    if activation := _activation_after(region.end):
        tails.append(activation)
    for ending in (Fusion(region, tail=tail) for tail in (*tails, ())):
        if is_sum(region.source):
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


def _varies_by_sample(operand: Node, region: Region) -> bool:
    sizes, whole = example(operand).shape, example(region.end).shape
    is_batched = (
        len(sizes) == len(whole) > 2 and same_sizes(sizes[:1], whole[:1]) and not same_sizes(sizes[:1], [1])
    )
    return is_batched and count(operand) != count(region.end)


def _activation_after(node: Node) -> tuple[Node, ...]:
    """With the views before it."""
    user = only_user(node)
    if user is None or not user.args or user.args[0] is not node or not is_real(user):
        return ()
    if name_of(user) in VIEWS:
        return (user, *rest) if (rest := _activation_after(user)) else ()
    return (user,) if _activation_name(user) and example(user).dtype == example(node).dtype else ()


def _activation_name(node: Node) -> str:
    name = name_of(node).removesuffix("_")
    if name not in ACTIVATIONS or "out" in node.kwargs:
        return ""
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name
