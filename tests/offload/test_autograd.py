"""Autograd treats a patched module's tensors as it does the plain one's."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.offload.support import WideningNorm, assert_same, pair, random, rms


class ShiftedNorm(nn.BatchNorm1d):
    """Its op reads the bias in backward, where the original reads the sum."""

    def forward(self, x):
        return F.silu(super().forward(x))


class StreamNorm(WideningNorm):
    """Its op reads the second result in backward."""

    def forward(self, x, residual):
        stream = x + residual
        return super().forward(stream), stream


@torch.no_grad()
def halve(tensor):
    tensor.mul_(0.5)


WRITES = {
    "its input": lambda module, h, y: h.add_(y),
    "a view of its input": lambda module, h, y: h[1:].mul_(3),
    "its input's data": lambda module, h, y: h.data.mul_(3),
    "its input, as `out`": lambda module, h, y: torch.neg(y.detach(), out=h.detach()),
    "its result and its input": lambda module, h, y: h.add_(y.relu_()),
    "its weight": lambda module, h, y: halve(module.weight),
    "its weight's data": lambda module, h, y: module.weight.data.mul_(0.5),
}


def late_write(module, write, x, run=lambda block, x: block(x), order=1):
    """The gradients of five steps, of which the third is the first to write."""
    gradients, leaves = [], (x, *module.parameters())

    def block(x, number):
        y = module(h := x * 2)
        if number in (2, 4):
            write(module, h, y)
        return (y + h).sin()

    for number in range(5):
        found = torch.autograd.grad(
            run(partial(block, number=number), x).sum(), leaves, create_graph=order > 1
        )
        gradients += (
            torch.autograd.grad(sum(of.square().sum() for of in found), leaves) if order > 1 else found
        )
    return gradients


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_what_the_original_does_not_keep_may_be_overwritten_at_any_step(ran, write, order):
    x = random(3, 8)
    expected, actual = (late_write(module, write, x, order=order) for module in pair(WideningNorm()))
    assert_same(actual, expected, 2e-4)
    assert len(ran) == 5


def test_a_late_write_inside_a_checkpoint(ran):
    x, run = random(3, 8), partial(checkpoint, use_reentrant=False)
    expected, actual = (late_write(module, WRITES["its input"], x, run) for module in pair(WideningNorm()))
    assert_same(actual, expected)
    assert ran


def test_a_late_write_to_a_bias(ran):
    x = random(3, 8)
    expected, actual = (
        late_write(of, lambda module, *_: halve(module.bias), x) for of in pair(ShiftedNorm(8))
    )
    assert_same(actual, expected)
    assert len(ran) == 5


def test_a_late_write_to_a_second_result(ran):
    x, residual, gradients = random(3, 8), random(3, 8), []
    for module in pair(StreamNorm()):
        for number in range(4):
            y, stream = module(x, residual)
            stream = stream.add_(y) if number == 3 else stream + y
        gradients.append(torch.autograd.grad(stream.sin().sum(), (x, residual, module.weight)))
    assert_same(*gradients)
    assert len(ran) == 4


def ending_in(function):
    class EndingNorm(WideningNorm):
        def forward(self, x):
            return function(super().forward(x))

    return EndingNorm()


ENDS = {
    "round": torch.round,
    "floor": torch.floor,
    "sign": torch.sign,
    "a power of zero": lambda y: y**0,
    "a product with zero": lambda y: y * 0,
    "a comparison": lambda y: (y > 0).float(),
    "detach": torch.Tensor.detach,
    "a cast to fp8": lambda y: y.to(torch.float8_e4m3fn),
}


@pytest.mark.usefixtures("ran")
@pytest.mark.parametrize("end", ENDS.values(), ids=ENDS)
def test_a_result_requires_a_gradient_if_the_originals_does(end):
    x, outcomes = random(3, 8), []
    for module in pair(ending_in(end)):
        y = [module(x) for _ in range(2)][-1]
        gradients = torch.autograd.grad(y.float().sum(), (x, module.weight)) if y.requires_grad else ()
        outcomes.append((y.requires_grad, y.detach().float(), gradients))
    torch.testing.assert_close(*outcomes)


@pytest.mark.usefixtures("ran")
@pytest.mark.parametrize("context", [nullcontext, torch.no_grad])
@pytest.mark.parametrize("needs", [(False, False, True), (True, False, False), (False, False, False)])
def test_each_of_two_results_requires_a_gradient_as_the_originals_does(needs, context):
    x, residual, flags = random(3, 8).requires_grad_(needs[0]), random(3, 8).requires_grad_(needs[1]), []
    for module in pair(StreamNorm().requires_grad_(needs[2])):
        with context():
            flags.append([y.requires_grad for _ in range(2) for y in module(x, residual)])
    assert flags[0] == flags[1]


def test_a_weight_behind_an_unused_result_gets_no_gradient(ran):
    _, patched = pair(StreamNorm())
    for _ in range(2):
        patched(x := random(3, 8), random(3, 8))[1].sum().backward()
        assert patched.weight.grad is None and torch.equal(x.grad, torch.ones_like(x))
    assert len(ran) == 2


@pytest.mark.usefixtures("ran")
def test_a_parameter_without_a_gradient_gets_none():
    class DetachedNorm(WideningNorm):
        def forward(self, x):
            return rms(x) * self.weight.detach()

    _, patched = pair(DetachedNorm())
    patched(random(3, 8)).sum().backward()
    assert patched.weight.grad is None
