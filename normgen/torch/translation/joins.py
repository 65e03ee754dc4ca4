"""Rules that join tensors along a dimension, or pad one."""

from collections.abc import Sequence

import sympy

from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import OperatorCall, decompose, rule
from normgen.torch.translation.casts import converted, filling
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, Size
from normgen.torch.translation.slices import piece
from normgen.torch.translation.terms import (
    Term,
    Value,
    concat,
    gather,
    index,
    plus,
    stacked,
)

decompose("concat", "concatenate", "hstack", "vstack", "atleast_1d", "atleast_2d")


def _concatenated(call: OperatorCall, terms: Sequence[Term], parts: Sequence[Dim]) -> tuple[Term, Dim]:
    whole = call.sizes.derived_dim(sum(map(call.sizes.of, parts)), "LM")
    if not whole:  # all other parts are empty, and stay so
        return next(each for each, part in zip(terms, parts, strict=True) if not part), whole
    call.recording.partitions.append((whole, tuple(parts)))
    return concat(terms, whole, parts), whole


def _joined(call: OperatorCall, values: Sequence[Value], place: int) -> Value:
    """Pieces that are sure to be equally long become two factors, like the even shares of a dimension."""
    sizes = call.sizes
    values = [value for value in values if sizes.of(value.dims[place]) != 0]
    if len({sizes.of(value.dims[place]) for value in values}) == 1:
        values = aligned(call.recording, values)
        dims, share = sizes.match(*(value.dims for value in values)), sizes.new_dim(len(values))
        chosen = stacked([value.term for value in values], share)
        return Value(chosen, dims, call.dtype).with_dims(place, (*share, *dims[place]))
    # Each has its own dimension in front, while the others are aligned with the first one's.
    rest = values[0].with_dims(place)
    moved = [each.with_dims(place).with_dims(0, each.dims[place], count=0) for each in values]
    moved = [aligned(call.recording, [rest, each])[1] for each in moved]
    dims = sizes.match(*(each.dims[1:] for each in moved))
    chosen, whole = _concatenated(call, [each.term for each in moved], [each.dims[0] for each in moved])
    return Value(chosen, dims, call.dtype).with_dims(place, whole, count=0)


@rule("cat", "stack", promotes=True)
def _join(call: OperatorCall) -> Value:
    values, stacks = list(call["tensors"]), call.name == "stack"
    place = call.place(call["dim"], len(values[0].dims) + stacks)
    values = [value.with_dims(place, (), count=0) for value in values] if stacks else values
    # Promotion among reals or among integers changes no value.
    is_real = call.dtype.is_floating_point
    values = [
        of if of.dtype.is_floating_point == is_real else of._replace(term=converted(call, of))
        for of in values
    ]
    return _joined(call, values, place)


def _margin(call: OperatorCall, value: Term, dim: Dim, amount: Size, is_before: bool) -> tuple[Term, Dim]:
    """What pads one end of a dimension, and its own dimension."""
    sizes, mode, margin = call.sizes, call.get("mode"), call.sizes.new_dim(amount, "URS")
    if mode in (None, "constant"):
        return filling(call, 0 if call["value"] is None else call["value"]), margin
    length = sizes.of(dim)
    sizes.need_elements(dim)
    if mode == "replicate":
        return gather(value, {dim: call.size_term(sympy.S.Zero if is_before else length - 1)}), margin
    if mode == "reflect":
        sizes.bounds.append(amount < length)
        first = call.size_term(amount if is_before else length - 2)
        return gather(value, {dim: first - index(margin) if margin else first}), margin
    sizes.bounds.append(amount <= length)
    return gather(
        value, {dim: plus(index(margin), call.size_term(length - amount) if is_before else 0)}
    ), margin


def _padded(call: OperatorCall, value: Value, place: int, amounts: Sequence[Size]) -> Value:
    """A negative amount crops."""
    sizes, dim, margins = call.sizes, value.dims[place], list[list[tuple[Term, Dim]]]()
    crops = [-amount if sizes.example(amount) < 0 else 0 for amount in amounts]
    for amount, crop, is_before in zip(amounts, crops, (True, False), strict=True):
        sizes.bounds.append(amount <= 0 if crop else amount >= 0)
        margins.append(
            [_margin(call, value.term, dim, amount, is_before)] if amount != 0 and not crop else []
        )
    if any(crops) and call.get("mode") == "circular":
        raise Untranslatable("the translator has no rule for circular padding that crops")
    if any(crops):
        value = piece(call, value, place, crops[0], sizes.length(sizes.of(dim) - sum(crops)))
    if not any(margins):
        return value
    parts = *margins[0], (value.term, value.dims[place]), *margins[1]
    padded, whole = _concatenated(call, *zip(*parts, strict=True))
    return value._replace(term=padded).with_dims(place, whole)


@rule("pad", "constant_pad_nd")
def _pad(call: OperatorCall) -> Value:
    value, amounts = call.first, [call.sizes.from_code(amount, exact=False) for amount in call["pad"]]
    for number in range(len(amounts) // 2):
        value = _padded(call, value, call.place(-1 - number), amounts[2 * number : 2 * number + 2])
    return value
