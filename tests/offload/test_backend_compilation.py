"""The backend plans a graph's kernels side by side, keeps the plans, and shows a long wait."""

import cProfile
import logging
import sys
import time
from concurrent.futures import Future

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import normgen
from normgen import pipeline
from normgen.binding.signature import Options
from normgen.binding.view import View
from normgen.ir.dtypes import DType
from normgen.runtime import planners as planning
from normgen.runtime.planners import Planners
from normgen.schedule.pattern import classify
from normgen.schedule.target import Target
from normgen.store import results
from normgen.torch.compiling import boundaries, costs, layouts, logits, progress, sites
from normgen.torch.compiling.compilation import Compilation
from normgen.torch.compiling.definitions import RegionDefinition
from normgen.torch.compiling.modes import Modes, note_modes
from normgen.torch.compiling.nodes import EXAMPLE
from normgen.torch.compiling.programs import Savings
from normgen.torch.compiling.rewrite import Settings, rewrite
from normgen.torch.compiling.traits import traits_of
from tests.heap import without_collections
from tests.offload.compiling import check
from tests.offload.support import random

TARGET = Target.of(90)


def backward_job():
    definition = RegionDefinition(normgen.std.layer_norm.__doc__, Savings(1, (), ()))
    views = {"x": View.dense(DType.BF16, (4096, 768)), "weight": View.dense(DType.F32, (768,))}
    return definition, definition.backward_job(
        definition.forward_job(views, [1e-5], Options(("x", "weight")))
    )


def test_another_process_makes_the_same_plan_and_this_one_stands_in_if_it_dies(monkeypatch):
    _, job = backward_job()
    arguments = job.program, classify(job.program, job.geometry, False), TARGET, None
    expected, own, build = pipeline.build(*arguments).steps, [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *given: own.append(given) or build(*given))
    with Planners(1) as planners:
        planners.expect(100)
        assert planners.build(*arguments).steps == expected and not own
        (process,) = planners._processes
        process.kill()
        assert planners.build(*arguments).steps == expected and own
    assert process.returncode is not None
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with Planners(1) as planners:
        planners.expect(100)
        assert planners.build(*arguments).steps == expected


@pytest.mark.parametrize(
    "start, plans_here",
    [
        ("print('Loaded the settings of this site', end='')", False),
        ("import normgen.store.results as results; results.EDITION = 'upgraded meanwhile'", True),
    ],
)
def test_a_process_may_print_as_it_starts_but_not_be_another_normgen(start, plans_here, monkeypatch):
    _, job = backward_job()
    arguments = job.program, classify(job.program, job.geometry, False), TARGET, None
    expected, own, build = pipeline.build(*arguments).steps, [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *given: own.append(given) or build(*given))
    monkeypatch.setattr(planning, "_START", planning._START.replace("from ", f"{start}; from "))
    with Planners(1) as planners:
        planners.expect(100)
        assert planners.build(*arguments).steps == expected and bool(own) == plans_here


def test_no_process_starts_after_the_end():
    with Planners(1) as planners:
        pass
    planners.expect(100)  # as a thread does that was still at work on Ctrl-C
    assert not planners._processes


def test_a_move_between_gpus_is_not_taken_for_one_that_does_nothing(monkeypatch):
    # Where there is a GPU, a fake tensor would allocate on its device, and there may be no second one.
    monkeypatch.setattr(fake_tensor, "init_gpu_context", lambda device: None)

    def traits(source):
        graph, mode = torch.fx.Graph(), FakeTensorMode()
        y = graph.call_method("to", (x := graph.placeholder("x"), "cuda:1"))
        for node, index in ((x, source), (y, 1)):
            node.meta[EXAMPLE] = FakeTensor(mode, torch.empty(8, device="meta"), torch.device("cuda", index))
        note_modes(graph, Modes.current())
        return traits_of(y)

    assert traits(1).returns_operand and not traits(0).returns_operand


