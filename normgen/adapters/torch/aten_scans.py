"""The language's scans as PyTorch's operators, of those that ONNX has. It has only `cumsum`."""

import torch
from torch import Tensor

from normgen.adapters.torch.aten_functions import FUNCTIONS
from normgen.ir.scans import RESTARTED_SUM, SCANS

_ANY_LENGTH = 2**31  # stands for a size that is a symbol


def scan(function: str, dim: int, results: Tensor, factors: Tensor | None = None) -> Tensor:
    """Each round combines a result with the one that lies twice as far back as in the round before."""
    if function == "cumsum":
        return results.cumsum(dim)
    length, combine, gap = results.shape[dim], FUNCTIONS[SCANS[function].primitive], 1
    places = torch.arange(length, device=results.device)
    along = places.reshape([-1 if each == dim else 1 for each in range(results.dim())])
    restarts = function == RESTARTED_SUM
    if factors is not None:
        results = results + torch.zeros_like(factors)
    while gap < (length if isinstance(length, int) else _ANY_LENGTH):
        back, has_earlier = torch.where(places >= gap, places - gap, 0), along >= gap
        earlier = results.index_select(dim, back)
        if factors is not None:
            earlier = torch.where(factors != 0, earlier, 0.0) if restarts else _times(earlier, factors)
            factors = torch.where(has_earlier, _times(factors.index_select(dim, back), factors), factors)
        results = torch.where(has_earlier, combine(earlier, results), results)
        gap *= 2
    return results


def _times(a: Tensor, b: Tensor) -> Tensor:
    """A product of factors may overflow where no result does, so infinity times zero is zero."""
    return torch.where((a * b).isnan() & ~a.isnan() & ~b.isnan(), 0.0, a * b)
