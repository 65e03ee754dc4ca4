"""A call as PyTorch's own operators, for exporters that must not see a custom one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import inf, nan, prod
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normgen.adapters.torch import private
from normgen.adapters.torch.aten_functions import FUNCTIONS, rounded
from normgen.adapters.torch.aten_scans import scan
from normgen.adapters.torch.derived import Bound
from normgen.adapters.torch.symbols import for_pytorch
from normgen.adapters.torch.tensors import TORCH_DTYPE, view_of
from normgen.binding.shapes import dimensions
from normgen.errors import CallError
from normgen.ir.dtypes import DType, Kind, holder_of
from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import (
    Cast,
    Concat,
    Const,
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
    axes_among,
    unknown_kind,
)
from normgen.ir.overflow import length_in_sums, may_overflow, scaled_down
from normgen.ir.primitives import all_inside, apply, operand_kinds
from normgen.ir.program import Role
from normgen.ir.reductions import over_nothing, selects
from normgen.ir.segments import in_sums
from normgen.ir.sums_of_axes import as_gathers
from normgen.passes.specialize import Specialized, specialize
from normgen.passes.state import kept_if_empty

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}
_SEGMENTS = {"sum": "sum", "count": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_ANY_COUNT = 2**24  # stands for a size that is a symbol


def call(bound: Bound, tensors: Sequence[Any]) -> list[Tensor]:
    definition = bound.definition
    op, given = definition.op, definition.signature.by_name(tensors)
    if definition.sharding is not None:
        raise CallError(f"{op.name}: ONNX has no exchange between ranks; drop `sharded=`")
    if op.updates and private.jit_trace():
        raise CallError(
            f"{op.name}: the TorchScript exporter would lose what `<-` writes; pass `dynamo=True`"
        )
    job = definition.forward_job(
        {name: view_of(of) for name, of in given.items()}, bound.parameters, bound.options
    )
    formula = specialize(op, job.recipe.variant)
    for tensor in (
        tensor for tensor in formula.tensors.values() if tensor.dtype in (DType.F4E2M1, DType.F8E8M0)
    ):
        raise CallError(f"{op.name}: `{tensor.name}` is {tensor.dtype}, which cannot be exported to ONNX")
    for name in (name for name in op.write_only & given.keys() if job.views[name].dtype.is_code):
        if given[name].dtype is torch.uint8:
            raise CallError(f"{op.name}: ONNX cannot write fp8 into bytes; pass `{name}` as fp8")
    sizes = {axis: prod(for_pytorch(extents)) for axis, extents in job.extents.items()}
    lowering = _Lowering(
        formula, given, sizes, dict(zip(definition.signature.parameters, bound.parameters, strict=True))
    )
    results = {
        name: lowering.stored(name).reshape(for_pytorch(dimensions(job.shapes[name], job.extents)))
        for name in formula.stores
    }
    for name, target in given.items():
        if name in op.updates:
            target.detach().copy_(results[Role.STATE.of(name)].detach().reshape(target.shape))
        elif name in results:
            results[name] = target.copy_(results[name])
    return [results[output.name] for output in op.outputs]


class _Lowering:
    """Its tensors have a dimension for each axis of the op, of size one where they are constant."""

    def __init__(
        self,
        formula: Specialized,
        given: Mapping[str, Tensor],
        sizes: Mapping[str, Any],
        parameters: Mapping[str, Any],
    ) -> None:
        self._formula, self._given, self._sizes, self._parameters = formula, given, sizes, parameters
        self._axes, self._device = (
            [axis for axis in formula.op.axes if axis in sizes],
            next(iter(given.values())).device,
        )
        self._values: dict[Node, Tensor] = {}
        stores = dict(formula.stores)
        for state in (tensor for tensor in formula.tensors.values() if tensor.role is Role.STATE):
            stores[state.name] = kept_if_empty(stores[state.name], formula.tensors[state.owner])
        scaled = rewrite(stores.values(), self._without_overflow)
        self._stores = {name: scaled[value] for name, value in stores.items()}

    def _without_overflow(self, node: Node) -> Node:
        if not (isinstance(node, Reduce | Scatter) and may_overflow(node)):
            return node
        count = self._count(node.over)
        return scaled_down(node, count if isinstance(count, int) else _ANY_COUNT)

    def stored(self, name: str) -> Tensor:
        tensor, node = self._formula.tensors[name], self._stores[name]
        if isinstance(node, Put):
            old = self._by_axis(self._given[tensor.owner], tensor.axes)
            value = self._put(node, old.to(self._dtype(tensor.dtype.kind)), tensor.dtype)
        else:
            value = rounded(self._value(node), tensor.dtype)
        return self._as_matrix(value, tensor.axes, ()).to(TORCH_DTYPE[tensor.dtype])

    def _value(self, root: Node, kind: Kind | None = None) -> Tensor:
        for node in walk([root], stop=self._values.__contains__):
            if node not in self._values:
                self._values[node] = self._compute(node).to(self._dtype(node.kind))
        return self._values[root].to(self._dtype(kind or root.kind))

    def _compute(self, node: Node) -> Tensor:
        match node:
            case Load(name):
                return self._by_axis(self._given[name], self._formula.tensors[name].axes)
            case Param(name):
                return self._scalar(self._parameters[name], node.kind)
            case Const(value):
                return self._scalar(value, node.kind)
            case Size(axes):
                return self._scalar(self._count(axes), node.kind)
            case Index(axis):
                return self._by_axis(torch.arange(self._sizes[axis], device=self._device), [axis])
            case Map("require", (holds, _)):
                passed = self._value(holds)
                return self._gathered_or_failed(passed.new_ones(1).long(), torch.where(passed, 0, 1)) != 0
            case Map(function, operands):
                return FUNCTIONS[function](*map(self._value, operands, operand_kinds(function, operands)))
            case Cast(value, DType() as dtype):
                return rounded(self._value(value), dtype)
            case Reduce("var", value, over):
                centered = self._value(value, Kind.REAL) - self._value(Reduce("mean", value, over))
                return self._reduced("mean", centered * centered, over)
            case Reduce("l2", value, over):
                real = apply("mul", value, 1.0)
                return self._value(length_in_sums(real, lambda name, v: Reduce(name, v, over), lambda v: v))
            case Reduce("prod", value, over):
                factors = self._spread(self._value(value, node.kind), over)
                return reduce(
                    lambda each, dim: each.prod(dim, True), map(self._axes.index, sorted(over)), factors
                )
            case Reduce(function, value, over):
                return self._reduced(function, self._value(value, node.kind), over)
            case Gather():
                return self._gather(node)
            case Scatter(function="mean" | "var"):
                return self._value(in_sums(node))
            case Scatter():
                return self._scatter(node)
            case Scan(function, _, axis, from_the_end):
                dim, turned = self._axes.index(axis), [self._axes.index(axis)] * from_the_end
                along = [self._spread(self._value(each, node.kind), [axis]) for each in node.operands]
                scanned = scan(function, dim, *(each.flip(turned) if turned else each for each in along))
                return scanned.flip(turned) if turned else scanned
            case Split() | Concat():
                return self._value(as_gathers(node))
            case Top(value, axis, into):
                dim = self._axes.index(axis)
                values = self._spread(
                    self._value(value, Kind.INT if value.kind is Kind.BOOL else None), [axis]
                )
                return self._ranked(values, dim, into)
        raise unknown_kind(node)

    def _reduced(self, function: str, values: Tensor, over: Iterable[str]) -> Tensor:
        dims, values = sorted(map(self._axes.index, over)), self._spread(values, over)
        result = _REDUCTIONS[function](values, dims, keepdim=True)
        if function in ("sum", "mean") or not values.is_floating_point():
            return result
        return torch.where(values.isnan().to(values.dtype).sum(dims, keepdim=True) > 0, nan, result)

    def _ranked(self, values: Tensor, dim: int, into: str | None) -> Tensor:
        """A runtime puts NaN anywhere, so it gets a key above that of infinity."""
        if values.is_floating_point():
            largest = torch.finfo(values.dtype).max
            finite = values.clamp(-largest, largest).double() / 4
            values = torch.where(values.isnan(), inf, torch.where(values.isinf(), finite * 2, finite))
        if into is None:
            return values.argmax(dim, keepdim=True)
        return values.topk(self._sizes[into], dim).indices.transpose(dim, self._axes.index(into))

    def _gathered_or_failed(self, table: Tensor, positions: Tensor) -> Tensor:
        """ONNX has no assertion, but its runtimes refuse a position past the end."""
        return table.index_select(0, positions.reshape(-1)).reshape(positions.shape)

    def _gather(self, node: Gather) -> Tensor:
        """Whole rows are gathered, so that no position is spelt out for each element."""
        placing = self._ordered(axes_among(node.positions))
        rows = [
            *node.indexed,
            *(axis for axis in placing if axis in node.source.axes and axis not in node.indexed),
        ]
        columns = self._ordered(node.source.axes.difference(rows))
        row, valid = self._row(node, rows)
        if node.fill and statically_known_true(self._count(rows) == 0):
            return self._spread(self._scalar(node.fill.value, node.kind), node.axes)
        # The runtime refuses a row past the end.
        elsewhere = self._scalar(0 if node.fill else self._count(rows), Kind.INT)
        flat_rows = self._as_matrix(torch.where(valid, row, elsewhere), placing, ()).reshape(-1)
        gathered = self._as_matrix(self._value(node.source), rows, columns).index_select(0, flat_rows)
        found = self._by_axis(gathered, [*placing, *columns])
        return torch.where(valid, found, self._scalar(node.fill.value, node.kind)) if node.fill else found

    def _scatter(self, node: Scatter) -> Tensor:
        placing = self._ordered(axes_among(node.positions) | node.over)
        rows = [*node.indexed, *(axis for axis in placing if axis not in node.over)]
        columns = self._ordered(node.value.axes.difference(placing))
        terms = self._as_matrix(self._value(node.value, node.kind), placing, columns)
        places = self._row_or_spare(node, rows, placing).expand_as(terms)
        shape = self._count(rows) + 1, self._count(columns)
        totals = terms.new_full(shape, over_nothing(node).value)
        totals = totals.scatter_reduce(0, places, terms, _SEGMENTS[node.function])
        if selects(node) and node.kind is Kind.REAL:
            nans = terms.new_zeros(shape).scatter_reduce(0, places, terms.isnan().to(terms.dtype), "sum")
            totals = torch.where(nans > 0, nan, totals)
        return self._by_axis(totals[:-1], [*rows, *columns])

    def _put(self, node: Put, old: Tensor, dtype: DType) -> Tensor:
        placing = self._ordered(axes_among(node.positions))
        rows = [*node.indexed, *(axis for axis in placing if axis in node.spans and axis not in node.indexed)]
        columns = self._ordered(node.spans.difference(rows))
        values = self._as_matrix(rounded(self._value(node.value), dtype).to(old.dtype), placing, columns)
        state = torch.cat([self._as_matrix(old, rows, columns), old.new_zeros(1, self._count(columns))])
        state = state.scatter(0, self._row_or_spare(node, rows, placing).expand_as(values), values)
        return self._by_axis(state[:-1], [*rows, *columns])

    def _row(self, node: Placing, rows: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The row-major position over `rows`, and whether it lies inside."""
        given = {
            axis: self._value(at, Kind.INT) for axis, at in zip(node.indexed, node.positions, strict=True)
        }
        row = given[rows[0]]
        for axis in rows[1:]:
            row = row * self._sizes[axis] + (given[axis] if axis in given else self._value(Index(axis)))
        return row, self._value(all_inside(node.indexed, node.positions))

    def _row_or_spare(self, node: Scatter | Put, rows: Sequence[str], placing: Sequence[str]) -> Tensor:
        """What is skipped goes to one more row, which is then dropped. The runtime refuses the row after."""
        row, valid = self._row(node, rows)
        spare = self._scalar(self._count(rows) + int(node.reported), Kind.INT)
        return self._as_matrix(torch.where(valid, row, spare), placing, ())

    def _as_matrix(self, value: Tensor, rows: Sequence[str], columns: Sequence[str]) -> Tensor:
        axes = [*rows, *columns]
        order = [*axes, *(axis for axis in self._axes if axis not in axes)]
        whole = self._spread(value, axes).permute([self._axes.index(axis) for axis in order])
        return whole.reshape(self._count(rows), self._count(columns))

    def _by_axis(self, array: Tensor, axes: Sequence[str]) -> Tensor:
        """`array` has these axes, outermost first, in any number of dimensions."""
        order = [*axes, *(axis for axis in self._axes if axis not in axes)]
        array = array.reshape([self._sizes[axis] if axis in axes else 1 for axis in order])
        return array.permute([order.index(axis) for axis in self._axes])

    def _spread(self, value: Tensor, axes: Iterable[str]) -> Tensor:
        present = set(axes)
        return value.expand([self._sizes[axis] if axis in present else -1 for axis in self._axes])

    def _scalar(self, number: Any, kind: Kind) -> Tensor:
        return torch.full([1] * len(self._axes), number, dtype=self._dtype(kind), device=self._device)

    def _dtype(self, kind: Kind) -> torch.dtype:
        return TORCH_DTYPE[holder_of(kind, self._formula.real)]

    def _ordered(self, axes: Iterable[str]) -> list[str]:
        return sorted(axes, key=self._axes.index)

    def _count(self, axes: Iterable[str]) -> Any:
        return prod(self._sizes[axis] for axis in self._ordered(axes))
