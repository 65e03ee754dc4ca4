"""The dtype and axes of each name in an op, for an editor."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from normgen.diagnostics import Span
from normgen.frontend import syntax
from normgen.frontend.scope import SymbolTable
from normgen.frontend.signature import DeclaredOutput
from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Cast, Node
from normgen.ir.op import Input, shape_text

_HOLDERS = {Kind.REAL: DType.F32, Kind.INT: DType.I64, Kind.BOOL: DType.BOOL}
_OPEN_DTYPES = {
    "float": "in f64, f32, f16 or bf16",
    "int": "in any integer dtype",
    "any": "in any dtype but f4e2m1",
}


class Type(NamedTuple):
    text: str  # as a signature would have it, such as `f32[..., D]`
    note: str = ""


TypedName = tuple[Span, Type]


def typed_names(op: syntax.Op, inputs: Iterable[Input], scope: SymbolTable) -> Iterator[TypedName]:
    """Every mention of a name that has a type. Those in a function have the types of this op's calls."""
    types: dict[str, Type | None] = {each.name: _of_input(each) for each in inputs}
    for name in _names(op):
        if name.text not in types:
            types[name.text] = _type_of(name.text, scope)
        if (found := types[name.text]) is not None:
            yield name.span, found


def _names(op: syntax.Op) -> Iterator[syntax.Name]:
    for entry in (*op.header.entries, *op.header.outputs):
        yield entry.name
        yield from (axis for slot in (entry.type.shape.slots if entry.type.shape else ()) for axis in slot)
    written = {id(each.written): each.written for each in op.statements if each.written}
    for statement in (*op.statements, *written.values()):
        yield from statement.targets
        yield from (part for part in syntax.parts_of(statement) if isinstance(part, syntax.Name))


def _type_of(name: str, scope: SymbolTable) -> Type | None:
    signature, value = scope.signature, scope.values.get(name)
    if name in signature.parameters and name not in signature.axes:
        parameter = signature.parameters[name]
        default = "required" if parameter.default is None else f"{parameter.default} by default"
        return Type("int" if parameter.kind is Kind.INT else "float", f"A keyword parameter, {default}.")
    if name in signature.axes and (value is None or not value.operands):
        return Type("axis")
    if value is None:
        return None
    shape = shape_text(tuple((axis,) for axis in scope.order(value.axes)))
    if name in signature.outputs:
        output = signature.outputs[name]
        shape = shape if output.shape is None else shape_text(output.shape)
        note = f"An output. Later statements read it as {_dtype_of(value)}."
        return Type(_dtype_of_output(output, scope) + shape, note)
    may_widen = value.kind is Kind.REAL and not isinstance(value, Cast)
    return Type(_dtype_of(value) + shape, "It is f64 if an input is." * may_widen)


def _of_input(tensor: Input) -> Type:
    note = "An input" if tensor.default is None else f"An optional input, {tensor.default:g} if left out"
    dtypes = "" if isinstance(tensor.dtype, DType) else f", {_OPEN_DTYPES[tensor.dtype]}"
    return Type(f"{tensor.dtype}{shape_text(tensor.shape)}", f"{note}{dtypes}.")


def _dtype_of(value: Node) -> str:
    return _spelled(value.to if isinstance(value, Cast) else _HOLDERS[value.kind])


def _dtype_of_output(output: DeclaredOutput, scope: SymbolTable) -> str:
    reals = (each.name for each in scope.signature.inputs.values() if each.kind is Kind.REAL)
    return _spelled(output.dtype or next(reals, DType.F32))


def _spelled(dtype: DType | str) -> str:
    return str(dtype) if isinstance(dtype, DType) else f"like({dtype})"
