"""The nodes of the expression graph.

Nodes are immutable and interned: building one twice gives the same object, so equal work is found by
identity. An axis is a name; a group (`...`, `*name`) counts as one axis. A value is constant along every
axis that it lacks. `axes` is a set, so sort it before its order reaches any output.
"""

from __future__ import annotations

from dataclasses import MISSING, dataclass
from functools import cache, cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from normgen.forks import new_lock
from normgen.ir.dtypes import DType, Kind

Axes = frozenset[str]
NO_AXES: Axes = frozenset()
Factors = tuple[str, ...]  # axes that are counted through as one, outermost first; none is a size of one


@cache
def _defaults(kind: Any) -> tuple[Any, ...]:
    defaults = tuple(field.default for field in kind.__dataclass_fields__.values())
    return defaults if defaults[-1] is not MISSING else ()


class _Interned(type):
    _nodes: ClassVar[WeakValueDictionary[tuple, Any]] = WeakValueDictionary()
    _lock = new_lock()

    def __call__(cls, *fields: Any) -> Any:
        fields += _defaults(cls)[len(fields) :]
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


def is_map(node: Node, *functions: str) -> bool:
    return isinstance(node, Map) and node.function in functions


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


def _kind_of_reduction(function: str, value: Node) -> Kind:
    keeps_integers = function in ("sum", "prod", "max", "min") or function.startswith("place_")
    return Kind.INT if keeps_integers and value.kind is not Kind.REAL else Kind.REAL


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """One of `REDUCTIONS`. `value` is broadcast along any axis of `over` that it lacks."""

    function: str
    value: Node
    over: Axes

    @cached_property
    def axes(self) -> Axes:
        return self.value.axes - self.over

    @cached_property
    def kind(self) -> Kind:
        return _kind_of_reduction(self.function, self.value)

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,)

    def with_operands(self, *operands: Node) -> Node:
        return Reduce(self.function, operands[0], self.over)


def axes_among(nodes: tuple[Node, ...]) -> Axes:
    return NO_AXES.union(*(node.axes for node in nodes))


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`source[A = i, B = j else fill]`. With no `fill`, a bad position gives NaN or 0 and is reported."""

    source: Node
    indexed: tuple[str, ...]
    positions: tuple[Node, ...]
    fill: Const | None
    trusted: bool = False  # no result uses what a bad position gives, so kernels need not select the fill

    @cached_property
    def axes(self) -> Axes:
        return self.source.axes.difference(self.indexed) | axes_among(self.positions)

    @cached_property
    def kind(self) -> Kind:
        return self.source.kind

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source, *self.positions)

    def with_operands(self, *operands: Node) -> Node:
        return Gather(operands[0], self.indexed, operands[1:], self.fill, self.trusted)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """Reduces `value` over `over` into the positions along `indexed`: segments, or a gather's gradient.

    `value` is broadcast along any axis of `over` that it lacks. Elements with a bad position are dropped.
    """

    value: Node
    indexed: tuple[str, ...]
    positions: tuple[Node, ...]
    over: Axes
    function: str = "sum"  # or "count", "mean", "var", "prod", "max" or "min"
    reported: bool = False  # a bad position is
    in_runs: bool = False  # neighbours mostly have one position, as sorted segments do

    @cached_property
    def axes(self) -> Axes:
        return (axes_among(self.operands) - self.over).union(self.indexed)

    @cached_property
    def kind(self) -> Kind:
        return _kind_of_reduction(self.function, self.value)

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value, *self.positions)

    def with_operands(self, *operands: Node) -> Scatter:
        settings = self.over, self.function, self.reported, self.in_runs
        return Scatter(operands[0], self.indexed, operands[1:], *settings)


@dataclass(frozen=True, eq=False, repr=False)
class Put(Node):
    """`state[A = i] <- value`. It is only ever stored, and the tensor's other elements stay as they are."""

    value: Node
    indexed: tuple[str, ...]
    positions: tuple[Node, ...]
    spans: Axes  # the tensor's
    reported: bool  # a bad position is

    @cached_property
    def axes(self) -> Axes:
        return self.spans

    @cached_property
    def domain(self) -> Axes:
        """The axes of what is written."""
        return self.spans.difference(self.indexed) | axes_among(self.positions)

    @cached_property
    def kind(self) -> Kind:
        return self.value.kind

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value, *self.positions)

    def with_operands(self, *operands: Node) -> Node:
        return Put(operands[0], self.indexed, operands[1:], self.spans, self.reported)


