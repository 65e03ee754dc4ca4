"""Guesses from an op's signature and formula which sizes belong to the model and which to the batch."""

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    NO_AXES,
    Axes,
    Cast,
    Concat,
    Gather,
    Leaf,
    Map,
    Put,
    Reduce,
    Scan,
    Scatter,
    Split,
    Top,
    axes_among,
    unknown_kind,
)
from normgen.ir.op import Op, Shape, is_group, shape_axes


def batch_axes(op: Op) -> Axes:
    """The axes that no reduction or gather crosses."""
    return frozenset(op.axes).difference(*_crossed(op.origin or op), op.sizes.axes)


def model_axes(op: Op) -> Axes:
    """The axes whose sizes are compiled in."""
    op = op.origin or op
    reduced, gathered, lengths = _crossed(op)
    shapes = list(op.shapes.values())
    data = [tensor.shape for tensor in op.inputs if tensor.kind is Kind.REAL and not op.is_put(tensor.name)]

    axes = {axis for shape in shapes for slot in shape if len(slot) > 1 for axis in slot}
    factors = frozenset(axes)
    if any(len(shape) > 1 for shape in shapes):
        axes.update(axis for shape in data if len(shape) == 1 for axis in shape[0])

    # Statistics across the batch say nothing of which other axes are widths: they may be image sizes.
    widest = [shape for shape in data if _rank(shape) == max(map(_rank, data))]
    if not (widest and all(reduced.intersection(shape_axes(shape[:1])) for shape in widest)):
        data += [tensor.shape for tensor in op.outputs]
        most_slots = max(map(len, data), default=0)
        last = {axis for shape in data if len(shape) == most_slots for axis in shape_axes(shape[-1:])}
        leading = {axis for shape in shapes if len(shape) > 1 for axis in shape[0]}
        axes |= (last | reduced | gathered) - leading
    declared = {parameter.name: parameter.default for parameter in op.parameters if parameter.declares_axis}
    axes = (axes - (lengths - factors - reduced)) | declared.keys()
    for axis_sum in op.sizes.sums:  # the parts of a width are widths
        if all(op.sizes.sources(axis) <= axes for axis in axis_sum.whole):
            axes |= axis_sum.axes
    fixed = {axis for axis in axes if not is_group(axis) and declared.get(axis, 0) is not None}
    return frozenset(axis for axis in op.axes if op.sizes.sources(axis) <= fixed)


def _rank(shape: Shape) -> tuple[int, bool]:
    return len(shape), any(map(is_group, shape_axes(shape)))


def _crossed(op: Op) -> tuple[Axes, Axes, Axes]:
    """The axes that are reduced, that are gathered along, and that count tokens, nodes or slots."""
    reduced = gathered = lengths = NO_AXES
    for node in walk(op.values):
        match node:
            case Reduce():
                reduced |= node.over
            case Top():
                reduced |= {node.axis}
                gathered |= node.axes - node.value.axes
            case Gather():
                gathered |= frozenset(node.indexed)
            case Scan():
                lengths |= {node.axis}
            case Scatter():
                reduced |= node.over - axes_among(node.positions)
                lengths |= (node.over & axes_among(node.positions)).union(node.indexed)
            case Put():
                lengths |= frozenset(node.indexed[:1])
                gathered |= frozenset(node.indexed[1:])
            case _ if not isinstance(node, Leaf | Map | Cast | Split | Concat):
                raise unknown_kind(node)
    return reduced, gathered, lengths
