"""Guesses from an op's signature and formula which sizes belong to the model and which to the batch."""

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Gather, Reduce
from normgen.ir.op import Op, Shape, is_group, shape_axes


def batch_axes(op: Op) -> Axes:
    """The axes that no reduction or gather crosses."""
    reduced, gathered = _crossed(op)
    return frozenset(op.axes) - reduced - gathered


def model_axes(op: Op) -> Axes:
    """The axes whose sizes are compiled in."""
    reduced, gathered = _crossed(op)
    shapes = [tensor.shape for tensor in op.inputs] + [tensor.shape for tensor in op.outputs]
    data = [tensor.shape for tensor in op.inputs if tensor.kind is Kind.REAL]

    axes = {axis for shape in shapes for slot in shape if len(slot) > 1 for axis in slot}
    if any(len(shape) > 1 for shape in shapes):
        axes.update(axis for shape in data if len(shape) == 1 for axis in shape[0])

    # Statistics across the batch say nothing of which other axes are widths: they may be image sizes.
    widest = [shape for shape in data if _rank(shape) == max(map(_rank, data))]
    if not (widest and all(reduced.intersection(shape_axes(shape[:1])) for shape in widest)):
        data += [tensor.shape for tensor in op.outputs]
        most_slots = max(map(len, data))
        last = {axis for shape in data if len(shape) == most_slots for axis in shape_axes(shape[-1:])}
        leading = {axis for shape in shapes if len(shape) > 1 for axis in shape[0]}
        axes |= (last | reduced | gathered) - leading
    return frozenset(axis for axis in axes if not is_group(axis))


def _rank(shape: Shape) -> tuple[int, bool]:
    return len(shape), any(map(is_group, shape_axes(shape)))


def _crossed(op: Op) -> tuple[Axes, Axes]:
    nodes = walk([*(output.value for output in op.outputs), *op.updates.values()])
    reduced = frozenset(axis for node in nodes if isinstance(node, Reduce) for axis in node.over)
    return reduced, frozenset(node.axis for node in nodes if isinstance(node, Gather))
