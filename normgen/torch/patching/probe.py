"""Finds out whether a module is a norm that translates, by trying it on inputs that fit its parameters."""

import inspect
import re
from collections.abc import Iterator
from itertools import product
from math import prod
from types import FunctionType, MethodType

import torch
from torch import nn
from torch.nn.utils import parametrize

from normgen.torch import modules
from normgen.torch.patching.classes import patched_class
from normgen.torch.patching.originals import is_patched, unpatched
from normgen.torch.patching.private import NORM_METHODS
from normgen.torch.patching.router import known_approver, new_approver
from normgen.torch.patching.translation import Translation
from normgen.torch.translation.refusal import Untranslatable

# PyTorch's norm modules, each with normgen's own.
BUILT_IN: dict[type[nn.Module], type[nn.Module]] = {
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
_NAMED = re.compile(r"norm(?!al(?!i[sz]))|GRN|FRN", re.IGNORECASE)
_ANY_WIDTH, _MOST_WIDTHS = 64, 3
_ROOTS = {"sqrt", "rsqrt", "linalg_vector_norm", "std", "layer_norm", "rms_norm", "group_norm", "batch_norm"}


class NotANorm(Untranslatable):
    """A module that the report need not name."""


def _is_named_so(module: nn.Module) -> bool:
    names = [getattr(module, "original_name", "")] if isinstance(module, torch.jit.ScriptModule) else []
    return any(map(_NAMED.search, [*names, *(base.__name__ for base in type(module).__mro__)]))


def _has_matrix(module: nn.Module) -> bool:
    shapes = (weight.shape for weight in module.parameters(False) if not nn.parameter.is_lazy(weight))
    return not _is_named_so(module) and any(sum(size > 1 for size in shape) > 1 for shape in shapes)


def validate(module: nn.Module) -> Translation | None:
    """A module's translation, or None for one of PyTorch's norms. Raises Untranslatable if it is left."""
    inner, is_named = list(module.modules())[1:], _is_named_so(module)
    has_norm, has_layers = any(map(_is_named_so, inner)), any(map(_has_matrix, inner))
    if is_named and has_layers and not (has_norm or isinstance(module, nn.Sequential)):
        raise Untranslatable("it has layers of its own, such as a projection")
    if has_layers or (has_norm and not is_named):
        raise NotANorm
    try:
        _check_class(module)
    except Untranslatable as reason:
        raise reason if is_named else NotANorm from None
    if _computes_as_built_in(type(module)) or type(module) is nn.LocalResponseNorm:
        return None
    return _first_that_fits(module, is_named)


def has_rebound_forward(module: nn.Module) -> bool:
    """Whether its `forward` attribute is only its class's method, as one that was unwrapped is."""
    own = vars(module).get("forward")
    if type(own) is not MethodType or own.__self__ is not module:
        return False
    return own.__func__ in (unpatched(type(module)).forward, patched_class(type(module)).forward)


def _computes_as_built_in(kind: type[nn.Module]) -> bool:
    base = next((base for base in kind.__mro__ if base in BUILT_IN), None)
    return bool(base) and all(getattr(kind, name, None) is getattr(base, name, None) for name in NORM_METHODS)


def _check_class(module: nn.Module) -> None:
    kind, forward = type(module), inspect.getattr_static(type(module), "forward")
    if is_patched(kind) or isinstance(module, tuple(BUILT_IN.values())):
        raise Untranslatable("it runs on normgen already")
    if ("forward" in vars(module) and not has_rebound_forward(module)) or not isinstance(
        forward, FunctionType
    ):
        raise Untranslatable("something has replaced this module's own forward")
    if parametrize.is_parametrized(module):
        raise Untranslatable("it is parametrized")
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise Untranslatable("it is lazy; run the model once, then patch it")
    if isinstance(module, nn.SyncBatchNorm):
        raise Untranslatable("it exchanges statistics with other ranks")
    is_known = isinstance(module, (*BUILT_IN, nn.LocalResponseNorm))
    is_known |= isinstance(module, nn.Sequential) and _is_named_so(module)
    if (forward.__module__ or "").startswith("torch.") and not is_known:
        raise Untranslatable("normgen has no module like it")


def _first_that_fits(module: nn.Module, is_named: bool) -> Translation:
    tensors = [*module.parameters(), *module.buffers()]
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise Untranslatable("its parameters have no shape yet") if is_named else NotANorm
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0, device="cpu"))
    refusals: list[str] = []
    for count, shape in product(_argument_counts(module), list(_shapes(module, tensors, is_named))):
        with torch.inference_mode(False), torch.enable_grad():
            arguments = [torch.empty(shape, dtype=like.dtype, device=like.device) for _ in range(count)]
            translation = (
                known_approver(module, arguments, {}) or new_approver(module, arguments, {})
            ).translation
        spec = translation.spec
        if spec and (is_named or (spec.has_root and translation.is_like_input)):
            return translation
        if not is_named and (spec or translation.refusal):
            takes_a_root = not (spec or _has_matrix(module) or _ROOTS.isdisjoint(translation.operators))
            raise Untranslatable(translation.refusal) if takes_a_root else NotANorm
        refusals += filter(None, [translation.refusal])
    reason = refusals[0] if refusals else "no input that fits its parameters was found"
    raise Untranslatable(reason) if is_named else NotANorm


def _argument_counts(module: nn.Module) -> list[int]:
    """The required ones, then one more, such as a gate."""
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [
        each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    required = max(sum(each.default is each.empty for each in positional), 1)
    return [required, required + 1][: 1 + (len(positional) > required)]


def _shapes(module: nn.Module, tensors: list[torch.Tensor], is_named: bool) -> Iterator[tuple[int, ...]]:
    settings = [value for inner in module.modules() for value in vars(inner).values()]
    shapes = [tuple(tensor.shape) for tensor in tensors if tensor.numel() > 1]
    shapes += [
        value
        for value in settings
        if isinstance(value, tuple) and value and all(type(size) is int and size > 1 for size in value)
    ]
    shapes += [(_ANY_WIDTH,), *((value,) for value in settings if type(value) is int and 1 < value < 2**16)]
    for shape in list(dict.fromkeys(shapes))[: _MOST_WIDTHS if is_named else 1]:
        width = prod(shape)
        if len(shape) > 1:
            filled = tuple(size if size > 1 else 2 + place for place, size in enumerate(shape))
            yield from (filled, (2, *filled), (2, 3, *filled))
        yield from (
            (2, 3, width),
            (2, width, 4, 6),
            (2, 4, 6, width),
            (2, width, 6),
            (2, width, 3, 4, 6),
            (2, width),
        )
