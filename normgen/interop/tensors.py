"""PyTorch tensors as an array library of the runtime."""

import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.runtime.arguments import parse_dtype
from normgen.runtime.arrays import ArrayLibrary, Description, Shortcuts, register
from normgen.runtime.cuda.gpu import open_gpu
from normgen.runtime.device import Device
from normgen.runtime.view import View

TORCH_DTYPE: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.numpy.name) for dtype in DType}
DTYPE_OF_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPE.items()}
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

# What Inductor's own code allocates with: `empty_strided` on the current device, without the dispatcher.
_guards: Any = torch._C._dynamo.guards
_dispatch_modes, _jit_trace = torch._C._len_torch_dispatch_stack, torch._C._get_tracing_state


class Tensors(ArrayLibrary):
    name = "PyTorch"

    def recognises(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def device_of(self, tensor: torch.Tensor) -> Device | None:
        return open_gpu(tensor.get_device()) if tensor.is_cuda else None

    def describe(self, array: torch.Tensor) -> Description:
        if not is_plain(array):
            raise CallError(f"this {type(array).__name__} has no values in CPU or CUDA memory to read")
        dtype = DTYPE_OF_TORCH.get(array.dtype) or str(array.dtype)
        strides = tuple(stride * array.element_size() for stride in array.stride())
        return Description(dtype, tuple(array.shape), strides, array.data_ptr(), self.device_of(array))

    def identify(self, array: torch.Tensor) -> tuple[Hashable, int]:
        key: list[Hashable] = []
        addresses = identify_plain([array], key)
        return (key[0], addresses[0]) if addresses else (type(array), 0)

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def allocator(self, view: View, device: Device | None) -> Callable[[], torch.Tensor]:
        empty = _guards._empty_strided_cpu if device is None else _guards._empty_strided_cuda
        return partial(empty, view.shape, view.strides, TORCH_DTYPE[view.dtype])

    def scratch(self, count: int, device: Device, stream: int) -> tuple[Any, int]:
        owner = _guards._empty_strided_cuda((count,), (1,), torch.uint8)
        return owner, owner.data_ptr()

    def switch_to(self, device: Any) -> AbstractContextManager[Any] | None:
        return None if torch._C._cuda_getDevice() == device.ordinal else torch.cuda.device(device.ordinal)

    def shortcuts(self, device: Any) -> Shortcuts:
        names = {
            "current_device": torch._C._cuda_getDevice,
            "current_stream": torch._C._cuda_getCurrentRawStream,
        }
        return Shortcuts(
            f"current_device() != {device.ordinal}",
            f"current_stream({device.ordinal})",
            "{}.data_ptr()",
            names,
        )

    def as_numpy(self, array: torch.Tensor) -> np.ndarray:
        # `Tensor.numpy` knows no bf16 or fp8, and forbids resizing the storage ever after, which FSDP does.
        dtype, shape = DTYPE_OF_TORCH[array.dtype].numpy, tuple(array.shape)
        if not array.numel():
            return np.empty(shape, dtype)
        interface = {
            "version": 3,
            "typestr": f"|u{dtype.itemsize}",
            "shape": shape,
            "strides": tuple(stride * dtype.itemsize for stride in array.stride()),
            "data": (array.data_ptr(), False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(dtype)


register(Tensors())


def is_watched() -> bool:
    """Whether something has to see every operation: a tracer, a dispatch mode or forward-mode autograd."""
    return bool(_dispatch_modes() or _jit_trace() or forward_ad._current_level >= 0)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are simply the bytes at its address."""
    return (
        (tensor.is_cuda or tensor.is_cpu)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._is_functional_tensor(tensor)
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


def plain_shape(tensor: torch.Tensor) -> torch.Size | None:
    """None where the shape may be missing, or hold symbols."""
    return tensor.shape if type(tensor) in _PLAIN_TYPES and not tensor.is_nested else None


def identify_plain(tensors: Iterable[Any], key: list[Hashable]) -> list[int] | None:
    """The addresses, with all else that a call depends on added to `key`. None for an exotic tensor.

    Tensors with equal keys are both plain or both not, so `is_plain` is asked once for each key.
    """
    addresses = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            addresses.append(0)
            continue
        if type(tensor) not in _PLAIN_TYPES and not (isinstance(tensor, torch.Tensor) and is_plain(tensor)):
            return None
        try:
            address = tensor.data_ptr()
            layout = tensor.shape, tensor.stride(), address & 15 if address else None
        except RuntimeError:  # sparse, nested, or wrapped by torch.func
            return None
        key.append((layout, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()))
        addresses.append(address)
    return addresses


def check_traceable(op: str, what: str, tensor: Any) -> None:
    """Refuses what even PyTorch's dispatcher cannot turn into a plain tensor, or would get wrong."""
    distributed = sys.modules.get("torch.distributed.tensor")
    if not isinstance(tensor, torch.Tensor):
        fault = f"is a {type(tensor).__name__}, among PyTorch tensors; convert it with `torch.as_tensor`"
    elif distributed is not None and isinstance(tensor, distributed.DTensor):
        fault = "is a DTensor; pass its `to_local()`, with `sharded=` if an axis that the op reduces is split"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        fault = "is sparse or nested; pass a dense tensor"
    elif tensor.device.type not in ("cpu", "cuda", "meta"):
        fault = f"is on {tensor.device}; move it to the CPU or a CUDA device"
    elif tensor.dtype not in DTYPE_OF_TORCH:
        fault = f"has the dtype {tensor.dtype}; convert it to one of {', '.join(map(str, DType))}"
    elif torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        fault = "is under a `torch.func` transform, which normgen does not support; use `torch.autograd`"
    elif forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        fault = "has a tangent, but normgen has no forward-mode derivatives; use backward mode"
    else:
        return
    raise CallError(f"{op}: {what} {fault}")


def parse_out_dtype(op: str, value: Any) -> DType | None:
    if isinstance(value, torch.dtype):
        return DTYPE_OF_TORCH.get(value) or parse_dtype(op, str(value))
    return None if value is None else parse_dtype(op, value)


def view_of(tensor: torch.Tensor) -> View:
    """Without its alignment, so it suits fake tensors too, whose sizes may be symbols."""
    return View(DTYPE_OF_TORCH[tensor.dtype], tuple(tensor.shape), tuple(tensor.stride()))


def empty(view: View, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(view.shape, view.strides, dtype=TORCH_DTYPE[view.dtype], device=device)
