"""Tensors as `op.explain` sees them. Those on the meta device count as if they had memory."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from normgen.adapters.torch.autograd import with_modes
from normgen.adapters.torch.routes import describe_tensor
from normgen.adapters.torch.tensors import Tensors, check_tensors, is_plain
from normgen.binding.jobs import Storage
from normgen.binding.signature import Arguments, Signature
from normgen.binding.view import View, alignment_of
from normgen.device.base import Device
from normgen.errors import CallError
from normgen.runtime.explain import Arrays


class _Tensors(Arrays):
    def describe(self, op: str, name: str, array: Any) -> tuple[View, Hashable, int]:
        view, memory, start = describe_tensor(op, name, array)
        if hasattr(array, "to_local") or not all(type(n) is int for n in (*view.shape, *view.strides, start)):
            raise CallError(f"{op}: `explain` needs one device's sizes as numbers, which `{name}` lacks")
        if is_plain(array):
            memory, start = None, array.data_ptr()
        return replace(view, alignment=alignment_of(start)), memory, start

    def checked(self, signature: Signature, arguments: Arguments) -> tuple[Arguments, Storage, Device | None]:
        tensors, library = signature.by_name(arguments.arrays), Tensors()
        check_tensors(signature.op.name, {f"`{name}`": tensor for name, tensor in tensors.items()})
        first = next(iter(tensors.values()))
        device = library.device_of(first) if is_plain(first) else None
        return with_modes(signature, arguments), library.storage, device


TENSORS = _Tensors()
