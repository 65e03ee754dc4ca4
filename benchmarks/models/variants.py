"""What a worker process does for one model of the backend's benchmark."""

import functools
import gc
import multiprocessing
import os
import re
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.models.compiled_models import MODELS, Built

Figures = dict[str, Any]
BACKENDS = {"dynamo": "eager", "inductor": "inductor", "normgen": "normgen"}
ROUNDS, KERNELS_KEPT = 9, 24
_PRODUCTS = re.compile(
    r"gemm|gemv|nvjet|cutlass|xmma|flash|fmha|sdpa|wgrad|dgrad|fprop|conv(?!ert)|splitK", re.I
)
_NO_PRODUCTS = re.compile(r"^triton_(poi|red|per|for)|nchwToNhwc|nhwcToNchw|[pP]adding")

_ready: dict[str, Callable[[], Tensor]] = {}  # by variant


@functools.cache
def _built(name: str) -> Built:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return MODELS[name](False)


def _variant(name: str, variant: str) -> Any:
    model = _built(name)[0]
    if variant == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model.model)
    if variant not in BACKENDS:
        return model
    if variant == "normgen":
        import normgen.torch  # noqa: F401
    return torch.compile(model, backend=BACKENDS[variant], dynamic=False)


def use_caches(folder: str) -> None:
    """Inductor gets its default count of threads, too."""
    os.environ.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
    for variable in ("NORMGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(folder, variable)
    multiprocessing.current_process().daemon = False  # or Inductor could start no processes


def first_step(name: str, variant: str) -> tuple[float, float]:
    """Its result, which the variants should nearly share, and its seconds."""
    step = _built(name)[1]
    model = _variant(name, variant)
    torch.cuda.synchronize()
    torch.manual_seed(0)
    start = time.perf_counter()
    try:
        result = step(model).item()
    except Exception as error:
        traceback.print_exc(limit=-8)
        traceback.clear_frames(error.__traceback__)  # they hold activations
        raise
    finally:
        model.zero_grad()
        seconds = time.perf_counter() - start
        gc.collect()
        torch.cuda.empty_cache()
    if variant == "inductor":  # its idle processes would fill the host's memory
        import_module("torch._inductor.async_compile").shutdown_compile_workers()
    _ready[variant] = functools.partial(step, model)
    return result, seconds


def measure() -> dict[str, Figures]:
    """The variants take turns, since the host's speed drifts."""
    gc.freeze()  # or a full collection would now and then stall a step
    rounds = [{variant: _time(step) for variant, step in _ready.items()} for _ in range(ROUNDS)][2:]
    figures = {}
    for variant, step in _ready.items():
        host, whole = map(statistics.median, zip(*(times[variant] for times in rounds), strict=True))
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        added = torch.cuda.max_memory_allocated() - held
        figures[variant] = {"step_ms": whole, "host_ms": host, "step_gb": added / 1e9}
    torch.cuda.empty_cache()
    return figures


def start_profiler() -> None:
    """Its first use takes seconds. A process launches kernels more slowly ever after."""
    _profile(lambda: torch.zeros(1, device="cuda"))


def profile() -> dict[str, Figures]:
    figures = {variant: _profile(step) for variant, step in _ready.items()}
    torch.cuda.empty_cache()
    return figures


def _time(step: Callable[[], Tensor]) -> Sequence[float]:
    """Until the host has issued the step, and until it is done."""
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    issued = time.perf_counter()
    torch.cuda.synchronize()
    return (issued - start) * 1e3, (time.perf_counter() - start) * 1e3


def _profile(step: Callable[[], Tensor]) -> Figures:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = [event for event in profile.key_averages() if event.device_time_total]
    between = [event for event in events if _NO_PRODUCTS.search(event.key) or not _PRODUCTS.search(event.key)]
    between.sort(key=lambda event: -event.device_time_total)
    return {
        "kernels_ms": sum(event.device_time_total for event in events) / 1e3,
        "between_ms": sum(event.device_time_total for event in between) / 1e3,
        "launches": sum(event.count for event in events),
        "slowest": [
            (event.key.replace("at::native::", "")[:120], event.device_time_total / 1e3, event.count)
            for event in between[:KERNELS_KEPT]
        ],
    }
