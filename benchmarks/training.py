"""Times whole training steps with and without normgen: `python -m benchmarks.training`."""

import argparse
import math
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import torch

from benchmarks import training_step
from benchmarks.training_models import MODELS
from benchmarks.training_step import Variant
from benchmarks.workers import Failure, Worker, stop_all

LEAST_SPEEDUP = 1 / 1.01
LEAST_SPEEDUPS = {("unet", False): 1.25}
LEAST_ROUNDS = 8
CALL_SECONDS = 30

# All sixteen variants' activations would not fit at once, and the eager ones are soon done.
_eager_turns = threading.Semaphore(2)


def prepare(variant: Variant, worker: Worker, seconds: float) -> bool:
    start = time.perf_counter()
    try:
        worker.call(seconds, training_step.build, variant)
        with nullcontext() if variant.compiled else _eager_turns:
            notes = worker.call(seconds - (time.perf_counter() - start), training_step.warm_up)
    except Failure as failure:
        worker.stop()
        print(f"{variant}: FAILED, {failure}", flush=True)
        return False
    print(f"{variant}: ready in {time.perf_counter() - start:.0f} s, {notes}", flush=True)
    return True


def compare(variant: Variant, plain: Worker, ours: Worker, seconds: float, profile: bool) -> bool:
    """Prints one row, and says whether it meets its target."""
    # The two take turns, each going first in every other round, so that a drifting clock cancels.
    samples: dict[Worker, list[tuple[float, float]]] = {plain: [], ours: []}
    for worker in samples:
        worker.call(CALL_SECONDS, training_step.measure)
    order, deadline = [plain, ours], time.perf_counter() + seconds
    while len(samples[ours]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        for worker in order:
            samples[worker].append(worker.call(CALL_SECONDS, training_step.measure))
        order.reverse()

    ratios = [theirs[0] / own[0] for theirs, own in zip(samples[plain], samples[ours], strict=True)]
    speedup = statistics.median(ratios)
    # The standard error of a median, from the median deviation, which one stalled step cannot inflate.
    error = 1.86 * statistics.median(abs(ratio - speedup) for ratio in ratios) / math.sqrt(len(ratios))
    (plain_ms, plain_host), (our_ms, our_host) = (
        map(statistics.median, zip(*taken, strict=True)) for taken in samples.values()
    )
    met = speedup >= LEAST_SPEEDUPS.get((variant.model, variant.compiled), LEAST_SPEEDUP)
    print(
        f"| {variant.model} | {'compiled' if variant.compiled else 'eager'} | {plain_ms:.2f} | {our_ms:.2f} "
        f"| {speedup:.3f} ± {error:.3f} | {plain_host:.0f}, {our_host:.0f} | {'met' if met else 'MISSED'} |",
        flush=True,
    )
    if profile or not met:
        for title, worker in (("without normgen", plain), ("with normgen", ours)):
            with suppress(Failure):
                print(f"{title}:\n{worker.call(CALL_SECONDS, training_step.slowest_kernels)}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--eager-only", action="store_true", help="skip torch.compile")
    parser.add_argument("--everywhere", action="store_true", help="offload what the backend would leave")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels of every row")
    parser.add_argument("--seconds", type=float, default=3, help="of timing for each row")
    parser.add_argument("--patience", type=float, default=150, help="seconds that a variant may prepare")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA GPU\n")

    workers = {
        Variant(model, compiled, normgen, options.everywhere): Worker()
        for compiled in ([False] if options.eager_only else [False, True])
        for model in dict.fromkeys(options.models)
        for normgen in (False, True)
    }
    with ThreadPoolExecutor(len(workers)) as threads:
        outcomes = threads.map(lambda variant: prepare(variant, workers[variant], options.patience), workers)
        ready = {variant for variant, prepared in zip(workers, outcomes, strict=True) if prepared}

    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, milliseconds per step\n")
    print("| model | mode | PyTorch | normgen | speed-up | host time of each | target |")
    print("|---|---|---|---|---|---|---|", flush=True)
    succeeded = ready == set(workers)
    for variant in (variant for variant in workers if variant.normgen):
        baseline = variant._replace(normgen=False)
        pair = workers[baseline], workers[variant]
        try:
            if {baseline, variant} <= ready:
                succeeded &= compare(variant, *pair, options.seconds, options.profile)
        except Failure as failure:
            succeeded = False
            print(f"{variant}: FAILED, {failure}", flush=True)
        stop_all(pair)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
