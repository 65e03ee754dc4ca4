"""The order of the whole-model benchmark's work, with stand-ins for its processes."""

import json

from benchmarks.harness import workers
from benchmarks.harness.workers import Failure
from benchmarks.models import __main__ as benchmark
from benchmarks.models import variants


def test_a_job_that_runs_out_of_memory_runs_again_alone():
    faults, ran = {"large": ["CUDA out of memory"], "huge": ["out of memory"] * 2, "wrong": ["TypeError"]}, []

    def work(job):
        ran.append(job)
        if faults.get(job):
            raise Failure(faults[job].pop())

    assert workers.side_by_side(work, ["large", "huge", "wrong", "fine"], 2).keys() == {"huge", "wrong"}
    assert ran[4:] == ["large", "huge"]


def test_each_start_is_the_first_step_of_its_process(monkeypatch, tmp_path):
    cached = set()

    class Worker:
        """A first step takes 10 s unless it is cached, and 100 more if the process has run another."""

        def __init__(self):
            self.steps = 0

        def call(self, _, function, *arguments):
            if function is not variants.first_step:
                return None
            seconds = 10 * (arguments not in cached) + 100 * self.steps
            cached.add(arguments)
            self.steps += 1
            return 0.5, seconds

        def stop(self):
            pass

    monkeypatch.setattr(benchmark, "Worker", Worker)
    run = benchmark.Run(
        benchmark.VARIANTS, ["llama", "llama_loss"], tmp_path, output := tmp_path / "figures.json"
    )
    for model in ("llama", "llama_loss", "vit"):
        run.prepare(model)
    run.time_warm_starts("llama")
    run.time_warm_starts("llama_loss")
    table, started = json.loads(output.read_text()), {"result": 0.5, "cold_s": 10, "warm_s": 0}
    assert (
        table["llama"]["inductor"] == table["llama"]["normgen"] == table["llama_loss"]["normgen"] == started
    )
    assert table["llama_loss"].keys() == {"plain", "normgen", "liger", "dynamo"}
    assert table["vit"] == {variant: {"result": 0.5} for variant in ("plain", "inductor", "normgen")}
