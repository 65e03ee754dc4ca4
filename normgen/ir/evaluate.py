"""The reference evaluator: runs a program on NumPy arrays, with reals in float64.

`evaluate` foretells a kernel, so there values have the range of the kernel's arithmetic, and its digits
wherever the last one can show.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from normgen.errors import BadIndex, CallError
from normgen.ir.along import Along
from normgen.ir.checks import Check
from normgen.ir.dtypes import DType, Kind
from normgen.ir.exact import is_step
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    Axes,
    Cast,
    Concat,
    Const,
    Factors,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Param,
    Placing,
    Put,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
    Top,
    is_map,
    unknown_kind,
)
from normgen.ir.numerics import WORKING, in_range_of, round_to
from normgen.ir.primitives import PRIMITIVES, operand_kinds
from normgen.ir.program import Program, Tensor
from normgen.ir.ranking import best_first
from normgen.ir.reductions import reference_of
from normgen.ir.scans import SCANS
from normgen.ir.segments import Segments

T = TypeVar("T")


class Patch(NamedTuple):
    """The elements that a write at positions changes."""

    places: np.ndarray  # row-major in the tensor; each comes once
    values: np.ndarray


def evaluate(
    program: Program,
    arrays: Mapping[str, np.ndarray],
    sizes: Mapping[str, int],
    parameters: Mapping[str, int | float],
) -> dict[str, Any]:
    """The program's stores, as new arrays or as a `Patch`. An array has one dimension per axis of its tensor.

    Floats that the program moves as integers are read as their bits, and come back as the floats they were.
    """
    evaluator = Evaluator(program, arrays, sizes, parameters)

    def checked(node: Node, operands: Sequence[Any]) -> Any:
        if isinstance(node, Placing) and (node.fill is None if isinstance(node, Gather) else node.reported):
            evaluator.check_positions(node, operands[1:])
        if is_map(node, "require") and not operands[0].all():
            raise CallError(f"{program.name}: {Check(operands[1].item()).fault}")
        if isinstance(node, Put):
            return narrowed(operands[0]), *operands[1:]
        if program.real is DType.F64:
            return evaluator.compute(node, operands)
        if is_step(node):
            operands = [*map(narrowed, operands, _kinds_read_by(node))]
        value = evaluator.compute(node, operands)
        if isinstance(node, Const | Param) or (
            isinstance(node, Map) and PRIMITIVES[node.function].error.pinned
        ):
            return narrowed(value)
        return in_range_of(value, program.real) if node.kind is Kind.REAL and node.operands else value

    def narrowed(value: np.ndarray, kind: Kind | None = None) -> np.ndarray:
        is_real = kind is Kind.REAL or value.dtype.kind == "f"
        return value.astype(program.real.numpy).astype(np.float64) if is_real else value

    results: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        for tensor, value in run(program, checked):
            if put := program.puts.get(tensor.name):
                places, (values,) = evaluator.written(put, tensor, value[1:], value[:1])
                places, last = np.unique(places[::-1], return_index=True)
                results[tensor.name] = Patch(places, round_to(values[::-1][last], tensor.dtype))
            else:
                stored = round_to(evaluator.laid_out(narrowed(value), tensor), tensor.dtype)
                results[tensor.name] = np.array(stored, order="C").view(evaluator.caller_dtype(tensor))
    return results


def _kinds_read_by(node: Node) -> tuple[Kind, ...]:
    """The kind that each operand is converted to."""
    if isinstance(node, Map):
        return operand_kinds(node.function, node.arguments)
    return tuple(operand.kind for operand in node.operands)


def run(program: Program, compute: Callable[[Node, Sequence[T]], T]) -> Iterator[tuple[Tensor, T]]:
    """Each stored tensor and its value. Other values are freed after their last use."""
    nodes = walk(program.stores.values())
    uses = Counter([*program.stores.values(), *(operand for node in nodes for operand in node.operands)])
    values: dict[Node, T] = {}
    for node in nodes:
        values[node] = compute(node, [values[operand] for operand in node.operands])
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    for name, node in program.stores.items():
        yield program.tensors[name], values[node]


def compute_map(node: Map, operands: Sequence[np.ndarray]) -> np.ndarray:
    kinds = operand_kinds(node.function, node.arguments)
    converted = [np.asarray(value, WORKING[kind]) for value, kind in zip(operands, kinds, strict=True)]
    return np.asarray(PRIMITIVES[node.function].numpy(*converted), WORKING[node.kind])


def compute_cast(value: np.ndarray, dtype: DType) -> np.ndarray:
    return round_to(value, dtype).astype(WORKING[dtype.kind])


def as_stored(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The array itself, or its bits if `dtype` is an integer of its size."""
    moves_bits = dtype.kind is Kind.INT and array.dtype.itemsize == dtype.size
    return array.view(dtype.numpy) if moves_bits else array


