"""Ops cut into shards, and the check of all ranks' results against the unsharded float64 reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

import normgen
from normgen import std
from normgen.ir.bounds import expected
from normgen.ir.dtypes import DType
from normgen.ir.numerics import unpacked
from normgen.ir.op import shape_axes
from tests.passes.helpers import Case

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Sharded:
    """Arrays have a dimension for each axis, except where they go into or come out of an op."""

    spec: str
    axis: str
    shards: tuple[int, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    shape_x: Callable[[np.ndarray], np.ndarray] = np.asarray
    given: Arrays = field(default_factory=dict)  # inputs that are not to be made up

    @cached_property
    def case(self) -> Case:
        return Case(self.spec, sizes={**self.sizes, self.axis: sum(self.shards)}, **self.dtypes)

    @cached_property
    def op(self) -> normgen.Operator:
        return normgen.loads(self.spec)[self.case.op.name]

    @cached_property
    def arrays(self) -> Arrays:
        arrays = self.case.arrays() | self.given
        first = self.case.op.inputs[0].name
        return arrays | {first: self.shape_x(arrays[first]).astype(arrays[first].dtype)}

    def inputs(self, rank: int) -> Arrays:
        return {each.name: self._argument(each.name, rank) for each in self.case.op.inputs}

    def cotangents(self, rank: int) -> list[np.ndarray | None]:
        names = (f"d.{output.name}" for output in self.case.op.outputs)
        return [self._argument(name, rank) if name in self.arrays else None for name in names]

    def keywords(self, rank: int | None = None) -> dict[str, float]:
        sizes = self.case.sizes if rank is None else self._sizes(rank)
        parameters = self.case.parameters | {"p": 0.5}
        return {each.name: sizes.get(each.name, parameters[each.name]) for each in self.case.op.parameters}

    def check(self, results: Sequence[Arrays]) -> None:
        """Each rank's outputs, `new.<input>` and `d.<input>`."""
        right = self.expected(self.arrays)
        faults = []
        for name, bounded in right.items():
            parts = [self.by_axis(name, of[name], rank) for rank, of in enumerate(results)]
            if self.axis in self._axes(name):
                whole = np.concatenate(parts, self._axes(name).index(self.axis))
            elif name.startswith("d."):
                whole = np.sum(parts, 0, np.float64).astype(parts[0].dtype)
            else:
                whole = parts[0]
                if any(part.tobytes() != whole.tobytes() for part in parts):
                    faults.append(f"{name}: the ranks disagree")
            if name.startswith("new.") and not sum(self.shards):
                fault = None if np.array_equal(whole, self.arrays[name[4:]]) else "written by an empty call"
            else:
                fault = bounded.mismatch(np.asarray(whole))
            faults += [f"{name}: {fault}"] if fault else []
        assert not faults, "\n".join(faults)

    def check_local_gradient(self, name: str, results: Sequence[Arrays]) -> None:
        """A rank's gradient of an input that no statistic reads comes from its own part of `y` alone."""
        for rank, of in enumerate(results):
            own = np.zeros_like(self.arrays["d.y"])
            own[self._slice("d.y", rank)] = self.arrays["d.y"][self._slice("d.y", rank)]
            right = self.expected(self.arrays | {"d.y": own})[f"d.{name}"]
            assert right.mismatch(self.by_axis(name, of[f"d.{name}"], rank)) is None, f"d.{name} on {rank}"

    def expected(self, arrays: Arrays) -> dict:
        case = self.case
        forward = expected(case.forward, arrays, case.sizes, self.keywords())
        backward = expected(case.reference, arrays, case.sizes, self.keywords())
        return forward | {f"d.{name}": backward[f"d.{name}"] for name in self.wrt}

    @property
    def wrt(self) -> list[str]:
        return [name for name in self.case.wrt if name not in self.case.op.updates]

    def by_axis(self, name: str, array: np.ndarray, rank: int) -> np.ndarray:
        if dict(self.case.variant.outputs).get(name) is DType.F4E2M1:
            array = unpacked(array)
        return array.reshape([self._sizes(rank)[axis] for axis in self._axes(name)])

    def _sizes(self, rank: int) -> dict[str, int]:
        return self.case.sizes | {self.axis: self.shards[rank]}

    def _shape(self, name: str) -> tuple:
        op = self.case.op
        return next(t.shape for t in (*op.inputs, *op.outputs) if t.name == name.rpartition(".")[2])

    def _axes(self, name: str) -> tuple[str, ...]:
        return shape_axes(self._shape(name))

    def _slice(self, name: str, rank: int) -> tuple:
        own = slice(sum(self.shards[:rank]), sum(self.shards[: rank + 1]))
        return (*(own if axis == self.axis else slice(None) for axis in self._axes(name)), ...)

    def _argument(self, name: str, rank: int) -> np.ndarray:
        array = self.arrays[name][self._slice(name, rank)].copy()
        if name.startswith("d.") and self.axis not in self._axes(name):
            # The gradient of an output that every rank has is dealt out among them.
            array[np.arange(array.size).reshape(array.shape) % len(self.shards) != rank] = 0
        sizes = self._sizes(rank)
        return array.reshape([prod(sizes[axis] for axis in slot) for slot in self._shape(name)])


