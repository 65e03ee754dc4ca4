"""Rules for what slides a window: pooling, depthwise convolutions and `unfold`."""

import math
from collections.abc import Sequence
from functools import partial
from functools import reduce as fold
from typing import Any, NamedTuple

import torch

from normgen.torch.translation.broadcasting import aligned, onto
from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.refusal import LARGE_PRODUCT, Untranslatable
from normgen.torch.translation.sizes import Dim, flat, floor_divided, ratio
from normgen.torch.translation.terms import (
    Term,
    Value,
    all_of,
    apply,
    cast,
    gather_or,
    gradient_sources,
    index,
    one_of,
    plus,
    reduce,
    size,
    spread,
    term,
    times,
    where,
)

_MOST_TAPS = 49
_EXACT_IN_F32 = 2**24


class _Window(NamedTuple):
    """Along one dimension."""

    dim: Dim
    places: Dim  # where it stands
    taps: Dim
    start: Term  # its first position, which lies before the dimension where that is padded
    dilation: int = 1
    before: int = 0  # the padding
    overhangs: bool = False  # some taps may lie outside the dimension
    length: Term | None = None  # if it varies, so that not all taps count

    def position(self, tap: Term) -> Term:
        return plus(self.start, times(tap, self.dilation)) if self.taps else self.start


def _per_dimension(call: OperatorCall, name: str, count: int, default: Any = None) -> list[Any]:
    given = call.get(name) or default
    given = list(given) if isinstance(given, list | tuple) else [given]
    return given * count if len(given) == 1 else given


def _sliding(
    call: OperatorCall, dim: Dim, taps: Dim, stride: int, padding: tuple[int, int], dilation: int = 1
) -> _Window:
    sizes, (before, after) = call.sizes, padding
    length, span = sizes.of(dim), dilation * (sizes.of(taps) - 1) + 1
    slack = before + after - span
    if call.get("ceil_mode"):  # the last window may overhang, but it starts before the end
        slack = min(slack + stride - 1, before - 1)
    count = floor_divided(length + slack, stride) + 1
    sizes.bounds += [length > 0, count > 0]
    places = dim if sizes.now(count) == length else sizes.derived_dim(count, "IJK")
    start = plus(times(index(places), stride), -before) if places else term(-before)
    return _Window(dim, places, taps, start, dilation, before, bool(before or after or call.get("ceil_mode")))


def _adaptive(call: OperatorCall, dim: Dim, wanted: Any) -> _Window:
    sizes = call.sizes
    length, count = sizes.of(dim), sizes.length(sizes.from_code(wanted))
    sizes.bounds += [length > 0, count > 0]
    if count == 1:
        return _Window((), (), dim, term(0))
    places = sizes.derived_dim(count, "IJK")
    if (step := ratio(length, count)).is_Integer:
        return _Window(dim, places, sizes.new_dim(step, "PQR"), times(index(places), int(step)))
    start = apply("//", index(places) * size(dim), size(places))
    end = apply("//", (index(places) + 1) * size(dim) + size(places) - 1, size(places))
    taps = sizes.derived_dim(floor_divided(length + count - 1, count) + 1, "PQR")
    return _Window(dim, places, taps, start, overhangs=True, length=end - start)


def _pooling_windows(call: OperatorCall) -> list[_Window]:
    if not call.dtype.is_floating_point:
        raise Untranslatable("the translator has no rule for it on integers")
    count = int(call.name.partition("pool")[2][0])
    dims = call.first.dims[-count:]
    if call.name.startswith("adaptive"):
        wanted = _per_dimension(call, "output_size", count)
        return [_adaptive(call, *pair) for pair in zip(dims, wanted, strict=True)]
    settings = zip(
        dims,
        _per_dimension(call, "kernel_size", count),
        _per_dimension(call, "stride", count, call["kernel_size"]),
        _per_dimension(call, "padding", count, 0),
        _per_dimension(call, "dilation", count, 1),
        strict=True,
    )
    return [
        _sliding(call, dim, call.sizes.new_dim(kernel, "PQR"), stride, (padding, padding), dilation)
        for dim, kernel, stride, padding, dilation in settings
    ]


def _near(call: OperatorCall, windows: Sequence[_Window], outside: float) -> Term:
    """The first operand's elements in each window."""
    moving = [each for each in windows if each.dim or each.overhangs]
    positions = [(each.dim, each.position(index(each.taps))) for each in moving]
    near = gather_or(call.first.term, positions, outside if any(of.overhangs for of in windows) else None)
    counted = [index(each.taps) < each.length for each in windows if each.length is not None]
    near = where(all_of(counted), near, outside) if counted else near
    return spread(near, _taps(windows))


