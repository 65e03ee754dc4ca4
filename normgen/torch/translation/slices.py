"""Rules that cut a dimension into pieces."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import sympy
import torch

from normgen.torch.translation.assumptions import REALS
from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import SAME_ELEMENTS, Lens, OperatorCall, rule
from normgen.torch.translation.refusal import SIZE_FROM_DATA, Untranslatable
from normgen.torch.translation.sizes import Dim, Size, floor_divided, leaves, ratio
from normgen.torch.translation.terms import (
    Term,
    Value,
    all_of,
    apply,
    concat,
    element,
    gather,
    index,
    plus,
    size,
    split,
    term,
    where,
    with_element,
)

_END = 2**62  # a slice that stops beyond this has no end
Piece = tuple[Dim, Lens]


def _element(dim: Dim, position: Any) -> Lens:
    return Lens(
        lambda base: element(base, dim, position), lambda old, new: with_element(old, dim, position, new)
    )


def _known_part(call: OperatorCall, dim: Dim, start: Size, length: Size) -> Piece | None:
    """Pieces that fit together share one partition of their dimension, and so one `split`."""
    sizes = call.sizes
    for whole, parts in call.recording.partitions:
        lengths = list(map(sizes.of, parts)) if leaves(whole) == leaves(dim) else []
        pieces = list(zip(map(sizes.now, accumulate([0, *lengths])), lengths, strict=False))
        if (start, length) in pieces:
            return _part(dim, parts, pieces.index((start, length)))
    return None


def _new_part(call: OperatorCall, dim: Dim, start: Size, length: Size) -> Piece:
    sizes = call.sizes
    lengths = [start, length, sizes.now(sizes.of(dim) - start - length)]
    parts = tuple(sizes.new_dim(of, "FEG" if at == 1 else "URS") for at, of in enumerate(lengths) if of != 0)
    call.recording.partitions.append((dim, parts))
    return _part(dim, parts, int(start != 0))


def _part(dim: Dim, parts: tuple[Dim, ...], number: int) -> Piece:
    def write(old: Term, new: Term) -> Term:
        operands = [new if at == number else split(old, dim, parts, at) for at in range(len(parts))]
        return concat(operands, dim, parts)

    return parts[number], Lens(lambda base: split(base, dim, parts, number), write)


def _strided(call: OperatorCall, dim: Dim, start: Size, length: Size, step: int) -> Piece:
    kept, first = call.sizes.derived_dim(length, "FEG"), call.size_term(start)

    def write(old: Term, new: Term) -> Term:
        offset = plus(index(dim), -first)
        is_hit = all_of([offset >= 0, offset < size(kept) * step, apply("==", apply("%", offset, step), 0)])
        return where(is_hit, gather(new, {kept: apply("//", offset, step)}, 0), old)

    return kept, Lens(lambda base: gather(base, {dim: plus(index(kept) * step, first)}), write)


def _share(call: OperatorCall, dim: Dim, start: Size, length: Size, step: int) -> Piece | None:
    """An even share of a dimension makes it two factors, unless it has others already."""
    shares, number = ratio(call.sizes.of(dim), length), ratio(start, length)
    with suppress(Untranslatable):
        if step == 1 and shares.is_Integer and number.is_Integer:
            share, kept = call.sizes.regroup(dim, [shares, length])
            return kept, _element(share, int(number))
        if shares == step and start.is_Integer:
            kept, share = call.sizes.regroup(dim, [length, shares])
            return kept, _element(share, int(start))
    return None


def _piece(call: OperatorCall, dim: Dim, start: Size, length: Size, step: int = 1) -> Piece:
    """`length` elements, `step` apart."""
    sizes = call.sizes
    if sizes.example(length) <= 0:  # only `cat` takes such a piece, and drops it
        sizes.bounds.append(length <= 0)
        return sizes.new_dim(0), Lens(lambda base: term(0), lambda old, new: old)
    if sizes.example(length) == 1:  # such a piece is there to be broadcast
        sizes.equate(length, sympy.S.One)
        length, step = sympy.S.One, 1
    whole, start, length = sizes.of(dim), sizes.now(start), sizes.length(length)
    if length == whole and step == 1:
        sizes.bounds.append(sympy.Eq(start, 0))
        return dim, SAME_ELEMENTS
    found = _known_part(call, dim, start, length) if step == 1 else None
    if found is None and (found := _share(call, dim, start, length, step)):
        return found
    call.assume.has_slices = True
    sizes.bounds += [start >= 0, start + (length - 1) * step < whole]
    if found or length == 1:
        return found or ((), _element(dim, call.size_term(start)))
    return _new_part(call, dim, start, length) if step == 1 else _strided(call, dim, start, length, step)


def piece(call: OperatorCall, value: Value, place: int, start: Size, length: Size) -> Value:
    kept, lens = _piece(call, value.dims[place], sympy.sympify(start), length)
    return value._replace(term=lens.read(value.term)).with_dims(place, kept)


def _view_of_piece(call: OperatorCall, start: Size, length: Size, step: int = 1) -> Value:
    place = call.place(call["dim"])
    kept, lens = _piece(call, call.first.dims[place], start, length, step)
    return call.view(call.first.with_dims(place, kept).dims, lens)


def _view_of_every(call: OperatorCall, first: Size, length: Size, step: int, offset: int) -> Value:
    """One of every `step` elements in a piece, which then has two factors."""
    place = call.place(call["dim"])
    span, outer = _piece(call, call.first.dims[place], first, length * step)
    kept, inner = _piece(call, span, sympy.Integer(offset), length, step)
    lens = Lens(
        lambda base: inner.read(outer.read(base)),
        lambda old, new: outer.write(old, inner.write(outer.read(old), new)),
    )
    return call.view(call.first.with_dims(place, kept).dims, lens)


def _bound(call: OperatorCall, number: Any, whole: Size) -> Size:
    """A position that may count from the end."""
    if isinstance(number, Value):
        raise Untranslatable("the translator has no rule for a position that is a tensor")
    bound = call.sizes.from_code(number)
    from_end = call.sizes.example(bound) < 0
    call.sizes.bounds.append(bound < 0 if from_end else bound >= 0)
    return bound + whole if from_end else bound


def _clipped(call: OperatorCall, number: Any, whole: Size) -> Size:
    """A bound of a slice. One that lies outside the dimension in the example must go on doing so."""
    sizes, bound = call.sizes, _bound(call, number, whole)
    if sizes.example(bound) < 0:
        sizes.bounds.append(bound <= 0)
        return sympy.S.Zero
    if sizes.example(bound) > sizes.example(whole):
        sizes.bounds.append(bound >= whole)
        return whole
    sizes.bounds += [bound >= 0, bound <= whole]
    return bound


@rule("slice")
def _slice(call: OperatorCall) -> Value:
    sizes, step = call.sizes, int(call["step"])
    whole = sizes.of(call.first.dims[call.place(call["dim"])])
    is_open = call["end"] is None or (isinstance(call["end"], int) and call["end"] > _END)
    start = _clipped(call, 0 if call["start"] is None else call["start"], whole)
    end = whole if is_open else _clipped(call, call["end"], whole)
    if end == whole and start.is_Integer and start < step and not sizes.example(whole) % step:
        length = sizes.quotient(whole, sympy.Integer(step))
    else:
        length = end - start if step == 1 else floor_divided(end - start + step - 1, step)
    if step > 1 and start.is_Integer and sizes.example(length) > 1 and ratio(whole, length) != step:
        first = start - start % step
        if sizes.example(first + length * step) <= sizes.example(end):
            return _view_of_every(call, first, sizes.now(length), step, int(start % step))
    return _view_of_piece(call, start, length, step)


@rule("narrow")
def _narrow(call: OperatorCall) -> Value:
    start = _bound(call, call["start"], call.sizes.of(call.first.dims[call.place(call["dim"])]))
    return _view_of_piece(call, start, call.sizes.from_code(call["length"]))


@rule("select")
def _select(call: OperatorCall) -> Value:
    place = call.place(call["dim"])
    whole = call.sizes.of(dim := call.first.dims[place])
    position = _bound(call, call["index"], whole)
    call.sizes.bounds += [position >= 0, position < whole]
    return call.view(call.first.with_dims(place).dims, _element(dim, call.size_term(position)))


@rule("unbind")
def _unbind(call: OperatorCall) -> list[Value]:
    dim = call.first.dims[place := call.place(call["dim"])]
    count = call.sizes.pin(call.sizes.of(dim))
    return [call.view(call.first.with_dims(place).dims, _element(dim, at)) for at in range(count)]


def _pieces(call: OperatorCall, lengths: Sequence[Size]) -> list[Value]:
    sizes, dim = call.sizes, call.first.dims[call.place(call["dim"])]
    sizes.equate(sum(lengths), sizes.of(dim))
    if len(set(lengths)) > 1:
        parts = tuple(sizes.new_dim(length, "FEG") for length in lengths if length != 0)
        call.recording.partitions.append((dim, parts))
    starts = accumulate([sympy.S.Zero, *lengths])
    return [_view_of_piece(call, start, length) for start, length in zip(starts, lengths, strict=False)]


@rule("chunk", "split", "split_with_sizes")
def _split(call: OperatorCall) -> list[Value]:
    sizes, asked = call.sizes, list(call.arguments.values())[1]
    if isinstance(asked, list | tuple):
        return _pieces(call, [sizes.from_code(length) for length in asked])
    whole, asked = sizes.of(call.first.dims[call.place(call["dim"])]), sizes.from_code(asked)
    if sizes.example(whole) % sizes.example(asked):
        length = floor_divided(whole + asked - 1, asked) if call.name == "chunk" else asked
        full = int((sizes.example(whole) - 1) // sizes.example(length))
        rest = whole - full * length
        sizes.bounds += [rest > 0, rest <= length]  # or there is another count of pieces
        return _pieces(call, [length] * full + [rest])
    sizes.bounds.append(whole > 0)  # an empty dimension has another count of pieces
    count = sizes.pin(asked if call.name == "chunk" else sizes.quotient(whole, asked))
    return _pieces(call, [sizes.quotient(whole, count)] * int(count))


@rule("tensor_split")
def _split_at(call: OperatorCall) -> list[Value]:
    sizes, asked = call.sizes, list(call.arguments.values())[1]
    whole = sizes.of(call.first.dims[call.place(call["dim"])])
    if isinstance(asked, Value):
        raise Untranslatable(SIZE_FROM_DATA)
    if isinstance(asked, list | tuple):
        cuts = [sympy.S.Zero, *(_clipped(call, each, whole) for each in asked), whole]
        return [_view_of_piece(call, start, end - start) for start, end in pairwise(cuts)]
    count = int(asked)
    if sizes.example(whole) % count:
        return _pieces(call, [floor_divided(whole + count - 1 - at, count) for at in range(count)])
    return _pieces(call, [sizes.quotient(whole, sympy.Integer(count))] * count)


@rule("glu")
def _glu(call: OperatorCall) -> Value:
    whole = call.sizes.of(call.first.dims[call.place(call["dim"])])
    value, gate = _pieces(call, [call.sizes.quotient(whole, sympy.Integer(2))] * 2)
    return call.result(value.term * apply("sigmoid", gate.term), value.dims)


@rule("diff")
def _difference(call: OperatorCall) -> Value:
    if call["prepend"] or call["append"] or call.dtype not in (torch.int64, *REALS):
        raise Untranslatable("the translator has no rule for `prepend`, `append` or narrow integers")
    value, place = call.first, call.place(call["dim"])
    for _ in range(call["n"]):
        length = call.sizes.length(call.sizes.of(value.dims[place]) - 1)
        later, earlier = aligned(call.recording, [piece(call, value, place, at, length) for at in (1, 0)])
        value = call.result(later.term - earlier.term, later.dims)
    return value
