"""Random programs of products, views and writes give the same through the backend."""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F

from normgen.torch.compiling import boundaries, layouts, phases
from tests.offload.compiling import compiled, strides
from tests.offload.support import DEVICE

CASES = int(os.environ.get("NORMGEN_FUZZ_CASES", 12))
SHAPE = 2, 4, 4, 4
# Each keeps the shape. `a` and `b` are earlier values.
EXPRESSIONS = """
a + b; a * b; (a - b).tanh(); a.sin(); F.gelu(a); a.softmax(1); a.softmax(-1)
a - a.mean((2, 3), keepdim=True); F.layer_norm(a, (4,), w[0], c); F.group_norm(a, 2, c)
F.batch_norm(a, mean, variance, c, None, True); F.linear(a, w, c); F.linear(a, w); F.linear(a, w, c) + b
a @ b; a @ b.mT * 0.3; F.conv2d(a, kernel, c, padding=1); F.conv2d(a, kernel, padding=1)
F.scaled_dot_product_attention(a, b, b); a.transpose(1, 2); a.permute(0, 2, 3, 1)
a.transpose(1, 2).contiguous(); a.contiguous(); a.clone(); a.reshape(8, 16).view(2, 4, 4, 4); a.detach()
a.double(); a.contiguous(memory_format=torch.channels_last); a[:, :1].expand(2, 4, 4, 4)
torch.cat([a[:, 1:], b[:, :1]], 1); torch.stack(a.unbind(2), 1); a.flip(-1); a.sort(-1).values
a.max(1, keepdim=True).values + b; F.dropout(a, 0.0)
F.scaled_dot_product_attention(*F.linear(a, wide, wide[:, 0]).chunk(3, -1)); a.cumsum(1) * 0.3; a.roll(1, 2)
F.interpolate(F.avg_pool2d(a, 2), scale_factor=2); torch.where(a > 0.1, b, c); torch.zeros_like(a)
a.contiguous().as_strided((2, 4, 4, 4), (0, 0, 0, 1), 0)
a.view(2, 4, 16).view(2, 4, 4, 4); F.relu(a, inplace=True)
"""
STATEMENTS = """
a += b; a.mul_(0.5); a.relu_(); a[:, 1] = b[:, 2] * 2; a[..., ::2] *= 0.5; a.copy_(b.cos()); a[0].zero_()
a.index_copy_(1, places, b[:, :2].sin()); mean.mul_(0.5)
torch.set_grad_enabled(False)
torch.set_grad_enabled(True)
"""


def choices(text):
    return [piece.strip() for line in text.strip().splitlines() for piece in line.split(";")]


def source_of(draw):
    lines, names = [], ["x", "y"]
    for _ in range(draw.randint(3, 12)):
        a, b = (names[-1 - min(int(draw.expovariate(0.6)), len(names) - 1)] for _ in range(2))
        lines.append(f"a, b = {a}, {b}")
        if draw.random() < 0.22:
            lines.append(draw.choice(choices(STATEMENTS)))
        else:
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {draw.choice(choices(EXPRESSIONS))}")
    results = {names[-1], *draw.sample(names, draw.randint(0, 2))}
    lines += ["torch.set_grad_enabled(True)", f"return [{', '.join(sorted(results))}]"]
    return "\n    ".join(["def program(x, y, w, wide, kernel, c, mean, variance, places):", *lines])


def run(program, seed):
    """The results, the inputs afterwards, and the gradients of some results, which may be None."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(DEVICE) / 2

    trains = seed % 3 > 0
    x, y = drawn(*SHAPE), drawn(*SHAPE).contiguous(memory_format=torch.channels_last)
    leaves = [x, drawn(4, 4), drawn(12, 4), drawn(4, 4, 3, 3) / 3, drawn(4)]
    for leaf in leaves:
        leaf.requires_grad_(trains)
    inputs = [x.clone(), y, *leaves[1:], drawn(4), drawn(4).exp(), torch.tensor([3, 0], device=DEVICE)]
    with torch.enable_grad():
        results = program(*inputs)
    total = sum((result * drawn(*SHAPE)).sum() for result in results[: 1 + seed // 2 % 3])
    if second := total.requires_grad and seed % 7 == 3:
        slopes = torch.autograd.grad(total.sin(), leaves, create_graph=True, materialize_grads=True)
        total = sum(slope.square().sum() for slope in slopes)
    gradients = (
        torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=second)
        if total.requires_grad
        else ()
    )
    return [*results, *inputs], gradients


def sharing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return list(map(addresses.index, addresses))


# The first have each shown a fault.
@pytest.mark.parametrize("seed", [62, 300, 361, 478, *range(2000, 2000 + CASES)])
def test_a_random_program(seed, monkeypatch):
    for module in (boundaries, phases):
        monkeypatch.setattr(module, "LARGE", 0 if seed % 4 else 1 << 19)
    if seed % 2:  # convolutions in f64 are laid out as those on tensor cores are
        monkeypatch.setattr(layouts, "_uses_tensor_cores", lambda dtype: True)
    draw = random.Random(seed)
    while True:
        exec(source := source_of(draw), scope := {"torch": torch, "F": F})
        try:
            expected, right = run(scope["program"], seed)
            break
        except RuntimeError:  # it overwrites what backward needs, or takes a view that the strides rule out
            continue
    actual, gradients = run(compiled(scope["program"], dynamic=seed % 5 == 0), seed)
    torch.testing.assert_close([*actual, *gradients], [*expected, *right], rtol=1e-6, atol=1e-6, msg=source)
    assert [of.requires_grad for of in actual] == [of.requires_grad for of in expected], source
    assert sharing(actual) == sharing(expected), source
    if not re.search("group_norm|batch_norm|roll", source):  # whose fake results can have the wrong strides
        assert list(map(strides, actual)) == list(map(strides, expected)), source
