"""Rules for writes at positions, and for reductions into them."""

import math
from functools import partial

import torch

from normgen.torch.translation.broadcasting import aligned, onto
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import converted, filling, wrapped
from normgen.torch.translation.indexing import Positions, as_vector, corner, from_start, picked_by_tensors
from normgen.torch.translation.refusal import SIZE_FROM_DATA, Untranslatable
from normgen.torch.translation.sizes import Dim, flat
from normgen.torch.translation.terms import (
    Term,
    Value,
    all_of,
    apply,
    cast,
    gather,
    gradient_sources,
    index,
    one_of,
    pick,
    reduce,
    spread,
    term,
    times,
    where,
    within,
)

_MOST_COMPARED = 16


def _are_few(call: OperatorCall, over: Dim, positions: Positions) -> bool:
    """Whether each place had better look at all the values that might go there."""
    count = call.sizes.of(over)
    return count.is_number and count <= _MOST_COMPARED and set(flat([over])).isdisjoint(flat(positions))


def _by_segment(
    call: OperatorCall, function: str, values: Term, over: Dim, positions: Positions, neutral: float = 0
) -> Term:
    """For each place, the reduction of the values that go there. `neutral` changes no such reduction."""
    positions = {dim: at for dim, at in positions.items() if dim}
    spanned = flat(at.axes for at in positions.values())
    if not positions:
        return reduce(function, spread(values, over), over)
    if _are_few(call, over, positions):
        call.keep_apart(over, *positions)
        # The gather reports a position outside the dimension.
        tests = (apply("==", index(dim), gather(index(dim), {dim: at})) for dim, at in positions.items())
        return reduce(function, where(all_of(tests), values, neutral), over)
    if values.head != "number" or not set(flat([over])) <= set(spanned):
        values = spread(values, (*over, *spanned))
    return pick(function, values, positions, over)


def _overwritten(call: OperatorCall, source: Term, over: Dim, positions: Positions) -> Term:
    """The first operand, with new values at some places. Of several for one place, the last stays."""
    base = call.first.term
    if not within(source, over)[0]:
        return where(_by_segment(call, "sum", term(1), over, positions) > 0, source, base)
    last = _by_segment(call, "max", index(over), over, positions, -1)
    is_sum = _are_few(call, over, positions) and call.dtype.is_floating_point
    return where(last >= 0, one_of(source, over, last) if is_sum else gather(source, {over: last}, 0), base)


def _combined(call: OperatorCall, function: str, source: Term, over: Dim, positions: Positions) -> Value:
    """The first operand after a reduction into it."""
    base, with_base = call.first.term, call.get("include_self") is not False
    is_real, into = call.dtype.is_floating_point, partial(_by_segment, call, over=over, positions=positions)
    count = into("sum", term(1))
    if function == "sum" and base.equals(0):
        result = into("sum", source)
    elif function in ("sum", "mean"):
        total = into("sum", source)
        result = base + total if with_base else total
        if function == "mean":
            count_of_all = count + 1 if with_base else apply("maximum", count, 1)
            result = (
                result / count_of_all if is_real else apply("//", wrapped(result, call.dtype), count_of_all)
            )
        result = result if with_base else where(count > 0, result, base)
    elif function == "prod":
        product = into("prod", source, neutral=1)
        result = base * product if with_base else where(count > 0, product, base)
    else:
        greatest = math.inf if is_real else torch.iinfo(torch.int64).max
        extreme = into(function[1:], source, neutral=greatest if function == "amin" else -greatest - 1)
        result = apply(f"{function[1:]}imum", base, extreme) if with_base else extreme
        if is_real and (gradient_sources(source) or gradient_sources(base)):
            ties = into("sum", apply("==", source, gather(extreme, positions, 0)))
            shared = _shared(extreme, base if with_base else apply("detach", base), 1 / (ties + 1))
            result = where(apply("==", base, extreme), shared, result)
        result = where(count > 0, result, base)
    return call.result(result if is_real else wrapped(result, call.dtype), call.first.dims)


def _shared(extreme: Term, base: Term, share: Term) -> Term:
    """Where the two are equal. The old value takes its share of the gradient, even if it does not count."""
    mixed = extreme * (1 - share) + base * share
    exact = apply("detach", extreme) + (mixed - apply("detach", mixed))
    return where(apply("abs", extreme) < math.inf, exact, mixed)


@rule("index_add", "index_reduce")
def _reduce_at_rows(call: OperatorCall) -> Value:
    base, ids, place = call.first, as_vector(call["index"]), call.place(call["dim"])
    dims = base.with_dims(place, *ids.dims).dims
    source = onto(call.recording, call["source"], dims)
    call.sizes.match(source.dims, dims)
    added = times(source.term, call.term(call.arguments.get("alpha", 1)))
    return _combined(call, call.get("reduce") or "sum", added, dims[place], {base.dims[place]: ids.term})


@rule("scatter", "scatter_add", "scatter_reduce")
def _scatter(call: OperatorCall) -> Value:
    base, ids, place = call.first, call["index"], call.place(call["dim"])
    if "src" in call.arguments:
        source = gather(call["src"].term, corner(call, call["src"].dims, ids.dims))
    else:
        source = filling(call, call["value"])
    positions = corner(call, base.dims, ids.dims, place) | {base.dims[place]: ids.term}
    pairs = enumerate(zip(base.dims, ids.dims, strict=True))
    over = flat(inner for at, (outer, inner) in pairs if at == place or (outer and outer in positions))
    if call.name == "scatter" and "reduce" not in call.arguments:
        return base._replace(term=_overwritten(call, source, over, positions))
    function = call.get("reduce") or "sum"
    function = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}.get(function, function)
    return _combined(call, function, source, over, positions)


