"""Caches that do not keep a dropped op alive."""

from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def cached_on_owner(function: Function) -> Function:
    """As `lru_cache`, but the results are kept on the first argument, and freed with it."""

    @wraps(function)
    def cached(owner: Any, *arguments: Any) -> Any:
        caches = vars(owner).setdefault("_caches", {})
        if function not in caches:
            caches.setdefault(function, lru_cache(4096)(partial(function, owner)))
        return caches[function](*arguments)

    return cast(Function, cached)


def forget(owner: Any) -> None:
    """For a shallow copy, which would share the results of its original."""
    vars(owner).pop("_caches", None)
