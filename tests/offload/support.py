"""Runs a module forward and backward, and watches which ops that calls."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from normgen.torch import patch
from normgen.torch.patching import profitability, router

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


def random(*shape, dtype=torch.float32):
    return (torch.randn(shape, device=DEVICE) * 2 + 0.5).to(dtype).requires_grad_()


def randomised(module):
    """With ones and zeros, a weight or bias could be dropped unnoticed."""
    for parameter in module.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, 0.5, 0.5)
    return module.to(DEVICE)


def step(function, inputs, parameters=()):
    """The outputs, then the gradients of the inputs and parameters."""
    outputs = tree_leaves(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    leaves = [tensor for tensor in (*inputs, *parameters) if getattr(tensor, "requires_grad", False)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)]


def assert_same(actual, expected, tolerance=None):
    """Each tensor is within a few roundings of its own largest value."""
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"tensor {place}"
        is_half = theirs.dtype in (torch.bfloat16, torch.float16)
        bound = (tolerance or (4 * torch.finfo(theirs.dtype).eps if is_half else 2e-5)) * theirs.abs().max()
        error = (ours - theirs).abs().max()
        assert error <= bound, f"tensor {place} is off by {error:.3g}, more than {bound:.3g}"


@contextmanager
def watching():
    """A list that gets a patched module whenever a call of it runs as an op."""
    ran, route_of = [], router.route_of

    def noting(key, default, module, args, kwargs):
        if (result := route_of(key, default)(module, args, kwargs)) is not None:
            ran.append(module)
        return result

    with mock.patch.object(router, "route_of", lambda *lookup: partial(noting, *lookup)):
        yield ran


@contextmanager
def offloading(device=DEVICE):
    """As `watching`, with ops at any size and on the CPU too."""
    with (
        mock.patch.object(router, "on_gpu", lambda tensor: tensor.device.type == device),
        mock.patch.object(profitability, "BUSY_WORK", 0),
        mock.patch.dict(router.routes, clear=True),
        watching() as ran,
    ):
        yield ran


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class WideningNorm(nn.Module):
    """It keeps neither its input nor its weight for backward, and an op reads both there."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return (1 + self.weight) * rms(x * 1.5)


def pair(module):
    """A module, and a patched copy."""
    original = randomised(module)
    patched = copy.deepcopy(original)
    assert patch(patched).swapped
    return original, patched


def assert_same_step(original, patched, *inputs, tolerance=None, is_ours=True):
    expected = step(original, inputs, original.parameters())
    with watching() as ran:
        actual = step(patched, inputs, patched.parameters())
    assert bool(ran) == is_ours
    assert_same(actual, expected, tolerance)
    assert actual[0].stride() == expected[0].stride()
    return actual[0], expected[0]
