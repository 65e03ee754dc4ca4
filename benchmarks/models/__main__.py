"""Times whole models under the `normgen` backend, Inductor and Liger: `python -m benchmarks.models`."""

import argparse
import json
import statistics
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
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

# Every worker would take seconds to import these.
_LIBRARIES = "torch._dynamo", "timm", "transformers.modeling_utils", "diffusers.models.modeling_utils"

Table = dict[str, dict[str, dict[str, Any]]]  # by model, variant and column


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", help="only these")
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[1:])
    add("--starts", nargs="*", metavar="MODEL", help="time the first steps of these too, or of all")
    add("--jobs", type=int, default=3, help="models that compile at once (default: %(default)s)")
    add("--profile", action="store_true", help="list the slowest kernels between products")
    add("--json", type=Path, help="keep all figures in this file, as they come")
    return parser


class Run:
    """All models compile first, a few at a time. Then each is timed alone."""

    def __init__(
        self, variants: Sequence[str], starts: Collection[str], folder: str, output: Path | None
    ) -> None:
        self.table: Table = defaultdict(lambda: defaultdict(dict))
        self._variants, self._starts, self._folder, self._output = variants, starts, folder, output
        self._caches: dict[str, str] = {}  # by model
        self._workers: dict[Worker, str] = {}
        self._noting = threading.Lock()

    def variants_of(self, model: str) -> list[str]:
        """Where only the loss is returned, Liger is the peer."""
        from benchmarks.models.compiled_models import WITH_LIGER

        left_out = "inductor" if model in WITH_LIGER else "liger"
        return [variant for variant in self._variants if variant != left_out]

    def prepare(self, model: str) -> None:
        """Each start has a new process. The first compiler's cold one then runs all variants but Liger."""
        shared, variants = Worker(), self.variants_of(model)
        compilers = self._started(model)
        caches = self._caches[model] = tempfile.mkdtemp(dir=self._folder)
        hosts = {
            variant: Worker() if variant == "liger" else shared for variant in variants
        }  # it patches modules
        try:
            for variant in compilers[1:]:
                self._time_start(model, variant, caches, "cold_s")
            for variant in sorted(variants, key=lambda variant: variant not in compilers[:1]):
                seconds = self._first_step(hosts[variant], model, variant, caches)
                self._note(model, variant, {"cold_s": seconds} if variant in compilers[:1] else {})
        except Failure:
            workers.stop_all(list(set(hosts.values())))
            raise
        self._workers |= dict.fromkeys(hosts.values(), model)

    def time_warm_starts(self, model: str) -> None:
        """From the caches that `prepare` left, while nothing compiles. Dynamo alone is the floor."""
        for variant in (*self._started(model), "dynamo"):
            self._time_start(model, variant, self._caches[model], "warm_s")

    def _started(self, model: str) -> list[str]:
        return [
            of for of in self.variants_of(model) if of in ("inductor", "normgen") and model in self._starts
        ]

    def measure(self) -> None:
        from benchmarks.models import variants

        for worker in self._workers:
            self._collect(worker, variants.measure)
        with ThreadPoolExecutor(len(self._workers) + 1) as threads:
            list(threads.map(lambda worker: self._collect(worker, variants.start_profiler), self._workers))
        for worker in self._workers:
            self._collect(worker, variants.profile)
        workers.stop_all(list(self._workers))

    def _collect(self, worker: Worker, function: Callable[[], Any]) -> None:
        model = self._workers[worker]
        try:
            for variant, figures in (worker.call(PATIENCE, function) or {}).items():
                self._note(model, variant, figures)
        except Failure as failure:
            print(f"{model}: FAILED, {failure}", flush=True)

    def _time_start(self, model: str, variant: str, caches: str, column: str) -> None:
        worker = Worker()
        try:
            self._note(model, variant, {column: self._first_step(worker, model, variant, caches)})
        finally:
            worker.stop()

    def _first_step(self, worker: Worker, model: str, variant: str, caches: str) -> float:
        from benchmarks.models import variants

        worker.call(PATIENCE, variants.use_caches, caches)
        result, seconds = worker.call(PATIENCE, variants.first_step, model, variant)
        print(f"{model}, {variant}: first step in {seconds:.1f} s", flush=True)
        self._note(model, variant, {"result": result})
        return seconds

    def _note(self, model: str, variant: str, figures: dict[str, Any]) -> None:
        with self._noting:
            self.table[model][variant] |= figures
            if self._output:
                self._output.write_text(json.dumps(self.table))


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
    workers.start_server(_LIBRARIES)  # before the imports below, which take seconds
    import torch

    from benchmarks.models.compiled_models import MODELS

    models = options.models or list(MODELS)
    if unknown := [model for model in (*models, *(options.starts or ())) if model not in MODELS]:
        parser.error(f"no model is called {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA GPU\n")
    variants = [variant for variant in options.variants if variant != "liger" or find_spec("liger_kernel")]
    starts = () if options.starts is None else options.starts or models
    with tempfile.TemporaryDirectory() as caches:
        run = Run(variants, starts, caches, options.json)
        failures = workers.side_by_side(run.prepare, models, options.jobs)
        run.measure()
        started = [model for model in models if model in starts and model not in failures]
        failures |= workers.side_by_side(run.time_warm_starts, started, options.jobs)
    for model, failure in failures.items():
        print(f"{model}: FAILED, {failure}")
    table = {model: run.table[model] for model in models}
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    _show(table, options.profile)
    is_timed = all("step_ms" in table[model][of] for model in models for of in run.variants_of(model))
    return 0 if is_timed and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
