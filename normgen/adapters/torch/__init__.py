"""PyTorch: its tensors, its autograd, and the registered ops that stand for every op in its graphs."""

from typing import Any

import torch

from normgen.forks import import_module
from normgen.runtime.versions import require

require(torch)

from normgen.adapters.torch.distributed import group_of  # noqa: E402
from normgen.adapters.torch.eager import call  # noqa: E402

__all__ = ["call", "group_of", "is_compiling"]

is_compiling = torch.compiler.is_dynamo_compiling


def __getattr__(name: str) -> Any:
    """These import SymPy and Dynamo, which takes seconds."""
    if name not in ("dtensor", "explain", "registered", "routes", "traced"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
