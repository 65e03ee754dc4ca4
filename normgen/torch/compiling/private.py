"""What the backend needs of PyTorch's private names. Inductor takes seconds to import, so that waits."""

from collections.abc import Callable
from typing import Any

import torch

LINALG = vars(torch._C)["_linalg"]  # the home of `torch.linalg`'s functions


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
