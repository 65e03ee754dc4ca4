"""Moves the norms of an existing model to normgen, first by patching it and then by compiling it."""

import copy
import logging

import torch
from torch import nn

import normgen.torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # so that the comparison below can be tight

model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.GroupNorm(8, 32),
    nn.SiLU(),
    nn.Conv2d(32, 3, 3, padding=1),
).to(device, memory_format=torch.channels_last)
images = torch.randn(4, 3, 16, 16, device=device).contiguous(memory_format=torch.channels_last)


def gradients(module: nn.Module) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(module(images).square().mean(), list(module.parameters()))


expected = gradients(model)

patched = copy.deepcopy(model)
print(normgen.torch.patch(patched))
torch.testing.assert_close(gradients(patched), expected)

# The backend logs its report for each graph.
logging.basicConfig(format="%(message)s")
logging.getLogger("normgen.torch").setLevel(logging.INFO)
compiled = torch.compile(model, backend="normgen")
torch.testing.assert_close(gradients(compiled), expected)

print("the gradients agree")
