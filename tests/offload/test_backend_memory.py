"""Ops overwrite what nothing else will read, and keep no more for backward than they must."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from normgen.torch.compiling import boundaries, logits
from normgen.torch.compiling.calls import RegionCall
from tests.devices import can_emulate
from tests.offload.compiling import check, compiled
from tests.offload.support import DEVICE, assert_same, random, step
from tests.torch.places import emulated

WIDTH = 192  # one block would hold a smaller matrix whole, and could transpose it in place


def activation(x, w):
    return F.linear(F.gelu(F.linear(x, w)), w)


def stream(x, w):
    h = x.sin() + F.linear(x, w)
    h = h + F.linear(F.layer_norm(h, (WIDTH,)), w)
    return F.linear(F.linear(F.layer_norm(h, (WIDTH,)), w) + h, w)


def read_later(x, w):
    h = F.linear(x, w)
    return F.linear(F.linear(h.sin(), w) * h, w) + F.linear(h, w)


def returned(x, w):
    h = F.linear(x, w)
    return F.linear(h.sin(), w), h[0]


def read_twice(x, w):
    h = F.linear(x, w)
    return F.linear(h.sin() + h.T, w)


def shifted(x, w):
    return F.linear(F.linear(x, w).roll(1, 0) * 2, w)


def an_argument(x, w):
    return F.linear(x.sin() * 2, w)


@pytest.fixture
def reused(monkeypatch):
    """A list that gets an output whenever a path is written in which it takes an input's place."""
    found, reuse = [], RegionCall._reused
    monkeypatch.setattr(RegionCall, "_reused", lambda *given: found.extend(some := reuse(*given)) or some)
    return found


@pytest.mark.parametrize(
    "function, count",
    [
        (activation, 1),
        (stream, 3),
        (read_later, 1),
        (returned, 0),
        (read_twice, 0),
        (shifted, 0),
        (an_argument, 0),
    ],
)
@pytest.mark.skipif(DEVICE == "cpu" and not can_emulate(), reason="it needs kernels")
@torch.no_grad()
def test_without_gradients_an_op_overwrites_a_temporary_that_only_it_reads(function, count, reused):
    x, w = random(WIDTH, WIDTH), random(WIDTH, WIDTH) * 0.04
    given, expected, ours = x.clone(), function(x, w), compiled(function)
    with emulated() if DEVICE == "cpu" else nullcontext():
        for _ in range(2):
            torch.testing.assert_close(ours(x, w), expected, rtol=1e-3, atol=1e-3)
    assert len(reused) == count and torch.equal(x, given)


def test_no_op_overwrites_what_backward_reads(reused):
    def function(x, w, frozen):
        h = F.linear(x, frozen)
        return F.linear(F.linear(h, w) + F.linear(h.sin(), frozen), w)

    check(function, [random(8, 8).detach(), random(8, 8), random(8, 8).detach()], 1e-4)
    assert not reused


def gated(x, gate, up, down, bias, head, labels):
    hidden = x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down, bias)
    return F.cross_entropy(F.linear(hidden, head).flatten(0, 1), labels)


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(logits, "LARGE_LOGITS", 0)
    monkeypatch.setattr(boundaries, "LARGE", 0)
    weights = [
        (random(*shape) * 0.2).detach().requires_grad_()
        for shape in ((20, 8), (20, 8), (8, 20), (8,), (11, 8))
    ]
    return [random(2, 3, 8), *weights, torch.randint(11, (6,), device=DEVICE)]


def count_kept(function, inputs, elements):
    """Of the distinct tensors of that size that autograd keeps."""
    kept = {}
    with saved_tensors_hooks(lambda tensor: kept.update({tensor.data_ptr(): tensor}), lambda _: None):
        function(*inputs)
    return sum(tensor.numel() == elements for tensor in kept.values())


@pytest.mark.parametrize("after, count", [(F.gelu, 2), (partial(F.softmax, dim=1), 2), (torch.neg, 1)])
def test_backward_keeps_a_sum_of_products_and_not_its_terms(after, count, monkeypatch):
    def function(x, first, second, bias):
        total = F.conv2d(x, first, bias) + F.conv2d(x, second, bias, padding=1)
        return F.conv2d(after(total / 2), first.transpose(0, 1))

    monkeypatch.setattr(boundaries, "LARGE", 0)
    inputs = [random(2, 6, 3, 3), random(7, 6, 1, 1) * 0.2, random(7, 6, 3, 3) * 0.1, random(7)]
    check(function, inputs, 1e-4)
    assert count_kept(compiled(function), inputs, 2 * 7 * 3 * 3) == count


def test_with_a_fused_loss_no_activation_is_kept(layer, monkeypatch):
    assert "linear_loss" in check(gated, layer, 1e-4).ops
    assert count_kept(compiled(gated), layer, 6 * 20) == 2
    torch.compiler.reset()
    monkeypatch.setattr(logits, "LARGE_LOGITS", 1 << 30)
    assert count_kept(compiled(gated), layer, 6 * 20) == 3


@pytest.mark.parametrize("how", ["autocast", "checkpoint", "second derivative", "frozen weight"])
def test_an_activation_that_is_computed_again_gives_the_same_gradients(how, layer):
    def run(function):
        if how == "second derivative":
            gradients = torch.autograd.grad(function(*layer), layer[:-1], create_graph=True)
            return torch.autograd.grad(sum(each.square().sum() for each in gradients), layer[:-1])
        if how == "checkpoint":
            return step(lambda *given: checkpoint(function, *given, use_reentrant=False), layer)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=how == "autocast"):
            return step(function, layer)

    layer[3].requires_grad_(how != "frozen weight")
    assert_same(run(compiled(gated)), run(gated), 0.05 if how == "autocast" else 1e-3)
