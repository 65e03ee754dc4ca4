"""The memory order that an output declares, for the sizes and strides of a call."""

from collections.abc import Mapping

from normgen.binding.shapes import dimensions
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.op import MemoryOrder, Op, Shape
from normgen.ir.sizes import Extents


def declared_strides(
    op: Op, output: str, order: MemoryOrder, shape: Shape, views: Mapping[str, View], extents: Extents
) -> list[int]:
    """Numbers that are ordered as the strides of the output's dimensions must be."""
    own = shape[order.batch_dims :]
    rank = len(dimensions(own, extents))
    outermost_first = list(range(rank))
    if order.kind == "order":
        slots = [slot for slot in own for _ in dimensions((slot,), extents)]
        outermost_first.sort(key=lambda dim: order.names.index(slots[dim][0]) if slots[dim] else -1)
    elif order.kind == "channels_last":
        if rank < 3:
            raise CallError(
                f"{op.name}: `{output}` has {rank} dimensions, and `channels_last` needs 3 or more"
            )
        outermost_first.append(outermost_first.pop(1))
    elif order.kind == "like_order":
        outermost_first = _as_it_lies(op, output, order.names[0], views[order.names[0]], rank)
    places = [outermost_first.index(dim) for dim in range(rank)]
    return [rank - place for place in (*range(-order.batch_dims, 0), *places)]


def _as_it_lies(op: Op, output: str, name: str, model: View, rank: int) -> list[int]:
    """A dimension of size one or with no stride says nothing of the order, and stays in its place."""
    batch_dims = len(op.shapes[name]) - len((op.origin or op).shapes[name])
    shape, strides = model.shape[batch_dims:], model.strides[batch_dims:]
    if len(shape) != rank:
        raise CallError(
            f"{op.name}: `{output}` has {rank} dimensions, and cannot lie like the {len(shape)} of `{name}`"
        )
    moving = [dim for dim in range(rank) if shape[dim] > 1 and strides[dim] != 0]
    by_stride = iter(sorted(moving, key=lambda dim: -abs(strides[dim])))
    return [next(by_stride) if dim in moving else dim for dim in range(rank)]
