"""Inputs, and a comparison of two functions forward and backward."""

import torch
import torch.nn.functional as F

from normgen import std
from normgen.adapters.torch import registered
from normgen.adapters.torch.derived import Bound
from normgen.runtime.inspection import definition_in


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    """The outputs, then the gradients of the inputs for fixed cotangents."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    needed = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, needed, cotangents)]


def assert_agree(function, reference, inputs):
    torch.testing.assert_close(
        with_gradients(function, inputs), with_gradients(reference, inputs), rtol=1e-4, atol=1e-5
    )


def bound(op, inputs, keywords):
    """What the routes of a call take."""
    tensors, parameters, options = definition_in(op).signature.bind(inputs, keywords)
    return Bound(definition_in(op), parameters, options), tensors


def forward_arguments(op, inputs, keywords):
    """Those of `torch.ops.normgen.forward`."""
    return registered.forward_arguments(*bound(op, inputs, keywords))


def rms_norm(x, weight):
    return std.rms_norm(x, weight)


def their_rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def their_add_rms_norm(x, residual, weight):
    return their_rms_norm(x + residual, weight), x + residual
