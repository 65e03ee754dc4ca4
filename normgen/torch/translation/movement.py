"""Rules for views, slices and joins."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from normgen.torch.translation.calls import OperatorCall, decompose, rule
from normgen.torch.translation.casts import converted
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, Size, flat
from normgen.torch.translation.terms import Value, apply, gather, index, size, term, where

_END = 2**62  # a slice that stops beyond this has no end

decompose("swapaxes", "swapdims", "moveaxis", "broadcast_to", "concat", "concatenate")


def _regrouped(call: OperatorCall, axes: Dim, shape: Sequence[Any]) -> tuple[Dim, ...]:
    sizes = call.sizes
    wanted = [sizes.from_code(number) for number in shape]
    known = [None if size == -1 else sizes.length(size) for size in wanted]
    rest = sizes.of(axes) / sympy.prod(size for size in known if size is not None)
    return sizes.regroup(axes, [rest if size is None else size for size in known])


@rule("view", "reshape", "_unsafe_view")
def _view(call: OperatorCall) -> Value:
    if "dtype" in call.arguments:
        raise Untranslatable("it reads a tensor's bits as another dtype")
    shape = call["size"] if "size" in call.arguments else call["shape"]
    return call.first._replace(dims=_regrouped(call, flat(call.first.dims), shape))


@rule("view_as", "reshape_as")
def _view_as(call: OperatorCall) -> Value:
    sizes = [call.sizes.of(dim) for dim in call["other"].dims]
    return call.first._replace(dims=call.sizes.regroup(flat(call.first.dims), sizes))


@rule("unflatten")
def _unflatten(call: OperatorCall) -> Value:
    place = call.place(call["dim"])
    return call.first.with_dims(place, *_regrouped(call, call.first.dims[place], call["sizes"]))


@rule("flatten")
def _flatten(call: OperatorCall) -> Value:
    start, end = call.place(call["start_dim"]), call.place(call["end_dim"]) + 1
    return call.first.with_dims(start, flat(call.first.dims[start:end]), count=end - start)


@rule("unsqueeze")
def _unsqueeze(call: OperatorCall) -> Value:
    return call.first.with_dims(call.place(call["dim"], len(call.first.dims) + 1), (), count=0)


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
    return call.first._replace(dims=tuple(dim for place, dim in enumerate(dims) if place not in dropped))


@rule("permute", "transpose", "movedim", "t", "numpy_T", "mT")
def _permute(call: OperatorCall) -> Value:
    dims = call.first.dims
    # The operator itself says where each dimension goes.
    marked = torch.empty(list(range(2, 2 + len(dims))), device="meta")
    moved = getattr(torch.ops.aten, call.name)(marked, *list(call.arguments.values())[1:])
    return call.first._replace(dims=tuple(dims[mark - 2] for mark in moved.shape))


@rule("expand")
def _expand(call: OperatorCall) -> Value:
    sizes, dims = call.sizes, list[Dim]()
    own = [*[()] * (len(call["size"]) - len(call.first.dims)), *call.first.dims]
    for dim, wanted in zip(own, map(sizes.from_code, call["size"]), strict=True):
        new = () if wanted == -1 else sizes.new_dim(sizes.length(wanted))
        dims += [dim] if wanted == -1 else sizes.fit([dim], [new])
    return call.first._replace(dims=tuple(dims))


@rule("expand_as")
def _expand_as(call: OperatorCall) -> Value:
    return call.first._replace(dims=call.sizes.fit(call.first.dims, call["other"].dims))


@rule("repeat")
def _repeat(call: OperatorCall) -> Value:
    sizes = call.sizes
    own = [*[()] * (len(call["repeats"]) - len(call.first.dims)), *call.first.dims]
    copies = [sizes.new_dim(sizes.length(sizes.from_code(count))) for count in call["repeats"]]
    return call.first._replace(dims=tuple((*outer, *dim) for outer, dim in zip(copies, own, strict=True)))


@rule("repeat_interleave")
def _repeat_interleave(call: OperatorCall) -> Value:
    if isinstance(call["repeats"], Value) or call["dim"] is None:
        raise Untranslatable("it has no `dim`, or its counts are a tensor")
    sizes, place = call.sizes, call.place(call["dim"])
    copies = sizes.new_dim(sizes.length(sizes.from_code(call["repeats"])))
    return call.first.with_dims(place, (*call.first.dims[place], *copies))


def _at(value: Value, dim: Dim, positions: Any) -> Value:
    return value._replace(term=gather(value.term, {dim: term(positions)}))


def _piece(call: OperatorCall, value: Value, place: int, start: Size, length: Size, step: int = 1) -> Value:
    """`length` elements, `step` apart. An even share of a dimension makes it two factors."""
    sizes, dim = call.sizes, value.dims[place]
    whole, length = sizes.of(dim), sizes.length(length)
    if length == whole and step == 1:
        sizes.bounds.append(sympy.Eq(start, 0))
        return value
    if sizes.example(length) == 1:  # such a piece is there to be broadcast
        length = sizes.pin(length)
        start, whole = sizes.now(start), sizes.now(whole)
    shares = whole / length
    if step == 1 and shares.is_Integer and (start / length).is_Integer:
        share, kept = sizes.regroup(dim, [shares, length])
        return _at(value, share, int(start / length)).with_dims(place, kept)
    if shares == step and start.is_Integer:
        kept, share = sizes.regroup(dim, [length, shares])
        return _at(value, share, int(start)).with_dims(place, kept)
    kept, call.assume.has_slices = sizes.new_dim(length), True
    sizes.bounds += [start >= 0, start + (length - 1) * step < whole]
    positions = index(kept) if step == 1 else index(kept) * step
    positions = (
        positions if start == 0 else positions + call.size_term(start) if kept else call.size_term(start)
    )
    return _at(value, dim, positions).with_dims(place, kept)


def _bound(call: OperatorCall, number: Any, whole: Size) -> Size:
    """A position that may count from the end."""
    if isinstance(number, Value):
        raise Untranslatable("it takes a position from a tensor's value")
    bound = call.sizes.from_code(number)
    from_end = call.sizes.example(bound) < 0
    call.sizes.bounds.append(bound < 0 if from_end else bound >= 0)
    return bound + whole if from_end else bound


@rule("slice")
def _slice(call: OperatorCall) -> Value:
    sizes, place, step = call.sizes, call.place(call["dim"]), int(call["step"])
    whole = sizes.of(call.first.dims[place])
    is_open = call["end"] is None or (isinstance(call["end"], int) and call["end"] > _END)
    start = _bound(call, 0 if call["start"] is None else call["start"], whole)
    end = whole if is_open else _bound(call, call["end"], whole)
    if sizes.example(start) < 0 or sizes.example(end) > sizes.example(whole):
        start, end = max(sizes.pin(start), sympy.S.Zero), min(sizes.pin(end), sizes.pin(whole))
        whole = end
    if end == whole and start.is_Integer and start < step and not sizes.example(whole) % step:
        length = sizes.quotient(whole, sympy.Integer(step))
    else:
        length = end - start if step == 1 else -(-sizes.pin(end - start) // step)
    return _piece(call, call.first, place, start, length, step)


@rule("narrow")
def _narrow(call: OperatorCall) -> Value:
    place = call.place(call["dim"])
    start = _bound(call, call["start"], call.sizes.of(call.first.dims[place]))
    return _piece(call, call.first, place, start, call.sizes.from_code(call["length"]))


@rule("select")
def _select(call: OperatorCall) -> Value:
    place = call.place(call["dim"])
    whole = call.sizes.of(dim := call.first.dims[place])
    position = _bound(call, call["index"], whole)
    call.sizes.bounds += [position >= 0, position < whole]
    return _at(call.first, dim, call.size_term(position)).with_dims(place)


@rule("unbind")
def _unbind(call: OperatorCall) -> list[Value]:
    dim = call.first.dims[place := call.place(call["dim"])]
    count = call.sizes.pin(call.sizes.of(dim))
    return [_at(call.first, dim, at).with_dims(place) for at in range(count)]


def _pieces(call: OperatorCall, lengths: Sequence[Size]) -> list[Value]:
    place = call.place(call["dim"])
    call.sizes.equate(sum(lengths), call.sizes.of(call.first.dims[place]))
    return [
        _piece(call, call.first, place, sum(lengths[:at], sympy.S.Zero), of) for at, of in enumerate(lengths)
    ]


@rule("chunk", "split", "split_with_sizes")
def _split(call: OperatorCall) -> list[Value]:
    sizes, asked = call.sizes, list(call.arguments.values())[1]
    if isinstance(asked, list | tuple):
        return _pieces(call, [sizes.from_code(length) for length in asked])
    whole, asked = sizes.of(call.first.dims[call.place(call["dim"])]), sizes.from_code(asked)
    if sizes.example(whole) % sizes.example(asked):
        whole, asked = sizes.pin(whole), sizes.pin(asked)
        length = -(-whole // asked) if call.name == "chunk" else asked
        return _pieces(call, [min(length, whole - start) for start in range(0, whole, length)])
    sizes.bounds.append(whole > 0)  # an empty dimension has another count of pieces
    count = sizes.pin(asked if call.name == "chunk" else sizes.quotient(whole, asked))
    return _pieces(call, [sizes.quotient(whole, count)] * int(count))


@rule("glu")
def _glu(call: OperatorCall) -> Value:
    whole = call.sizes.of(call.first.dims[call.place(call["dim"])])
    value, gate = _pieces(call, [call.sizes.quotient(whole, sympy.Integer(2))] * 2)
    return call.result(value.term * apply("sigmoid", gate.term), value.dims)


@rule("cat", "stack", promotes=True)
def _join(call: OperatorCall) -> Value:
    sizes, values, stacks = call.sizes, list(call["tensors"]), call.name == "stack"
    place = call.place(call["dim"], len(values[0].dims) + stacks)
    values = [value.with_dims(place, (), count=0) for value in values] if stacks else values
    # Promotion among reals or among integers changes no value.
    is_real = call.dtype.is_floating_point
    terms = [of.term if of.dtype.is_floating_point == is_real else converted(call, of) for of in values]
    lengths = [sizes.of(value.dims[place]) for value in values]
    if len(set(map(sizes.example, lengths))) == 1:
        dims = sizes.match(*(value.dims for value in values))
        share = sizes.new_dim(sympy.Integer(len(values)))
        tests, joined = [apply("==", index(share), at) for at in range(len(values))], (*share, *dims[place])
    else:
        dims = sizes.match(*(value.with_dims(place, ()).dims for value in values))
        ends = [int(sizes.pin(sum(lengths[: at + 1]))) for at in range(len(values))]
        joined = sizes.new_dim(sympy.Integer(ends[-1]))
        tests = [index(joined) < end for end in ends]
        positions = [index(joined), *(index(joined) - end for end in ends[:-1])]
        terms = [
            gather(of, {value.dims[place]: at}, 0)
            for of, value, at in zip(terms, values, positions, strict=True)
        ]
    chosen = terms[-1]
    for test, each in reversed(list(zip(tests, terms[:-1], strict=False))):
        chosen = where(test, each, chosen)
    return Value(chosen, dims, call.dtype).with_dims(place, joined)


@rule("flip", "roll")
def _reorder(call: OperatorCall) -> Value:
    if not call["dims"]:
        raise Untranslatable("it has no `dims`")
    moved = call.first
    for number, dim in enumerate(call.first.dims[call.place(place)] for place in call["dims"]):
        if call.name == "flip":
            moved = _at(moved, dim, size(dim) - 1 - index(dim))
        else:
            moved = _at(moved, dim, apply("%", index(dim) - call.term(call["shifts"][number]), size(dim)))
    return moved
