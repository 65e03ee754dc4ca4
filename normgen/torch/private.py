"""The private names of PyTorch that the translator, `patch` and the backend share."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["FakeTensor", "TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only"]

# Contexts.
without_dispatch_modes, without_torch_function = _disable_current_modes, torch._C.DisableTorchFunction


def arguments_of(operator: Any) -> list[Any]:
    """In the schema of an ATen operator."""
    return operator._schema.arguments
