"""A call as a `build` line writes it, and the dtypes that such a line may leave out."""

from collections.abc import Collection, Mapping

from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.op import Input, Op, shape_axes


def call_text(
    op: Op,
    dtypes: Mapping[str, DType | None],
    sizes: Mapping[str, str],
    channels_last: Collection[str],
    parameters: Mapping[str, int | float],
) -> str:
    """With only the inputs that tell something. One whose dtype is None is left out of the call."""
    parts: list[str] = []
    seen: set[str] = set()
    for tensor in op.inputs:
        dtype, axes = dtypes[tensor.name], set(shape_axes(tensor.shape))
        if dtype is None:
            parts.append(f"{tensor.name}: none")
        elif not axes <= seen or tensor.name in channels_last:
            order = " channels_last" if tensor.name in channels_last else ""
            parts.append(f"{tensor.name}: {dtype}[{sizes[tensor.name]}]{order}")
            seen |= axes
        elif dtype is not implied_dtype(tensor, default_dtype(op, dtypes)):
            parts.append(f"{tensor.name}: {dtype}")
    defaults = {parameter.name: parameter.default for parameter in op.parameters}
    parts += [f"{name} = {value}" for name, value in parameters.items() if value != defaults[name]]
    return f"{op.name}({', '.join(parts)})"


def default_dtype(op: Op, dtypes: Mapping[str, DType | None]) -> DType:
    """The dtype that a line's inputs take if it names none for them: that of the first data input."""
    for tensor in op.inputs:
        dtype = tensor.dtype if isinstance(tensor.dtype, DType) else dtypes[tensor.name]
        if dtype is not None and tensor.dtype != "int" and (tensor.dtype == "any" or dtype.kind is Kind.REAL):
            return dtype
    return DType.F32


def implied_dtype(tensor: Input, default: DType) -> DType:
    if isinstance(tensor.dtype, DType):
        return tensor.dtype
    if tensor.dtype == "int":
        return DType.I64
    return default if (tensor.dtype == "any" and not default.is_packed) or default in FLOATS else DType.F32
