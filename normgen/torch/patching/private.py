"""The private names of PyTorch that only `patch` needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils import checkpoint
from torch.utils._device import DeviceContext

from normgen.torch.private import without_dispatch_modes, without_torch_function

_C: Any = torch._C
_Hook = Callable[..., Any]

# Keys of a module's `__dict__`.
PARAMETERS = "_parameters"
REGISTRIES = PARAMETERS, "_buffers", "_modules"
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
NORM_METHODS = "forward", "_apply_instance_norm"  # in which PyTorch's norm modules compute

OPERATOR_NAMESPACES = _C._VariableFunctions, _C._nn, _C._linalg, _C._special
OPERATOR_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
traceable_assert = torch._assert
is_any_autocast_enabled = _C._is_any_autocast_enabled

without_top_function_mode = _pop_mode_temporarily


@contextmanager
def without_modes() -> Iterator[None]:
    with without_dispatch_modes(), without_torch_function():
        yield


def is_default_device_only() -> bool:
    """Whether the only function mode is that of a default device."""
    return [type(mode) for mode in _get_current_function_mode_stack()] == [DeviceContext]


def version_of(tensor: Tensor) -> int:
    return tensor._version


def _code_of_pack_hook(hooks: Any, *closure: str) -> CodeType | None:
    """Of the function that a class of saved-tensor hooks defines, if it closes over these names."""
    constants = getattr(getattr(hooks.__init__, "__code__", None), "co_consts", ())
    codes = (each for each in constants if isinstance(each, CodeType) and each.co_name.startswith("pack"))
    return next((code for code in codes if set(closure) <= set(code.co_freevars)), None)


def _closed_over(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


_TO_CPU = _code_of_pack_hook(torch.autograd.graph.save_on_cpu)
# A checkpoint is recognized only if its recomputation can be followed too.
_CHECKPOINT = _code_of_pack_hook(
    getattr(checkpoint, "_recomputation_hook", None), "target_frame_ref", "gid"
) and _code_of_pack_hook(getattr(checkpoint, "_checkpoint_hook", None), "frame")
_FRAME = _CHECKPOINT.co_freevars.index("frame") if _CHECKPOINT else 0


def saves_on_cpu(pack: _Hook) -> bool:
    return getattr(pack, "__code__", False) is _TO_CPU


def checkpoint_frame(pack: Any) -> Any:
    """PyTorch's record of the non-reentrant checkpoint whose forward pass has this pack hook, or None."""
    return pack.__closure__[_FRAME].cell_contents if getattr(pack, "__code__", False) is _CHECKPOINT else None


def open_journal(frame: Any, journal: type) -> tuple[Any, int]:
    """Has a checkpoint recompute through `journal(function)`. Gives that, and the count of saved tensors."""
    if type(frame.recompute_fn) is not journal:
        frame.recompute_fn = journal(frame.recompute_fn)
    return frame.recompute_fn, len(frame.weak_holders)


def recomputation_counter(pack: _Hook) -> Callable[[], int]:
    """Counts the tensors that the recomputation with this pack hook has saved so far."""
    while hasattr(pack, "__wrapped__"):
        pack = pack.__wrapped__
    counts = _closed_over(pack, "target_frame_ref")().recomp_counter
    return partial(counts.__getitem__, _closed_over(pack, "gid"))
