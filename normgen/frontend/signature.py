"""Checks the first line of an op: its inputs, parameters, outputs and axes."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from normgen.diagnostics import Code, Diagnostics, Mistake, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.limits import MAX_AXES, MAX_SIGNATURE
from normgen.frontend.orders import ORDERS
from normgen.frontend.sizes import WrittenSum, size_expression, size_rules, sums_in
from normgen.frontend.spellings import dtype_of, integer_of, means_any_integer, number_of
from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Node
from normgen.ir.op import Input, Parameter, Shape, is_group, shape_axes
from normgen.ir.sizes import SizeRules

_CALL_KEYWORDS = ("out", "out_dtype", "wrt", "deterministic", "sharded")


@dataclass(frozen=True)
class DeclaredOutput:
    name: syntax.Name
    shape: Shape | None  # None until its value is known
    dtype: DType | str | None
    order: syntax.Order | None


@dataclass
class DeclaredSignature:
    """What was declared without a mistake."""

    axes: tuple[str, ...]
    inputs: dict[str, Input] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    outputs: dict[str, DeclaredOutput] = field(default_factory=dict)
    defaults: dict[syntax.Name, Node] = field(default_factory=dict)  # of the derived axes
    sizes: SizeRules = field(default_factory=SizeRules)
    is_whole: bool = True  # nothing is missing because of a mistake

    def in_order(self, axes: frozenset[str]) -> tuple[str, ...]:
        return tuple(axis for axis in self.axes if axis in axes)

    def input_named(self, name: syntax.Name, code: Code, rule: str) -> Input:
        if name.text not in self.inputs:
            fix = suggestion(name.text, self.inputs, f"the inputs are {listing(self.inputs)}")
            raise Mistake(code, f"`{name.text}` is not an input", name.span, fix, rule)
        return self.inputs[name.text]


def check_not_constant(name: syntax.Name) -> None:
    if name.text == "inf":
        raise Mistake(Code.RESERVED_NAME, "`inf` is a constant", name.span, "choose another name")


def check_signature(op: syntax.Op, diagnostics: Diagnostics) -> DeclaredSignature:
    """Reports each mistake and leaves its entry out. Raises one only for a signature over the limits."""
    header, sums = op.header, sums_in(op.statements)
    entries = header.entries + header.outputs
    mentions = [axis for entry in entries for slot in _slots(entry) for axis in slot]
    mentions += [entry.name for entry in header.entries if _declares_axis(entry)]
    values = {
        name.text
        for name in (
            *(each.name for each in entries),
            *(name for line in op.statements for name in line.targets),
        )
    }
    mentions += [name for written in sums for name in written.names if name.text not in values]
    signature = DeclaredSignature(tuple(dict.fromkeys(axis.text for axis in mentions)))
    for count, limit, what in (
        (len(entries), MAX_SIGNATURE, "inputs, parameters and outputs"),
        (len(signature.axes), MAX_AXES, "axes"),
    ):
        if count > limit:
            message = f"this op has {count} {what}, over the limit of {limit}"
            raise Mistake(Code.LIMIT, message, header.name.span, "split it into smaller ops")

    earlier = len(diagnostics.mistakes)
    taken: set[str] = set()
    for entry in header.entries:
        with diagnostics.collecting():
            _claim(entry.name, taken, is_argument=True)
            if _declares_axis(entry) and not (
                entry.default is None or isinstance(entry.default, syntax.Number)
            ):
                named = {each.name.text for each in header.entries if not _slots(each)} & set(signature.axes)
                signature.defaults[entry.name] = size_expression(entry.default, signature.axes, named)
            elif entry.type.shape is None and entry.type.like is None:
                signature.parameters[entry.name.text] = _parameter(entry, signature.axes)
            else:
                signature.inputs[entry.name.text] = _input(entry)
    faulty = taken - signature.inputs.keys() - signature.parameters.keys()
    for entry in header.outputs:
        with diagnostics.collecting():
            _claim(entry.name, taken, is_argument=False)
            if entry.type.like is None or entry.type.like.text not in faulty:
                signature.outputs[entry.name.text] = _output(entry, signature)
    signature.is_whole = len(diagnostics.mistakes) == earlier
    if signature.is_whole:
        with diagnostics.collecting():
            _check_callable(header, signature)
            sums = [each for each in sums if each.checked.axes.issubset(signature.axes)]
            signature.sizes = _check_sizes_are_known(header, signature, sums)
    return signature


def _slots(entry: syntax.Entry) -> tuple[tuple[syntax.Name, ...], ...]:
    return () if entry.type.shape is None else entry.type.shape.slots


def _declares_axis(entry: syntax.Entry) -> bool:
    return (
        entry.type.shape is None and entry.type.dtype is not None and entry.type.dtype.text.lower() == "axis"
    )


def _claim(name: syntax.Name, taken: set[str], is_argument: bool) -> None:
    if name.text in taken:
        fix = "rename one of them" if is_argument else "rename the output; `out=` at the call works in place"
        raise Mistake(Code.DUPLICATE, f"`{name.text}` is declared twice", name.span, fix)
    taken.add(name.text)
    check_not_constant(name)
    if is_argument and name.text in _CALL_KEYWORDS:
        message = f"`{name.text}` is reserved for the call"
        note = f"every op takes {listing(_CALL_KEYWORDS)}"
        raise Mistake(Code.RESERVED_NAME, message, name.span, "choose another name", note)


def _shape(shape: syntax.Shape) -> Shape:
    seen: list[str] = []
    for axis in (axis for slot in shape.slots for axis in slot):
        check_not_constant(axis)
        if is_group(axis.text) and any(map(is_group, seen)):
            fix = "name the axes of one of them one by one"
            raise Mistake(Code.BAD_SHAPE, "a tensor has at most one group of axes", axis.span, fix)
        if axis.text in seen:
            fix = "give each axis its own name, even where the sizes are equal"
            raise Mistake(Code.BAD_SHAPE, f"`{axis.text}` is in this shape twice", axis.span, fix)
        seen.append(axis.text)
    return tuple(tuple(axis.text for axis in slot) for slot in shape.slots)


def _parameter(entry: syntax.Entry, axes: tuple[str, ...]) -> Parameter:
    name, declared = entry.name.text, entry.type.dtype
    if _declares_axis(entry):
        default = None if entry.default is None else integer_of(entry.default, name, is_size=True)
        return Parameter(name, Kind.INT, default, declares_axis=True)
    is_size = name in axes
    is_integer = is_size or (declared is not None and means_any_integer(declared))
    if declared is not None and declared.text.lower() not in (("int",) if is_size else ("int", "float")):
        fix = (
            f"write `{name}` or `{name}: int` for a parameter, `{name}: {dtype_of(declared)}[]` for a tensor"
        )
        raise Mistake(Code.BAD_SIGNATURE, f"`{name}` has a dtype but no shape", declared.span, fix)
    if entry.default is None:
        return Parameter(name, Kind.INT if is_integer else Kind.REAL)
    if is_integer:
        return Parameter(name, Kind.INT, integer_of(entry.default, name, is_size))
    return Parameter(name, Kind.REAL, float(number_of(entry.default)))


def _input(entry: syntax.Entry) -> Input:
    name, declared = entry.name.text, entry.type.dtype
    if entry.type.like is not None:
        fix = f"write the shape out, as in `{name}: [..., D]`"
        raise Mistake(Code.BAD_SIGNATURE, "`like` is for outputs only", entry.type.like.span, fix)
    assert entry.type.shape is not None
    dtype: DType | Literal["float", "int"] = "float"
    if declared is not None:
        dtype = "int" if means_any_integer(declared) else dtype_of(declared)
    if entry.default is None:
        return Input(name, _shape(entry.type.shape), dtype)
    stored = DType.F32 if declared is None else dtype_of(declared)
    return Input(name, _shape(entry.type.shape), dtype, _default(entry.default, name, stored))


def _default(literal: syntax.Expression, name: str, dtype: DType) -> int | float:
    if dtype.kind is Kind.REAL:
        return float(number_of(literal))
    value = integer_of(literal, name)
    low, high = (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    if not low <= value <= high:
        fix = f"give a default from {low} to {high}"
        raise Mistake(Code.BAD_NUMBER, f"{value} does not fit {dtype}", literal.span, fix)
    return value


def _output(entry: syntax.Entry, signature: DeclaredSignature) -> DeclaredOutput:
    if entry.default is not None:
        fix = f"assign `{entry.name.text}` in the body"
        raise Mistake(Code.BAD_SIGNATURE, "an output has no default", entry.default.span, fix)
    shape = None if entry.type.shape is None else _shape(entry.type.shape)
    if entry.type.like is not None:
        model = signature.input_named(entry.type.like, Code.UNKNOWN_NAME, "`like` copies from an input")
        return DeclaredOutput(entry.name, model.shape if shape is None else shape, model.name, entry.order)
    if (dtype := entry.type.dtype) is not None and dtype.text in ORDERS:
        fix = f"write it after the shape, as in `{entry.name.text}: [N, C, H, W] {ORDERS[dtype.text]}`"
        raise Mistake(Code.BAD_DTYPE, f"`{dtype.text}` is a memory order, not a dtype", dtype.span, fix)
    return DeclaredOutput(entry.name, shape, dtype and dtype_of(dtype), entry.order)


def _check_callable(header: syntax.Header, signature: DeclaredSignature) -> None:
    inputs = signature.inputs.values()
    if all(tensor.default is not None for tensor in inputs):
        message = f"`{header.name.text}` has no required input"
        fix = "declare a tensor with a shape and no default, as in `x: [..., D]`"
        raise Mistake(Code.BAD_SIGNATURE, message, header.name.span, fix)
    if all(tensor.kind is not Kind.REAL for tensor in inputs):
        for name, output in signature.outputs.items():
            if output.dtype is None:
                note = "every input is an integer or a `bool`, so there is no default dtype"
                fix = f"declare one, as in `{name}: f32`"
                raise Mistake(Code.BAD_DTYPE, f"`{name}` needs a dtype", output.name.span, fix, note)


def _check_sizes_are_known(
    header: syntax.Header, signature: DeclaredSignature, sums: list[WrittenSum]
) -> SizeRules:
    known = set(signature.parameters)
    rules = size_rules(
        known, [slot for entry in header.entries for slot in _slots(entry)], signature.defaults, sums
    )
    for axis in (axis for entry in header.outputs for slot in _slots(entry) for axis in slot):
        if axis.text not in known:
            of_inputs = [name for tensor in signature.inputs.values() for name in shape_axes(tensor.shape)]
            fix = "use an axis of an input" + (
                "" if is_group(axis.text) else ", or add a parameter of this name"
            )
            message = f"nothing gives `{axis.text}` a size"
            raise Mistake(Code.UNKNOWN_SIZE, message, axis.span, suggestion(axis.text, of_inputs, fix))
    return rules
