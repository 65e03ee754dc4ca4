"""A checked op: its signature and its formula, before any dtype or size is known."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.graph import Labels, walk
from normgen.ir.nodes import Load, Node, Param, Put, factors_text, is_map
from normgen.ir.sizes import SizeRules

# One position of a shape: `()` is `1`, `("D",)` an axis, `("G", "K")` a split axis, `("...",)` or
# `("*name",)` a group.
Slot = tuple[str, ...]
Shape = tuple[Slot, ...]


def is_group(axis: str) -> bool:
    return axis == "..." or axis.startswith("*")


def shape_axes(shape: Shape) -> tuple[str, ...]:
    return tuple(axis for slot in shape for axis in slot)


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(factors_text, shape))}]"


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    # "float" is any of FLOATS, "int" any integer, "any" every dtype (only gathered and stored).
    dtype: DType | Literal["float", "int", "any"]
    default: int | float | None = None  # makes the input optional

    @property
    def kind(self) -> Kind:
        if isinstance(self.dtype, DType):
            return self.dtype.kind
        return Kind.INT if self.dtype == "int" else Kind.REAL

    def load(self) -> Load:
        return Load(self.name, frozenset(shape_axes(self.shape)), self.kind)


@dataclass(frozen=True)
class Parameter:
    """A keyword of the call. One that is named like an axis gives that axis its size."""

    name: str
    kind: Kind
    default: int | float | None = None
    declares_axis: bool = False  # `K: axis`, which no tensor need have


@dataclass(frozen=True)
class MemoryOrder:
    """How an output declares that it lies in memory."""

    kind: Literal["order", "contiguous", "channels_last", "like_order"]
    names: tuple[str, ...] = ()  # the axes of an `order`, outermost first, or the input of a `like_order`
    batch_dims: int = 0  # that `vmap` has put in front of the declared shape, which lie outermost

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(self.names)})" if self.kind.endswith("order") else self.kind


@dataclass(frozen=True)
class Output:
    name: str
    shape: Shape
    dtype: DType | str | None  # a dtype, the input that it is `like`, or None for the default dtype
    value: Node
    is_copy: bool = False  # of an input or another output; backward reads it in place of that one
    order: MemoryOrder | None = None  # None: like the first input that has its axes

    @property
    def layout_text(self) -> str:
        """Its shape and its memory order, as a signature has them."""
        return shape_text(self.shape) + (f" {self.order}" if self.order else "")


@dataclass(frozen=True)
class Example:
    """One input of a `build` line. A size of None is `?`; what is None otherwise was left out."""

    dtype: DType | None = None
    sizes: tuple[int | None, ...] | None = None
    channels_last: bool = False
    absent: bool = False


@dataclass(frozen=True, eq=False)
class Build:
    inputs: dict[str, Example]
    parameters: dict[str, int | float]


class Line(NamedTuple):
    """Where a statement stands in its spec, and how it reads there, before any call is expanded."""

    number: int
    text: str


@dataclass(frozen=True, eq=False)
class Op:
    """A checked op: its signature, and its formula as a graph over named axes."""

    name: str
    inputs: tuple[Input, ...]
    parameters: tuple[Parameter, ...]
    outputs: tuple[Output, ...]
    updates: dict[str, Node] = field(default_factory=dict)  # `input <- value`
    labels: Labels = field(default_factory=dict)
    builds: tuple[Build, ...] = ()
    text: str = ""  # the declaration as an `op`, short forms and calls of functions expanded
    probabilities: tuple[Node, ...] = ()  # the `p` of each `dropout` that is no constant
    origin: "Op | None" = None  # the op of a spec that this one is derived from
    is_derivative: bool = False
    sizes: SizeRules = field(default_factory=SizeRules)
    lines: dict[str, Line] = field(default_factory=dict)  # by the text of each statement

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the inputs and the outputs."""
        return {each.name: each.shape for each in self.inputs} | {
            each.name: each.shape for each in self.outputs
        }

    @property
    def axes(self) -> tuple[str, ...]:
        """Every axis, in the order that the tensors first name it, and then those of no tensor."""
        declared = [parameter.name for parameter in self.parameters if parameter.declares_axis]
        of_tensors = (axis for shape in self.shapes.values() for axis in shape_axes(shape))
        return tuple(dict.fromkeys([*of_tensors, *declared, *self.sizes.derived]))

    @property
    def values(self) -> list[Node]:
        """Of the outputs and the updates."""
        return [*(output.value for output in self.outputs), *self.updates.values()]

    @cached_property
    def reads(self) -> frozenset[str]:
        """The inputs whose values the outputs need. The others give only sizes and dtypes, or feed state."""
        nodes = walk(output.value for output in self.outputs)
        return frozenset(node.tensor for node in nodes if isinstance(node, Load))

    @cached_property
    def seeds(self) -> frozenset[str]:
        """The inputs and parameters that seed a `dropout` or a `uniform`."""
        seeds = [node.operands[0] for node in walk(self.values) if is_map(node, "random_key")]
        tensors = frozenset(seed.tensor for seed in seeds if isinstance(seed, Load))
        return tensors.union(seed.name for seed in seeds if isinstance(seed, Param))

    @cached_property
    def write_only(self) -> frozenset[str]:
        """The targets of indexed writes that nothing reads."""
        loaded = {node.tensor for node in walk(self.values) if isinstance(node, Load)}
        return frozenset(filter(self.is_put, self.updates)) - loaded

    def dtypes_of(self, declared: Input) -> tuple[DType, ...]:
        """Those that an input may have."""
        if isinstance(declared.dtype, DType):
            return (declared.dtype,)
        if declared.dtype == "int":
            return tuple(dtype for dtype in DType if dtype.kind is Kind.INT)
        if declared.dtype == "any":
            return tuple(dtype for dtype in DType if not dtype.is_packed)
        return (*FLOATS, DType.F8E4M3, DType.F8E5M2) if declared.name in self.write_only else FLOATS

    def is_put(self, name: str) -> bool:
        """Whether an input is written at positions."""
        return isinstance(self.updates.get(name), Put)
