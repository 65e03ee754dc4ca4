"""Makes a checkpoint's recomputation run the ops that its forward pass ran, and no others.

A non-reentrant checkpoint hands the tensors that the recomputation saves to the nodes of the forward pass,
by their order alone. An op saves other tensors than its original, so each call must take the same route
twice, whatever has changed in between.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from normgen.adapters.torch.private import saved_tensor_hooks
from normgen.torch.patching import private
from normgen.torch.patching.comparison import are_close, tolerances
from normgen.torch.patching.dry_run import Computation, doubles_of
from normgen.torch.patching.originals import is_patched, set_class, unpatched
from normgen.torch.patching.patched_op import PatchedOp
from normgen.torch.patching.translation import Translation
from normgen.torch.private import tree_leaves

_MARGIN = 8  # over the tolerance for samples, since a model's own values may amplify rounding


class OpCall(NamedTuple):
    """What ran for a call of a module."""

    translation: Translation
    op: PatchedOp


class Journal:
    """The calls that ran as ops in one checkpoint. It takes the place of the function that recomputes."""

    def __init__(self, recompute: Callable[..., Any]) -> None:
        self._recompute = recompute
        # By the module's id and the count of tensors saved before: the module, its class then, and what ran.
        self.calls: dict[tuple[int, int], tuple[nn.Module, type, OpCall]] = {}

    def __call__(self, *args: Any) -> Any:
        pack, restored = saved_tensor_hooks(True)[0], []
        recomputations[id(pack)] = self.calls, private.recomputation_counter(pack)
        try:
            for module, kind, _ in self.calls.values():
                if type(module) is not kind and not is_patched(type(module)):  # by `unpatch`, in between
                    restored.append((module, type(module)))
                    set_class(module, kind)
            return self._recompute(*args)
        finally:
            del recomputations[id(pack)]
            for module, kind in restored:
                set_class(module, kind)


# Those that are running, by the id of their pack hook: a journal's calls, and what counts the saved tensors.
recomputations: dict[int, tuple[dict[tuple[int, int], Any], Callable[[], int]]] = {}


def allows_ops(pack: Any) -> bool:
    """Whether an op may save through this hook. An unknown one could be another library's checkpoint."""
    return private.checkpoint_frame(pack) is not None or private.saves_on_cpu(pack)


def run_noted(
    frame: Any, module: nn.Module, entry: OpCall, run: Computation, tensors: Sequence[Tensor]
) -> Any:
    """Runs an op in a checkpoint's forward pass. `run` gives None if it has run nothing."""
    journal, saved = private.open_journal(frame, Journal)
    if (result := run(tensors)) is not None:
        journal.calls[id(module), saved] = module, type(module), entry
    return result


def replay(pack: Any, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call that ran as an op in the forward pass, and None for any other call."""
    if (recomputation := recomputations.get(id(pack))) is None:
        return None
    calls, count_saved = recomputation
    if (call := calls.get((id(module), count_saved()))) is None:
        return None
    translation, op = entry = call[2]
    tensors = translation.operands(module, args, kwargs)
    if tensors is not None and (result := op.repeat(tensors)) is not None:
        return result
    return _replay_beside_original(entry, pack, module, args, kwargs)


def _replay_beside_original(
    entry: OpCall, pack: Any, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Replays a call under a new mode, hook or setting, each of which must meet the original.

    The op runs unseen, only to give the checkpoint the tensors that its backward pass reads.
    """
    translation, saved = entry.translation, list[Tensor]()
    if not torch.is_grad_enabled():  # an earlier call, which saved nothing
        return None
    with private.without_modes():
        tensors = translation.fetch(module, args, kwargs)
        if tensors is None or not all(map(torch.is_tensor, tensors)):
            raise _changed(module)
        if not any(tensor.requires_grad for tensor in tensors):  # likewise
            return None
        is_unchanged = translation.operands(module, args, kwargs) is not None
        with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda packed: packed):
            ours = entry.op.run_once(doubles_of(tensors, translation.needy, translation.written))
    with saved_tensors_hooks(lambda tensor: None, lambda packed: packed):
        result = unpatched(type(module)).forward(module, *args, **kwargs)
    with private.without_modes():
        outputs, expected = tree_leaves(ours), tree_leaves(result)
        tolerance, _ = tolerances({tensor.dtype for tensor in (*tensors, *outputs)})
        if not (is_unchanged or are_close(outputs, expected, _MARGIN * tolerance)):
            raise _changed(module)
        for tensor in saved:
            pack(tensor)
    return result


def _changed(module: nn.Module) -> CheckpointError:
    return CheckpointError(
        f"a {type(module).__name__} computes something else in a checkpoint's recomputation than it did in "
        "the forward pass; change it only after backward has run"
    )
