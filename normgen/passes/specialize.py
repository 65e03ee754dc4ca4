"""Fixes an op's dtypes and which of its inputs are there."""

from collections.abc import Mapping
from dataclasses import dataclass

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import Labels, rewrite
from normgen.ir.nodes import Cast, Const, Gather, Load, Node
from normgen.ir.op import Op, shape_axes
from normgen.ir.program import Role, Tensor
from normgen.passes.simplify import constant, simplify, without_idle_cast


@dataclass(frozen=True)
class Variant:
    """The dtypes of one call."""

    inputs: tuple[tuple[str, DType | None], ...]  # None: left out
    outputs: tuple[tuple[str, DType], ...]


@dataclass(frozen=True, eq=False)
class Specialized:
    """An op's formula for one variant, simplified, and still in the form that is differentiated."""

    op: Op
    tensors: dict[str, Tensor]  # the inputs that are there, the outputs, and `new.<input>`
    stores: dict[str, Node]
    real: DType
    labels: Labels


def variant(
    op: Op, inputs: Mapping[str, DType | None], out_dtypes: Mapping[str, DType] | None = None
) -> Variant:
    """Works out the outputs' dtypes. `out_dtypes` apply to the outputs that declare none."""
    outputs = []
    for output in op.outputs:
        if output.dtype is None:
            dtype = (out_dtypes or {}).get(output.name) or _default_dtype(op, inputs)
        else:
            dtype = _resolve(output.dtype, op, inputs)
        outputs.append((output.name, dtype))
    return Variant(tuple((tensor.name, inputs.get(tensor.name)) for tensor in op.inputs), tuple(outputs))


def _default_dtype(op: Op, inputs: Mapping[str, DType | None]) -> DType:
    given = (inputs.get(tensor.name) for tensor in op.inputs if tensor.kind is Kind.REAL)
    return next((dtype for dtype in given if dtype is not None), DType.F32)


def _resolve(dtype: DType | str, op: Op, inputs: Mapping[str, DType | None]) -> DType:
    """A dtype, or that of the input of this name."""
    if isinstance(dtype, DType):
        return dtype
    if given := inputs.get(dtype):
        return given
    absent = next(tensor for tensor in op.inputs if tensor.name == dtype)
    if absent.kind is Kind.REAL:
        return _default_dtype(op, inputs)
    # The formula was checked with an integer here, and may index with it.
    return absent.dtype if isinstance(absent.dtype, DType) else DType.I64


def specialize(op: Op, variant: Variant) -> Specialized:
    dtypes = {name: dtype for name, dtype in variant.inputs if dtype is not None}
    is_wide = any(dtypes.get(tensor.name) is DType.F64 for tensor in (op.origin or op).inputs)
    real = DType.F64 if is_wide else DType.F32
    declared = {tensor.name: tensor for tensor in op.inputs}
    tensors = {name: Tensor(name, shape_axes(declared[name].shape), dtype) for name, dtype in dtypes.items()}
    stores = {output.name: output.value for output in op.outputs}
    for output, (name, dtype) in zip(op.outputs, variant.outputs, strict=True):
        tensors[name] = Tensor(name, shape_axes(output.shape), dtype)
    for name, value in op.updates.items():
        if name in dtypes:
            state = tensors[name].derived(Role.STATE)
            tensors[state.name], stores[state.name] = state, value

    def rule(node: Node) -> Node:
        match node:
            case Load(name) if name in dtypes:
                return tensors[name].load()
            case Load(name):
                default = declared[name].default
                assert default is not None, f"{op.name} needs its input `{name}`"
                return constant(default, node.kind)
            case Cast(value, to):
                dtype = _resolve(to, op, dtypes)
                node = without_idle_cast(Cast(value, dtype, dtype.kind), dtypes, real)
            case Gather(fill=Const() as fill):
                node = _with_one_kind(node, fill, real)
        return simplify(node)

    labels = dict(op.labels)
    new = rewrite(stores.values(), rule, labels)
    return Specialized(op, tensors, {name: new[value] for name, value in stores.items()}, real, labels)


def _with_one_kind(gather: Gather, fill: Const, real: DType) -> Gather:
    """Gives the fill the source's kind, after widening a source that cannot hold it."""
    source = gather.source
    if source.kind is not Kind.REAL and not (
        float(fill.value).is_integer() and -(2**63) <= fill.value < 2**63
    ):
        source = Cast(source, real, Kind.REAL)
    elif source.kind is Kind.BOOL and fill.value not in (0, 1):
        source = Cast(source, DType.I64, Kind.INT)
    return Gather(source, gather.indexed, gather.positions, constant(fill.value, source.kind))
