"""Rules for `interpolate` and `grid_sample`."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce as fold
from typing import NamedTuple

import numpy as np
import sympy
import torch

from normgen.torch.translation.broadcasting import aligned
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import Dim, Size, flat, floor_divided, ratio
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    cast,
    gather,
    gather_or,
    index,
    size,
    stacked,
    term,
    times,
    where,
)

_LINEAR, _NEAREST, _CUBIC = range(3)  # the modes of `grid_sample`
_ZEROS, _BORDER, _REFLECTION = range(3)  # and its paddings
_EXACT_POSITIONS = 2**21  # below this, PyTorch's f32 arithmetic finds the element that a position repeats
_CUBIC_SLOPE = -0.75
_FARTHEST = 2**31  # on a GPU, `grid_sample` takes any farther point, and NaN, for one outside


class _Samples(NamedTuple):
    """The neighbours of a point along one dimension."""

    taps: Dim
    positions: Term
    weights: Term


def _f32(v: Term) -> Term:
    return cast(v, torch.float32, frozenset({torch.float32}))


def _integer(v: Term) -> Term:
    return cast(v, torch.int64, frozenset({torch.int64}))


def _samples(call: OperatorCall, point: Term, mode: int) -> _Samples:
    if mode == _NEAREST:
        return _Samples((), _integer(apply("round", point)), term(1))
    floor = apply("floor", point)
    taps, part = call.sizes.new_dim(2 if mode == _LINEAR else 4, "PQR"), point - floor
    if mode == _LINEAR:
        return _Samples(taps, _integer(floor) + index(taps), stacked([1 - part, part], taps))

    def near(v: Term) -> Term:
        return ((_CUBIC_SLOPE + 2) * v - (_CUBIC_SLOPE + 3)) * v * v + 1

    def far(v: Term) -> Term:
        return (((v - 5) * v + 8) * v - 4) * _CUBIC_SLOPE

    weights = stacked([far(part + 1), near(part), near(1 - part), far(2 - part)], taps)
    return _Samples(taps, _integer(floor) + index(taps) - 1, weights)


def _blended(call: OperatorCall, near: Term, samples: Sequence[_Samples], dims: Sequence[Dim]) -> Value:
    call.keep_apart(*dims, taps := flat(each.taps for each in samples))
    weights = fold(times, (each.weights for each in samples))
    return call.result(call.reduce("sum", times(near, weights), taps), dims)


def _targets(call: OperatorCall) -> list[tuple[Dim, Size, float | None]]:
    """For each dimension that is resized: itself, its new size, and the factor that the code gave."""
    sizes, dims = call.sizes, call.first.dims[2:]
    factors = call.get("scale_factors") or [
        v for key, v in call.arguments.items() if key.startswith("scales")
    ]
    factors = factors or [None] * len(dims)
    sizes.need_elements(flat(dims))
    if call["output_size"] is not None:
        return list(zip(dims, map(sizes.from_code, call["output_size"]), factors, strict=True))

    def scaled(length: Size, factor: float) -> Size:
        if (exact := Fraction(factor)).denominator > 2**10:  # the product is rounded
            return sympy.Integer(int(int(sizes.pin(length)) * factor))
        return floor_divided(length * exact.numerator, exact.denominator)

    return [(dim, scaled(sizes.of(dim), factor), factor) for dim, factor in zip(dims, factors, strict=True)]


def _copies(call: OperatorCall, dim: Dim, length: Size, factor: float | None) -> int:
    """How many times as long the dimension becomes, or 0 if that is no whole number."""
    copies = ratio(call.sizes.now(length), call.sizes.of(dim))
    return int(copies) if copies.is_Integer and factor in (None, int(copies)) else 0


def _step(call: OperatorCall, dim: Dim, new: Dim, factor: float | None) -> Term:
    """How far apart the points lie."""
    if factor is None:
        return size(dim) / size(new)
    # PyTorch's kernels differ in whether they heed a factor where the size stays or doubles.
    for multiple in {1, 2} - {factor}:
        call.sizes.bounds.append(differs := sympy.Ne(call.sizes.of(new), multiple * call.sizes.of(dim)))
        if not call.sizes.example(differs):
            raise Untranslatable(f"PyTorch's own kernels disagree on the factor {factor} at this size")
    return term(1 / factor)


def _repeats_evenly(call: OperatorCall, copies: int, length: Size) -> bool:
    """Whether PyTorch's positions, which it rounds to f32, take each element equally often."""
    if copies.bit_count() == 1:
        return True
    is_rounded_down = "exact" not in call.name and float(np.float32(1 / copies)) < 1 / copies
    if is_rounded_down or call.sizes.example(length) >= _EXACT_POSITIONS:
        return False
    call.sizes.bounds.append(length < _EXACT_POSITIONS)
    return True