@dataclass(frozen=True, eq=False, repr=False)
class Top(Node):
    """The positions along `axis` of the largest values, along `into`; without that, of the one largest."""

    value: Node
    axis: str
    into: str | None

    @cached_property
    def axes(self) -> Axes:
        return (self.value.axes - {self.axis}).union(filter(None, [self.into]))

    @cached_property
    def kind(self) -> Kind:
        return Kind.INT

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,)

    def with_operands(self, *operands: Node) -> Node:
        return Top(operands[0], self.axis, self.into)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """The running result of an operator of `scans.SCANS` along an axis, which `value` may lack."""

    function: str
    value: Node
    axis: str
    from_the_end: bool = False
    factor: Node | None = None  # of a `linear_scan`: what each step multiplies the result before it by

    @cached_property
    def axes(self) -> Axes:
        return axes_among(self.operands) | {self.axis}

    @cached_property
    def kind(self) -> Kind:
        return Kind.REAL if self.value.kind is Kind.REAL or self.factor else Kind.INT

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,) if self.factor is None else (self.value, self.factor)

    def with_operands(self, *operands: Node) -> Node:
        return type(self)(self.function, operands[0], self.axis, self.from_the_end, *operands[1:])


def factors_text(factors: Factors) -> str:
    return f"({' '.join(factors)})" if len(factors) > 1 else factors[0] if factors else "1"


@dataclass(frozen=True)
class AxisSum:
    """`D = F + F + U`: the terms lie one after another along the whole."""

    whole: Factors
    terms: tuple[Factors, ...]

    @cached_property
    def axes(self) -> Axes:
        return NO_AXES.union(self.whole, *self.terms)

    def __str__(self) -> str:
        return f"{factors_text(self.whole)} = {' + '.join(map(factors_text, self.terms))}"


@dataclass(frozen=True, eq=False, repr=False)
class Split(Node):
    """The part of `value` that one term of a sum covers, with the term's axes in place of the whole's."""

    value: Node
    sum: AxisSum
    place: int

    @property
    def term(self) -> Factors:
        return self.sum.terms[self.place]

    @cached_property
    def axes(self) -> Axes:
        return self.value.axes.difference(self.sum.whole).union(self.term)

    @cached_property
    def kind(self) -> Kind:
        return self.value.kind

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.value,)

    def with_operands(self, *operands: Node) -> Node:
        return Split(operands[0], self.sum, self.place)


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """One part for each term of a sum, joined along the whole. A part is broadcast along axes it lacks."""

    parts: tuple[Node, ...]
    sum: AxisSum

    @cached_property
    def axes(self) -> Axes:
        pairs = zip(self.parts, self.sum.terms, strict=True)
        return NO_AXES.union(self.sum.whole, *(part.axes.difference(term) for part, term in pairs))

    @cached_property
    def kind(self) -> Kind:
        kinds = {part.kind for part in self.parts}
        return next(kind for kind in (Kind.REAL, Kind.INT, Kind.BOOL) if kind in kinds)

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.parts

    def with_operands(self, *operands: Node) -> Node:
        return Concat(operands, self.sum)


Placing = Gather | Scatter | Put
Leaf = Load | Param | Const | Size | Index


def unknown_kind(node: object) -> TypeError:
    """For the end of a `match` on kinds, so that a new kind is never taken for one that needs no work."""
    return TypeError(f"this pass does not know nodes such as {node!r}")
