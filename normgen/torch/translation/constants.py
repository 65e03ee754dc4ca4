"""Rules for tensors that follow from numbers and positions alone, and for masks by position."""

import torch
from torch import Tensor

from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import converted, filling
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, Sizes, flat, floor_divided
from normgen.torch.translation.terms import (
    Value,
    apply,
    gather,
    index,
    plus,
    size,
    stacked,
    term,
    times,
    where,
)

_LONGEST_LITERAL = 32


def literal(sizes: Sizes, tensor: Tensor) -> Value:
    """A tensor that the code has made of Python's numbers."""
    if not 0 < tensor.numel() <= _LONGEST_LITERAL or tensor.dtype not in DTYPE_OF_TORCH:
        raise Untranslatable(
            f"the translator writes out only 1 to {_LONGEST_LITERAL} real numbers or integers"
        )
    dims = tuple(map(sizes.new_dim, tensor.shape))
    numbers = stacked(list(map(term, tensor.flatten().tolist())), flat(dims))
    return Value(numbers, dims, tensor.dtype, frozenset({tensor.dtype}))


def dims_of_new(call: OperatorCall) -> tuple[Dim, ...]:
    """Of a tensor that is made with a `size`, or like another."""
    sizes = call.sizes
    if "size" in call.arguments:
        return tuple(sizes.new_dim(sizes.length(sizes.from_code(each))) for each in call["size"])
    return call.first.dims if "self" in call.arguments else ()


@rule("zeros", "ones", "full", "scalar_tensor", "zeros_like", "ones_like", "full_like")
@rule("new_zeros", "new_ones", "new_full", "zero", "fill", "empty", "empty_like", "new_empty")
def _constant(call: OperatorCall) -> Value:
    """An empty tensor may hold anything, and holds zeros."""
    given = [call[name] for name in ("fill_value", "value", "s") if name in call.arguments]
    return Value(
        filling(call, given[0] if given else int("ones" in call.name)), dims_of_new(call), call.dtype
    )


@rule("arange")
def _arange(call: OperatorCall) -> Value:
    sizes, bounds = call.sizes, (call.arguments.get("start", 0), call["end"], call.arguments.get("step", 1))
    if all(isinstance(number, int | torch.SymInt) for number in bounds):
        start, end, step = map(sizes.from_code, bounds)
        if sizes.example(end - start) % sizes.example(step):
            count = -floor_divided(start - end, sizes.pin(step))
        else:
            count = sizes.quotient(end - start, step)
    elif call.dtype.is_floating_point and all(isinstance(number, int | float) for number in bounds):
        count = len(torch.arange(*bounds, dtype=call.dtype, device="meta"))
    else:
        raise Untranslatable("the translator has no rule for such real bounds")
    dim = sizes.new_dim(sizes.length(count))
    positions = plus(times(index(dim), call.term(bounds[2])), call.term(bounds[0]))
    kind = torch.float32 if any(isinstance(number, float) for number in bounds) else torch.int64
    return Value(converted(call, Value(positions, (dim,), kind)), (dim,), call.dtype)


@rule("linspace")
def _linspace(call: OperatorCall) -> Value:
    """From the nearer end, so that both ends are exact."""
    if call.operands or call.dtype not in (torch.float32, torch.float64):
        raise Untranslatable("the translator has a rule for it only between numbers, in f32 or f64")
    dim = call.sizes.new_dim(call.sizes.length(call.sizes.from_code(call["steps"])))
    start, end, last = call.term(call["start"]), call.term(call["end"]), size(dim) - 1
    step = (end - start) / apply("maximum", last, 1)
    is_near = apply("or", index(dim) < apply("//", size(dim), 2), apply("==", last, 0))
    points = where(is_near, start + step * index(dim), end - step * (last - index(dim)))
    return Value(converted(call, Value(points, (dim,), torch.float64)), (dim,), call.dtype)


@rule("eye")
def _eye(call: OperatorCall) -> Value:
    sizes, counts = call.sizes, (call["n"], call.arguments.get("m", call["n"]))
    dims = tuple(sizes.new_dim(sizes.length(sizes.from_code(count))) for count in counts)
    return Value(converted(call, Value(apply("==", *map(index, dims)), dims, torch.bool)), dims, call.dtype)


@rule("diag", "diagonal")
def _diagonal(call: OperatorCall) -> Value:
    sizes, value, offset = call.sizes, call.first, call.arguments.get("offset", call.get("diagonal"))
    if offset != 0:
        raise Untranslatable("the translator has a rule only for the main diagonal")
    if len(value.dims) == 1:
        columns = sizes.new_dim(sizes.of(rows := value.dims[0]))
        is_diagonal = apply("==", index(rows), index(columns))
        return Value(where(is_diagonal, value.term, filling(call, 0)), (rows, columns), call.dtype)
    places = [call.place(call.arguments.get(name, at)) for at, name in enumerate(("dim1", "dim2"))]
    short, long = sorted((value.dims[place] for place in places), key=lambda of: sizes.example(sizes.of(of)))
    sizes.bounds.append(sizes.of(short) <= sizes.of(long))
    others = (dim for place, dim in enumerate(value.dims) if place not in places)
    return Value(gather(value.term, {long: index(short)}), (*others, short), call.dtype)


@rule("tril", "triu")
def _triangle(call: OperatorCall) -> Value:
    *_, rows, columns = call.first.dims
    edge = plus(index(rows), call.term(call["diagonal"]))
    is_kept = index(columns) <= edge if call.name == "tril" else index(columns) >= edge
    return call.first._replace(term=where(is_kept, call.first.term, filling(call, 0)))
