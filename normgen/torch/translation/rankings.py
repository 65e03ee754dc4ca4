"""Rules that find the positions of extreme values, or rank them."""

import math
from collections.abc import Sequence

import torch

from normgen.ir.ranking import MOST_PLACES
from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim
from normgen.torch.translation.statistics import along
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    gather,
    index,
    reduce,
    spread,
    term,
    where,
)


def _position_of(function: str, v: Term, axes: Dim) -> Term:
    return reduce(function, spread(v, axes), axes) if axes else term(0)


@rule("cummax", "cummin")
def _running_extreme(call: OperatorCall) -> list[Value]:
    """Of equal values, and of NaNs, the latest counts and gets the gradient."""
    axes, _ = call.reduced()
    v = call.first.term
    is_record = apply("or", apply("==", v, along(call.name, v, axes)), apply("!=", v, v))
    positions = along("cummax", where(is_record, index(axes), 0), axes)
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
        return call.result(reduce(call.name, call.first.term, axes), dims)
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
    if call.name != "topk" and not call.recording.takes_products:
        raise Untranslatable(
            "it compares each element with all others, which is too slow to be worth an op here"
        )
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
