"""Rules that give a tensor's elements another shape or order."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import sympy
import torch

from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import OperatorCall, decompose, rule
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, Size, flat, ratio
from normgen.torch.translation.terms import Value, apply, gather, index, size

decompose("swapaxes", "swapdims", "moveaxis", "broadcast_to", "tile")


def _lengths(call: OperatorCall, axes: Dim, shape: Sequence[Any]) -> list[Size]:
    sizes = call.sizes
    wanted = [sizes.from_code(number) for number in shape]
    known = [None if size == -1 else sizes.length(size) for size in wanted]
    rest = ratio(sizes.of(axes), sympy.prod(size for size in known if size is not None))
    return [rest if size is None else size for size in known]


def _fix_spelt_sizes(call: OperatorCall, dims: Sequence[Dim], lengths: Sequence[Size]) -> None:
    """A shape may begin or end with the example's sizes as plain numbers.

    Those that more such sizes follow are meant for just these, since any others would cut across them.
    """
    sizes = call.sizes
    own, wanted = [sizes.of(dim) for dim in dims if dim], [length for length in lengths if length != 1]
    for pairs in (zip(own, wanted, strict=False), zip(own[::-1], wanted[::-1], strict=False)):
        kept = list(takewhile(lambda pair: pair[1] in (pair[0], sizes.example(pair[0])), pairs))
        numbers = [pair for pair in kept if pair[0] != pair[1]]
        for pair in numbers if len(numbers) > 1 else [each for each in kept[:-1] if each in numbers]:
            sizes.equate(*pair)


def _reshaped(call: OperatorCall, lengths: Sequence[Size], place: int, count: int) -> Value:
    """The first operand, with dimensions of these lengths for `count` of its own."""
    sizes, value = call.sizes, call.first
    old = list(value.dims[place : place + count])
    _fix_spelt_sizes(call, old, lengths)
    try:
        return call.view(value.with_dims(place, *sizes.regroup(flat(old), lengths), count=count).dims)
    except Untranslatable:  # the new dimensions cut across the old ones
        lengths = [sizes.quotient(sizes.now(length), sympy.S.One) for length in lengths]
    while old and lengths and sizes.of(old[0]) == lengths[0]:
        old, lengths, place = old[1:], lengths[1:], place + 1
    while old and lengths and sizes.of(old[-1]) == lengths[-1]:
        old, lengths = old[:-1], lengths[:-1]
    new = [sizes.derived_dim(length, "KPQ") for length in lengths]
    sizes.equate(sizes.of(flat(old)), sizes.of(flat(new)))
    moved = gather(value.term, {flat(old): index(flat(new))})
    return value._replace(term=moved).with_dims(place, *new, count=len(old))


@rule("view", "reshape", "_unsafe_view")
def _view(call: OperatorCall) -> Value:
    if "dtype" in call.arguments:
        raise Untranslatable("the language cannot read a tensor's bits as another dtype")
    shape, dims = call["size"] if "size" in call.arguments else call["shape"], call.first.dims
    return _reshaped(call, _lengths(call, flat(dims), shape), 0, len(dims))


@rule("view_as", "reshape_as")
def _view_as(call: OperatorCall) -> Value:
    return _reshaped(call, [call.sizes.of(dim) for dim in call["other"].dims], 0, len(call.first.dims))


@rule("unflatten")
def _unflatten(call: OperatorCall) -> Value:
    place = call.place(call["dim"])
    return _reshaped(call, _lengths(call, call.first.dims[place], call["sizes"]), place, 1)


@rule("flatten")
def _flatten(call: OperatorCall) -> Value:
    start, end = call.place(call["start_dim"]), call.place(call["end_dim"]) + 1
    return call.first.with_dims(start, flat(call.first.dims[start:end]), count=end - start)


@rule("unsqueeze")
def _unsqueeze(call: OperatorCall) -> Value:
    return call.view(
        call.first.with_dims(call.place(call["dim"], len(call.first.dims) + 1), (), count=0).dims
    )


@rule("squeeze")
def _squeeze(call: OperatorCall) -> Value:
    dims, named = call.first.dims, call.get("dim")
    places = (
        range(len(dims))
        if named is None
        else [*map(call.place, [named] if isinstance(named, int) else named)]
    )
    dropped = [place for place in places if call.sizes.example(call.sizes.of(dims[place])) == 1]
    call.sizes.bounds += [sympy.Ne(call.sizes.of(dims[place]), 1) for place in places if dims[place]]
    if any(dims[place] for place in dropped):
        raise Untranslatable("it drops a dimension whose size is one only in the example")
    return call.view([dim for place, dim in enumerate(dims) if place not in dropped])


@rule("permute", "transpose", "movedim", "t", "numpy_T", "mT")
def _permute(call: OperatorCall) -> Value:
    dims = call.first.dims
    # The operator itself says where each dimension goes.
    marked = torch.empty(list(range(2, 2 + len(dims))), device="meta")
    moved = getattr(torch.ops.aten, call.name)(marked, *list(call.arguments.values())[1:])
    return call.view([dims[mark - 2] for mark in moved.shape])


@rule("expand")
def _expand(call: OperatorCall) -> Value:
    sizes, dims = call.sizes, list[Dim]()
    own = [*[()] * (len(call["size"]) - len(call.first.dims)), *call.first.dims]
    for dim, wanted in zip(own, map(sizes.from_code, call["size"]), strict=True):
        new = () if wanted == -1 else sizes.new_dim(sizes.length(wanted))
        dims += [dim] if wanted == -1 else sizes.fit([dim], [new])
    return call.first._replace(dims=tuple(dims))


@rule("expand_as", broadcasts=True)
def _expand_as(call: OperatorCall) -> Value:
    return call.first._replace(dims=call.sizes.fit(call.first.dims, call["other"].dims))


@rule("broadcast_tensors", broadcasts=True)
def _broadcast(call: OperatorCall) -> list[Value]:
    dims = call.sizes.broadcast([each.dims for each in call.operands])
    return [each._replace(dims=dims) for each in call.operands]


@rule("meshgrid")
def _meshgrid(call: OperatorCall) -> list[Value]:
    places = list(range(count := len(call.operands)))
    if call.get("indexing") == "xy":
        places[:2] = places[1::-1]
    vectors = [
        each._replace(dims=(flat(each.dims), *[()] * (count - 1 - place)))
        for each, place in zip(call.operands, places, strict=True)
    ]
    vectors = aligned(call.recording, vectors)
    dims = call.sizes.broadcast([each.dims for each in vectors])
    return [each._replace(dims=dims) for each in vectors]


@rule("pixel_shuffle")
def _pixel_shuffle(call: OperatorCall) -> Value:
    *batch, channels, height, width = call.first.dims
    factor = sympy.Integer(call["upscale_factor"])
    kept = call.sizes.quotient(call.sizes.of(channels), factor**2)
    channels, rows, columns = call.sizes.regroup(channels, [kept, factor, factor])
    return call.first._replace(dims=(*batch, channels, (*height, *rows), (*width, *columns)))


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: OperatorCall) -> Value:
    *batch, channels, height, width = call.first.dims
    sizes, factor = call.sizes, sympy.Integer(call["downscale_factor"])
    sizes.need_elements(flat(call.first.dims))  # PyTorch leaves an empty tensor its shape
    height, rows = sizes.regroup(height, [sizes.quotient(sizes.of(height), factor), factor])
    width, columns = sizes.regroup(width, [sizes.quotient(sizes.of(width), factor), factor])
    return call.first._replace(dims=(*batch, (*channels, *rows, *columns), height, width))


@rule("channel_shuffle")
def _channel_shuffle(call: OperatorCall) -> Value:
    sizes, channels = call.sizes, call.first.dims[1]
    count = sizes.from_code(call["groups"])
    groups, members = sizes.regroup(channels, [count, sizes.quotient(sizes.of(channels), count)])
    return call.first.with_dims(1, (*members, *groups))


@rule("repeat")
def _repeat(call: OperatorCall) -> Value:
    sizes = call.sizes
    own = [*[()] * (len(call["repeats"]) - len(call.first.dims)), *call.first.dims]
    copies = [sizes.new_dim(sizes.length(sizes.from_code(count))) for count in call["repeats"]]
    return call.first._replace(dims=tuple((*outer, *dim) for outer, dim in zip(copies, own, strict=True)))


@rule("repeat_interleave")
def _repeat_interleave(call: OperatorCall) -> Value:
    if isinstance(call["repeats"], Value):
        raise Untranslatable("the translator has no rule for counts that are a tensor")
    sizes, value = call.sizes, call.first
    value = value._replace(dims=(flat(value.dims),)) if call["dim"] is None else value
    place = call.place(call["dim"] or 0, len(value.dims))
    copies = sizes.new_dim(sizes.length(sizes.from_code(call["repeats"])))
    return value.with_dims(place, (*value.dims[place], *copies))


@rule("flip", "roll")
def _reorder(call: OperatorCall) -> Value:
    if not call["dims"]:
        raise Untranslatable("the translator has no rule for it without `dims`")
    moved = call.first.term
    for number, dim in enumerate(call.first.dims[call.place(place)] for place in call["dims"]):
        if call.name == "flip":
            positions = size(dim) - 1 - index(dim)
        else:
            positions = apply("%", index(dim) - call.term(call["shifts"][number]), size(dim))
        moved = gather(moved, {dim: positions})
    return call.first._replace(term=moved)
