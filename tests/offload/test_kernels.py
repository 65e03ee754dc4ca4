"""Patched modules on kernels: the GPU's, or else the emulator's."""

from concurrent.futures import Future
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from normgen.binding.view import View
from normgen.ir.dtypes import DType
from normgen.runtime.definition import Definition
from normgen.torch import patch
from normgen.torch.patching import scratch, speculative_compile
from tests.devices import can_emulate
from tests.offload.support import DEVICE, WideningNorm, assert_same, assert_same_step, pair, random, rms, step
from tests.torch.places import emulated

IMAGE = 8, 64, 56, 56  # so large that blocks exchange their statistics through memory


@pytest.fixture
def kernels(ran):
    if DEVICE == "cpu" and not can_emulate():
        pytest.skip("needs a GPU, or g++ on x86-64 Linux for the emulator")
    with emulated() if DEVICE == "cpu" else nullcontext():
        yield


def images():
    return random(*IMAGE).contiguous(memory_format=torch.channels_last)


class ConditionalNorm(nn.Module):
    """The gradient of its table is added up in zeroed memory."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.rand(4096, 8))
        self.register_buffer("classes", torch.randint(4096, (1,)))

    def forward(self, x):
        return rms(x) * self.gains[self.classes + x.argmax(-1)]


def test_calls_share_blocks_of_zeros(kernels, monkeypatch):
    made, make = [], scratch._zeros
    monkeypatch.setattr(scratch, "_zeros", lambda count: made.append(count) or make(count))
    monkeypatch.setattr(scratch, "_blocks", scratch._Blocks())
    original, patched = (module.half() for module in pair(ConditionalNorm()))
    for _ in range(3):
        assert_same_step(original, patched, random(5000, 8, dtype=torch.float16), tolerance=2**-6)
    assert len(made) == 1


def test_no_two_calls_get_the_same_zeros(kernels):
    count, taken = 3 << 20, []
    for _ in range(12):
        block, address = scratch.take((0, 0), count)
        part = block[address - block.data_ptr() :][:count]
        assert len(part) == count and not part.any()
        taken.append(part.fill_(1))


def test_copies_for_backward_take_no_launch_of_their_own(kernels, monkeypatch):
    plans, plan = [], Definition.plan
    monkeypatch.setattr(Definition, "plan", lambda *call: plans.append(found := plan(*call)) or found)
    x, gradients = random(64, 8), []
    for module in pair(WideningNorm()):
        y = module(stream := x * 2)
        stream.zero_()
        module.weight.data.zero_()
        gradients.append(torch.autograd.grad(y.sin().sum(), (x, module.weight)))
    assert_same(*gradients)
    assert {len(each.steps) for each in plans if "backward" not in each.kernels[0].name} == {1}


@pytest.mark.gpu
def test_a_shape_that_first_comes_in_a_capture_runs_the_original(ran):
    original, patched = pair(nn.GroupNorm(3, 6, eps=0.123))
    x, graph = random(2, 6, 5).detach(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        original(x)
        with torch.cuda.graph(graph):
            y = patched(x)
        x.normal_()
        graph.replay()
        assert not ran
        assert_same([y, patched(x)], [original(x)] * 2)
    assert ran == [patched]


@pytest.mark.gpu
def test_a_captured_step_replays(ran):
    original, patched = pair(nn.Sequential(nn.BatchNorm2d(64), nn.Tanh(), nn.GroupNorm(8, 64)))
    x, graph = images().detach().requires_grad_(), torch.cuda.CUDAGraph()

    def run(model):
        y = model(x)
        return [y.detach(), *torch.autograd.grad(y, (x, *model.parameters()), y.detach().cos())]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run(patched)
    with torch.cuda.graph(graph, stream=stream):
        results = run(patched)
    for _ in range(3):
        x.data.normal_()
        graph.replay()
        with torch.cuda.stream(stream):
            torch.cuda.synchronize()
            assert_same(results, run(original), 1e-3)
    assert len(ran) == 4


@pytest.mark.gpu
def test_the_profiler_sees_our_kernels_and_not_pytorchs():
    _, patched = pair(nn.BatchNorm2d(64))
    step(patched, [x := images()], patched.parameters())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(patched, [x], patched.parameters())
        torch.cuda.synchronize()
    names = [kernel.key for kernel in profile.key_averages()]
    assert {"norm_kernel", "norm_backward_kernel"} <= set(names)
    assert not any("batch_norm" in name or "bn_" in name for name in names)


def test_guesses_are_earlier_calls_at_a_new_batch_size_and_the_widths_to_come():
    class GrowingNorm(nn.BatchNorm2d):
        pass

    def call(*shape):
        return {"x": View.dense(DType.F32, shape), "weight": View.dense(DType.F32, shape[1:2])}

    patch(model := nn.Sequential(*map(GrowingNorm, (8, 16, 32))))
    speculative_compile.note_call(definition := Future(), call(2, 16, 32, 32))
    assert list(speculative_compile.likely_calls(model[0], definition, call(4, 8, 128, 128))) == [
        call(4, 16, 32, 32),
        call(4, 8, 128, 32),
        call(4, 32, 128, 32),
        call(4, 32, 128, 16),
        call(4, 32, 128, 8),
    ]


def test_guessing_stops_when_the_cores_are_busy_or_the_wait_is_over(monkeypatch):
    monkeypatch.setattr(speculative_compile, "usable_cores", lambda: 8)
    awaited, starts = Future(), iter([[Future()] for _ in range(9)])
    speculative_compile.start_while_waiting([awaited], starts)
    awaited.set_result(None)
    speculative_compile.start_while_waiting([awaited], starts)
    assert len(list(starts)) == 4
