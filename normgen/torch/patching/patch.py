"""Swaps a model's norm modules in place, by changing their class, and swaps them back."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from normgen.errors import CallError
from normgen.torch.patching import layouts, router, speculative_compile
from normgen.torch.patching.classes import patched_class
from normgen.torch.patching.originals import set_class, unpatched
from normgen.torch.patching.probe import BUILT_IN, NotANorm, has_rebound_forward, validate
from normgen.torch.patching.warm_up import call_of, warm_up
from normgen.torch.report import Report, summary
from normgen.torch.translation.refusal import Untranslatable

_IMAGE_NORMS = nn.GroupNorm, nn.InstanceNorm2d, nn.InstanceNorm3d


def patch(model: nn.Module, *, skip: Iterable[str | type] = (), example_inputs: Any = None) -> Report:
    """Makes the model's norms run on normgen. Parameters, buffers, hooks and state dicts stay as they are.

    `skip` has classes, and patterns for module names. With `example_inputs`, the kernels of such a call and
    of its backward pass are compiled now.
    """
    _check("patch", model)
    example = None if example_inputs is None else call_of(model, example_inputs)
    skipped, report, swapped = _skipped(model, skip), Report(), {}
    convolutions = (module for module in model.modules() if isinstance(module, layouts.CONVOLUTIONS))
    nearest = next(convolutions, None)
    for name, module in model.named_modules():
        kind, nearest = type(module).__name__, module if isinstance(module, layouts.CONVOLUTIONS) else nearest
        try:
            translation = validate(module)
            if any(id(inner) in skipped for inner in module.modules()):
                raise Untranslatable("it is skipped")
            patched_class(type(module))
        except NotANorm:
            continue
        except Untranslatable as reason:
            report.left[name] = f"{kind}: {str(reason).splitlines()[0]}"
            continue
        report.swapped[name] = kind + (f" ({summary(translation.operators)})" if translation else "")
        has_groups = translation.has_groups if translation else isinstance(module, _IMAGE_NORMS)
        swapped[module] = nearest if has_groups else None
    for module, convolution in swapped.items():
        _swap(module, patched_class(type(module)))
        speculative_compile.note_width(module)
        if convolution is not None:
            layouts.follow(module, convolution)
    if example is not None:
        try:
            warm_up(model, *example)
        except BaseException:
            for module in swapped:
                _restore(module)
            raise
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched module its own class again, and each of normgen's modules PyTorch's."""
    _check("unpatch", model)
    for module in model.modules():
        _restore(module)


def _check(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise CallError(f"`{function}` takes a torch.nn.Module, not {type(model).__name__}")


def _skipped(model: nn.Module, skip: Any) -> set[int]:
    """The ids of the modules that are named, and of all inside them."""
    entries = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    named, skipped = list(model.named_modules(remove_duplicate=False)), set[int]()
    found: list[Any]
    for entry in entries:
        if isinstance(entry, type):
            found = [module for _, module in named if isinstance(module, entry)]
        elif not isinstance(entry, str):
            raise CallError(f"`skip` takes module names and classes, not {type(entry).__name__}")
        elif not (found := [module for name, module in named if fnmatchcase(name, entry)]):
            warnings.warn(f"no module's name matches {entry!r}, so it skips nothing", stacklevel=3)
        skipped.update(id(inner) for module in found for inner in module.modules())
    return skipped


def _swap(module: nn.Module, kind: type) -> None:
    if has_rebound_forward(module):
        del vars(module)["forward"]
    set_class(module, kind)


def _restore(module: nn.Module) -> None:
    kind = type(module)
    originals = {id(ours): theirs for theirs, ours in BUILT_IN.items()}  # as the first release's pickles have
    if (original := originals.get(id(kind), unpatched(kind))) is not kind:
        _swap(module, original)
    layouts.stop_following(module)
    router.forget(id(module))
