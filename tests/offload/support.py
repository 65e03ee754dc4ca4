"""Runs a module forward and backward, and watches which ops that calls."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from normgen.torch.offload.rewrite import rewrite

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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


def normgen_calls(output):
    """How many ops lie behind a tensor that was computed eagerly."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum(type(node).__name__ == "_DifferentiableBackward" for node in seen)


class Rewriter:
    """The backend with AOTAutograd but not Inductor, which takes too long for many cases."""

    def __init__(self, everywhere=False):
        self.everywhere, self.swapped, self.left = everywhere, [], []

    def __call__(self, graph, inputs):
        report = rewrite(graph, self.everywhere)
        self.swapped += report.swapped.values()
        self.left += report.left.values()
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