def test_a_second_process_finds_a_plan_on_disk(monkeypatch):
    definition, job = backward_job()
    expected = definition.plan(job, TARGET).steps
    monkeypatch.setattr(results, "_in_memory", {})
    definition, job = backward_job()
    assert definition.plan(job, TARGET, lambda *_: pytest.fail("it plans again")).steps == expected
    assert definition.plan(job, Target.of(80)).steps != expected


@pytest.mark.parametrize(
    "level, seconds, is_shown", [("WARNING", 0, True), ("ERROR", 0, False), ("WARNING", 60, False)]
)
def test_a_long_wait_shows_its_progress(level, seconds, is_shown, monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
    caplog.set_level(getattr(logging, level), "normgen.torch")
    with progress.Progress() as shown:
        shown.add([kernel := Future()])
    time.sleep(0.05)
    kernel.set_result(None)
    if level == "WARNING":
        shown.thread.join()
    assert ("compiled 1 of 1 kernels" in capsys.readouterr().err) == is_shown


def test_a_region_whose_op_would_be_slower_is_left(monkeypatch):
    def function(x, w, b):
        return F.linear(F.gelu(F.linear(x, w, b)), w).softmax(-1)

    fault = sites._fault
    monkeypatch.setattr(sites, "_fault", lambda site: "slow" if "gelu" in site.formula.text else fault(site))
    log = check(function, [random(3, 8), random(8, 8) * 0.1, random(8)], 1e-3)
    assert log.ops == ["softmax"] and log.left == ["gelu: slow"]


@pytest.mark.parametrize("elements, expected", [(4096 * 768, False), (8, True)])
def test_a_plan_is_weighed_against_the_bytes_that_pytorch_moves(elements, expected, monkeypatch):
    monkeypatch.setattr(costs, "_SMALL_BYTES", 0)
    graph = torch.fx.Graph()
    y = graph.call_function(F.layer_norm, (x := graph.placeholder("x"),))
    x.meta["example_value"] = y.meta["example_value"] = torch.empty(
        elements, dtype=torch.bfloat16, device="meta"
    )
    region = type("Region", (), {"computing": [y], "views": []})
    definition, job = backward_job()
    assert costs.is_slower(region, [job], [definition.plan(job, TARGET)], TARGET) == expected


class Layer(nn.Module):
    """With a write, a branch on the side, and tensors that every layer reads."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(8, 8, 1, dtype=torch.bfloat16), nn.BatchNorm2d(8)
        self.linear, self.side = (nn.Linear(8, 8, dtype=torch.bfloat16) for _ in range(2))

    def forward(self, x, context, table):
        x = x + self.norm(self.convolution(x)).relu_()
        return self.linear(F.layer_norm(x, (8,)) * table) * self.side(context).sigmoid() + context


@pytest.mark.parametrize("trains", [True, False])
def test_each_layer_adds_the_same_work(trains, monkeypatch):
    """It counts calls, and the comparisons that a search through a list of nodes makes."""
    monkeypatch.setattr(boundaries, "LARGE", 0)
    monkeypatch.setattr(layouts, "_uses_tensor_cores", lambda dtype: True)
    monkeypatch.setattr(logits, "LARGE_LOGITS", 0)
    counts = []

    def backend(graph, _):
        profile = cProfile.Profile()
        with monkeypatch.context() as patch, Compilation() as compilation:
            patch.setattr(torch.fx.Node, "__eq__", lambda node, other: node is other, raising=False)
            with without_collections():  # one would count the finalizers of earlier graphs
                profile.runcall(rewrite, graph, Settings(everywhere=True), Modes.current(), compilation)
        counts.append(sum(entry.callcount for entry in profile.getstats()))
        return lambda *_: [None]

    def model(layers, x):
        context = layers[0].side(x)
        table = context.sin() @ x
        for layer in layers:
            x = layer(x, context, table)
        return x

    x = torch.ones(2, 8, 8, 8, dtype=torch.bfloat16)
    for count in (8, 8, 16, 24):  # the first fills the caches
        torch.compiler.reset()
        with torch.set_grad_enabled(trains):
            torch.compile(model, backend=backend, fullgraph=True)([Layer() for _ in range(count)], x)
    _, short, middle, long = counts
    assert long - middle <= 1.01 * (middle - short)
