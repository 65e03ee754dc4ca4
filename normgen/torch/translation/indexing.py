"""Rules for gathers, scatters and writes at positions."""

from collections.abc import Sequence
from functools import partial
from functools import reduce as fold

import torch

from normgen.torch.translation.assumptions import Assumptions
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.casts import wrapped
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, flat
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    gather,
    index,
    pick,
    reduce,
    size,
    spread,
    times,
    where,
)

Positions = dict[Dim, Term]


def refuse_masks(indices: Sequence[Value | None], assume: Assumptions) -> None:
    for ids in (ids for ids in indices if ids is not None):
        assume.dtype(ids.promotion, among=[torch.uint8])
        if ids.dtype in (torch.bool, torch.uint8):
            raise Untranslatable("it picks by a mask, so that its result's size depends on the data")


def _looked_up(table: Value, place: int, ids: Value, positions: Term) -> Value:
    return table._replace(term=gather(table.term, {table.dims[place]: positions})).with_dims(place, *ids.dims)


def _from_start(ids: Term, dim: Dim) -> Term:
    """A negative position counts from the end."""
    return where(ids < 0, ids + size(dim), ids)


def _as_vector(ids: Value) -> Value:
    return ids._replace(dims=ids.dims or ((),))


@rule("index_select")
def _index_select(call: OperatorCall) -> Value:
    return _looked_up(call.first, call.place(call["dim"]), _as_vector(call["index"]), call["index"].term)


@rule("embedding")
def _embedding(call: OperatorCall) -> Value:
    ids = call["indices"]
    if call["scale_grad_by_freq"] or call["sparse"]:
        raise Untranslatable("its gradient is scaled or sparse")
    rows, padding = _looked_up(call.first, 0, ids, ids.term), call.term(call["padding_idx"])
    if padding.equals(-1):
        return rows
    return rows._replace(term=where(apply("==", ids.term, padding), apply("detach", rows.term), rows.term))


def _sole_index(call: OperatorCall) -> tuple[int, Value, Term]:
    """Its place among the dimensions, the index, and its positions counted from the start."""
    given = [(place, ids) for place, ids in enumerate(call["indices"]) if ids is not None]
    if len(given) != 1:
        raise Untranslatable("it has more than one tensor of positions")
    ((place, ids),) = given
    return place, ids, _from_start(ids.term, call.first.dims[place])


@rule("index")
def _index(call: OperatorCall) -> Value:
    return _looked_up(call.first, *_sole_index(call))


def _corner(
    call: OperatorCall, whole: Sequence[Dim], part: Sequence[Dim], skipped: int | None = None
) -> Positions:
    """Where an index lies in a tensor that may be larger, along the dimensions in which it is."""
    sizes, positions = call.sizes, {}
    if len(whole) != len(part):
        raise Untranslatable("its tensors differ in rank")
    for place, (outer, inner) in enumerate(zip(whole, part, strict=True)):
        if place == skipped:
            continue
        if sizes.example(sizes.of(outer)) == sizes.example(sizes.of(inner)):
            sizes.match([outer], [inner])
        else:
            sizes.bounds.append(sizes.of(inner) <= sizes.of(outer))
            positions[outer] = index(inner)
    return positions


@rule("gather")
def _gather(call: OperatorCall) -> Value:
    if call["sparse_grad"]:
        raise Untranslatable("its gradient is sparse")
    table, ids, place = call.first, call["index"], call.place(call["dim"])
    positions = _corner(call, table.dims, ids.dims, place) | {table.dims[place]: ids.term}
    return Value(gather(table.term, positions), ids.dims, table.dtype)


@rule("take_along_dim")
def _take_along(call: OperatorCall) -> Value:
    if call["dim"] is None:
        raise Untranslatable("it has no `dim`")
    table, ids, place = call.first, call["indices"], call.place(call["dim"])
    dims = call.sizes.broadcast([value.with_dims(place, ()).dims for value in (table, ids)])
    indexed = gather(table.term, {table.dims[place]: _from_start(ids.term, table.dims[place])})
    return Value(indexed, dims, table.dtype).with_dims(place, ids.dims[place])


def _by_segment(function: str, values: Term, over: Dim, positions: Positions, nothing: int) -> Term:
    """For each place, the reduction of the values that go there. A place that gets none has `nothing`."""
    positions = {dim: at for dim, at in positions.items() if dim}
    values = spread(values, flat([over, *(at.axes for at in positions.values())]))
    if over and positions:
        return pick(function, values, positions, over)
    if not positions:
        return reduce(function, values, over)
    # The gather reports a position outside the dimension.
    tests = (apply("==", index(dim), gather(index(dim), {dim: at})) for dim, at in positions.items())
    return where(fold(partial(apply, "and"), tests), values, nothing)


def _plus_segments(call: OperatorCall, added: Term, over: Dim, positions: Positions) -> Value:
    base, total = call.first, _by_segment("sum", added, over, positions, 0)
    total = total if base.term.equals(0) else base.term + total
    return call.result(total if call.dtype.is_floating_point else wrapped(total, call.dtype), base.dims)


@rule("index_add")
def _index_add(call: OperatorCall) -> Value:
    base, ids, source, place = call.first, _as_vector(call["index"]), call["source"], call.place(call["dim"])
    over = call.sizes.match(source.dims, base.with_dims(place, *ids.dims).dims)[place]
    added = times(source.term, call.term(call["alpha"]))
    return _plus_segments(call, added, over, {base.dims[place]: ids.term})


@rule("scatter_add")
def _scatter_add(call: OperatorCall) -> Value:
    base, ids, source, place = call.first, call["index"], call["src"], call.place(call["dim"])
    added = gather(source.term, _corner(call, source.dims, ids.dims))
    positions = _corner(call, base.dims, ids.dims, place) | {base.dims[place]: ids.term}
    pairs = enumerate(zip(base.dims, ids.dims, strict=True))
    over = flat(inner for at, (outer, inner) in pairs if at == place or (outer and outer in positions))
    return _plus_segments(call, added, over, positions)


@rule("index_copy", "index_put")
def _put(call: OperatorCall) -> Value:
    """Its term is no expression: it can only be written back to an input.

    The term's detail has the old value, and the whole new one for an input that no longer holds its own.
    """
    base = call.first
    if call.name == "index_copy":
        place, ids, source = call.place(call["dim"]), _as_vector(call["index"]), call["source"]
        positions = ids.term
    else:
        (place, ids, positions), source = _sole_index(call), call["values"]
    if call.get("accumulate") or not (dim := base.dims[place]):
        raise Untranslatable("it adds, or writes along a dimension of size one")
    written = base.with_dims(place, *ids.dims).dims
    written = call.sizes.fit(source.dims, written)
    call.also_has.append(base._replace(dims=written))
    writers = flat(written[place : place + len(ids.dims)])
    last = _by_segment("max", index(writers), writers, {dim: positions}, -1)
    whole = where(last >= 0, gather(source.term, {writers: last}, 0), base.term)
    return base._replace(term=pick("put", source.term, {dim: positions}, otherwise=(base.term, whole)))