@rule("index_fill")
def _fill_rows(call: OperatorCall) -> Value:
    base, ids = call.first, call["index"]
    dim = base.dims[call.place(call["dim"])]
    call.keep_apart(*base.with_dims(call.place(call["dim"]), *ids.dims).dims)
    positions = {dim: from_start(ids.term, dim)}
    return base._replace(term=_overwritten(call, filling(call, call["value"]), flat(ids.dims), positions))


@rule("index_copy", "index_put")
def _put(call: OperatorCall) -> Value:
    """Its term is no expression: it can only be written back to an input.

    The term's detail has the old value, and the whole new one for any tensor that cannot be written so.
    """
    base = call.first
    if call.name == "index_copy":
        place, ids, source = call.place(call["dim"]), as_vector(call["index"]), call["source"]
        positions, writers, dims = (
            {base.dims[place]: ids.term},
            ids.dims,
            base.with_dims(place, *ids.dims).dims,
        )
    elif call.operands[1].dtype is torch.bool:
        return _filled_under_mask(call)
    else:
        (positions, writers, dims), source = picked_by_tensors(call), call["values"]
    call.keep_apart(*dims)
    new = onto(call.recording, source, dims).term
    if call.get("accumulate"):
        return _combined(call, "sum", new, flat(writers), positions)
    whole = _overwritten(call, new, flat(writers), positions)
    if () in positions:
        return base._replace(term=whole)
    return base._replace(term=pick("put", new, positions, otherwise=(base.term, whole)))


def _filled_under_mask(call: OperatorCall) -> Value:
    base, mask, source = call.operands
    before = next(place for place, ids in enumerate(call["indices"]) if ids is not None)
    after = len(base.dims) - before - len(mask.dims)
    if call["accumulate"] or any(source.dims[: max(len(source.dims) - after, 0)]):
        raise Untranslatable("the translator takes a write under a mask only of one value for all its places")
    call.sizes.equate(
        call.sizes.of(flat(mask.dims)), call.sizes.of(flat(base.dims[before:][: len(mask.dims)]))
    )
    mask = onto(call.recording, mask._replace(dims=(*mask.dims, *[()] * after)), base.dims)
    return base._replace(term=where(mask.term, onto(call.recording, source, base.dims).term, base.term))


@rule("masked_scatter")
def _masked_scatter(call: OperatorCall) -> Value:
    """Where the mask is the same along the last dimensions, whole rows are counted and taken."""
    sizes, base, source = call.sizes, call.first, call["source"]
    mask, row = onto(call.recording, call["mask"], base.dims).term, 0
    for own, given in zip(reversed(base.dims[1:]), reversed(source.dims), strict=False):
        if within(mask, own)[0] or sizes.example(sizes.of(own)) != sizes.example(sizes.of(given)):
            break
        row += 1
    cut, outer = len(source.dims) - row, flat(base.dims[: len(base.dims) - row])
    rows = source._replace(dims=(flat(source.dims[:cut]), *source.dims[cut:]))
    _, rows = aligned(call.recording, [base._replace(dims=base.dims[len(base.dims) - row :]), rows])
    sizes.match(rows.dims[1:], base.dims[len(base.dims) - row :])
    mask = spread(mask, outer)
    counts = Term("cumsum", (mask,), mask.axes, outer) if outer else mask
    taken = gather(rows.term, {rows.dims[0]: where(mask, counts - 1, 0)})
    return base._replace(term=where(mask, taken, base.term))


@rule("one_hot")
def _one_hot(call: OperatorCall) -> Value:
    classes = call.sizes.new_dim(call.sizes.length(call.sizes.from_code(call["num_classes"])))
    ones = _by_segment(call, "sum", term(1), (), {classes: call.first.term})
    return Value(ones, (*call.first.dims, classes), call.dtype)


def refuse_open_count(arguments: dict[str, object]) -> None:
    if isinstance(count := arguments["num_classes"], int) and count < 0:
        raise Untranslatable(f"without `num_classes`, {SIZE_FROM_DATA}")


@rule("bincount")
def _count(call: OperatorCall) -> Value:
    """A number beyond `minlength`, which would make the result longer, is a bad index."""
    count = call.sizes.from_code(call.get("minlength") or 0)
    if call.sizes.example(count) < 2:
        raise Untranslatable(f"without `minlength`, {SIZE_FROM_DATA}")
    bins = call.sizes.new_dim(call.sizes.length(count))
    counts = _by_segment(call, "sum", term(1), flat(call.first.dims), {bins: call.first.term})
    return Value(counts, (bins,), call.dtype)


@rule("histc")
def _histogram(call: OperatorCall) -> Value:
    v, low, high, bins = call.first.term, call["min"], call["max"], call.sizes.new_dim(call["bins"])
    if not (bins and flat(call.first.dims) and isinstance(low + high, int | float) and low < high):
        raise Untranslatable(
            "the translator has a rule for it only with a range, and several bins and elements"
        )
    scaled = apply("floor", (v - low) * call["bins"] / (high - low))
    place = apply("minimum", cast(scaled, torch.int64, frozenset({torch.int64})), call["bins"] - 1)
    place, over = where(all_of([v >= low, v <= high]), place, -1), flat(call.first.dims)
    counts = pick("sum", term(1), {bins: spread(place, over)}, over, "skip")
    return Value(converted(call, Value(counts, (bins,), torch.int64)), (bins,), call.dtype)
