"""What the stages of one program share: its dims, and the buffers in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import gcd, inf, prod

import numpy as np

from normgen.ir.dtypes import DType
from normgen.ir.graph import Labels
from normgen.ir.nodes import Axes, Const, Load, Node, Size
from normgen.ir.program import Role
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import (
    IntExpr,
    Operation,
    evaluate,
    floor_div,
    gpu_symbols,
    product,
    same_product,
    times,
)
from normgen.schedule.pattern import Dim

PART = "part"
# Where ids are sorted: the dim along the rows of one segment, and the buffers with the bounds of each.
MEMBER, STARTS, ENDS = "$member", ".starts", ".ends"


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor of the program, or a temporary in the workspace."""

    name: str
    dtype: DType
    strides: dict[str, IntExpr]  # by dim, innermost first
    alignment: int = VECTOR_BYTES  # all but `bytes_of` take a packed element for a byte
    temporary: bool = False
    rarely_touched: bool = False  # most calls touch little of it or none
    role: Role = Role.DECLARED
    base: str = ""  # the tensor of the call that it is a slice of
    offset: IntExpr = 0  # in that, in elements

    @cached_property
    def dims(self) -> Axes:
        return frozenset(self.strides)

    def load(self) -> Load:
        return Load(self.name, self.dims, self.dtype.kind)


@dataclass(frozen=True)
class Filled:
    """Of a dim along which only the first few terms of a sum are not zero, so that a loop may end there."""

    count: Node
    usual: float
    # Where no data decides it, the count is a product of these lengths, each at typical sizes along its dim.
    lengths: dict[str, np.ndarray] = field(default_factory=dict, compare=False)

    @property
    def at_random(self) -> bool:
        return not self.lengths


