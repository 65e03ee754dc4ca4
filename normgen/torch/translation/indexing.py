"""Rules for gathers."""

from collections.abc import Sequence
from typing import Any

import torch

from normgen.torch.translation.assumptions import Assumptions
from normgen.torch.translation.broadcasting import beside
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.refusal import SIZE_FROM_DATA, Untranslatable
from normgen.torch.translation.sizes import Dim
from normgen.torch.translation.terms import Term, Value, apply, gather, index, size, where

Positions = dict[Dim, Term]


def refuse_masks(arguments: dict[str, Any], assume: Assumptions) -> None:
    """But for a write of the same value wherever one mask is set."""
    given = [ids for ids in arguments["indices"] if ids is not None]
    for ids in given:
        assume.dtype(ids.promotion, among=[torch.uint8])
        is_fill = "values" in arguments and len(given) == 1 and ids.dtype is torch.bool
        if ids.dtype in (torch.bool, torch.uint8) and not is_fill:
            raise Untranslatable(f"it picks by a mask, so {SIZE_FROM_DATA}")


def _looked_up(call: OperatorCall, place: int, ids: Value) -> Value:
    table = call.first
    (ids,) = beside(call.recording, table.with_dims(place).dims, [ids])
    return table._replace(term=gather(table.term, {table.dims[place]: ids.term})).with_dims(place, *ids.dims)


def from_start(ids: Term, dim: Dim) -> Term:
    """A negative position counts from the end."""
    is_counter = (ids.operands[0] if ids.head == "cast" else ids).head == "index"
    return ids if is_counter else where(ids < 0, ids + size(dim), ids)


def as_vector(ids: Value) -> Value:
    return ids._replace(dims=ids.dims or ((),))


@rule("index_select")
def _index_select(call: OperatorCall) -> Value:
    return _looked_up(call, call.place(call["dim"]), as_vector(call["index"]))


@rule("embedding")
def _embedding(call: OperatorCall) -> Value:
    (ids,) = beside(call.recording, call.first.dims[1:], [call["indices"]])
    if call["scale_grad_by_freq"] or call["sparse"]:
        raise Untranslatable("its gradient is scaled or sparse")
    rows, padding = _looked_up(call, 0, ids), call.term(call["padding_idx"])
    if padding.equals(-1):
        return rows
    return rows._replace(term=where(apply("==", ids.term, padding), apply("detach", rows.term), rows.term))


def picked_by_tensors(call: OperatorCall) -> tuple[Positions, tuple[Dim, ...], tuple[Dim, ...]]:
    """Of `tensor[i, :, j]`: the positions, the dimensions that those have, and the dimensions of all."""
    dims = call.first.dims
    places = [place for place, ids in enumerate(call["indices"]) if ids is not None]
    kept = [dim for place, dim in enumerate(dims) if place not in places]
    given = beside(call.recording, kept, [call["indices"][place] for place in places])
    common = call.sizes.broadcast([ids.dims for ids in given])
    positions = {dims[at]: from_start(ids.term, dims[at]) for at, ids in zip(places, given, strict=True)}
    first = places[0] if places[-1] - places[0] < len(places) else 0  # those that are apart come first
    return positions, common, (*kept[:first], *common, *kept[first:])


@rule("index")
def _index(call: OperatorCall) -> Value:
    positions, _, dims = picked_by_tensors(call)
    return call.first._replace(term=gather(call.first.term, positions), dims=dims)


def corner(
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
    positions = corner(call, table.dims, ids.dims, place) | {table.dims[place]: ids.term}
    return Value(gather(table.term, positions), ids.dims, table.dtype)


@rule("take_along_dim")
def _take_along(call: OperatorCall) -> Value:
    if call["dim"] is None:
        raise Untranslatable("the translator has no rule for it without `dim`")
    table, ids, place = call.first, call["indices"], call.place(call["dim"])
    dims = call.sizes.broadcast([value.with_dims(place, ()).dims for value in (table, ids)])
    indexed = gather(table.term, {table.dims[place]: from_start(ids.term, table.dims[place])})
    return Value(indexed, dims, table.dtype).with_dims(place, ids.dims[place])
