"""What every program promises to the evaluator and the schedules."""

from collections.abc import Iterator

from normgen.diagnostics import listing
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import (
    NO_AXES,
    Axes,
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
from normgen.ir.primitives import PRIMITIVES, apply
from normgen.ir.program import Program


class MalformedProgram(AssertionError):
    """A fault in the compiler, never in a spec."""


def verify(program: Program) -> None:
    faults = list(dict.fromkeys(_faults(program)))
    if faults:
        raise MalformedProgram(f"{program.name}: {'; '.join(faults)}")


def mentioned_axes(node: Node) -> Axes:
    """The axes that a node varies along, and those whose size it needs."""
    match node:
        case Size():
            return node.of
        case Reduce() | Scatter():
            return node.axes | node.over
        case Gather():
            return node.axes.union(node.indexed)
        case Put():
            return node.axes | node.domain
        case Top():
            return node.axes | {node.axis}
        case Split() | Concat():
            return node.axes | node.sum.axes
        case Load() | Param() | Const() | Index() | Map() | Cast() | Scan():
            return node.axes
    raise unknown_kind(node)


def crossed_axes(node: Node) -> Axes:
    """Those along which it combines or moves elements."""
    match node:
        case Reduce():
            return node.over
        case Gather() | Put():
            return frozenset(node.indexed)
        case Scatter():
            return node.over.union(node.indexed)
        case Top():
            return frozenset(filter(None, [node.axis, node.into]))
        case Scan():
            return frozenset({node.axis})
        case Split() | Concat():
            return node.sum.axes
        case Load() | Param() | Const() | Size() | Index() | Map() | Cast():
            return NO_AXES
    raise unknown_kind(node)


def _faults(program: Program) -> Iterator[str]:
    nodes = walk(program.stores.values())
    loaded = {node.tensor for node in nodes if isinstance(node, Load)}
    for name in sorted(loaded & program.stores.keys()):
        yield f"`{name}` is both loaded and stored"
    for name in sorted((loaded | program.stores.keys()) ^ program.tensors.keys()):
        yield f"`{name}` is {'never used' if name in program.tensors else 'not declared'}"
    for name, value in program.stores.items():
        if name in program.tensors and not value.axes <= set(program.tensors[name].axes):
            yield f"the value of `{name}` has an axis that the tensor lacks"

    axes = program.model_axes.union(
        program.batch_axes, *map(mentioned_axes, nodes), *(tensor.axes for tensor in program.tensors.values())
    )
    for axis in sorted(axes - set(program.axes)):
        yield f"axis `{axis}` is not declared"
    for node in nodes:
        yield from _node_faults(node, program)


def _node_faults(node: Node, program: Program) -> Iterator[str]:
    match node:
        case Load() if node.tensor in program.tensors and node is not program.tensors[node.tensor].load():
            yield f"a load of `{node.tensor}` has other axes or another kind than the tensor"
        case Map() if node.function not in PRIMITIVES or node.function == "detach":
            yield f"`{node.function}` is no function of a program"
        case Map() if len(node.arguments) != PRIMITIVES[node.function].arity:
            yield f"`{node.function}` has {len(node.arguments)} operands"
        case Map() if node is not apply(node.function, *node.arguments):
            yield f"`{node.function}` gives the wrong kind"
        case Cast() if not isinstance(node.to, DType) or node.kind is not node.to.kind:
            yield f"a cast to `{node.to}` is not resolved"
        case _ if isinstance(node, Placing) and any(at.kind is Kind.REAL for at in node.positions):
            yield f"an index along {listing(node.indexed)} is real"
        case Gather() if node.fill is not None and node.fill.kind is not node.kind:
            yield f"the fill of a gather along {listing(node.indexed)} has the wrong kind"
        case Scatter() if (axes_among(node.operands) - node.over).intersection(node.indexed):
            yield f"a scatter keeps the axis {listing(node.indexed)} that it adds along"
        case _ if any(isinstance(operand, Put) for operand in node.operands):
            yield "a write at positions is read as a value"
