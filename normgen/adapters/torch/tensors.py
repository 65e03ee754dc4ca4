"""PyTorch tensors as an array library of the runtime."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from normgen.adapters.torch import private
from normgen.adapters.torch.symbols import comparable, for_pytorch
from normgen.binding.view import View
from normgen.device.base import Device
from normgen.device.gpu import open_gpu
from normgen.errors import CallError
from normgen.ir.dtypes import DTYPE_NAMES, DType, numpy_storage
from normgen.runtime.arrays import ArrayLibrary, Description, other_alignments, register
from normgen.runtime.code import PythonCode, variables

TORCH_DTYPE: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.numpy.name + "_x2" * dtype.is_packed) for dtype in DType
}
DTYPE_OF_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPE.items()}


class Tensors(ArrayLibrary):
    name = "PyTorch"

    def recognises(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def storage(self, dtype: DType) -> DType:
        return dtype

    def device_of(self, tensor: torch.Tensor) -> Device | None:
        return open_gpu(tensor.get_device()) if tensor.is_cuda else None

    def describe(self, array: torch.Tensor) -> Description:
        if not is_plain(array):
            raise CallError(f"this {type(array).__name__} has no values in CPU or CUDA memory to read")
        dtype = DTYPE_OF_TORCH.get(array.dtype) or str(array.dtype)
        strides = tuple(stride * array.element_size() for stride in array.stride())
        return Description(dtype, tuple(array.shape), strides, array.data_ptr(), self.device_of(array))

    def allocator(self, view: View, device: Device | None) -> Callable[[], torch.Tensor]:
        allocate = private.empty_on_cpu if device is None else private.empty_on_gpu
        return partial(allocate, view.shape, view.strides, TORCH_DTYPE[view.dtype])

    def switch_to(self, device: Any) -> AbstractContextManager[Any]:
        return torch.cuda.device(device.ordinal)

    def stream_expressions(self, code: PythonCode, device: Any) -> tuple[str, str]:
        elsewhere = f"{code.name(private.current_device)}() != {device.ordinal}"
        stream = f"{code.name(private.current_stream)}({device.ordinal})"
        return "False" if torch.cuda.device_count() == 1 else elsewhere, stream

    def address_of(self, code: PythonCode, array: str) -> str:
        return f"{array}.data_ptr()"

    def write_guard(self, code: PythonCode, arrays: Mapping[int, Any]) -> None:
        firsts: dict[int, int] = {}
        for place, tensor in arrays.items():
            if (first := firsts.setdefault(id(tensor), place)) != place:
                code.give_up_if(f"array{place} is not array{first}")
        alike = code.name(private.likeness_check(arrays[place] for place in firsts.values()))
        code.give_up_if(f"not {alike}{variables('array', firsts.values())}")
        code.guard += [f"address{place} = array{place}.data_ptr()" for place in arrays]
        code.give_up_if(*other_alignments({place: tensor.data_ptr() for place, tensor in arrays.items()}))
        # FSDP frees the memory of a tensor, and leaves its shape.
        code.give_up_if(*(f"not address{place}" for place, tensor in arrays.items() if tensor.numel()))

    def write_notice(self, code: PythonCode, views: Mapping[int, View]) -> None:
        code.body.append(f"{code.name(private.increment_version)}({variables('array', views)})")

    def as_numpy(self, array: torch.Tensor) -> np.ndarray:
        # `Tensor.numpy` knows no bf16 or fp8, and forbids resizing the storage ever after, which FSDP does.
        dtype, shape = numpy_storage(DTYPE_OF_TORCH[array.dtype]).numpy, tuple(array.shape)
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


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor whose values are simply the bytes at its address."""
    return (
        isinstance(tensor, torch.Tensor)
        and (tensor.is_cuda or tensor.is_cpu)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or private.is_lazy_zero(tensor))
        and private.has_own_storage(tensor)
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


def are_plain(tensors: Sequence[Any]) -> bool:
    return all(tensor is None or is_plain(tensor) for tensor in tensors)


def has_tangent(tensor: torch.Tensor) -> bool:
    """Of the innermost transform. A batch cannot be asked, and is again once it is unwrapped."""
    return not private.is_batched(tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def is_transformed(tensor: torch.Tensor | None) -> bool:
    """Whether it has a tangent, or stands for a batch or a tensor of `torch.func`."""
    return tensor is not None and (
        private.is_wrapped(tensor) or private.is_batched_by_autograd(tensor) or has_tangent(tensor)
    )


def check_tensors(op: str, tensors: Mapping[str, Any]) -> None:
    """Refuses what even PyTorch's dispatcher cannot turn into a plain tensor."""
    for what, tensor in tensors.items():
        first, beside = next(iter(tensors.items()))
        if not isinstance(tensor, torch.Tensor):
            fault = f"is a {type(tensor).__name__}, among PyTorch tensors; convert it with `torch.as_tensor`"
        elif tensor.layout is not torch.strided or tensor.is_nested:
            fault = "is sparse or nested; pass a dense tensor"
        elif tensor.device.type not in ("cpu", "cuda", "meta"):
            fault = f"is on {tensor.device}; move it to the CPU or a CUDA device"
        elif tensor.dtype not in DTYPE_OF_TORCH:
            fault = f"has the dtype {tensor.dtype}; convert it to one of {DTYPE_NAMES}"
        elif tensor.device != beside.device:
            fault = f"is on {tensor.device}, but {first} is on {beside.device}; move one of them"
        else:
            continue
        raise CallError(f"{op}: {what} {fault}")


def view_of(tensor: torch.Tensor) -> View:
    """Without its alignment, so it suits fake tensors too, whose sizes may be symbols."""
    return View(DTYPE_OF_TORCH[tensor.dtype], comparable(tensor.shape), comparable(tensor.stride()))


def empty(view: View, beside: Sequence[Any]) -> torch.Tensor:
    device = next(tensor.device for tensor in beside if tensor is not None)
    shape, strides = for_pytorch(view.shape), for_pytorch(view.strides)
    return torch.empty_strided(shape, strides, dtype=TORCH_DTYPE[view.dtype], device=device)
