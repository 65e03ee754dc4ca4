"""Compares an op with the `forward` that it was translated from, before the op is first used at a shape.

Both run on samples: the call's own values, each scaled at random, with random ones in place of zeros. So a
weight that is still zero hides no mistake, and rows that are constant do not amplify rounding.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from normgen.torch.patching.dry_run import Computation, DryRun, Original, doubles_of, dry_run

# The mean error that rounding explains, over the mean magnitude: of a result, and of a gradient.
TOLERANCES = {
    torch.float64: (1e-6, 1e-6),  # PyTorch has some constants only in f32
    torch.float32: (1e-4, 1e-3),
    torch.float16: (2**-8, 2**-6),
    torch.bfloat16: (2**-6, 2**-4),
}
_MARGIN = 4  # over the change that inputs rounded another way make to the original's own results


class Comparison:
    """The original's results on samples of one call, against which an op is then checked.

    It draws from a generator of its own, and writes to none of the operands.
    """

    def __init__(
        self,
        original: Original,
        operands: Sequence[Tensor],
        written: Sequence[int],
        *,
        with_gradients: bool,
        keeps_values: bool,
    ) -> None:
        """`keeps_values` is for code that computes positions, which other values could put out of range."""
        self._original, self._written, self._with_gradients = original, written, with_gradients
        self._generator = torch.Generator(operands[0].device).manual_seed(0)
        self._needy = [place for place, tensor in enumerate(operands) if tensor.requires_grad]
        self._varied = (
            [] if keeps_values else [at for at, of in enumerate(operands) if of.dtype in TOLERANCES]
        )
        self._cotangents: list[Tensor] = []
        with torch.inference_mode(False), torch.no_grad():
            self._samples = [
                self._sample(tensor, is_signed=place == 0) if place in self._varied else tensor
                for place, tensor in enumerate(operands)
            ]
        self.expected = self._run(original, self._samples)

    def agrees(self, op: Computation) -> bool:
        """Whether the op gives the same results, state and gradients. It waits for the device."""
        actual, expected = self._run(op, self._samples), self.expected
        if _structure(actual) != _structure(expected):
            return False
        tolerance, of_gradients = tolerances({*self._original.dtypes, *(of.dtype for of in self._samples)})
        count = len(expected.outputs) + len(expected.states)
        bounds = [
            (tolerance if place < count else of_gradients) * magnitude(tensor)
            for place, tensor in enumerate(_values(expected))
        ]
        errors = list(map(distance, _values(actual), _values(expected)))
        if _are_within(errors, bounds):
            return True
        # Where terms cancel, or a value lies on a threshold, the original is as sensitive to rounding itself.
        for step in (tolerance / 4, -tolerance / 4):
            changes = map(distance, _values(self._run(self._original, self._nudged(step))), _values(expected))
            bounds = [bound.fmax(_MARGIN * change) for bound, change in zip(bounds, changes, strict=True)]
        # And some of PyTorch's kernels round their statistics, so that the op is the nearer to the truth.
        with suppress(RuntimeError, ValueError):
            exact = _values(self._run(self._original, self._widened()))
            errors = [
                error.fmin(distance(ours, theirs.to(ours.dtype)))
                for error, ours, theirs in zip(errors, _values(actual), exact, strict=True)
            ]
        return _are_within(errors, bounds)

    def _run(self, computation: Computation, values: Sequence[Tensor]) -> DryRun:
        doubles = doubles_of(values, self._needy, self._written)
        return dry_run(computation, doubles, self._written, self._seeds if self._with_gradients else None)

    def _seeds(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Cotangents with a mean that follow the output, so that the terms through statistics count."""
        with torch.no_grad():
            self._cotangents = self._cotangents or [
                self._uniform(y, -0.5, 1).add_(y.nan_to_num().sign_(), alpha=0.5) for y in outputs
            ]
        return self._cotangents

    def _uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        noise = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        return noise.uniform_(low, high, generator=self._generator)

    def _sample(self, tensor: Tensor, is_signed: bool) -> Tensor:
        """A variation of the tensor. Zeros become positive unless `is_signed`, since it may be a variance."""
        values = _unexpanded(tensor).nan_to_num(0, 0, 0)
        torch.where(values == 0, self._uniform(values, -1 if is_signed else 0.5, 1), values, out=values)
        return _laid_like(tensor, values.mul_(self._uniform(values, 0.5, 1)))

    def _widened(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [of.detach().double() if of.dtype in TOLERANCES else of for of in self._samples]

    def _nudged(self, step: float) -> list[Tensor]:
        """The samples with relative errors up to `step`. The opposite step gives the opposite errors."""
        self._generator.manual_seed(1)
        nudged = list(self._samples)
        with torch.inference_mode(False), torch.no_grad():
            for place in self._varied:
                values = _unexpanded(nudged[place])
                changed = values.addcmul(values, self._uniform(values, -1, 1), value=step)
                nudged[place] = _laid_like(nudged[place], changed)
        return nudged


def tolerances(dtypes: set[torch.dtype]) -> tuple[float, float]:
    """The tolerances of the narrowest dtype that a computation has used."""
    return max(TOLERANCES.get(dtype, TOLERANCES[torch.float64]) for dtype in dtypes)


def are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Whether each tensor's mean error is within the tolerance. It waits for the device."""
    return list(map(_form, actual)) == list(map(_form, expected)) and _are_within(
        list(map(distance, actual, expected)), [tolerance * magnitude(tensor) for tensor in expected]
    )


def magnitude(tensor: Tensor) -> Tensor:
    """The sum of the finite absolute values. It is zero for integers, which must be equal."""
    return _total(_real(tensor).nan_to_num(0, 0, 0)) * tensor.is_floating_point()


def distance(first: Tensor, second: Tensor) -> Tensor:
    """The sum of the absolute differences, in which NaN is equal only to NaN."""
    first, second = _real(first), _real(second)
    largest = torch.finfo(first.dtype).max
    return _total(first.nan_to_num(largest).sub_(second.nan_to_num(largest)))


def _real(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.dtype in TOLERANCES else tensor.detach().double()


def _total(temporary: Tensor) -> Tensor:
    return temporary.abs_().sum(dtype=torch.promote_types(temporary.dtype, torch.float32)).double()


def _are_within(errors: Sequence[Tensor], bounds: Sequence[Tensor]) -> bool:
    verdict = torch.stack([error <= bound for error, bound in zip(errors, bounds, strict=True)]).all()
    with _may_wait(verdict):
        return bool(verdict)


@contextmanager
def _may_wait(tensor: Tensor) -> Iterator[None]:
    """Suspends `set_sync_debug_mode`, which is meant for the model's own waits."""
    if not tensor.is_cuda or not (mode := torch.cuda.get_sync_debug_mode()):
        yield
        return
    torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _form(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def _structure(run: DryRun) -> Any:
    """A run without its values. An output requires a gradient if that reaches an operand."""
    forms = [list(map(_form, tensors)) for tensors in (run.outputs, run.states, run.gradients)]
    return forms, list(map(bool, run.reached)), frozenset().union(*run.reached)


def _values(run: DryRun) -> list[Tensor]:
    return [*run.outputs, *run.states, *(gradient for gradient in run.gradients if gradient is not None)]


def _unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _laid_like(tensor: Tensor, values: Tensor) -> Tensor:
    """The values, with the tensor's strides. So the call's own kernels serve."""
    if values.shape == tensor.shape and values.stride() == tensor.stride():
        return values
    new = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _unexpanded(new).copy_(values)
    return new