@dataclass(eq=False)
class Space:
    """The dims and buffers of a lowered program. The axes of its nodes are dims, and none has size one."""

    dims: dict[str, Dim]
    buffers: dict[str, Buffer]
    real: DType
    labels: Labels
    deterministic: bool
    # A value must get the same bits wherever it is computed, because it is compared with its own maximum.
    strict: bool
    multiples: dict[str, int] = field(default_factory=dict)  # symbol -> a number that divides it
    typicals: dict[str, int] = field(default_factory=dict)  # symbol -> the value that schedules assume
    filled: dict[str, Filled] = field(default_factory=dict)  # by dim
    in_runs: set[Node] = field(default_factory=set)  # positions that are mostly their neighbour's
    # For a position that comes from a table: how far it moves, as a rule, with a step along each dim.
    paces: dict[Node, dict[str, float]] = field(default_factory=dict)
    strips: dict[str, str] = field(default_factory=dict)  # a dim -> one of the compiler's that steps along it

    def fork(self) -> "Space":
        """For a line of search that may be given up."""
        return replace(self, dims=dict(self.dims), buffers=dict(self.buffers))

    @staticmethod
    def has_parts(dims: Axes) -> bool:
        """Whether one of them counts partial results."""
        return any(dim.startswith(f"${PART}") for dim in dims)

    @property
    def segment_dim(self) -> str:
        """Of a space that has members. Any other dim of the bounds is that of a batch."""
        return next(iter(self.buffers[STARTS].strides))

    def size_node(self, dims: Axes) -> Node:
        size = self.size(dims)
        return Const(size) if isinstance(size, int) else Size(dims)

    def bytes_of(self, buffer: Buffer) -> IntExpr:
        moving = (dim for dim, stride in buffer.strides.items() if stride != 0)
        return floor_div(times(self.size(moving), buffer.dtype.size), 2 if buffer.dtype.is_packed else 1)

    def size(self, dims: Iterable[str]) -> IntExpr:
        return product(self.dims[dim].size for dim in self.ordered(dims))

    def typical(self, dims: Iterable[str]) -> int:
        return prod(self.dims[dim].typical for dim in dims)

    def limit(self, dims: Iterable[str]) -> int | None:
        dims = set(dims)
        if MEMBER in dims and STARTS in self.buffers:  # their limit is that of all segments together
            dims.discard(self.segment_dim)
        limits = [self.dims[dim].limit for dim in dims]
        return None if None in limits else prod(limit or 0 for limit in limits)

    def estimate(self, expression: IntExpr, sms: int) -> int:
        """The expression's value at typical sizes."""
        return (
            expression
            if isinstance(expression, int)
            else evaluate(expression, self.typicals | gpu_symbols(sms))
        )

    def ordered(self, dims: Iterable[str]) -> list[str]:
        wanted = set(dims)
        return [dim for dim in self.dims if dim in wanted]

    def divisor(self, expression: IntExpr) -> int:
        """A number known to divide the expression."""
        if isinstance(expression, Operation):
            left, right = self.divisor(expression.left), self.divisor(expression.right)
            return {"*": left * right, "+": gcd(left, right)}.get(expression.function, 1)
        return expression if isinstance(expression, int) else self.multiples.get(expression, 1)

    def is_dense(self, buffer: Buffer, dims: tuple[str, ...]) -> bool:
        """Whether `dims`, innermost first, step through the buffer as one longer dim would."""
        return buffer.dims.issuperset(dims) and all(
            same_product(buffer.strides[outer], times(buffer.strides[inner], self.dims[inner].size))
            for inner, outer in pairwise(dims)
        )

    def alignment(self, buffer: Buffer, along: Iterable[str], vector_width: int) -> int:
        """The alignment in bytes of every vector of `vector_width` elements along contiguous dims."""
        others = (self.divisor(stride) for dim, stride in buffer.strides.items() if dim not in along)
        return gcd(gcd(vector_width, *others) * buffer.dtype.size, buffer.alignment)

    def add_dim(self, hint: str, size: IntExpr, typical: int, limit: int | None = None) -> str:
        """A dim of the compiler's own. Its name starts with `$`, as no axis's does."""
        name = _unused(f"${hint}", self.dims)
        exact = size if isinstance(size, int) else None
        self.dims[name] = Dim(name, name, size, exact or typical, exact or limit, exact or 1)
        return name

    def add_temporary(
        self, hint: str, dtype: DType, dims: Iterable[str], rarely_touched: bool = False
    ) -> Buffer:
        """A dense buffer over `dims`, innermost first."""
        strides: dict[str, IntExpr] = {}
        stride: IntExpr = 1
        for dim in dims:
            strides[dim], stride = stride, times(stride, self.dims[dim].size)
        name = _unused(f".{hint}", self.buffers)
        self.buffers[name] = Buffer(name, dtype, strides, temporary=True, rarely_touched=rarely_touched)
        return self.buffers[name]

    def memory_order(self, dims: Axes, preferred: Iterable[Buffer] = ()) -> tuple[str, ...]:
        """`dims`, innermost first, as they lie in the `preferred` buffers, and then in the widest."""
        order: list[str] = []
        for buffers in preferred, self.buffers.values():
            moving = [
                [
                    each
                    for dim, stride in buffer.strides.items()
                    for each in dict.fromkeys([dim, self.strips.get(dim, dim)])
                    if each in dims and stride != 0
                ]
                for buffer in buffers
            ]
            order += [dim for found in sorted(moving, key=len, reverse=True) for dim in found]
        return tuple(dict.fromkeys(order + self.ordered(dims)[::-1]))

    def stored_order(self, dims: Axes) -> tuple[str, ...]:
        """For a temporary between two tensors, such as an image that is resized along one dim so far."""
        order = self.memory_order(dims)
        if any(buffer.dims >= dims for buffer in self.buffers.values()):
            return order
        widest = max(len(buffer.dims & dims) for buffer in self.buffers.values())
        near = [list(buffer.strides) for buffer in self.buffers.values() if len(buffer.dims & dims) == widest]
        return tuple(
            sorted(order, key=lambda dim: min((of.index(dim) for of in near if dim in of), default=inf))
        )


def _unused(name: str, taken: Iterable[str]) -> str:
    while name in taken:
        name += "'"
    return name
