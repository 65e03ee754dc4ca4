"""One pass of an op, forward or backward, with every dtype fixed: what is evaluated or compiled."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

from normgen.ir.dtypes import DType
from normgen.ir.graph import Labels, rewrite, walk
from normgen.ir.nodes import NO_AXES, Axes, Load, Node, Put, Top


class Role(Enum):
    """What a tensor is for. `of` makes up a name with a dot, which no name in a spec holds."""

    DECLARED = ""  # an input or an output
    STATE = "new."  # the next value of an input
    OLD_STATE = "old."  # a copy of its last one, for backward
    SAVED = "saved."  # a statistic, for backward
    GRADIENT = "d."
    ACCUMULATOR = "acc."  # what a gradient is added to
    EXCHANGED = "shard."  # between the programs of a sharded call

    def of(self, owner: str) -> str:
        """The name of the tensor that has this role for an input or output."""
        return self.value + owner

    @property
    def is_for_backward(self) -> bool:
        return self in (Role.SAVED, Role.OLD_STATE)


@dataclass(frozen=True)
class Tensor:
    """An array that a program reads or writes."""

    name: str
    axes: tuple[str, ...]
    dtype: DType
    role: Role = Role.DECLARED
    owner: str = ""  # the input or output whose state, gradient or accumulator it is

    def derived(self, role: Role, dtype: DType | None = None) -> "Tensor":
        return Tensor(role.of(self.name), self.axes, dtype or self.dtype, role, self.name)

    def load(self) -> Load:
        return Load(self.name, frozenset(self.axes), self.dtype.kind)


@dataclass(frozen=True, eq=False)
class Program:
    """A pure function: no tensor is both loaded and stored, though a caller may give two one address."""

    name: str
    axes: tuple[str, ...]  # every axis that a tensor or a node mentions
    tensors: dict[str, Tensor]  # exactly those that are loaded or stored
    stores: dict[str, Node]  # each value is broadcast to its tensor's axes and rounded to its dtype
    real: DType = DType.F32  # what reals are computed in
    labels: Labels = field(default_factory=dict)
    model_axes: Axes = NO_AXES  # sizes that rarely change (a width, a channel count), so are compiled in
    batch_axes: Axes = NO_AXES  # axes that no reduction or gather of the op's formula crosses
    is_derivative: bool = False  # its sums are the compiler's own, and not a spec's

    @property
    def puts(self) -> dict[str, Put]:
        """By tensor. Each of those must hold the old state beforehand."""
        return {name: value for name, value in self.stores.items() if isinstance(value, Put)}

    @cached_property
    def rankings(self) -> list[Top]:
        return [node for node in walk(self.stores.values()) if isinstance(node, Top)]

    @cached_property
    def spans(self) -> list[Axes]:
        """The axes of its values, each set once."""
        return list(dict.fromkeys(node.axes for node in walk(self.stores.values())))

    def stored(self, role: Role) -> list[Tensor]:
        return [self.tensors[name] for name in self.stores if self.tensors[name].role is role]

    def rewritten(self, rule: Callable[[Node], Node]) -> "Program":
        """With `rule` applied to every node, operands first. New nodes inherit the labels."""
        labels = dict(self.labels)
        new = rewrite(self.stores.values(), rule, labels)
        return replace(self, stores={name: new[value] for name, value in self.stores.items()}, labels=labels)
