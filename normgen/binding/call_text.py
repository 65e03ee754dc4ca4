"""A call as a `build` line writes it, and the dtypes that such a line may leave out."""

from collections.abc import Collection, Mapping

from normgen.binding.view import View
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
    # An input of such a shape is channels-last too, unless the line gives its sizes.
    ordered = {tensor.shape for tensor in op.inputs if tensor.name in channels_last}
    for tensor in op.inputs:
        dtype, axes = dtypes[tensor.name], set(shape_axes(tensor.shape))
        if dtype is None:
            parts.append(f"{tensor.name}: none")
        elif not axes <= seen or tensor.shape in ordered:
            order = " channels_last" if tensor.name in channels_last else ""
            parts.append(f"{tensor.name}: {dtype}[{sizes[tensor.name]}]{order}")
            seen |= axes
        elif dtype is not implied_dtype(tensor, default_dtype(op, dtypes)):
            parts.append(f"{tensor.name}: {dtype}")
    defaults = {parameter.name: parameter.default for parameter in op.parameters}
    parts += [f"{name} = {value}" for name, value in parameters.items() if value != defaults[name]]
    return f"{op.name}({', '.join(parts)})"


def call_text_of(op: Op, views: Mapping[str, View], parameters: Mapping[str, int | float]) -> str:
    """The same for a call on arrays. `views` has the inputs that it passes, and may have other tensors."""
    given = {tensor.name: views[tensor.name] for tensor in op.inputs if tensor.name in views}
    dtypes = {tensor.name: given[tensor.name].dtype if tensor.name in given else None for tensor in op.inputs}
    sizes = {name: ", ".join(map(str, view.in_elements.shape)) for name, view in given.items()}
    channels_last = [name for name, view in given.items() if _is_channels_last(view)]
    return call_text(op, dtypes, sizes, channels_last, parameters)


def _is_channels_last(view: View) -> bool:
    if len(view.shape) <= 2 or view.lies_like(View.dense(view.dtype, view.shape)):
        return False
    return view.lies_like(View.channels_last(view.dtype, view.shape))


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
