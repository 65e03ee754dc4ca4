"""The `forward` of a patched module whose class writes its norm out by hand, as Hugging Face's do."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from normgen.runtime.memo import remember
from normgen.torch.offload.nodes import Unmatched
from normgen.torch.offload.tracing import Operand, Traced, settings_of, tensors_of, trace

_PLAIN_TENSORS = (Tensor, nn.Parameter)


def offloaded_forward(kind: type[nn.Module]) -> Callable[..., Any]:
    """Traces the original for each new situation, so that casts, autocast and branches stay exact."""
    traces: dict[Hashable, Traced | None] = {}

    def find(module: nn.Module, x: Tensor, tensors: dict[str, Tensor]) -> Traced | None:
        operands = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (x, *tensors.values())]
        device = "cuda" if x.is_cuda else "cpu"
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (autocast, settings_of(module), *tensors, *operands)
        try:
            return traces[key]
        except TypeError:  # a setting is a tuple with something in it that could change unseen
            return None
        except KeyError:
            first, *others = (Operand(*operand) for operand in operands)
        try:
            traced = trace(kind, module, first, dict(zip(tensors, others, strict=True)))
        except Unmatched:
            traced = None
        remember(traces, key, traced)
        return traced

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A compiler gets the original, which the `normgen` backend can fuse with its neighbours.
        if not torch.compiler.is_compiling() and len(args) == 1 and not kwargs:
            x, tensors = args[0], tensors_of(self)
            is_plain = all(type(tensor) in _PLAIN_TENSORS for tensor in (x, *tensors.values()))
            if (
                is_plain
                and x.layout is torch.strided
                and not x.is_nested
                and (found := find(self, x, tensors))
            ):
                return found.op(x, *[tensors[name] for name in found.parameters])
        return kind.forward(self, *args, **kwargs)

    return forward
