"""Writes an op that has no text, such as a derivative, in the language."""

from collections.abc import Iterable
from functools import partial, reduce
from math import isnan

from normgen.errors import CallError
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import (
    NO_AXES,
    Axes,
    Cast,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
    Top,
    axes_among,
    is_map,
)
from normgen.ir.notation import Printed, call
from normgen.ir.op import Input, Op, Output, Parameter, is_group, shape_axes, shape_text
from normgen.ir.primitives import apply
from normgen.ir.printer import spell, statements
from normgen.ir.scans import RESTARTED_SUM

# What the IR has and the language lacks. The simplifier turns both back.
FUNCTIONS = {
    "mul_or_zero": """# a * b, but 0 where a is 0 and b is not finite.
fn mul_or_zero(a, b) {
    return a * where(a == 0 and not abs(b) < inf, 0, b)
}""",
    "spread": """# v, with the axes of `like` too, which is not read.
fn spread(v, like) {
    return where(1, v, like != 0)
}""",
}
_WIDTH = 110


def write_op(op: Op) -> tuple[str, set[str]]:
    """The declaration of an op with no state, and the `FUNCTIONS` that it calls."""
    labels = dict(op.labels)
    new = rewrite(op.values, partial(_sayable, op), labels)
    draws = _draws(new.values())
    stores = {output.name: new[output.value] for output in op.outputs}
    names = [*op.axes, *op.shapes, *(each.name for each in op.parameters)]
    stores = {_unused(f"draw{number + 1}", names): draw for number, draw in enumerate(draws)} | stores
    lines = statements(stores, labels, [*names, *stores], partial(_spell, op))
    called = {node.function for node in walk(stores.values()) if isinstance(node, Map)}
    return "\n".join([*_header(op), *(f"    {line}" for line in lines), "}"]), called & FUNCTIONS.keys()


def _header(op: Op) -> list[str]:
    added = len((op.origin or op).inputs)
    entries = [*map(_input, op.inputs[:added]), *(_parameter(op, each) for each in op.parameters)]
    entries += map(_input, op.inputs[added:])
    entries += (f"{axis}: axis = {_size(op, size)}" for axis, size in op.sizes.derived.items())
    outputs = [_output(op, each) for each in op.outputs]
    returned = outputs[0] if len(outputs) == 1 else "(" + ",\n".join(outputs) + ")"
    words = (",\n".join(entries) + f") -> {returned} {{").splitlines()  # between which a line may break
    lines = [f"op {op.name}({words[0]}"]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < _WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(" " * 8 + word)
    return lines


def _input(declared: Input) -> str:
    dtype = "" if declared.dtype in ("float", "any") else declared.dtype
    return f"{declared.name}: {dtype}{shape_text(declared.shape)}{_default(declared.default)}"


def _parameter(op: Op, declared: Parameter) -> str:
    is_plain = declared.kind is Kind.REAL or (declared.name in op.axes and declared.default is not None)
    kind = ": axis" if declared.declares_axis else "" if is_plain else ": int"
    return f"{declared.name}{kind}{_default(declared.default)}"


def _size(op: Op, size: Node) -> Printed:
    printed: dict[Node, Printed] = {}
    for node in walk([size]):
        printed[node] = _spell(op, node, [printed[operand] for operand in node.operands])
    return printed[size] if size.operands or not isinstance(size, Const) else Printed(f"{printed[size]} + 0")


def _default(value: float | None) -> str:
    return "" if value is None else f" = {value!r}".removesuffix(".0")


def _output(op: Op, declared: Output) -> str:
    if not isinstance(declared.dtype, str):
        return f"{declared.name}: {declared.dtype or ''}{declared.layout_text}"
    is_alike = any((each.name, each.shape) == (declared.dtype, declared.shape) for each in op.inputs)
    layout = "" if is_alike and not declared.order else declared.layout_text
    return f"{declared.name}: like({declared.dtype}){layout}"


