"""Indexed writes, segments, orders, windows and small floats, against the same in PyTorch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ml_dtypes import float4_e2m1fn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import normgen
from tests.constructs import OPS, arguments
from tests.torch.helpers import forward_arguments


def store(k, slot, cache):
    cache[slot[slot >= 0]] = F.rms_norm(k.detach(), [8], eps=1e-6)[slot >= 0]


def exchange(k, slot, cache):
    y = k * torch.where(slot[:, None] >= 0, cache[slot], 1)
    cache[slot[slot >= 0]] = k.detach()[slot >= 0]
    return y


def centred(x, batch, G):
    at, start = batch.long()[:, None].expand_as(x), x.new_full((G, 8), -9)
    means = start.scatter_reduce(0, at, x, "mean", include_self=False)
    return x - means[batch], start.scatter_reduce(0, at, x, "amax")


def pack(x):
    blocks = x.detach().unflatten(1, (4, 4))
    scale = (blocks.abs().amax(2) / 6).log2().ceil().exp2()
    codes = (blocks / scale[..., None]).flatten(1).cpu().numpy().astype(float4_e2m1fn).view(np.uint8)
    pairs = torch.tensor(codes[:, ::2] + 16 * codes[:, 1::2], device=x.device)
    return pairs.view(torch.float4_e2m1fn_x2), scale.to(torch.float8_e8m0fnu)


def unpack(q, scale, weight):
    pairs = q.view(torch.uint8).cpu().numpy()
    values = np.stack([pairs % 16, pairs // 16], -1).view(float4_e2m1fn).astype(np.float32)
    return torch.tensor(values, device=q.device).flatten(1) * scale.float().repeat_interleave(4, 1) * weight


def turned(x, angle):
    pairs = torch.complex(x[:, :4], x[:, 4:8]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([pairs.real, pairs.imag, x[:, 8:]], 1)


def joined(text, image, weight):
    return F.rms_norm(torch.cat([text, text.new_ones(1, 8), image]), [8], weight, 1e-6)


def products(x, batch, G):
    segments = torch.stack([torch.where(batch[:, None] == each, x, 1).prod(0) for each in range(G)])
    ramp = torch.arange(6, device=x.device) / 8
    return x.cumprod(1) + (x + ramp).cummax(1).values * (x - ramp).cummin(1).values + x.prod(0), segments


def recurrent(gate, x):
    states = [0]
    for step in range(x.shape[1]):
        states.append(gate[:, step].sigmoid() * states[-1] + x[:, step])
    return torch.stack(states[1:], 1)


FORMULAS = {
    "store": store,
    "exchange": exchange,
    "centred": centred,
    "running": lambda x: x.cumsum(1).sin(),
    "top": lambda x: (x.topk(3).values, x.topk(3).indices.int()),
    "pooled": lambda x: F.avg_pool1d(x, 3, 1, 1),
    "pixels": lambda image, at: F.pad(image.flatten(), (0, len(image)))[at],
    "pack": pack,
    "unpack": unpack,
    "turned": turned,
    "joined": joined,
    "shrunk": lambda x: F.max_pool1d(x, 3, 2),
    "grouped": lambda x: (x.mT.flatten(1).cumsum(1).view(-1, 4, 3).mT, x.flatten(1).topk(2).values),
    "products": products,
    "recurrent": recurrent,
    "angles": lambda x, seed: torch.atan2(x, x * x - 1) + (x.atan() / 2).tan() * torch.pi + 1,
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def tensors_of(name, device, rows=5, training=True):
    arrays, keywords = arguments(name, rows)
    tensors = []
    for array in arrays:
        dtype = torch.float4_e2m1fn_x2 if array.dtype == np.uint8 else getattr(torch, array.dtype.name)
        tensors.append(torch.tensor(array.view(f"i{array.itemsize}"), device=device).view(dtype))
    for tensor in tensors[:1] if name in ("store", "exchange") else tensors:
        tensor.requires_grad_(training and tensor.dtype == torch.float32)
    return tensors, keywords


def effects(function, inputs, keywords):
    """What it returns, the gradients, and its inputs after the call."""
    returned = function(*inputs, **keywords)
    outputs = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    if tracked := [output for output in outputs if output.requires_grad]:
        seeds = [torch.arange(each.numel()).cos().view(each.shape).to(each) for each in tracked]
        torch.autograd.backward(tracked, seeds)
    tensors = [*outputs, *inputs, *(each.grad for each in inputs if each.grad is not None)]
    values = [each.view(torch.uint8) if each.itemsize == 1 else each for each in tensors]
    return values, [each.dtype for each in tensors], type(returned)


def check(function, name, device, **options):
    ours, theirs = (effects(f, *tensors_of(name, device, **options)) for f in (function, FORMULAS[name]))
    assert ours[1:] == theirs[1:]
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-5)


def compiled(op, backend="aot_eager", **options):
    return torch.compile(
        lambda *inputs, **keywords: op(*inputs, **keywords), backend=backend, fullgraph=True, **options
    )


@pytest.mark.parametrize("name", list(OPS))
def test_eager(where, name):
    for _ in range(2):  # the second takes the fast path
        check(OPS[name], name, where)


@pytest.mark.parametrize("name", list(OPS))
def test_one_graph_serves_all_sizes_and_counts_of_segments(best, name):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(OPS[name], counter, dynamic=True)
    for rows in (5, 7, 11):
        check(function, name, best, rows=rows)
    assert counter.frame_count == 1


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["store", "exchange"])
def test_a_compiled_write_on_kernels(kernels, name, training):
    check(compiled(OPS[name]), name, kernels, training=training)


@pytest.mark.parametrize("name", ["exchange", "centred", "top", "pack", "unpack"])
def test_inductor(best, name):
    for training in (False, True):
        check(compiled(OPS[name], "inductor"), name, best, training=training)


@pytest.mark.parametrize(("name", "training"), [("store", False), ("store", True), ("exchange", False)])
def test_a_compiled_write_does_not_copy_the_cache(best, name, training):
    inputs, _ = tensors_of(name, best, training=training)
    _, (code,) = run_and_get_code(compiled(OPS[name], "inductor"), *inputs)
    assert "normgen.update" in code and not re.search(r"= empty_strided_\w+\(\((10, 8|80, )\)", code)


def test_a_compiled_write_goes_into_a_view_of_a_cache_of_any_size(best):
    def write(k, slot, caches):
        OPS.store(k, slot, caches[1])

    function = compiled(write, "inductor", dynamic=True)
    for rows in (5, 6):
        (k, slot, cache), _ = tensors_of("store", best, rows)
        caches = torch.stack([cache] * 3)
        expected = caches.clone()
        function(k, slot, caches)
        store(k, slot, expected[1])
        torch.testing.assert_close(caches, expected)


SMALL_STATE = normgen.loads("""
op f(x: [N, D], q: f4e2m1[N, D], scale: f8e8m0[N, D]) -> y { y = x * q * scale; q <- x; scale <- x }
""").f
# each with the shapes in bytes of the 4-bit array and of the scales that it is given
SMALL_WRITES = {
    "out": (lambda x, q, scale: OPS.pack(x, out=(q, scale))[0], (3, 16), (3, 8)),
    "state": (SMALL_STATE, (3, 16), (3, 32)),
    "tiles": (lambda x, q, scales: normgen.std.rms_norm_mxfp8_tiled(x, scales), (1,), (512,)),
}


@pytest.mark.parametrize("name", SMALL_WRITES)
def test_inductor_writes_into_small_floats(best, name):
    function, *shapes = SMALL_WRITES[name]
    x, results = torch.randn(3, 32, device=best), []
    for each in (function, compiled(function, "inductor")):
        q, scale = (torch.full(shape, 125, dtype=torch.uint8, device=best) for shape in shapes)
        y = each(x, q.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu))
        results.append([y.view(torch.uint8), q, scale])
        assert (scale != 125).any()
    torch.testing.assert_close(*results)


# The check clones every input, and PyTorch cannot convert 4-bit floats.
@pytest.mark.parametrize("name", ["exchange", "centred", "top", "pack"])
def test_opcheck(best, name):
    if name == "pack" and torch.__version__ < "2.11":
        pytest.skip("this PyTorch cannot compare 4-bit floats")
    given = forward_arguments(OPS[name], *tensors_of(name, best))
    assert set(torch.library.opcheck(torch.ops.normgen.forward.default, given).values()) == {"SUCCESS"}
