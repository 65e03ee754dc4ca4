"""What is timed: each row is an op with the shapes and dtypes of its tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import normgen
from normgen.runtime.inspection import definition_in

ITEM_BYTES = {
    "bool": 1,
    "u8": 1,
    "f4e2m1": 1,
    "f8e4m3": 1,
    "f8e8m0": 1,
    "bf16": 2,
    "f16": 2,
    "f32": 4,
    "i32": 4,
    "i64": 8,
    "f64": 8,
}
FORWARD, BACKWARD = "fwd", "bwd"
CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: str
    # "normal" is random and takes a gradient, "fixed" takes none; "state" is written; "ids" are uniform below
    # `limit`, also as "sorted_ids" and "distinct_ids"; "even_ids" hit each value below `limit` equally often;
    # "near" takes a gradient, and is within two of each element's position along the dimension `limit`;
    # "fraction" takes a gradient, and lies between 0 and 1.
    fill: str = "normal"
    limit: int = 0
    order: tuple[int, ...] = ()  # the dimensions as they lie in memory, outermost first; empty is row-major
    touched: int = 0  # elements, where a call has to do with only some

    @property
    def strides(self) -> tuple[int, ...]:
        order = self.order or range(len(self.shape))
        return tuple(
            math.prod(self.shape[inner] for inner in order[order.index(dim) + 1 :])
            for dim in range(len(self.shape))
        )

    @property
    def bytes(self) -> int:
        return (self.touched or math.prod(self.shape)) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Row:
    name: str
    family: str = field(compare=False)  # "row", "image" or "gather" in the table; elsewhere, its file's kind
    op: str = field(compare=False)
    inputs: Mapping[str, Array] = field(compare=False)  # in the op's order
    outputs: tuple[Array, ...] = field(compare=False)
    keywords: Mapping[str, Any] = field(compare=False, default_factory=dict)
    trains: bool = field(compare=False, default=True)
    # What the best backward pass leaves out: inputs it need not read, gradients equal to another one.
    unread: tuple[str, ...] = field(compare=False, default=())
    shared_gradients: tuple[str, ...] = field(compare=False, default=())
    spec: str = field(compare=False, default="")  # that declares the op, unless `normgen.std` does
    pytorch: str = field(compare=False, default="")  # source that defines it, unless `formulas.py` does
    traced: bool = field(compare=False, default=False)  # whether the op comes from `sequence_formulas.py`

    @property
    def dtype(self) -> str:
        return next(iter(self.inputs.values())).dtype

    @property
    def is_derivative(self) -> bool:
        """Then its forward pass is the op's gradient for `x`, as under `create_graph`, and is not timed."""
        return self.family == "second"

    @property
    def operator(self) -> "normgen.Operator":
        if self.traced:
            return _traced(self)
        op = getattr(_loads(self.spec) if self.spec else normgen.std, self.op)
        return _derivative(op) if self.is_derivative else op

    @property
    def passes(self) -> tuple[str, ...]:
        if self.is_derivative:
            return (BACKWARD,)
        return (FORWARD, BACKWARD) if self.trains else (FORWARD,)

    @property
    def wrt(self) -> tuple[str, ...]:
        return self.names("normal", "near", "fraction")

    @property
    def cotangents(self) -> tuple[Array, ...]:
        """The outputs that have a gradient come first."""
        return tuple(output for output in self.outputs if self.trains and output.dtype != "i32")

    def names(self, *fills: str) -> tuple[str, ...]:
        return tuple(name for name, array in self.inputs.items() if array.fill in fills)

    def bytes_moved(self, direction: str) -> int:
        """The least traffic: every needed tensor read once, every result written once."""
        if direction == FORWARD:
            moved = [*self.outputs, *self.inputs.values()]
        else:
            moved = list(self.cotangents)
            moved += [array for name, array in self.inputs.items() if name not in self.unread]
            moved += [self.inputs[name] for name in self.wrt if name not in self.shared_gradients]
        return sum(array.bytes for array in moved)


@cache
def _loads(spec: str) -> "normgen.Library":
    return normgen.loads(spec)


@cache
def _traced(row: Row) -> "normgen.Operator":
    import torch

    from benchmarks.peers import sequence_formulas
    from normgen.torch import trace

    examples = (
        torch.empty_strided(array.shape, array.strides, dtype=torch.bfloat16, device="meta")
        for array in row.inputs.values()
    )
    return trace(getattr(sequence_formulas, row.op), *examples)


@cache
def _derivative(op: "normgen.Operator") -> "normgen.Operator":
    return normgen.Operator(definition_in(op).derived("backward", ("y",), ("x",)))


def select(prefixes: Sequence[str], rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.name.startswith(tuple(prefixes))]
