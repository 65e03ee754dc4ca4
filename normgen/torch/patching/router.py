"""Sends each call of a patched module to an op, or leaves it to the original `forward`.

The choice follows from the call and the module, never from a timing. A module's route repeats its last choice
after the least checks that keep it right, and otherwise chooses anew.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from normgen.adapters.torch.private import (
    has_function_mode,
    is_watched,
    jit_trace,
    saved_tensor_hooks,
    transforms_are_active,
)
from normgen.adapters.torch.tensors import are_plain
from normgen.torch.patching import checkpoints, private, profitability, scratch
from normgen.torch.patching.approver import Approval, Approver
from normgen.torch.patching.checkpoints import OpCall, recomputations
from normgen.torch.patching.object_proxies import MODULE_GETATTR
from normgen.torch.patching.originals import unpatched
from normgen.torch.patching.precompile import Deferred, preparation
from normgen.torch.patching.reader import PLAIN
from normgen.torch.patching.translation import Translation, translate
from normgen.torch.private import without_dispatch_modes

Route = Callable[[nn.Module, Sequence[Any], dict[str, Any]], Any]  # gives None for the original to run
_APPROVERS_KEPT = 64  # for each class
# A module whose settings keep changing would spend its time on translations.
_FREE_TRANSLATIONS, _CALLS_FOR_ANOTHER = 16, 1000

on_gpu = attrgetter("is_cuda")


@dataclass
class _History:
    """What the calls of one module have led to so far."""

    translations: int = 0
    untranslated_calls: int = 0
    was_checkpointed: bool = False  # as an op


routes: dict[int, Route] = {}  # by the module's id, since its own attributes are copied and pickled
route_of = routes.get  # with `choose` as the default
_histories: dict[int, _History] = {}  # by the module's id, for each module that has been called
_approvers: weakref.WeakKeyDictionary[type, tuple[Approver, ...]] = weakref.WeakKeyDictionary()


def forget(key: int) -> None:
    """Drops all that is kept for the module of this id."""
    routes.pop(key, None)
    if _histories.pop(key, None) and not _histories:
        scratch.release()


@contextmanager
def only_preparing() -> Iterator[Deferred]:
    """Inside, calls start their compilations and run the original."""
    preparation.deferred = Deferred()
    try:
        yield preparation.deferred
    finally:
        preparation.deferred = None


def known_approver(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Approver | None:
    for approver in _approvers.get(unpatched(type(module)), ()):
        tensors = approver.translation.operands(module, args, kwargs)
        if tensors is not None and approver.takes(tensors):
            return approver
    return None


def new_approver(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Approver:
    approver, kind = Approver(translate(module, args, kwargs)), unpatched(type(module))
    _approvers[kind] = (approver, *_approvers.get(kind, ()))[:_APPROVERS_KEPT]
    return approver


def choose(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The route of a call that no other route knows."""
    if has_function_mode() and private.is_default_device_only():
        with private.without_top_function_mode():
            return routes.get(id(module), choose)(module, args, kwargs)
    hooks = saved_tensor_hooks(True) if torch.is_grad_enabled() else None
    if hooks and not checkpoints.allows_ops(hooks[0]):
        return checkpoints.replay(hooks[0], module, args, kwargs)
    if has_function_mode():
        return None
    if preparation.deferred is not None and is_watched():  # by the mode that undoes the example's writes
        with without_dispatch_modes():
            return None if is_watched() else choose(module, args, kwargs)
    x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if x is None or type(x) not in PLAIN or is_watched() or transforms_are_active():
        return None
    history = _history(module)
    if not on_gpu(x):
        routes[id(module)] = _off_the_gpu
        return None
    if not (are_plain([x]) and x.numel()) or nn.Module.__getattr__ is not MODULE_GETATTR:
        return None
    if (approver := known_approver(module, args, kwargs)) is None:
        if not _may_translate(history):
            return None
        approver = new_approver(module, args, kwargs)
    translation = approver.translation
    if not (tensors := translation.operands(module, args, kwargs)) or not are_plain(tensors):
        return None
    if x.numel() < (floor := profitability.fewest_elements(translation, tensors[0])):
        routes[id(module)] = (_CheckpointedThreshold if history.was_checkpointed else SizeThreshold)(floor)
    elif (approval := approver.approval(module, args, kwargs, tensors)) is None:
        if approver.has_verdict(tensors):
            routes[id(module)] = _declining(translation, tensors[0])
    elif preparation.deferred is None:
        return _launch(module, translation, approval, tensors)
    return None


