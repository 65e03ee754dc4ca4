"""Swaps a model's norm modules in place, by changing nothing but their class."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from normgen.errors import CallError
from normgen.torch import modules
from normgen.torch.offload.by_hand import offloaded_forward
from normgen.torch.offload.nodes import Unmatched
from normgen.torch.offload.report import Report
from normgen.torch.offload.tracing import Operand, settings_of, tensors_of, trace

_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: modules.LayerNorm,
    nn.RMSNorm: modules.RMSNorm,
    nn.GroupNorm: modules.GroupNorm,
    nn.BatchNorm1d: modules.BatchNorm1d,
    nn.BatchNorm2d: modules.BatchNorm2d,
    nn.BatchNorm3d: modules.BatchNorm3d,
    nn.InstanceNorm1d: modules.InstanceNorm1d,
    nn.InstanceNorm2d: modules.InstanceNorm2d,
    nn.InstanceNorm3d: modules.InstanceNorm3d,
}
_FORWARD_METHODS = ("forward", "_apply_instance_norm")
_ANY_WIDTH = 8


def patch(model: nn.Module) -> Report:
    """Makes the model's norms run on normgen. Parameters, buffers, hooks and state dicts stay as they are."""
    if not isinstance(model, nn.Module):
        raise CallError(f"`patch` takes a torch.nn.Module, not {type(model).__name__}")
    report = Report()
    for name, module in model.named_modules():
        kind: Any = type(module)
        try:
            norm = _examine(module)
        except Unmatched as reason:
            if _looks_like_a_norm(module):
                report.left[name] = f"{kind.__name__}: {reason}"
        else:
            module.__class__ = _REPLACEMENTS.get(kind) or _patched_class(kind)
            report.swapped[name] = kind.__name__ + norm
    return report


def _looks_like_a_norm(module: nn.Module) -> bool:
    is_named_so = any("Norm" in base.__name__ and base.__name__[0] != "_" for base in type(module).__mro__)
    return _torch_base(type(module)) is not None or (is_named_so and not module._modules)


def _torch_base(kind: type[nn.Module]) -> type[nn.Module] | None:
    return next((base for base in kind.__mro__ if base in _REPLACEMENTS), None)


def _examine(module: nn.Module) -> str:
    """What the report adds to the class's name. Raises Unmatched if the module must be left."""
    kind, base = type(module), _torch_base(type(module))
    if hasattr(kind, "_unpatched") or isinstance(module, tuple(_REPLACEMENTS.values())):
        raise Unmatched("it runs on normgen already")
    if "forward" in vars(module):
        raise Unmatched("something has replaced this module's own forward")
    if parametrize.is_parametrized(module):
        raise Unmatched("it is parametrized; patch the model before that")
    if base is not None:
        if any(getattr(kind, name, None) is not getattr(base, name, None) for name in _FORWARD_METHODS):
            raise Unmatched("its class overrides forward")
        return ""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise Unmatched("it is lazy; run the model once, then patch it")
    if kind.__module__.startswith("torch.") or module._modules:
        raise Unmatched("normgen has no module like it")
    if sum("forward" in vars(ancestor) for ancestor in kind.__mro__ if ancestor is not nn.Module) > 1:
        raise Unmatched("its class overrides forward")
    return f" ({_probe(module)})"


def _probe(module: nn.Module) -> str:
    """The kind of norm that a module computes on an input that fits its parameters."""
    tensors = tensors_of(module)
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors.values()):
        raise Unmatched("its parameters have no shape yet")
    cpu = torch.device("cpu")
    operands = {name: Operand(tensor.shape, tensor.dtype, cpu) for name, tensor in tensors.items()}
    widths = [value for _, value in settings_of(module) if isinstance(value, tuple)]
    shape = next(iter([*(operand.shape for operand in operands.values()), *widths]), (_ANY_WIDTH,))
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise Unmatched("no input fits it")
    dtype = next((operand.dtype for operand in operands.values()), torch.float32)
    return trace(type(module), module, Operand((2, 3, *shape), dtype, cpu), operands).kind


@cache
def _patched_class(kind: type[nn.Module]) -> type[nn.Module]:
    """A subclass with the same name, since Hugging Face and FSDP look at both."""
    members: dict[str, Any] = {"_unpatched": kind, "__reduce_ex__": _reduce, "__module__": __name__}
    if base := _torch_base(kind):
        return type(kind.__name__, (kind, _REPLACEMENTS[base]), members)
    return type(kind.__name__, (kind,), members | {"forward": offloaded_forward(kind)})


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle cannot import a class that is made at run time, so it is told how to make it again."""
    return _blank, (module._unpatched,), module.__getstate__()


def _blank(kind: Any) -> nn.Module:
    return object.__new__(_patched_class(kind))
