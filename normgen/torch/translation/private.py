"""What the translator needs of PyTorch's private names. Importing it imports Dynamo."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.source import LocalSource
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.overrides import _get_current_function_mode_stack
from torch.utils._pytree import keystr, tree_flatten_with_path
from torch.utils._sympy.functions import CeilToInt, FloorDiv, FloorToInt, IntTrueDiv, Mod, PythonMod
from torch.utils._sympy.numbers import int_oo

__all__ = ["CeilToInt", "FloorDiv", "FloorToInt", "IntTrueDiv", "Mod", "PythonMod", "int_oo"]
__all__ += [
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "LocalSource",
    "keystr",
    "tree_flatten_with_path",
]

# Contexts.
below_autograd = torch._C._AutoDispatchBelowAutograd
set_forward_grad = torch.autograd.forward_ad._set_fwd_grad_enabled

is_forward_grad_enabled = torch._C._is_fwd_grad_enabled  # false inside an `autograd.Function`


def fake_of(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device, is_parameter: bool) -> FakeTensor:
    fake = FakeTensor(mode, meta, device)
    fake._is_param = is_parameter
    return fake


def showing_device_to(kind: type) -> AbstractContextManager[Any]:
    """A fake tensor answers `.device` by itself. In this context a function mode of that kind sees it."""
    own: Any = FakeTensor.device

    def device(fake: FakeTensor) -> torch.device:
        is_watched = any(isinstance(mode, kind) for mode in _get_current_function_mode_stack())
        getter: Any = torch.Tensor.device if is_watched else own
        return getter.__get__(fake)

    return mock.patch.object(FakeTensor, "device", property(device, own.fset))


def common_dtype(*operands: Any) -> torch.dtype:
    """The dtype that an elementwise operator promotes these tensors and numbers to."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def is_composite(operator: Any) -> bool:
    """Whether eager PyTorch runs it as other operators, each of which autocast sees."""
    return operator._can_decompose()


def above_autograd() -> AbstractContextManager[Any]:
    """Undoes `below_autograd`, so that composite operators come apart."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
