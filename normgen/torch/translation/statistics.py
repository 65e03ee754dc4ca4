"""Rules for reductions, for what runs along an axis, and for PyTorch's own norms."""

import math
from collections.abc import Sequence

import sympy
import torch

from normgen.ir.ranking import MOST_PLACES
from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import converted, truth, wrapped
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, flat
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    gather,
    index,
    reduce,
    size,
    spread,
    term,
    where,
)

_REDUCTIONS = {
    "sum": "sum",
    "mean": "mean",
    "amax": "max",
    "amin": "min",
    "logsumexp": "logsumexp",
    "prod": "prod",
}


def _operand(call: OperatorCall) -> Term:
    return call.first.term if call.get("dtype") is None else converted(call, call.first)


def _total(call: OperatorCall, total: Term, dims: Sequence[Dim]) -> Value:
    return call.result(total if call.dtype.is_floating_point else wrapped(total, call.dtype), dims)


@rule(*_REDUCTIONS)
def _reduction(call: OperatorCall) -> Value:
    axes, dims = call.reduced()
    if call.name in ("amax", "amin"):
        call.sizes.need_elements(axes)
    operand = spread(_operand(call), axes) if call.name == "prod" else _operand(call)
    reduced = reduce(_REDUCTIONS[call.name], operand, axes)
    return _total(call, reduced, dims) if call.name in ("sum", "prod") else call.result(reduced, dims)


@rule("any", "all")
def _quantifier(call: OperatorCall) -> Value:
    axes, dims = ((), call.first.dims) if call.get("dim") == [] else call.reduced()
    return Value(
        reduce("max" if call.name == "any" else "min", truth(call.first), axes) > 0, dims, call.dtype
    )


@rule("var", "std", "var_mean", "std_mean")
def _variance(call: OperatorCall) -> Value | list[Value]:
    (axes, dims), operand = call.reduced(), _operand(call)
    correction = call.arguments.get("correction", call.get("unbiased"))
    correction = call.term(1 if correction is None else correction + 0)
    result = reduce("var", operand, axes)
    if not correction.equals(0):
        result = result * (size(axes) / apply("maximum", size(axes) - correction, 0))
    if call.name.startswith("std"):
        # PyTorch's gradient is zero where all values are equal.
        result = where(apply("==", result, 0), 0, apply("sqrt", result))
    results = [call.result(each, dims) for each in (result, reduce("mean", operand, axes))]
    return results if call.name.endswith("mean") else results[0]


@rule("linalg_vector_norm", "norm", "linalg_norm", "frobenius_norm")
def _length(call: OperatorCall) -> Value:
    (axes, dims), operand = call.reduced(), _operand(call)
    order = call.arguments.get("ord", call.get("p"))
    if call.name == "linalg_norm" and order not in (None, "fro") and len(call["dim"] or call.first.dims) != 1:
        raise Untranslatable("the translator has no rule for this norm of matrices")
    if order in (None, 2, "fro"):
        return call.result(reduce("l2", operand, axes), dims)
    magnitude = apply("abs", operand)
    if function := {1: "sum", math.inf: "max", -math.inf: "min"}.get(order):
        call.sizes.need_elements(axes if order != 1 else ())
        return call.result(reduce(function, magnitude, axes), dims)
    if not (isinstance(order, int | float) and order > 1):
        raise Untranslatable(f"the translator has no rule for the order {order}")
    total = reduce("sum", magnitude**order, axes)
    return call.result(apply("where", apply("==", total, 0), 0, total ** (1 / order)), dims)


@rule("cosine_similarity", promotes=True, broadcasts=True)
def _cosine(call: OperatorCall) -> Value:
    dims = list(call.sizes.broadcast([call["x1"].dims, call["x2"].dims]))
    if not all(each.dims for each in call.operands):  # here one with no dimensions promotes the other too
        call.assume.dtypes_of(call.operands)
    call.keep_apart(*dims)
    axes = dims.pop(call.place(call["dim"], len(dims)))

    def unit(v: Term) -> Term:
        """PyTorch raises a short length to `eps` behind autograd's back."""
        length = reduce("l2", v, axes)
        return v / where(length < call["eps"], length - apply("detach", length) + call["eps"], length)

    return call.result(reduce("sum", unit(call["x1"].term) * unit(call["x2"].term), axes), dims)


