"""Compares a contestant's results with the PyTorch formula in f32."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness.contestants import as_tuple
from benchmarks.peers.formulas import formula_of
from benchmarks.rows.row import FORWARD, Row


@dataclass(frozen=True)
class Tolerance:
    overall: float  # the error's length over the expected tensor's
    element: float  # an element's error over its magnitude plus the tensor's typical one


# By the row's dtype. An fp8 output may land one step away where the f32 values straddle a tie.
NORMGEN_TOLERANCES = {
    "f32": Tolerance(1e-4, 1e-3),
    "f16": Tolerance(5e-3, 0.03),
    "bf16": Tolerance(0.01, 0.03),
}
FP8_TOLERANCE = Tolerance(0.01, 0.15)
# Peers round between the steps of a formula, so they only have to show that they compute it.
PEER_TOLERANCE = Tolerance(0.05, float("inf"))
# A ReLU's gradient flips where its input is within rounding of zero.
OUTLIER_SHARE = 1e-5


class WrongResult(Exception):
    pass


@torch.backends.cudnn.flags(enabled=False)  # every worker would take seconds to load it
def expected(
    row: Row, direction: str, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """Forward: the outputs, then the updated running statistics. Backward: the gradients."""
    wide = {
        name: tensor.detach().to(torch.float32, copy=True) if tensor.is_floating_point() else tensor
        for name, tensor in zip(row.inputs, inputs, strict=True)
    }
    formula = formula_of(row)
    if direction == FORWARD:
        return [*as_tuple(formula(*wide.values())), *(wide[name] for name in row.names("state"))]
    sources = [wide[name].requires_grad_() for name in row.wrt]
    seeds = [cotangent.float() for cotangent in cotangents]
    return list(torch.autograd.grad(as_tuple(formula(*wide.values()))[: len(seeds)], sources, seeds))


def decoded(codes: Tensor, dtype: str) -> Tensor:
    """The values of bytes, which is how CuPy holds small floats. Those of "u8" hold two 4-bit floats too."""
    if dtype == "f8e4m3":
        return codes.view(torch.float8_e4m3fn)
    if dtype == "f8e8m0":
        return torch.exp2(codes.float() - 127)
    return _from_fp4(codes) if dtype in ("u8", "f4e2m1") else codes


def _from_fp4(pairs: Tensor) -> Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=pairs.device)
    return torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], -1).int()]


def compare(label: str, actual: Tensor, wanted: Tensor, tolerance: Tolerance) -> None:
    if actual.shape != wanted.shape:
        raise WrongResult(f"{label} has shape {list(actual.shape)}, not {list(wanted.shape)}")
    wanted = wanted.float()
    error = (actual.float() - wanted).abs_()
    length = wanted.norm()
    relative = error.norm() / length
    typical = length / wanted.numel() ** 0.5
    wrong = (error.div_(wanted.abs().add_(typical)) > tolerance.element).count_nonzero()
    overall, outliers = torch.stack([relative, wrong.float()]).tolist()  # one wait for the shared GPU
    if not overall <= tolerance.overall:  # NaN fails too
        raise WrongResult(f"{label} is off by {overall:.2g} of its length")
    if outliers > OUTLIER_SHARE * wanted.numel():
        raise WrongResult(f"{label} has {outliers:.0f} wrong elements of {wanted.numel()}")
