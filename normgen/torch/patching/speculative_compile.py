"""Guesses a model's next calls, so that idle cores compile their kernels while one call waits for its own.

A wrong guess costs a file in the cache. No result depends on one.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import product
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from normgen.binding.view import View
from normgen.forks import usable_cores
from normgen.runtime.definition import Definition, Views

_SHRINKINGS = 1, 2, 4  # the tensors of a network get smaller with depth
_POOLED = 4  # times as small, at the same width
_CALLS_KEPT = 32
_CORES_IN_USE = 3  # by the call's two passes and by the guessing

_widths: WeakKeyDictionary[type, deque[int]] = WeakKeyDictionary()
_calls: WeakKeyDictionary[Definition, deque[Views]] = WeakKeyDictionary()


def note_width(module: nn.Module) -> None:
    """Notes the width of a module that has just been patched."""
    widths = _widths.setdefault(type(module), deque(maxlen=_CALLS_KEPT))
    width = next((len(vector) for vector in module.parameters() if vector.dim() == 1), None)
    if width and width not in widths:
        widths.append(width)


def note_call(definition: Definition, views: Views) -> None:
    """Notes a call that has been compiled, which may come again at another batch size."""
    _calls.setdefault(definition, deque(maxlen=_CALLS_KEPT)).append(views)


def start_while_waiting(awaited: list[Future[Any]], starts: Iterator[list[Future[Any]]]) -> None:
    """Draws on `starts` for as long as something is awaited and a core is free."""
    started: set[Future[Any]] = set()
    while not all(map(Future.done, awaited)) and len(started) + _CORES_IN_USE < usable_cores():
        if (more := next(starts, None)) is None:
            break
        started = {compilation for compilation in (*started, *more) if not compilation.done()}


def likely_calls(module: nn.Module, definition: Definition, views: Views) -> Iterator[Views]:
    """The earlier calls at this one's batch size, then this one pooled, and at the widths yet to run."""
    shape = _first(views)
    earlier = [call for call in list(_calls.get(definition, ())) if len(_first(call)) == len(shape)]
    for call in earlier:
        if _first(call)[:1] != shape[:1]:
            yield _resized(call, (*shape[:1], *_first(call)[1:]), _width(call))
    if (width := _width(views)) in shape[1:]:
        seen = {width, *map(_width, earlier)}
        unseen = [other for other in list(_widths.get(type(module), ())) if other not in seen]
        for other, shrinking in (width, _POOLED), *product(unseen, _SHRINKINGS):
            yield _resized(views, _at_width(shape, shape.index(width, 1), other, shrinking), other)


def _first(views: Views) -> tuple[int, ...]:
    return next(iter(views.values())).shape


def _width(views: Views) -> int:
    return next((view.shape[0] for view in views.values() if len(view.shape) == 1), 0)


def _at_width(shape: tuple[int, ...], place: int, width: int, shrinking: int) -> tuple[int, ...]:
    sizes = [*shape[:place], width, *shape[place + 1 :]]
    for other in (other for other in reversed(range(len(sizes))) if other != place and sizes[other] > 1):
        sizes[other] = max(round(sizes[other] * prod(shape) / shrinking / prod(sizes)), min(sizes[other], 8))
    return tuple(sizes)


def _resized(views: Views, shape: tuple[int, ...], width: int) -> Views:
    shapes = {(_width(views),): (width,), _first(views): shape}
    return {
        name: View.holding(view.dtype, shapes.get(view.shape, view.shape), view.strides)
        for name, view in views.items()
    }