def _launch(
    module: nn.Module, translation: Translation, approval: Approval, tensors: Sequence[Tensor]
) -> Any:
    entry, history = OpCall(translation, approval.op), _history(module)
    routes[id(module)], run = _launching(entry, history), partial(approval.op.run, layouts=approval.layouts)
    hooks = translation.differentiates and saved_tensor_hooks(True)
    if hooks and (frame := private.checkpoint_frame(hooks[0])):
        history.was_checkpointed = True
        return checkpoints.run_noted(frame, module, entry, run, tensors)
    return run(tensors)


def _history(module: nn.Module) -> _History:
    if id(module) not in _histories:
        _histories[id(module)] = _History()
        weakref.finalize(module, forget, id(module))
    return _histories[id(module)]


def _may_translate(history: _History) -> bool:
    history.untranslated_calls += 1
    if history.translations >= _FREE_TRANSLATIONS and history.untranslated_calls < _CALLS_FOR_ANOTHER:
        return False
    history.translations, history.untranslated_calls = history.translations + 1, 0
    return True


def _off_the_gpu(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if args and type(args[0]) is Tensor and not has_function_mode() and not on_gpu(args[0]):
        return None
    return choose(module, args, kwargs)


class SizeThreshold(int):
    """The route of a module that gains only from this many elements on."""

    __slots__ = ()

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_usual = args and type(args[0]) is Tensor and not (has_function_mode() or jit_trace())
        return None if is_usual and args[0].numel() < self else choose(module, args, kwargs)


class _CheckpointedThreshold(SizeThreshold):
    """The threshold of a module that has run as an op in a checkpoint, which a recomputation bypasses."""

    __slots__ = ()

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return (choose if recomputations else super().__call__)(module, args, kwargs)


def _declining(translation: Translation, first: Tensor) -> Route:
    operands, shape, dtype = translation.operands, first.shape, first.dtype

    def route(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = None if recomputations or jit_trace() else operands(module, args, kwargs)
        is_dense = tensors and type(tensors[0]) in PLAIN and not tensors[0].is_nested
        if tensors and is_dense and tensors[0].shape == shape and tensors[0].dtype is dtype:
            return None
        return choose(module, args, kwargs)

    return route


def _launching(entry: OpCall, history: _History) -> Route:
    operands, saves, op = entry.translation.operands, entry.translation.differentiates, entry.op
    paths, keywords, finish, latest = op.paths, op.keywords, op.finish, op.paths.latest

    def under_hooks(pack: Any, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = None
        if id(pack) in recomputations and not has_function_mode():
            return checkpoints.replay(pack, module, args, kwargs)
        if frame := private.checkpoint_frame(pack):
            history.was_checkpointed = True
            if tensors := operands(module, args, kwargs):
                result = checkpoints.run_noted(frame, module, entry, op.repeat, tensors)
        elif private.saves_on_cpu(pack) and (tensors := operands(module, args, kwargs)):
            result = op.repeat(tensors)
        return choose(module, args, kwargs) if result is None else result

    def route(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal latest
        if saves and (hooks := saved_tensor_hooks(True)):
            return under_hooks(hooks[0], module, args, kwargs)
        if (tensors := operands(module, args, kwargs)) is None:
            return choose(module, args, kwargs)
        if (result := latest(tensors, keywords)) is None:
            if (result := paths.run(tensors, keywords)) is None:
                return choose(module, args, kwargs)
            latest = paths.latest
        return result if finish is None else finish(result)

    return route
