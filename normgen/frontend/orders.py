"""Checks the memory order that an output declares."""

from collections.abc import Mapping

from normgen.diagnostics import Code, Mistake, listing, suggestion
from normgen.frontend import syntax
from normgen.ir.nodes import factors_text
from normgen.ir.op import Input, MemoryOrder, Shape, is_group, shape_axes, shape_text

ORDERS = {
    "order": "order(B, S, H, D)",
    "contiguous": "contiguous",
    "channels_last": "channels_last",
    "like_order": "like_order(x)",
}


def check_order(order: syntax.Order, shape: Shape, inputs: Mapping[str, Input]) -> MemoryOrder:
    word, names = order.word.text, [name for slot in order.slots for name in slot]
    if word not in ORDERS:
        fix = suggestion(word, ORDERS, f"write {listing(ORDERS.values(), 'or')}")
        raise Mistake(Code.BAD_SHAPE, f"unknown memory order `{word}`", order.word.span, fix)
    if word == "order":
        return _by_axes(order, tuple(name.text for name in names), shape)
    if len(names) != (word == "like_order"):
        raise Mistake(
            Code.BAD_SHAPE, f"this is not how `{word}` is written", order.span, f"write `{ORDERS[word]}`"
        )
    if word == "like_order":
        return _like(names[0], shape, inputs)
    if word == "contiguous":
        return MemoryOrder("contiguous")
    if len(shape) < 3 and not _has_group(shape):
        raise Mistake(Code.BAD_SHAPE, "`channels_last` needs three or more axes", order.span, "remove it")
    return MemoryOrder("channels_last")


def _has_group(shape: Shape) -> bool:
    return any(map(is_group, shape_axes(shape)))


def _by_axes(order: syntax.Order, axes: tuple[str, ...], shape: Shape) -> MemoryOrder:
    if sorted(axes) != sorted(shape_axes(shape)):
        message = f"an order names each axis of `{shape_text(shape)}` once"
        raise Mistake(
            Code.BAD_SHAPE, message, order.span, f"list {listing(shape_axes(shape))}, outermost first"
        )
    for slot in (slot for slot in shape if len(slot) > 1):
        if axes[axes.index(slot[0]) :][: len(slot)] != slot:
            message = f"`{factors_text(slot)}` is one dimension, so its factors lie together, in that order"
            raise Mistake(Code.BAD_SHAPE, message, order.span, "keep them so, or give each a dimension")
    return MemoryOrder("order", axes)


def _like(name: syntax.Name, shape: Shape, inputs: Mapping[str, Input]) -> MemoryOrder:
    if (model := inputs.get(name.text)) is None or model.default is not None:
        required = [each.name for each in inputs.values() if each.default is None]
        fix = suggestion(name.text, required, f"name one of {listing(required, 'or')}")
        raise Mistake(Code.BAD_SHAPE, f"`{name.text}` is no required input", name.span, fix)
    if len(model.shape) != len(shape) and not (_has_group(shape) or _has_group(model.shape)):
        message = f"`{name.text}: {shape_text(model.shape)}` has another rank than `{shape_text(shape)}`"
        raise Mistake(Code.BAD_SHAPE, message, name.span, "list the axes, as in `order(B, S, H, D)`")
    return MemoryOrder("like_order", (name.text,))
