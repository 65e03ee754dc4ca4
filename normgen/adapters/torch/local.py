"""From a DTensor to this rank's tensor and back, with derivatives of any order.

PyTorch's own `to_local` and `redistribute` cut the graph of a second derivative in some releases.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from normgen.binding.view import View
from normgen.ir.dtypes import DType


@dataclass(frozen=True)
class Distribution:
    """Where ranks that do different work have copies of a tensor, each has a part of its gradient."""

    mesh: Any
    shape: tuple[int, ...]  # of the whole
    of_value: tuple[Placement, ...]
    of_gradient: tuple[Placement, ...]

    @property
    def transposed(self) -> "Distribution":
        return Distribution(self.mesh, self.shape, self.of_gradient, self.of_value)


def placed(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)


class ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, distribution: Distribution) -> Tensor:
        ctx.distribution = distribution
        return placed(tensor, distribution.of_value).to_local().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return *FromLocal.apply([ctx.distribution.transposed], [], [], *gradients), None


class FromLocal(torch.autograd.Function):
    """Writing to a DTensor leaves its local tensor's version alone, so this saves those read again."""

    @staticmethod
    def forward(
        ctx: Any,
        distributions: list[Distribution],
        read: list[DTensor],
        read_results: list[int],
        *parts: Tensor,
    ) -> tuple[DTensor, ...]:
        results = tuple(map(_whole, parts, distributions))
        ctx.distributions = distributions
        ctx.save_for_backward(*read, *(results[place] for place in read_results))
        ctx.mark_non_differentiable(
            *(of for of, part in zip(results, parts, strict=True) if not part.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        _ = ctx.saved_tensors  # raises if one was overwritten
        return None, None, None, *map(_local_gradient, gradients, ctx.distributions)


def _whole(part: Tensor, distribution: Distribution) -> DTensor:
    layout: dict[str, Any] = {
        "shape": torch.Size(distribution.shape),
        "stride": View.dense(DType.U8, distribution.shape, part.stride()).strides,
    }
    return DTensor.from_local(part.detach(), distribution.mesh, distribution.of_value, **layout)


def _local_gradient(gradient: DTensor | None, distribution: Distribution) -> Tensor | None:
    if gradient is None:
        return None
    pairs = zip(distribution.mesh.shape, distribution.of_gradient, strict=True)
    if copies := [ranks for ranks, of in pairs if of.is_partial()]:
        return ToLocal.apply(gradient, distribution) / prod(copies)
    return ToLocal.apply(gradient, distribution.transposed)
