"""Fast paths of the stand-in functions, which spare a warm call their checks as well as the op's.

A path is written only for a call that passed them. Its guard pins all that they read of the tensors and
keywords, and the key holds the rest.
"""

from collections.abc import Hashable
from typing import Any

from torch.compiler import is_dynamo_compiling

from normgen.adapters.torch import call
from normgen.adapters.torch.private import is_watched
from normgen.adapters.torch.tensors import are_plain
from normgen.runtime.fastpath import FastPaths
from normgen.runtime.inspection import definition_in
from normgen.runtime.memo import remember
from normgen.runtime.operator import Operator

_paths: dict[Hashable, FastPaths] = {}


def warm(key: Hashable, tensors: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The op's result, or None."""
    if is_dynamo_compiling():
        return None
    try:
        paths = _paths[key]
    except (KeyError, TypeError):  # or a size is a symbol
        return None
    y = paths.latest(tensors, keywords)
    return paths.run(tensors, keywords) if y is None else y


def cold(op: Operator, key: Hashable, tensors: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if is_dynamo_compiling() or is_watched() or not are_plain(tensors):
        return op(*tensors, **keywords)
    remember(_paths, key, paths := _paths.get(key) or FastPaths())
    return call(definition_in(op), paths, tensors, keywords)
