"""One pass of an op, forward or backward, with every dtype fixed: what is evaluated or compiled."""

from dataclasses import dataclass, field

from normgen.ir.dtypes import DType
from normgen.ir.graph import Labels
from normgen.ir.nodes import NO_AXES, Axes, Load, Node


@dataclass(frozen=True)
class Tensor:
    """An array that a program reads or writes.

    Names that the compiler makes up hold a dot, which no name in a spec does: `d.x` is the gradient of
    `x`, `new.x` its next state, `old.x` a copy of its last one, `saved.x` a statistic kept for backward.
    """

    name: str
    axes: tuple[str, ...]
    dtype: DType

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
