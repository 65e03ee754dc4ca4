"""Times ResNet-50's first gradients on a cold cache: `python -m benchmarks.first_step`."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.models.architectures import EAGER
from benchmarks.models.step import DEVICE

TASK = EAGER["resnet50"]
BATCH, NEW_BATCH = 32, 64
HUNG_SECONDS = 60


class Variant(NamedTuple):
    title: str
    patched: bool = False
    examples: bool = False
    most_delay: float | None = None  # seconds later than plain


class Seconds(NamedTuple):
    importing: float
    patching: float
    first_step: float
    new_batch: float

    @property
    def to_gradients(self) -> float:
        return self.patching + self.first_step


# It is not shown. It reads the libraries from the disk, which the first of the others would pay for.
REHEARSAL = Variant("rehearsal", patched=True)
PLAIN = Variant("plain")
VARIANTS = (PLAIN, Variant("patched", True, False, 6), Variant("patched with examples", True, True, 3))


@cache
def _built() -> tuple[nn.Module, tuple[Tensor, ...], tuple[Tensor, ...]]:
    with torch.device(DEVICE):
        return TASK.build().to(DEVICE), TASK.inputs(BATCH), TASK.inputs(NEW_BATCH)


def _prepare() -> None:
    _built()
    torch.cuda.synchronize()


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(variant: Variant) -> Seconds:
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
    model, inputs, new_inputs = _built()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["NORMGEN_CACHE_DIR"] = folder
        importing = patching = 0.0
        if variant.patched:
            start = time.perf_counter()
            from normgen.torch import patch

            importing = time.perf_counter() - start
            patching = _timed(lambda: patch(model, example_inputs=inputs[:1] if variant.examples else None))
        first_step = _timed(lambda: TASK.run(model, *inputs).backward())
        model.zero_grad()
        new_batch = _timed(lambda: TASK.run(model, *new_inputs).backward())
        if variant.patched and not os.listdir(folder):
            raise RuntimeError("the patched model compiled no kernel")
    return Seconds(importing, patching, first_step, new_batch)


def _show(variant: Variant, seconds: Seconds, plain: Seconds) -> bool:
    delay = seconds.to_gradients - plain.to_gradients
    cells = [variant.title, *(f"{value:.2f}" for value in (*seconds[:3], delay, seconds.new_batch))]
    met = variant.most_delay is None or delay <= variant.most_delay
    verdict = "" if variant.most_delay is None else f"{variant.most_delay} {'met' if met else 'MISSED'}"
    print(f"| {' | '.join(cells)} | {verdict} |", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_step", description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA GPU\n")

    # Not `workers`, whose processes have imported normgen and CuPy. These build their models side
    # by side, and wait.
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC and the driver keep a cache of their own
    context = multiprocessing.get_context("spawn")
    processes = {variant: ProcessPoolExecutor(1, context) for variant in (REHEARSAL, *VARIANTS)}
    wait([process.submit(_prepare) for process in processes.values()])

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, batch {BATCH}, seconds\n")
    print(
        f"| ResNet-50 | import | patch | first step | later than plain | first step at {NEW_BATCH} | target |"
    )
    print("|---|---|---|---|---|---|---|", flush=True)
    results, met = {}, 0
    for variant, process in processes.items():
        with process:  # it has ended before the next is timed
            outcome = process.submit(_measure, variant)
        if error := outcome.exception():
            print(f"| {variant.title} | | | | | | FAILED: {type(error).__name__}: {error} |", flush=True)
        elif variant in VARIANTS:
            results[variant] = outcome.result()
            met += PLAIN in results and _show(variant, results[variant], results[PLAIN])
    return 0 if met == len(VARIANTS) else 1


if __name__ == "__main__":
    sys.exit(main())