class Evaluator:
    """Computes nodes as arrays with a dimension for each axis of the program, of size one where constant."""

    def __init__(
        self,
        program: Program,
        arrays: Mapping[str, np.ndarray],
        sizes: Mapping[str, int],
        parameters: Mapping[str, int | float],
    ) -> None:
        self.program = program
        self.arrays = arrays
        self.sizes = sizes
        self.parameters = parameters

    def compute(self, node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
        match node:
            case Load():
                return self._load(self.program.tensors[node.tensor])
            case Param():
                return self._scalar(self.parameters[node.name], node.kind)
            case Const():
                return self._scalar(node.value, node.kind)
            case Size():
                return self._scalar(self.count(node.of), node.kind)
            case Index():
                return self._positions(node.axis)
            case Map():
                return compute_map(node, operands)
            case Cast(to=DType() as dtype):
                return compute_cast(operands[0], dtype)
            case Reduce():
                return reference_of(node).numpy(
                    self.along(node.over), np.asarray(operands[0], WORKING[node.kind])
                )
            case Gather():
                missing = np.nan if node.kind is Kind.REAL else 0
                fill = self._scalar(missing if node.fill is None else node.fill.value, node.kind)
                return self.gather(node, operands[0], operands[1:], fill)
            case Scatter():
                return self.segments(node, operands[1:]).reduced(
                    node.function, operands[0].astype(WORKING[node.kind])
                )
            case Scan():
                return self.scan(node, *(operand.astype(WORKING[node.kind]) for operand in operands))
            case Split() | Concat():
                return self.rearranged(node, [operand.astype(WORKING[node.kind]) for operand in operands])
            case Top():
                return self.by_place(node, best_first, operands[0])
        raise unknown_kind(node)

    def count(self, axes: Iterable[str]) -> int:
        return prod(self.sizes[axis] for axis in axes)

    def along(self, axes: Axes) -> Along:
        return Along(tuple(self._dimensions(sorted(axes))), self._shape(axes), self.program.real)

    def check_positions(self, node: Placing, positions: Sequence[np.ndarray]) -> None:
        fix = (
            "give the gather an `else` value"
            if isinstance(node, Gather)
            else "make the axis longer, or add `else skip`"
        )
        for axis, index in zip(node.indexed, positions, strict=True):
            if (bad := index[~self._in_range(axis, index)]).size:
                raise BadIndex(
                    f"{self.program.name}: index {int(bad[0])} is outside axis `{axis}`, of size "
                    f"{self.sizes[axis]}; to allow that, {fix}"
                )

    def gather(
        self, node: Gather, source: np.ndarray, positions: Sequence[np.ndarray], fill: np.ndarray
    ) -> np.ndarray:
        if not self.count(frozenset(node.indexed)):
            return self._spread(fill, node.axes)
        source, valid = self._spread(source, node.indexed), self._all_in_range(node, positions)
        given = {axis: np.where(valid, at, 0) for axis, at in zip(node.indexed, positions, strict=True)}
        index = (
            given[axis] if axis in given else self._positions(axis) if size != 1 else 0
            for axis, size in zip(self.program.axes, source.shape, strict=True)
        )
        return np.where(valid, source[tuple(index)], fill)

    def segments(self, node: Scatter, positions: Sequence[np.ndarray]) -> Segments:
        places = self._flat_places(node, [axis for axis in self.program.axes if axis in node.axes], positions)
        destination, valid = np.broadcast_arrays(
            self._spread(places, node.over), self._all_in_range(node, positions)
        )
        return Segments(destination, valid, self._shape(node.axes))

    def written(
        self, node: Put, tensor: Tensor, positions: Sequence[np.ndarray], arrays: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The row-major places in the tensor, the last writer last, and the arrays' elements for each."""
        places = self._spread(self._flat_places(node, tensor.axes, positions), node.domain)
        places, valid, *arrays = np.broadcast_arrays(places, self._all_in_range(node, positions), *arrays)
        return places[valid], [array[valid] for array in arrays]

    def scan(self, node: Scan, *operands: np.ndarray) -> np.ndarray:
        (dimension,), dtype = self._dimensions([node.axis]), np.result_type(*operands)
        wide = np.longdouble if self.program.real is DType.F64 and dtype.kind == "f" else dtype
        order = slice(None, None, -1 if node.from_the_end else 1)
        along = (np.moveaxis(self._spread(each, [node.axis]), dimension, 0) for each in operands)
        results = SCANS[node.function].numpy(*(each[order].astype(wide) for each in along))
        return np.moveaxis(results[order], 0, dimension).astype(dtype)

    def steps(self, node: Scan) -> np.ndarray:
        """How many terms each of its results has."""
        positions = self._positions(node.axis)
        return self.sizes[node.axis] - positions if node.from_the_end else positions + 1

    def rearranged(self, node: Split | Concat, operands: Sequence[np.ndarray]) -> np.ndarray:
        whole, terms = node.sum.whole, node.sum.terms
        if isinstance(node, Split):
            start, size = sum(map(self.count, terms[: node.place])), self.count(node.term)
            return self._unflattened(
                self._flattened(operands[0], whole)[..., start : start + size], node.term
            )
        parts = list(map(self._flattened, operands, terms))
        others = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        parts = [np.broadcast_to(part, (*others, part.shape[-1])) for part in parts]
        return self._unflattened(np.concatenate(parts, -1), whole)

    def _flattened(self, value: np.ndarray, factors: Factors) -> np.ndarray:
        """With one more dimension, the last, in place of the factors."""
        rank, value = len(self.program.axes), self._spread(value, factors)[..., *[None] * len(factors)]
        for place, dimension in enumerate(self._dimensions(factors)):
            value = value.swapaxes(dimension, rank + place)
        return value.reshape(*value.shape[:rank], self.count(factors))

    def _unflattened(self, value: np.ndarray, factors: Factors) -> np.ndarray:
        rank = len(self.program.axes)
        value = value.reshape([*value.shape[:rank], *(self.sizes[axis] for axis in factors)])
        for place, dimension in enumerate(self._dimensions(factors)):
            value = value.swapaxes(dimension, rank + place)
        return value.reshape(value.shape[:rank])

    def by_place(self, node: Top, order: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """`order` gives something for each place, along the last dimension of the arrays."""
        (dimension,), count = self._dimensions([node.axis]), self.sizes[node.into] if node.into else 1
        found = order(*(np.moveaxis(self._spread(array, [node.axis]), dimension, -1) for array in arrays))
        found = np.moveaxis(found[..., :count], -1, dimension)
        return np.swapaxes(found, dimension, *self._dimensions([node.into or node.axis]))

    def laid_out(self, value: np.ndarray, tensor: Tensor) -> np.ndarray:
        """A value with one dimension per axis of the tensor."""
        value = np.broadcast_to(value, self._shape(tensor.axes))
        value = np.moveaxis(value, self._dimensions(tensor.axes), range(len(tensor.axes)))
        return value.reshape([self.sizes[axis] for axis in tensor.axes])

    def caller_dtype(self, stored: Tensor) -> np.dtype:
        """The dtype of a stored tensor, or the one that its bits came in as."""
        node = self.program.stores[stored.name]
        while isinstance(node, Gather) or is_map(node, "where"):
            node = node.source if isinstance(node, Gather) else node.operands[1]
        if isinstance(node, Load) and self.program.tensors[node.tensor].dtype is stored.dtype:
            given = np.asarray(self.arrays[node.tensor]).dtype
            if stored.dtype.kind is Kind.INT and given.itemsize == stored.dtype.size:
                return given
        return stored.dtype.numpy

    def _load(self, tensor: Tensor) -> np.ndarray:
        array = as_stored(np.asarray(self.arrays[tensor.name]), tensor.dtype)
        array = array.astype(WORKING[tensor.dtype.kind], copy=False)
        return array.transpose(np.argsort(self._dimensions(tensor.axes))).reshape(self._shape(tensor.axes))

    def _scalar(self, number: float, kind: Kind) -> np.ndarray:
        return np.full(self._shape(()), number, WORKING[kind])

    def _positions(self, axis: str) -> np.ndarray:
        return np.arange(self.sizes[axis], dtype=np.int64).reshape(self._shape([axis]))

    def _in_range(self, axis: str, index: np.ndarray) -> np.ndarray:
        return np.asarray((index >= 0) & (index < self.sizes[axis]))

    def _all_in_range(self, node: Placing, positions: Sequence[np.ndarray]) -> np.ndarray:
        return reduce(np.logical_and, map(self._in_range, node.indexed, positions))

    def _flat_places(self, node: Placing, axes: Iterable[str], positions: Sequence[np.ndarray]) -> np.ndarray:
        given, places = dict(zip(node.indexed, positions, strict=True)), self._scalar(0, Kind.INT)
        for axis in axes:
            places = places * self.sizes[axis] + (given[axis] if axis in given else self._positions(axis))
        return places

    def _dimensions(self, axes: Iterable[str]) -> list[int]:
        return [self.program.axes.index(axis) for axis in axes]

    def _shape(self, axes: Iterable[str]) -> tuple[int, ...]:
        present = set(axes)
        return tuple(self.sizes[axis] if axis in present else 1 for axis in self.program.axes)

    def _spread(self, value: np.ndarray, axes: Iterable[str]) -> np.ndarray:
        return np.broadcast_to(value, np.broadcast_shapes(value.shape, self._shape(axes)))
