"""A backward pass that is itself differentiated or batched, and so runs as an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normgen.adapters.torch import private
from normgen.adapters.torch.derived import Bound, Likeness, pull_back
from normgen.adapters.torch.symbols import for_pytorch
from normgen.adapters.torch.tensors import TORCH_DTYPE, is_transformed
from normgen.binding.signature import Number, Options
from normgen.runtime.backward import Backward


def is_needed(cotangents: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() or private.transforms_are_active() or any(map(is_transformed, cotangents))


def holder_names(backward: Backward) -> list[str]:
    """The forward pass's tensors that `holder` takes, if it is needed."""
    needed = backward.held or _read_state(backward)
    return [*backward.held, *_read_state(backward), backward.wrt[0]] if needed else []


def holder(backward: Backward, tensors: Sequence[Tensor]) -> tuple[Tensor]:
    """One more tensor to save, which leads to those that a first derivative does without.

    Being saved by a node of their own, they may be overwritten as long as no higher derivative asks.
    """
    with torch.enable_grad():
        return (_hold(len(backward.held), *tensors),)


class _Holder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[:count])
        ctx.state = tensors[count:-1]
        return torch.empty(0, device="cpu")


_hold = private.direct_apply(_Holder)


def _read_state(backward: Backward) -> list[str]:
    return [name for name in backward.wrt if name in backward.op.updates and name in backward.sources]


def gradients(
    backward: Backward, saved: Sequence[Tensor], cotangents: Sequence[Any], parameters: Sequence[Number]
) -> list[Tensor]:
    """`saved` has the tensors of `kept`, and then any holder."""
    job, tensors = backward.forward, dict(zip(backward.kept, saved, strict=False))
    if len(saved) > len(tensors):
        node: Any = saved[-1].grad_fn
        tensors |= zip(backward.held, node.saved_tensors, strict=True)
        for name, leaf in zip(_read_state(backward), node.state, strict=True):
            old = leaf.clone()  # so that its gradient goes to the state
            old.detach().copy_(tensors[backward.sources[name]])
            tensors[backward.sources[name]] = old
    known = {name: tensors[source] for name, source in backward.sources.items()}
    known |= {name: tensors[name] for name in backward.read_outputs}
    likenesses = {
        name: Likeness(for_pytorch(view.shape), TORCH_DTYPE[view.dtype]) for name, view in job.views.items()
    }
    given = dict(zip(backward.outputs, cotangents, strict=True))
    forward = Bound(backward.definition, parameters, Options(deterministic=job.deterministic))
    return pull_back(
        forward, backward.wrt, likenesses, known, {name: given[name] for name in backward.differentiable}
    )
