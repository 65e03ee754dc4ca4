"""The nodes that gathers, scatters and scans lower to, and the writes that a program is made of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import NO_AXES, Axes, Index, Load, Node, Scan


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Node):
    """A load at computed positions along the dims `indexed`. It gives 0 outside the buffer."""

    tensor: str
    paired: Axes
    indexed: tuple[str, ...]
    positions: tuple[Node, ...]
    holds: Kind
    counts: bool = False  # adds one to the element, atomically, and gives what was there

    @cached_property
    def axes(self) -> Axes:
        return self.paired.union(*(position.axes for position in self.positions))

    @cached_property
    def kind(self) -> Kind:
        return self.holds

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.positions

    def with_operands(self, *operands: Node) -> "Lookup":
        return Lookup(self.tensor, self.paired, self.indexed, operands, self.holds, self.counts)

    def plainest(self) -> "Lookup | Load":
        """A load, if each position is the element's own."""
        is_own = self.positions == tuple(map(Index, self.indexed)) and not self.counts
        return Load(self.tensor, self.axes, self.holds) if is_own else self


@dataclass(frozen=True, eq=False, repr=False)
class InRange(Node):
    """Whether `0 <= index < size`. If not, and `reported` holds, the host hears of it."""

    index: Node
    size: Node
    reported: Node

    @cached_property
    def kind(self) -> Kind:
        return Kind.BOOL

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.index, self.size, self.reported)

    def with_operands(self, *operands: Node) -> Node:
        return InRange(*operands)


@dataclass(frozen=True, eq=False, repr=False)
class ExclusiveScan(Scan):
    """Gives each position the result before its own."""


@dataclass(frozen=True, eq=False)
class Write:
    """Puts a value into a buffer for each element of `domain`.

    Along `indexed` the places are computed, and those outside the buffer are dropped.
    """

    tensor: str
    value: Node
    domain: Axes
    indexed: tuple[str, ...] = ()
    positions: tuple[Node, ...] = ()
    combine: Literal["store", "add", "multiply", "max"] = "store"  # "max" takes integers for unsigned
    zeroed: bool = False  # the buffer must hold zeros beforehand
    own_kernel: bool = (
        False  # shares a kernel only with writes like it, so that each operand is computed once
    )
    overflow_fixup: bool = (
        False  # few rows go anywhere, so it has a kernel of its own, which the others leave at once
    )
    alone: bool = True  # no other write adds into the buffer
    disjoint: bool = False  # it is one of several stores that fill the buffer between them
    in_runs: bool = False  # neighbours mostly go to one place
    scans: tuple[str, bool] | None = None  # the dim of its value's running sums, and whether from the end
    overwrites: str = ""  # the input whose memory the buffer is, which no kernel may read from here on

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value, *self.positions)

    @property
    def axes(self) -> Axes:
        return NO_AXES.union(*(operand.axes for operand in self.operands))

    @property
    def is_plain(self) -> bool:
        return not self.indexed and self.combine == "store" and not self.own_kernel


def rewritten(writes: Iterable[Write], new: Mapping[Node, Node]) -> list[Write]:
    return [replace(w, value=new[w.value], positions=tuple(new[p] for p in w.positions)) for w in writes]


def operands_of(writes: Iterable[Write]) -> list[Node]:
    return [operand for write in writes for operand in write.operands]
