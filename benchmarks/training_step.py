"""One variant of a training step, which lives in a worker process of its own."""

import gc
import logging
import time
import traceback
from logging.handlers import BufferingHandler
from typing import NamedTuple

import torch

from benchmarks.training_models import MODELS

WARM_UP_STEPS, TIMED_STEPS = 3, 2
COMPILE_THREADS = 4
KERNELS_SHOWN = 14


class Variant(NamedTuple):
    model: str
    compiled: bool
    normgen: bool
    everywhere: bool

    def __str__(self) -> str:
        return f"{self.model} {'compiled' if self.compiled else 'eager'}{' + normgen' * self.normgen}"


class Step:
    """Forward, backward and AdamW."""

    def __init__(self, variant: Variant) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model, self.loss = MODELS[variant.model]()
        self.optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
        self.log = BufferingHandler(capacity=1000)
        logger = logging.getLogger("normgen.torch")
        logger.setLevel(logging.INFO)
        logger.addHandler(self.log)
        if variant.normgen:
            import normgen.torch

            if not variant.compiled:
                logger.info("%s", normgen.torch.patch(model))
        if variant.compiled:
            from torch._inductor import config

            config.compile_threads = COMPILE_THREADS
            options = {"normgen.everywhere": True} if variant.normgen and variant.everywhere else None
            backend = "normgen" if variant.normgen else "inductor"
            self.loss = torch.compile(self.loss, backend=backend, options=options)

    def __call__(self) -> torch.Tensor:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


_step: Step


def build(variant: Variant) -> None:
    global _step
    _step = Step(variant)
    torch.cuda.empty_cache()


def warm_up() -> str:
    """The first losses, which the variants of a model should share, and what normgen took."""
    try:
        losses = [f"{_step().item():.3f}" for _ in range(WARM_UP_STEPS)]
    except Exception:
        traceback.print_exc(limit=-12)
        raise
    gc.collect()
    gc.freeze()  # or a full collection would now and then stall a step
    torch.cuda.empty_cache()
    return "\n".join([f"losses {' '.join(losses)}", *(record.getMessage() for record in _step.log.buffer)])


def measure() -> tuple[float, float]:
    """Milliseconds per step on the GPU, and those that the host needs to issue one."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before = time.perf_counter()
    _step()  # untimed: it lets the host get ahead, as it is in a training loop
    host = time.perf_counter() - before
    start.record()
    for _ in range(TIMED_STEPS):
        _step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / TIMED_STEPS, host * 1000


def slowest_kernels() -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _step()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    return "\n".join(
        f"  {kernel.self_device_time_total / 1000:7.2f} ms {kernel.count:4} x {kernel.key[:80]}"
        for kernel in kernels[:KERNELS_SHOWN]
    )
