"""Streams, graphs and devices."""

import pytest
import torch
import torch.nn.functional as F

import normgen
import normgen.torch
from normgen import std
from tests.torch.helpers import leaves, rms_norm, their_rms_norm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA PyTorch")]


def test_kernels_run_on_the_current_stream():
    x, values = torch.zeros(64, 256, device="cuda"), torch.randn(64, 256, device="cuda")
    std.rms_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would read the zeros
        y = std.rms_norm(x.copy_(values))
    torch.cuda.synchronize()
    torch.testing.assert_close(y, their_rms_norm(values, None))


@pytest.mark.parametrize("warm", [True, False])
def test_forward_and_backward_in_a_graph(warm):
    op = normgen.loads("norm fresh { kind: batch; mode: stateless }").fresh
    x, weight = leaves("cuda", (32, 16, 256), 16)
    cotangent = torch.randn_like(x)

    def step(function):
        y = function(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), cotangent)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(op if warm else lambda x, weight: x * weight[:, None])
    with torch.cuda.graph(graph, stream=side):
        captured = step(op)
    for _ in range(3):
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step(op)))


def test_a_call_does_not_wait_and_allocates_with_pytorch():
    x, weight = leaves("cuda", (64, 256), 256)
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = rms_norm(x, weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() - before >= y.nbytes


def test_out_of_memory_is_pytorchs_error_and_the_next_call_works():
    row = torch.ones(1, 256, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        std.rms_norm(row.expand(2**30, 256))
    torch.testing.assert_close(std.rms_norm(row), row)


def test_cpu_and_gpu_at_once():
    with pytest.raises(normgen.CallError, match="move one of them"):
        std.rms_norm(torch.ones(2, 4, device="cuda"), torch.ones(4))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    x = torch.randn(64, 256, device="cuda:1")
    for _ in range(2):
        torch.testing.assert_close(std.rms_norm(x), their_rms_norm(x, None))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("name", "argument"), [("layer_norm", [8]), ("rms_norm", [8]), ("group_norm", 2)])
def test_the_functions_follow_pytorchs_autocast(name, argument):
    x, weight = torch.randn(4, 8, 8, device="cuda", dtype=torch.bfloat16), torch.randn(8, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        mine, theirs = (getattr(module, name)(x, argument, weight) for module in (normgen.torch, F))
    torch.testing.assert_close(mine, theirs)