def _taps(windows: Sequence[_Window]) -> Dim:
    return flat(each.taps for each in windows)


def _pooled_dims(call: OperatorCall, windows: Sequence[_Window]) -> tuple[Dim, ...]:
    dims = (*call.first.dims[: -len(windows)], *(each.places for each in windows))
    call.keep_apart(*dims, _taps(windows))
    return dims


def _divisor(call: OperatorCall, window: _Window) -> Term:
    if window.length is not None or not window.overhangs:
        return size(window.taps) if window.length is None else window.length
    end = window.start + size(window.taps)
    if call["count_include_pad"]:
        return apply("minimum", end, plus(size(window.dim), window.before)) - window.start
    return apply("minimum", end, size(window.dim)) - apply("maximum", window.start, 0)


@rule(*(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)))
def _average_pool(call: OperatorCall) -> Value:
    windows = _pooling_windows(call)
    near, dims = _near(call, windows, 0), _pooled_dims(call, windows)
    counts_all = call.get("count_include_pad") and not call["ceil_mode"]
    if call.get("divisor_override"):
        return call.result(reduce("sum", near, _taps(windows)) / call["divisor_override"], dims)
    if counts_all or not any(each.overhangs for each in windows):
        return call.result(reduce("mean", near, _taps(windows)), dims)
    divisor = fold(times, (_divisor(call, each) for each in windows))
    return call.result(reduce("sum", near, _taps(windows)) / divisor, dims)


def _chosen_tap(call: OperatorCall, near: Term, windows: Sequence[_Window]) -> Term:
    """PyTorch takes the last NaN, or else the first of the greatest elements, and never padding."""
    if not (taps := _taps(windows)):
        return term(0)
    count = call.sizes.of(taps)
    if call.sizes.example(count) >= _EXACT_IN_F32:
        raise Untranslatable("the translator has no rule for so large a window")
    call.sizes.bounds.append(count < _EXACT_IN_F32)
    place, is_greatest = index(taps) + 1.0, apply("==", near, reduce("max", near, taps))
    best = reduce("max", where(apply("!=", near, near), place, where(is_greatest, -place, -math.inf)), taps)
    chosen = apply("abs", best) - 1
    first = term(0)
    for each in windows:
        outside = apply("minimum", each.start, 0)
        skipped = -(apply("//", outside, each.dilation) if each.dilation > 1 else outside)
        first = plus(first if first.equals(0) else first * size(each.taps), skipped if each.before else 0)
    # The backward pass keeps it, so it is as narrow as can be.
    narrow = (of for of in (torch.int8, torch.int16) if count.is_number and count <= torch.iinfo(of).max)
    dtype = next(narrow, torch.int32)
    return cast(chosen if first.equals(0) else apply("maximum", chosen, first), dtype, frozenset({dtype}))


@rule(*(f"max_pool{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_with_indices")))
@rule(*(f"adaptive_max_pool{rank}d" for rank in (1, 2, 3)))
def _max_pool(call: OperatorCall) -> Value | list[Value]:
    windows = _pooling_windows(call)
    for each in (each for each in windows if each.dilation > 1):  # or a window might hold only padding
        call.sizes.bounds.append(call.sizes.of(each.dim) >= each.dilation)
        if call.sizes.example(call.sizes.of(each.dim)) < each.dilation:
            raise Untranslatable("its dilation is longer than a dimension")
    near, dims, taps = _near(call, windows, -math.inf), _pooled_dims(call, windows), _taps(windows)
    chosen = _chosen_tap(call, near, windows)
    greatest = one_of(near, taps, chosen) if gradient_sources(near) else reduce("max", near, taps)
    values = Value(greatest, dims, call.dtype)
    if call.name.endswith("d") and not call.name.startswith("adaptive"):
        return values
    position = term(0)
    for at, (dim, each) in enumerate(zip(call.first.dims[-len(windows) :], windows, strict=True)):
        tap = apply("%", apply("//", chosen, size(_taps(windows[at + 1 :]))), size(each.taps))
        position = plus(position * size(dim), each.position(tap))
    return [values, Value(position, dims, torch.int64)]


def _spreading(
    call: OperatorCall, dim: Dim, taps: Dim, stride: int, padding: int, dilation: int, extra: int
) -> tuple[Dim, Term]:
    """Of a transposed convolution: the new dimension, and the position that a tap reads, or else -1."""
    sizes = call.sizes
    length = (sizes.of(dim) - 1) * stride + dilation * (sizes.of(taps) - 1) + 1 + extra - 2 * padding
    sizes.need_elements(dim)
    places = sizes.derived_dim(length, "IJK")
    offset = plus(index(places), padding) - times(index(taps), dilation)
    is_hit = apply("==", apply("%", offset, stride), 0)
    return places, offset if stride == 1 else where(is_hit, apply("//", offset, stride), -1)


