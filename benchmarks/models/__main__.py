"""Times whole models under the `normgen` backend, Inductor and Liger: `python -m benchmarks.models`."""

import argparse
import json
import statistics
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.harness import workers
from benchmarks.harness.workers import Failure, Worker

VARIANTS = "plain", "inductor", "normgen", "liger"
COLUMNS = {
    "step_ms": "step, ms",
    "between_ms": "between products, ms",
    "step_gb": "peak GB",
    "cold_s": "cold start, s",
    "warm_s": "warm start, s",
    "result": "result",
}
PATIENCE = 300  # seconds for a first step

Table = dict[str, dict[str, dict[str, Any]]]  # by model, variant and column


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[1:])
    parser.add_argument("--starts", action="store_true", help="time first steps too, each in a new process")
    parser.add_argument(
        "--jobs", type=int, default=3, help="models that compile at once (default: %(default)s)"
    )
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels between products")
    parser.add_argument("--json", type=Path, help="write all figures to this file")
    return parser


class Run:
    """All models compile first, a few at a time. Then each is timed alone."""

    def __init__(self, variants: Sequence[str], caches: str) -> None:
        self.table: Table = defaultdict(lambda: defaultdict(dict))
        self._variants, self._caches = variants, caches
        self._workers: dict[Worker, str] = {}
        self._alone = threading.Lock()

    def time_starts(self, model: str) -> None:
        """From empty caches, and then from those that this left. Dynamo alone is the floor."""
        compiled = [variant for variant in self._variants if variant in ("inductor", "normgen")]
        starts = [(variant, column) for variant in compiled for column in ("cold_s", "warm_s")]
        for variant, column in (*starts, ("dynamo", "warm_s")):
            if figures := self._first_step(worker := Worker(), model, variant):
                self.table[model][variant][column] = figures["first_s"]
            worker.stop()

    def prepare(self, model: str) -> None:
        """Liger rebinds functions of transformers, so it gets a process of its own."""
        from benchmarks.models.compiled_models import WITH_LIGER

        shared = Worker()
        for variant in (of for of in self._variants if of != "liger" or model in WITH_LIGER):
            worker = Worker() if variant == "liger" else shared
            if figures := self._first_step(worker, model, variant):
                self.table[model][variant] |= figures
                self._workers[worker] = model

    def measure(self) -> None:
        from benchmarks.models import variants

        for worker in self._workers:
            self._collect(worker, variants.measure)
        with ThreadPoolExecutor(len(self._workers) + 1) as threads:
            list(threads.map(lambda worker: self._collect(worker, variants.start_profiler), self._workers))
        for worker in self._workers:
            self._collect(worker, variants.profile)
        workers.stop_all(list(self._workers) or [Worker()])

    def _collect(self, worker: Worker, function: Callable[[], Any]) -> None:
        model = self._workers[worker]
        try:
            for variant, figures in (worker.call(PATIENCE, function) or {}).items():
                self.table[model][variant] |= figures
        except Failure as failure:
            print(f"{model}: FAILED, {failure}", flush=True)

    def _first_step(self, worker: Worker, model: str, variant: str, is_retry: bool = False) -> Any:
        from benchmarks.models import variants

        try:
            worker.call(PATIENCE, variants.use_caches, f"{self._caches}/{model}")
            figures = worker.call(PATIENCE, variants.first_step, model, variant)
        except Failure as failure:
            if "out of memory" in str(failure) and not is_retry:  # beside the other models
                with self._alone:
                    return self._first_step(worker, model, variant, is_retry=True)
            print(f"{model}, {variant}: FAILED, {failure}", flush=True)
            return None
        print(f"{model}, {variant}: first step in {figures['first_s']:.1f} s", flush=True)
        return figures


def _show(table: Table, profile: bool) -> None:
    print(f"\n| model | variant | {' | '.join(COLUMNS.values())} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for model, variants in table.items():
        for variant, figures in variants.items():
            cells = (f"{figures[column]:.4g}" if column in figures else "" for column in COLUMNS)
            print(f"| {model} | {variant} | {' | '.join(cells)} |")
    pairs = [(of["inductor"], of["normgen"]) for of in table.values() if {"inductor", "normgen"} <= of.keys()]
    for column in ("step_ms", "between_ms", "step_gb", "cold_s"):
        if ratios := [
            theirs[column] / ours[column] for theirs, ours in pairs if column in theirs.keys() & ours
        ]:
            mean = statistics.geometric_mean(ratios)
            print(f"Inductor over normgen, {COLUMNS[column]}: {mean:.2f} (least: {min(ratios):.2f})")
    for model, variants in table.items() if profile else ():
        for variant, figures in variants.items():
            for name, time, count in figures.get("slowest", ()):
                print(f"{model}, {variant}: {time:7.2f} ms {count:4} x {name}")


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    workers.start_server()  # before the imports below, which take seconds
    import torch

    from benchmarks.models.compiled_models import MODELS

    models = options.models or list(MODELS)
    if unknown := [model for model in models if model not in MODELS]:
        parser.error(f"no model is called {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA GPU\n")
    variants = [variant for variant in options.variants if variant != "liger" or find_spec("liger_kernel")]
    with tempfile.TemporaryDirectory() as caches, ThreadPoolExecutor(options.jobs) as threads:
        run = Run(variants, caches)
        list(threads.map(run.time_starts, models if options.starts else []))
        list(threads.map(run.prepare, models))
        run.measure()
    table = {model: run.table[model] for model in models}
    if options.json:
        options.json.write_text(json.dumps(table))
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    _show(table, options.profile)
    timed = [of for of in variants if of != "liger"]
    return 0 if all("step_ms" in table[model][variant] for model in models for variant in timed) else 1


if __name__ == "__main__":
    sys.exit(main())