def _along(function: str, v: Term, axes: Dim) -> Term:
    if not axes:
        return {"softmax": apply("exp", v - v), "log_softmax": v - v}.get(function, v)
    v = spread(v, axes)
    return Term(function, (v,), v.axes, axes)


def _position_of(function: str, v: Term, axes: Dim) -> Term:
    return reduce(function, spread(v, axes), axes) if axes else term(0)


@rule("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "cumprod")
def _running(call: OperatorCall) -> Value:
    axes, _ = call.reduced()
    return _total(call, _along(call.name.lstrip("_"), _operand(call), axes), call.first.dims)


@rule("cummax", "cummin")
def _running_extreme(call: OperatorCall) -> list[Value]:
    """Of equal values, and of NaNs, the latest counts and gets the gradient."""
    axes, _ = call.reduced()
    v = call.first.term
    is_record = apply("or", apply("==", v, _along(call.name, v, axes)), apply("!=", v, v))
    positions = _along("cummax", where(is_record, index(axes), 0), axes)
    values = gather(v, {axes: positions})
    return [call.first._replace(term=values), Value(positions, call.first.dims, torch.int64)]


@rule("argmax", "argmin")
def _position(call: OperatorCall) -> Value:
    axes, dims = call.reduced()
    return Value(_position_of(call.name, call.first.term, axes), dims, torch.int64)


@rule("max", "min")
def _extreme(call: OperatorCall) -> Value | Sequence[Value]:
    axes, dims = call.reduced()
    call.sizes.need_elements(axes)
    if "dim" not in call.arguments:
        return call.result(reduce(call.name, _operand(call), axes), dims)
    # With `dim`, the whole gradient goes to one position.
    positions = _position_of(f"arg{call.name}", call.first.term, axes)
    values = gather(call.first.term, {axes: positions})
    return [Value(values, dims, call.dtype), Value(positions, dims, torch.int64)]


@rule("topk", "sort", "argsort")
def _top(call: OperatorCall) -> list[Value]:
    (axes, _), sizes, dims = call.reduced(), call.sizes, list(call.first.dims)
    count = sizes.from_code(call["k"]) if call.name == "topk" else sizes.of(axes)
    if sizes.example(count) > MOST_PLACES:
        raise Untranslatable(f"the language has no sorting beyond {MOST_PLACES} places")
    places = dims[call.place(call["dim"])] = sizes.new_dim(sizes.length(sizes.pin(count)))
    call.keep_apart(places, *call.first.dims)
    v = spread(call.first.term, axes)

    def best(key: Term) -> Term:
        first = _position_of("argmax", key, axes)
        return Term("argtop", (key,), (*first.axes, *places), (*axes, *places)) if places else first

    if call.get("largest") or call.get("descending"):
        positions = best(v)
    elif not call.first.dtype.is_floating_point:
        positions = best(apply("~", v + 0))
    else:
        # NaN comes last, but leads in the language. No real is left to put it behind an infinity, so the
        # places that those two fill come from a second ranking.
        is_low = v < math.inf
        lowest, rest = best(where(is_low, -v, -math.inf)), best(where(is_low, 2.0, apply("==", v, v)))
        positions = where(gather(is_low, {axes: lowest}), lowest, rest)
    values = gather(call.first.term, {axes: positions})
    results = [Value(values, tuple(dims), call.dtype), Value(positions, tuple(dims), torch.int64)]
    return results[1:] if call.name == "argsort" else results


@rule("searchsorted", "bucketize")
def _bucket(call: OperatorCall) -> Value:
    """It counts the boundaries before each value. NaN comes after all."""
    bounds, given = call.get("sorted_sequence") or call["boundaries"], call["self"]
    call.assume.dtypes_of(call.operands)
    if call.get("sorter") or not isinstance(given, Value) or given.dtype is not bounds.dtype:
        raise Untranslatable("the translator has a rule for it only on two tensors of one dtype")
    count = call.sizes.of(bounds.dims[-1])
    if call.sizes.example(count) > MOST_PLACES:
        raise Untranslatable(
            f"the language has no binary search, and compares up to {MOST_PLACES} boundaries"
        )
    call.sizes.bounds.append(count <= MOST_PLACES)
    spaced = given.with_dims(len(given.dims), (), count=0)
    _, bounds = aligned(call.recording, [spaced, bounds.with_dims(len(bounds.dims) - 1, (), count=0)])
    call.sizes.match(given.dims[: len(bounds.dims) - 2], bounds.dims[:-2])
    call.keep_apart(*given.dims, bounds.dims[-1])
    is_after = (
        bounds.term > given.term
        if call["right"] or call.get("side") == "right"
        else bounds.term >= given.term
    )
    return Value(call.reduce("sum", where(is_after, 0, 1), bounds.dims[-1]), given.dims, call.dtype)


def _affine(call: OperatorCall, unit: Term, dims: tuple[Dim, ...]) -> Value:
    """`dims` are those of the weight and the other vectors."""
    call.recording.norms.add(call.name)
    for name in ("weight", "bias", "running_mean", "running_var"):
        if call.get(name) is not None:
            call.sizes.match(dims, call[name].dims)
    scaled = unit if call["weight"] is None else unit * call["weight"].term
    return call.result(scaled if call.get("bias") is None else scaled + call["bias"].term, call.first.dims)


def _moments(call: OperatorCall, axes: Dim) -> tuple[Term, Term]:
    v = spread(call.first.term, axes)
    return reduce("mean", v, axes), reduce("var", v, axes)


def _standardised(call: OperatorCall, mean: Term, variance: Term) -> Term:
    return (call.first.term - mean) * apply("rsqrt", variance + call.parameter("eps", call["eps"]))


def _spatial(call: OperatorCall) -> Dim:
    for axis in (axes := flat(call.first.dims[2:])):
        axis.is_spatial = True
    return axes


@rule("layer_norm")
def _layer_norm(call: OperatorCall) -> Value:
    dims = call.first.dims[-len(call["normalized_shape"]) :]
    return _affine(call, _standardised(call, *_moments(call, flat(dims))), dims)


@rule("rms_norm")
def _rms_norm(call: OperatorCall) -> Value:
    dims, v, eps = call.first.dims[-len(call["normalized_shape"]) :], call.first.term, call["eps"]
    if eps is None:
        call.assume.dtype(call.first.promotion, among=[torch.float64])
        eps = torch.finfo(torch.promote_types(call.first.dtype, torch.float32)).eps
    return _affine(
        call, v * apply("rsqrt", reduce("mean", v * v, flat(dims)) + call.parameter("eps", eps)), dims
    )


@rule("group_norm")
def _group_norm(call: OperatorCall) -> Value:
    sizes, channels = call.sizes, call.first.dims[1]
    groups = sizes.from_code(call["num_groups"])
    _, members = sizes.regroup(channels, [groups, sizes.quotient(sizes.of(channels), groups)])
    return _affine(call, _standardised(call, *_moments(call, (*members, *_spatial(call)))), (channels,))


@rule("batch_norm", "instance_norm")
def _channel_norm(call: OperatorCall) -> Value:
    batch, channels = call.first.dims[:2]
    running, spatial = (call["running_mean"], call["running_var"]), _spatial(call)
    if not (call.get("training") or call.get("use_input_stats")):
        call.recording.uses_running_stats = True
        return _affine(call, _standardised(call, *(value.term for value in running)), (channels,))
    axes = (*batch, *spatial) if call.name == "batch_norm" else spatial
    call.sizes.bounds.append(sympy.Ne(call.sizes.of(axes), 1))  # PyTorch raises
    mean, variance = _moments(call, axes)
    unbiased = variance * size(axes) / (size(axes) - 1)
    for name, old, new in zip(("running_mean", "running_var"), running, (mean, unbiased), strict=True):
        if old is not None:
            momentum = call.parameter("momentum", call["momentum"])
            new = new if call.name == "batch_norm" else reduce("mean", new, batch)
            call.written[name] = old._replace(term=(1 - momentum) * old.term + momentum * new)
    return _affine(call, _standardised(call, mean, variance), (channels,))
