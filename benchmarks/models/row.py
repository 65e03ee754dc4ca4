"""What a worker process does for one row of the training benchmark."""

import functools
import gc
import math
import statistics
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.models.architectures import EAGER
from benchmarks.models.step import Pair, Step

LEAST_SPEEDUP = 1 / 1.01
EAGER_TARGETS = {
    ("resnet50", 256): 1.25,
    ("convnextv2", 128): 1.15,
    ("efficientnet", 128): 1.15,
    ("unet", 256): 1.25,
}
LEAST_ROUNDS = 6
FINE_ERROR = 0.002  # enough to resolve 1%
KERNELS_SHOWN = 14


class Row(NamedTuple):
    model: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model} at batch {self.batch}"

    @property
    def target(self) -> float:
        return EAGER_TARGETS.get((self.model, self.batch), LEAST_SPEEDUP)


class Times(NamedTuple):
    step_ms: float
    host_ms: float  # to issue the step


class Result(NamedTuple):
    shape: tuple[int, ...]
    swapped: int
    left: int
    plain: Times
    ours: Times
    speedup: float
    error: float


_pair = functools.cache(lambda model: Pair(EAGER[model]))


@contextmanager
def _loaded(row: Row) -> Iterator[tuple[Pair, tuple[Tensor, ...]]]:
    """Afterwards the memory of the activations goes back to the other workers, even after an error."""
    try:
        pair = _pair(row.model)
        yield pair, pair.inputs(row.batch)
    except Exception as error:
        traceback.print_exc(limit=-12)
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        gc.collect()
        gc.freeze()  # or a full collection would now and then stall a step
        torch.cuda.empty_cache()


def warm_up(row: Row) -> str:
    """Compiles what the row needs. Gives the first losses, which the two sides should nearly share."""
    with _loaded(row) as (pair, inputs):
        results = []
        for step in (pair.ours, pair.plain):
            torch.manual_seed(0)
            results.append(step(inputs))
        ours, plain = results
        if plain.is_floating_point():
            return f"loss {plain.item():.4f} plain and {ours.item():.4f} with normgen"
        return f"{(ours == plain).float().mean().item():.0%} of the tokens agree"


def compare(row: Row, seconds: float) -> Result:
    """The two take turns, each going first in every other round, so that a drifting clock cancels."""
    with _loaded(row) as (pair, inputs):
        order = [pair.plain, pair.ours]
        for step in order:
            step(inputs)
        samples: dict[Step, list[Times]] = {step: [] for step in order}
        ratios, deadline = [], time.perf_counter() + seconds
        while len(ratios) < LEAST_ROUNDS or (time.perf_counter() < deadline and not _is_settled(row, ratios)):
            for step in order:
                samples[step].append(_measure(step, inputs))
            ratios.append(samples[pair.plain][-1].step_ms / samples[pair.ours][-1].step_ms)
            order.reverse()
        plain, ours = (Times(*map(statistics.median, zip(*taken, strict=True))) for taken in samples.values())
        return Result(tuple(inputs[0].shape), *pair.norms(), plain, ours, *_median_and_error(ratios))


def _measure(step: Step, inputs: tuple[Tensor, ...]) -> Times:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    before = time.perf_counter()
    if step.trains:
        step(inputs)  # it lets the host get ahead, as it is in a training loop
        host = time.perf_counter() - before
    start.record()
    step(inputs)
    end.record()
    if not step.trains:
        host = time.perf_counter() - before
    end.synchronize()
    return Times(start.elapsed_time(end), host * 1000)


def _median_and_error(ratios: list[float]) -> tuple[float, float]:
    """The standard error comes from the median deviation, which one stalled step cannot inflate."""
    median = statistics.median(ratios)
    return median, 1.86 * statistics.median(abs(ratio - median) for ratio in ratios) / math.sqrt(len(ratios))


def _is_settled(row: Row, ratios: list[float]) -> bool:
    """A few rounds can agree by chance, so it takes more than the least to stop early."""
    speedup, error = _median_and_error(ratios)
    return len(ratios) >= 2 * LEAST_ROUNDS and error <= max(FINE_ERROR, abs(speedup - row.target) / 20)


def slowest_kernels(row: Row) -> str:
    lines = []
    with _loaded(row) as (pair, inputs):
        for title, step in (("without normgen", pair.plain), ("with normgen", pair.ours)):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                step(inputs)
                torch.cuda.synchronize()
            kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
            total = sum(kernel.self_device_time_total for kernel in kernels)
            lines.append(f"{row}, {title}: {total / 1000:.2f} ms in kernels")
            lines += [
                f"  {kernel.self_device_time_total / 1000:7.2f} ms {kernel.count:4} x {kernel.key[:80]}"
                for kernel in kernels[:KERNELS_SHOWN]
            ]
    return "\n".join(lines)
