"""Runs a module's `forward`, or its op, on doubles of a call's tensors, so that the model sees nothing of it.

Only PyTorch's kernels can say how their results lie, what they keep for backward and which calls they refuse.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from normgen.torch.patching import private
from normgen.torch.patching.originals import unpatched
from normgen.torch.private import tree_leaves, tree_map_only

Computation = Callable[[Sequence[Tensor]], Any]  # takes the operands
Cotangents = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # takes the outputs


@dataclass(frozen=True)
class DryRun:
    """What a computation gave and did. Tensors are numbered: first the operands, then the outputs."""

    outputs: Sequence[Tensor]
    states: Sequence[Tensor]  # the operands that it writes, as it left them
    gradients: Sequence[Tensor | None]  # of the operands that require one, if they were asked for
    saved: frozenset[int]  # for backward, so that the plain model cannot be overwriting them
    version_bumped: frozenset[int]
    reached: Sequence[frozenset[int]]  # for each output, the operands that its gradient goes to


class Original:
    """A module's own `forward` on the real module, as a function of the operands."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, operands: Sequence[Tensor]) -> None:
        self._module, self._arguments, self._operands = module, (args, kwargs), operands
        self.dtypes: set[torch.dtype] = set()  # of all values that it has computed

    def __call__(self, doubles: Sequence[Tensor]) -> Any:
        substitution = _Substitution(self._operands, doubles, self.dtypes)
        args, kwargs = tree_map_only(Tensor, substitution.double, self._arguments)
        with substitution:
            return unpatched(type(self._module)).forward(self._module, *args, **kwargs)


class _Substitution(TorchFunctionMode):
    """Gives every function an operand's double, and a copy of any other tensor that the code did not make."""

    def __init__(
        self, operands: Sequence[Tensor], doubles: Sequence[Tensor], dtypes: set[torch.dtype]
    ) -> None:
        super().__init__()
        self._doubles = dict(zip(map(id, operands), doubles, strict=True))
        self._own, self._dtypes = set(map(id, doubles)), dtypes

    def double(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._own:
            return tensor
        if id(tensor) not in self._doubles:
            self._doubles[id(tensor)] = copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            self._own.add(id(copy))
        return self._doubles[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.double, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._own.add(id(tensor))
            self._dtypes.add(tensor.dtype)
        return result


def doubles_of(values: Sequence[Tensor], needy: Collection[int], written: Collection[int]) -> list[Tensor]:
    """New leaves with these values. Those at the places `needy` require a gradient."""
    with torch.inference_mode(False):
        doubles = [of.detach().clone() if at in written else of.detach() for at, of in enumerate(values)]
    return [double.requires_grad_() if place in needy else double for place, double in enumerate(doubles)]


def dry_run(
    computation: Computation, doubles: Sequence[Tensor], written: Sequence[int], cotangents: Cotangents | None
) -> DryRun:
    """Runs the computation apart from any outer hooks, and with `cotangents` its backward pass too."""
    kept = set()

    def pack(tensor: Tensor) -> Tensor | None:
        kept.add(_memory(tensor))
        return tensor.detach() if cotangents else None

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
        result = computation(doubles)
    outputs = result if isinstance(result, tuple) else (result,)
    places = {id(double): place for place, double in enumerate(doubles)}
    return DryRun(
        outputs=[output.detach() for output in outputs],
        states=[doubles[place] for place in written],
        gradients=_gradients(outputs, doubles, cotangents(outputs)) if cotangents else (),
        saved=frozenset(
            place for place, tensor in enumerate((*doubles, *outputs)) if _memory(tensor) in kept
        ),
        version_bumped=frozenset(place for place in written if private.version_of(doubles[place])),
        reached=[frozenset(places.get(leaf, -1) for leaf in _leaves_behind(output)) for output in outputs],
    )


def _gradients(outputs: Sequence[Tensor], doubles: Sequence[Tensor], seeds: Sequence[Tensor]) -> Any:
    pairs = [
        (y, torch.empty_like(y).copy_(of)) for y, of in zip(outputs, seeds, strict=True) if y.requires_grad
    ]
    if not pairs:
        return ()
    roots, cotangents = zip(*pairs, strict=True)
    leaves = [double for double in doubles if double.requires_grad]
    with torch.autocast(roots[0].device.type, enabled=False):
        return torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)


def _memory(tensor: Tensor) -> StorageWeakRef:
    """A key for a tensor's storage, which stays distinct from any later one even when that is freed."""
    with private.without_modes():
        return StorageWeakRef(tensor.untyped_storage())


def _leaves_behind(output: Tensor) -> set[int]:
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