def _op(signature: str, outputs: str, body: str) -> str:
    return f"op f({signature}) -> {outputs} {{ {body} }}"


def _batch_norm(*shards: int, **options) -> Sharded:
    return Sharded(std.batch_norm.__doc__, "N", shards, {"C": 5, "...": 6}, **options)


def _constant_channels(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(1e10 + 12345.678 * np.arange(x.shape[1])[:, None], x.shape)


BF16, F64 = DType.BF16, DType.F64
ROWS = {"...": 6, "N": 6}

# For two ranks.
CASES = {
    "batch_norm_unequal": _batch_norm(7, 2),
    "batch_norm_first_empty": _batch_norm(0, 7),
    "batch_norm_last_empty": _batch_norm(7, 0),
    "batch_norm_all_empty": _batch_norm(0, 0),
    "batch_norm_far_from_zero": _batch_norm(7, 2, shape_x=lambda x: x + 10_000),
    "batch_norm_constant": _batch_norm(7, 2, shape_x=_constant_channels),
    "batch_norm_bf16": _batch_norm(3, 3, dtypes={"x": BF16}),
    "batch_norm_f64": _batch_norm(3, 3, dtypes={"x": F64, "weight": F64, "bias": F64}),
    "masked_batch_norm": Sharded(std.masked_batch_norm.__doc__, "N", (3, 4), {"...": 6}),
    "rms_norm_tensor_parallel": Sharded(std.rms_norm.__doc__, "D", (48, 16), ROWS),
    "add_rms_norm_bf16": Sharded(
        std.add_rms_norm.__doc__, "D", (32, 32), ROWS, {"x": BF16, "residual": BF16}
    ),
    "layer_norm_tensor_parallel": Sharded(std.layer_norm.__doc__, "D", (5, 12), ROWS),
    "group_norm_by_pixels": Sharded(std.group_norm.__doc__, "...", (9, 4), {"groups": 2}),
    "dropout_by_rows": Sharded(std.dropout_add_rms_norm.__doc__, "...", (2, 3), {"D": 16}),
    "dropout_by_columns": Sharded(std.dropout_add_layer_norm.__doc__, "D", (8, 8), ROWS),
    "softmax": Sharded(
        _op("x: [N, D], t: []", "y", "h = x * t; e = exp(h - max(h, D)); y = e / sum(e, D)"),
        "D",
        (9, 4),
        ROWS,
    ),
    "size_and_index": Sharded(
        _op("x: [N, (G K)], G = 2", "y", "y = x * (index(G) + size(G, K) + G)"), "G", (3, 2), ROWS
    ),
    "statistics_as_outputs": Sharded(
        _op(
            "x: [N, C], shift: [C], scale: [C]",
            "(y, m: [C], low: [])",
            "h = x + shift; m = mean(h, N) * scale; low = min(x, N, C); y = h * m",
        ),
        "N",
        (2, 5),
    ),
    "segments_across_ranks": Sharded(std.graph_norm.__doc__, "N", (7, 4), {"G": 3}),
    "lookup_by_sharded_ids": Sharded(
        _op(
            "x: [N, V], ids: int[N], table: [V]",
            "y: [N]",
            "y = (mean(x, N) * table)[V = ids] + table[V = ids]",
        ),
        "N",
        (4, 3),
    ),
}
LOCAL_GRADIENTS = [name for name in CASES if name.startswith("batch_norm")]
