"""What the backend needs of PyTorch's private names. Inductor takes seconds to import, so that waits."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["FakeTensor", "tree_leaves", "tree_map"]

LINALG = vars(torch._C)["_linalg"]  # the home of `torch.linalg`'s functions
without_dispatch_modes = _disable_current_modes


def register_backend(backend: Callable[..., Any], name: str) -> None:
    torch._dynamo.register_backend(backend, name=name)


def inductor_config() -> Any:
    from torch._inductor import config

    return config


def inductor_options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options(mode)


def compile_with_inductor(graph: Any, example_inputs: Any, settings: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, example_inputs, config_patches=settings)
