"""The nodes of the expression graph.

Nodes are immutable and interned: building one twice gives the same object, so equal work is found by
identity. An axis is a name; a group (`...`, `*name`) counts as one axis. A value is constant along every
axis that it lacks. `axes` is a set, so sort it before its order reaches any output.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from normgen.ir.dtypes import DType, Kind

Axes = frozenset[str]
NO_AXES: Axes = frozenset()


class _Interned(type):
    _nodes: ClassVar[WeakValueDictionary[tuple, Any]] = WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls, *fields: Any) -> Any:
        # By repr, because 0, 0.0, -0.0 and False are equal and NaN is not.
        key = (cls, *(repr(f) if isinstance(f, int | float) else f for f in fields))
        with cls._lock:
            node = cls._nodes.get(key)
            if node is None:
                node = cls._nodes[key] = super().__call__(*fields)
                _ = node.axes, node.kind  # cached now, so that no later read recurses
            return node


class Node(metaclass=_Interned):
    """A value. Subclasses take their fields by position only."""

    @cached_property
    def axes(self) -> Axes:
        return NO_AXES.union(*(operand.axes for operand in self.operands))

    @cached_property
    def kind(self) -> Kind:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Node, ...]:
        return ()

    def with_operands(self, *operands: Node) -> Node:
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} over {sorted(self.axes)}>"


@dataclass(frozen=True, eq=False)
class Load(Node):
    """The elements of a tensor."""

    tensor: str
    over: Axes
    holds: Kind

    @cached_property
    def axes(self) -> Axes:
        return self.over

    @cached_property
    def kind(self) -> Kind:
        return self.holds


@dataclass(frozen=True, eq=False)
class Param(Node):
    """A number given at the call."""

    name: str
    holds: Kind

    @cached_property
    def kind(self) -> Kind:
        return self.holds


@dataclass(frozen=True, eq=False)
class Const(Node):
    value: bool | int | float

    @cached_property
    def kind(self) -> Kind:
        if isinstance(self.value, bool):
            return Kind.BOOL
        return Kind.INT if isinstance(self.value, int) else Kind.REAL


@dataclass(frozen=True, eq=False)
class Size(Node):
    """The product of the sizes of some axes."""

    of: Axes

    @cached_property
    def kind(self) -> Kind:
        return Kind.INT


@dataclass(frozen=True, eq=False)
class Index(Node):
    """The position along an axis; for a group, the row-major position in it."""

    axis: str

    @cached_property
    def axes(self) -> Axes:
        return frozenset({self.axis})

    @cached_property
    def kind(self) -> Kind:
        return Kind.INT


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """An elementwise primitive. Build it with `primitives.apply`, which works out `gives`."""

    function: str
    arguments: tuple[Node, ...]
    gives: Kind

    @cached_property
    def kind(self) -> Kind:
        return self.gives

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.arguments

    def with_operands(self, *operands: Node) -> Node:
        return Map(self.function, operands, self.gives)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Node):
    """Rounds to a dtype. Until the op is specialised, `to` may name an input whose dtype is meant."""

    value: Node
    to: DType | str
    gives: Kind

    @cached_property
    def kind(self) -> Kind:
        return self.gives

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,)

    def with_operands(self, *operands: Node) -> Node:
        return Cast(operands[0], self.to, self.gives)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """One of `REDUCTIONS`, always real. `value` is broadcast along any axis of `over` that it lacks."""

    function: str
    value: Node
    over: Axes

    @cached_property
    def axes(self) -> Axes:
        return self.value.axes - self.over

    @cached_property
    def kind(self) -> Kind:
        return Kind.REAL

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,)

    def with_operands(self, *operands: Node) -> Node:
        return Reduce(self.function, operands[0], self.over)


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`source[axis = index else fill]`. With no `fill`, a bad index gives NaN or 0 and is reported."""

    source: Node
    axis: str
    index: Node
    fill: Const | None

    @cached_property
    def axes(self) -> Axes:
        return (self.source.axes - {self.axis}) | self.index.axes

    @cached_property
    def kind(self) -> Kind:
        return self.source.kind

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source, self.index)

    def with_operands(self, *operands: Node) -> Node:
        return Gather(operands[0], self.axis, operands[1], self.fill)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """The transpose of a gather: adds each element of `value` at `index` along `axis`.

    `over` are the axes that are summed away: those of the index that the gathered source lacks, and
    `axis` itself if the index has it. Elements with a bad index are dropped.
    """

    value: Node
    axis: str
    index: Node
    over: Axes

    @cached_property
    def axes(self) -> Axes:
        return ((self.value.axes | self.index.axes) - self.over) | {self.axis}

    @cached_property
    def kind(self) -> Kind:
        return Kind.REAL

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value, self.index)

    def with_operands(self, *operands: Node) -> Node:
        return Scatter(operands[0], self.axis, operands[1], self.over)