@rule(*(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)))
def _nearest(call: OperatorCall) -> Value:
    sizes, value, positions = call.sizes, call.first, {}
    for place, (dim, length, factor) in enumerate(_targets(call), 2):
        copies = _copies(call, dim, length, factor)
        if copies and _repeats_evenly(call, copies, length):
            value = value.with_dims(place, (*dim, *sizes.new_dim(copies, "PQR")))
            continue
        new = sizes.derived_dim(length, "IJK")
        call.assume.precision()  # PyTorch's positions have the roundings of f32
        point = index(new) + 0.5 if "exact" in call.name else index(new)
        floor = apply("floor", _f32(point * _f32(_step(call, dim, new, factor))))
        positions[dim] = apply("minimum", _integer(floor), size(dim) - 1)
        value = value.with_dims(place, new)
    return value._replace(term=gather(value.term, positions))


def _between_neighbours(call: OperatorCall, dim: Dim, copies: int) -> tuple[Dim, _Samples]:
    """For an even number of points on each element. Such positions are a window, and need no scatter."""
    half, within, taps = (call.sizes.new_dim(count, "PQR") for count in (2, copies // 2, 2))
    first = index(dim) + index(half) - 1
    part = (index((*half, *within)) + 0.5) / copies + 0.5 - index(half)
    part = where(first < 0, 1, where(first < size(dim) - 1, part, 0))
    return (*dim, *half, *within), _Samples(taps, first + index(taps), stacked([1 - part, part], taps))


@rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
def _interpolated(call: OperatorCall) -> Value:
    if not call.dtype.is_floating_point:
        raise Untranslatable("the translator has no rule for it on integers")
    dims, samples, mode = list(call.first.dims[:2]), [], _CUBIC if "cubic" in call.name else _LINEAR
    is_window = []
    for dim, length, factor in _targets(call):
        copies = _copies(call, dim, length, factor)
        is_window.append(bool(copies) and copies % 2 == 0 and mode == _LINEAR and not call["align_corners"])
        if is_window[-1]:
            new, found = _between_neighbours(call, dim, copies)
        else:
            new = call.sizes.derived_dim(length, "IJK")
            if call["align_corners"]:
                point = index(new) * ((size(dim) - 1) / apply("maximum", size(new) - 1, 1))
            else:
                point = (index(new) + 0.5) * _step(call, dim, new, factor) - 0.5
            found = _samples(call, apply("maximum", point, 0) if mode == _LINEAR else point, mode)
            found = found._replace(positions=apply("clamp", found.positions, 0, size(dim) - 1))
        dims.append(new)
        samples.append(found)
    pairs = list(zip(call.first.dims[2:], (each.positions for each in samples), is_window, strict=True))
    near = gather_or(call.first.term, [(dim, at) for dim, at, slides in pairs if not slides], 0)
    for dim, at, slides in pairs:
        near = _mirrored_at_start(near, dim, at) if slides else near
    return _blended(call, near, samples, dims)


def _mirrored_at_start(values: Term, dim: Dim, position: Term) -> Term:
    """Before the first element PyTorch reads the second. Its weight is zero, but it can spread a NaN."""
    second = gather_or(apply("detach", values), [(dim, apply("minimum", 1, size(dim) - 1))], 0)
    return where(position < 0, second, gather_or(values, [(dim, position)], 0))


def _inside(call: OperatorCall, point: Term, dim: Dim) -> Term:
    """A point moved into its dimension, as the padding asks. One on the border has no slope."""
    last = size(dim) - 1
    if call["padding_mode"] == _REFLECTION:
        low, span = (0, apply("maximum", last, 1)) if call["align_corners"] else (-0.5, size(dim))
        distance = where(point < low, low - point, point - low)
        flips = apply("floor", distance / span)
        rest, is_even = distance - flips * span, apply("==", flips, 2 * apply("floor", flips / 2))
        point = where(is_even, rest, span - rest) + low
    if call["padding_mode"] == _ZEROS:
        return where(apply("abs", point) < _FARTHEST, point, -_FARTHEST)
    return where(point > 0, where(point >= last, last, point), 0)


@rule("grid_sampler", promotes=True)
def _grid_sample(call: OperatorCall) -> Value:
    image, grid, mode = call.first, call["grid"], call["interpolation_mode"]
    batch, channels, *sides = image.dims
    call.sizes.need_elements(flat(sides))
    call.sizes.equate(call.sizes.of(grid.dims[-1]), sympy.Integer(len(sides)))
    # The grid shares the batch with the image, and none of its channels.
    spaced = image._replace(dims=(batch, channels, *[()] * (len(sides) + 1)))
    _, grid = aligned(call.recording, [spaced, grid.with_dims(1, (), count=0)])
    (batch,) = call.sizes.match([batch], grid.dims[:1])
    samples = []
    for number, dim in enumerate(sides):
        unit = gather(grid.term, {grid.dims[-1]: term(len(sides) - 1 - number)}) + 1
        point = unit / 2 * (size(dim) - 1) if call["align_corners"] else (unit * size(dim) - 1) / 2
        found = _samples(call, point if mode == _CUBIC else _inside(call, point, dim), mode)
        if mode == _CUBIC and call["padding_mode"] != _ZEROS:
            found = found._replace(positions=_integer(_inside(call, found.positions, dim)))
        samples.append(found)
    near = gather_or(image.term, [(dim, each.positions) for dim, each in zip(sides, samples, strict=True)], 0)
    return _blended(call, near, samples, (batch, channels, *grid.dims[2:-1]))