def _filters(call: OperatorCall, count: int) -> tuple[Dim, Value]:
    """The channels of a depthwise convolution's result, and its weight along those and its taps."""
    sizes, x, weight = call.sizes, call.first, call["weight"]
    channels, taps = x.dims[-count - 1], sizes.of(flat(weight.dims[2:]))
    if "transpose" in call.name:
        weight = weight.with_dims(0, flat(weight.dims[:2]), (), count=2)
    is_depthwise = sizes.example(sizes.of(channels)) == sizes.example(
        groups := sizes.from_code(call["groups"])
    )
    is_short = call.recording.takes_products and sizes.example(taps) <= _MOST_TAPS
    if not (is_depthwise and is_short and call.dtype.is_floating_point):
        raise Untranslatable(
            f"{LARGE_PRODUCT}; `trace` takes depthwise kernels of up to {_MOST_TAPS} elements"
        )
    sizes.equate(sizes.of(channels), groups)
    sizes.pin(taps)
    filters = (*channels, *sizes.new_dim(sizes.example(sizes.of(weight.dims[0]) / sizes.of(channels))))
    x = x.with_dims(len(x.dims) - count - 1, filters).with_dims(len(x.dims), *[()] * count, count=0)
    _, weight = aligned(call.recording, [x, weight.with_dims(1, *[()] * count)])
    sizes.match([filters], weight.dims[:1])
    return filters, weight


@rule(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def _depthwise_convolution(call: OperatorCall) -> Value:
    count = int(call.name[-2])
    (filters, weight), sides = _filters(call, count), call.first.dims[-count:]
    kernel, is_named = weight.dims[-count:], isinstance(call["padding"], str)
    strides, paddings, dilations, extras = (
        [0] * count
        if name == "padding" and is_named
        else list(map(int, _per_dimension(call, name, count, usual)))
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0))
    )
    if "transpose" in call.name:
        found = list(map(partial(_spreading, call), sides, kernel, strides, paddings, dilations, extras))
        places = [new for new, _ in found]
        near = gather_or(call.first.term, [(dim, at) for dim, (_, at) in zip(sides, found, strict=True)], 0)
    else:
        windows = []
        for dim, taps, stride, padding, dilation in zip(
            sides, kernel, strides, paddings, dilations, strict=True
        ):
            total = dilation * int(call.sizes.of(taps) - 1) if call["padding"] == "same" else 2 * padding
            windows.append(_sliding(call, dim, taps, stride, (total // 2, total - total // 2), dilation))
        places, near = [each.places for each in windows], _near(call, windows, 0)
    dims = (*call.first.dims[: -count - 1], filters, *places)
    call.keep_apart(*dims, *kernel)
    result = reduce("sum", near * weight.term, flat(kernel))
    if call["bias"] is not None:
        result = result + onto(call.recording, call["bias"], [filters]).term
    return call.result(result, dims)


@rule("unfold")
def _unfold(call: OperatorCall) -> Value:
    place, taps = call.place(call["dimension"]), call.sizes.derived_dim(call["size"], "PQR")
    window = _sliding(call, call.first.dims[place], taps, call["step"], (0, 0))
    dims = (*call.first.with_dims(place, window.places).dims, taps)
    return Value(_near(call, [window], 0), dims, call.dtype)


@rule("im2col")
def _patches(call: OperatorCall) -> Value:
    *batch, channels, height, width = call.first.dims
    settings = (_per_dimension(call, name, 2) for name in ("kernel_size", "stride", "padding", "dilation"))
    windows = [
        _sliding(call, dim, call.sizes.new_dim(kernel, "PQR"), stride, (padding, padding), dilation)
        for dim, kernel, stride, padding, dilation in zip((height, width), *settings, strict=True)
    ]
    dims = (*batch, (*channels, *_taps(windows)), flat(each.places for each in windows))
    near = _near(call, windows, 0)
    return Value(apply("!=", near, 0) if call.dtype is torch.bool else near, dims, call.dtype)


@rule("local_response_norm")
def _local_response_norm(call: OperatorCall) -> Value:
    if not call.dtype.is_floating_point or len(call.first.dims) < 3:
        raise Untranslatable("it takes integers, or fewer than three dimensions")
    v, channels = call.first.term, call.first.dims[1]
    window = call.sizes.new_dim(call.sizes.from_code(call["size"]))
    near = gather_or(v * v, [(channels, index(channels) + index(window) - call["size"] // 2)], 0)
    return call.result(
        v / (reduce("mean", near, window) * call["alpha"] + call["k"]) ** call["beta"], call.first.dims
    )
