"""Makes the subclass that a patched module gets: its `forward` asks the router first."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normgen.adapters.torch import private
from normgen.torch.patching import router
from normgen.torch.patching.guard import is_importable
from normgen.torch.patching.metaclass import metaclass_for, show_bases_of_original
from normgen.torch.patching.originals import ORIGINAL, WRAPPER, is_patched, set_class, unpatched
from normgen.torch.patching.proxy import MISSING
from normgen.torch.translation.refusal import Untranslatable

# By the id of the original, which equals it. A class that a function has defined may hold a whole model.
_classes: weakref.WeakValueDictionary[int, type[nn.Module]] = weakref.WeakValueDictionary()
_lasting: list[type] = []  # those whose originals last too


def patched_class(kind: Any) -> type[nn.Module]:
    """The one patched subclass of a module's class. Raises Untranslatable if there can be none."""
    if is_patched(kind):
        return kind
    if (patched := _classes.get(id(kind))) is not None:
        return patched
    # torch.fx goes by the `__module__`, and Hugging Face and FSDP by the name.
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        ORIGINAL: kind,
        "__class__": property(type, _change_class),
        "__prepare_scriptable__": _before_scripting(kind),
        "__reduce_ex__": _reduce(kind),
    }
    try:
        patched = metaclass_for(kind)(kind.__name__, (kind,), members)
    except TypeError as error:
        raise Untranslatable(f"its class takes no subclass ({error})") from None
    _wrap_forward(patched)
    if is_importable(kind):
        _lasting.append(patched)
    return _classes.setdefault(id(kind), patched)


def _change_class(module: nn.Module, new: Any) -> None:
    """FSDP and parametrizations derive a class from a module's, assign it, and may cache it for others.

    That class is made a plain one, so that no plain module inherits the patch, and is patched for this one.
    """
    kind = unpatched(type(module))
    if is_patched(type(module)) and not is_patched(new):
        if any(map(is_patched, new.__bases__)):
            new.__bases__ = tuple(map(unpatched, new.__bases__))
        with suppress(Untranslatable):
            if new is not kind and issubclass(new, kind):
                new = patched_class(new)
                show_bases_of_original(new)
            elif any(new is base for base in kind.__bases__):
                new = patched_class(new)
    set_class(module, new)


def _reduce(kind: Any) -> Callable[..., Any]:
    """Pickle cannot import a class that is made at run time, so it is told how to make it again."""

    def reduce(module: nn.Module, protocol: int) -> Any:
        make, arguments, *state = kind.__reduce_ex__(module, max(protocol, 2))
        if not is_patched(own := type(module)):
            return make, arguments, *state
        return rebuild, (make, *(unpatched(own) if each is own else each for each in arguments)), *state

    return reduce


def rebuild(make: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """Makes a module as its pickle says, and patches it. Pickles name this function."""
    module = make(*arguments)
    set_class(module, patched_class(type(module)))
    return module


def _wrap_forward(patched: Any) -> None:
    """Gives a patched class its `forward`.

    TorchScript compiles the source of what that wraps, but takes names from the wrapper's globals. So the
    wrapper has the original's, and finds all that it needs in its closure.
    """
    kind = unpatched(patched)
    is_compiling, routes, original, nothing = is_dynamo_compiling, router, kind.forward, MISSING
    key, kind_of, tensor, threshold = id, type, Tensor, router.SizeThreshold
    has_mode, is_traced = private.has_function_mode, private.jit_trace

    def forward(self: nn.Module, x: Any = nothing, /, *rest: Any, **kwargs: Any) -> Any:
        # A compiler gets the original, which the `normgen` backend can fuse with its neighbours. So does a
        # module that is no longer patched, to which a library may have bound this function.
        is_ours = not is_compiling() and kind_of(self) is patched
        route: Any = routes.route_of(key(self), routes.choose) if is_ours else None
        # The usual case of `SizeThreshold`, inline: in the middle of a model, a call takes microseconds.
        is_usual = kind_of(route) is threshold and kind_of(x) is tensor
        if is_usual and not (rest or kwargs or has_mode() or is_traced()) and x.numel() < route:
            return kind.forward(self, x)
        args = () if x is nothing else (x, *rest)
        result = None if route is None else route(self, args, kwargs)
        return kind.forward(self, *args, **kwargs) if result is None else result

    scope = getattr(original, "__globals__", {})
    rescoped = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
    for name in ("forward", WRAPPER):
        type.__setattr__(patched, name, update_wrapper(rescoped, original))


def _before_scripting(kind: Any) -> Callable[..., Any]:
    def prepare(module: nn.Module) -> nn.Module:
        patched: Any = patched_class(kind)
        if patched.forward.__wrapped__ is not kind.forward:
            _wrap_forward(patched)
        return kind.__prepare_scriptable__(module) if hasattr(kind, "__prepare_scriptable__") else module

    return prepare