def _unused(name: str, taken: list[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _sayable(op: Op, node: Node) -> Node:
    """In a spec, a value has every axis that it is reduced or gathered along."""
    spread = partial(_spread, op)
    match node:
        case Map("require", (condition, _)):
            return condition
        case Reduce():
            return node.with_operands(spread(node.value, node.over))
        case Gather():
            return node.with_operands(spread(node.source, frozenset(node.indexed)), *node.positions)
        case Scan(axis=axis) if is_group(axis):
            raise CallError(f"{op.name}: no spec can say the derivative of a `prod` over the group `{axis}`")
        case Top() | Scan(from_the_end=False):
            return node.with_operands(spread(node.value, frozenset({node.axis})), *node.operands[1:])
        case Scan(function, _, axis):
            mirrored = apply("sub", apply("sub", Size(frozenset({axis})), 1), Index(axis))
            along = (spread(operand, frozenset({axis})) for operand in node.operands)
            value, *factor = (Gather(operand, (axis,), (mirrored,), None) for operand in along)
            return Gather(Scan(function, value, axis, False, *factor), (axis,), (mirrored,), None)
        case Split(value, axis_sum):
            return node.with_operands(spread(value, frozenset(axis_sum.whole)))
        case Scatter(value, indexed, positions, over) if not over:
            tests = (apply("eq", Index(axis), at) for axis, at in zip(indexed, positions, strict=True))
            return apply("where", reduce(partial(apply, "and"), tests), value, 0.0)
        case Scatter(value, indexed, positions, over, function):
            whole = spread(value, over | axes_among(positions))
            return Scatter(
                whole, indexed, positions, over, function.replace("count", "sum"), node.reported, True
            )
        case Map("uniform", (Map(_, (seed, number)), position)):
            axes = ", ".join(axis for axis in op.axes if axis in position.axes)
            return Map("uniform", (seed, number, Load(axes, position.axes, Kind.INT)), Kind.REAL)
    return node


def _spread(op: Op, value: Node, axes: Axes) -> Node:
    for axis in (axis for axis in op.axes if axis in axes):
        if axis not in value.axes:
            value = Map("spread", (value, _along(op, axis)), value.kind)
    return value


def _along(op: Op, axis: str) -> Node:
    """Some value that has this axis alone."""
    if not is_group(axis):
        return Index(axis)
    holder = min(
        (each.load() for each in op.inputs if axis in shape_axes(each.shape)), key=lambda of: len(of.axes)
    )
    return Reduce("sum", holder, others) if (others := holder.axes - {axis}) else holder


def _draws(values: Iterable[Node]) -> list[Node]:
    """A draw depends on how many come before it, so those that the op has lost get a stand-in."""
    found = {node.operands[1]: node for node in walk(values) if is_map(node, "uniform")}
    draws: list[Node] = []
    while found:
        number, seed = Const(len(draws)), next(iter(found.values())).operands[0]
        draws.append(
            found.pop(number, Map("uniform", (seed, number, Load("", NO_AXES, Kind.INT)), Kind.REAL))
        )
    return draws


def _spell(op: Op, node: Node, operands: list[Printed]) -> Printed:
    match node:
        case Const(bool() as holds):
            return Printed("(0 == 0)" if holds else "(0 != 0)")
        case Const(value) if isnan(value):
            return Printed("(inf - inf)")
        case Size(axes) if not axes:
            return Printed("1")
        case Cast(_, to) if not isinstance(to, DType):
            return call("cast", operands[0], to)
        case Map("uniform"):
            return call("uniform", operands[0], *filter(None, [operands[2].text]))
        case Map("spread"):
            return call("spread", *operands)
        case Scan(function, _, axis) if function == RESTARTED_SUM:
            return call("linear_scan", f"({operands[1]}) != 0", operands[0], axis)
    return spell(node, operands, op.axes)
