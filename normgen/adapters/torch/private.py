"""What calls need of PyTorch's private names. Each has no public twin, or one that takes microseconds."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_all_functorch_interpreters
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from normgen.runtime.code import PythonCode

_C: Any = torch._C

# `empty_strided` on the current device, without the dispatcher, as Inductor's own code has it.
empty_on_cpu, empty_on_gpu = _C._dynamo.guards._empty_strided_cpu, _C._dynamo.guards._empty_strided_cuda
# A build without CUDA lacks these three.
is_capturing: Any
current_device, current_stream, is_capturing = (
    getattr(_C, f"_cuda_{name}", None)
    for name in ("getDevice", "getCurrentRawStream", "isCurrentStreamCapturing")
)
always_deterministic = _C._get_deterministic_algorithms
increment_version = _C._increment_version
has_function_mode = _C._is_torch_function_mode_enabled
is_wrapped = _C._functorch.is_functorch_wrapped_tensor
transforms_are_active = _C._are_functorch_transforms_active
is_batched = _C._functorch.is_batchedtensor
is_batched_by_autograd = _C._functorch.is_legacy_batchedtensor
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # whether this backward pass may run again
is_lazy_zero = torch.Tensor._is_zerotensor
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks  # takes True, and may give None
_dispatch_modes, jit_trace = _C._len_torch_dispatch_stack, _C._get_tracing_state


def is_watched() -> bool:
    """Whether something has to see every operation: a tracer, a dispatch mode or forward-mode autograd."""
    return bool(_dispatch_modes() or jit_trace() or forward_ad._current_level >= 0)


def watched_conditions(code: PythonCode) -> list[str]:
    """`is_watched`, spelt out."""
    level = f"{code.name(forward_ad)}._current_level >= 0"
    return [f"{code.name(_dispatch_modes)}()", f"{code.name(jit_trace)}()", level]


def is_functional(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor) or torch._is_functional_tensor(tensor)


def with_batch_outside(tensor: torch.Tensor, level: int) -> torch.Tensor | None:
    """If it `is_batched_by_autograd` at that level, the tensor with the batch as its first dimension."""
    whole = torch._remove_batch_dim(tensor, level, 0, 0)
    return whole if whole.shape[0] else None


def with_batch_inside(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def levels_with_different_randomness() -> set[int]:
    """Of the calls of `vmap` that are under way."""
    maps = (each for each in retrieve_all_functorch_interpreters() if isinstance(each, VmapInterpreter))
    return {each.level() for each in maps if each.randomness() == "different"}


def levels_of(tensor: torch.Tensor) -> set[int]:
    """Of the transforms that have wrapped it."""
    if not is_wrapped(tensor):
        return set()
    return {_C._functorch.maybe_get_level(tensor), *levels_of(_C._functorch.get_unwrapped(tensor))}


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def has_own_storage(tensor: torch.Tensor) -> bool:
    return _C._has_storage(tensor) and not (is_functional(tensor) or is_wrapped(tensor))


def likeness_check(tensors: Iterable[torch.Tensor]) -> Callable[..., bool]:
    """Compares types, dispatch keys, dtypes, devices, layouts and `requires_grad` of distinct tensors."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def direct_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` spends microseconds on torch.func, whose tensors never get to an eager call.

    The node's own `apply` is spared too, which looks for `backward` on every call.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def bypass_dispatcher(overload: Any, around: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Makes a registered op call `around(dispatch)`."""
    overload._op = around(overload._op)


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without an operation that a dispatch mode would see."""
    return torch.Tensor._make_subclass(torch.Tensor, tensor)


def keep_in_order(overload: Any) -> None:
    """No compiler drops a call of this registered op, or moves it past another such."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(overload, effects._EffectType.ORDERED)


def process_group(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def autocast_widens(function: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(f"aten::{function}", "AutocastCUDA")


def pin_offset(tensor: torch.Tensor) -> None:
    """Inductor takes the symbolic offset of a view that a custom op writes for 0, so it must be a number."""
    offset: Any = tensor.storage_offset()
    if isinstance(offset, torch.SymInt) and is_functional(tensor) and tensor._base is not None:
        node: Any = offset.node
        for symbol in sorted(node.expr.free_symbols, key=str):
            node.shape_env.evaluate_expr(symbol)


@cache
def let_inductor_write_e8m0() -> None:
    """It passes over all nodes with that dtype, even where it turns our ops that write back into calls."""
    from torch._inductor import pattern_matcher

    patched: Any = pattern_matcher
    is_passed_over = patched.fallback_node_due_to_unsupported_type

    def unless_ours(node: Any, *arguments: Any, **keywords: Any) -> bool:
        is_ours = any(getattr(first, "namespace", None) == "normgen" for first in node.args[:1])
        return not is_ours and is_passed_over(node, *arguments, **keywords)

    patched.fallback_node_due_to_unsupported_type = unless_ours
