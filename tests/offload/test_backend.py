import logging
import runpy
import tomllib
from contextlib import nullcontext
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normgen.torch
from normgen.runtime.fastpath import FastPaths
from tests.devices import can_emulate
from tests.offload.support import DEVICE, Rewriter, assert_same, random, randomised, step
from tests.torch.places import emulated

ROOT = Path(__file__).parents[2]
ROW, IMAGE, VECTOR = (3, 5, 8), (3, 8, 4, 5), (8,)


def llama(x, w):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * h.to(x.dtype)


def pre_norm(x, r, w):
    h = x + r
    return llama(h, w), h


def channels_first_by_hand(x, w, b):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    return w[:, None, None] * ((x - u) / torch.sqrt(s + 1e-6)) + b[:, None, None]


def permuted(x, w, b):
    return F.gelu(F.layer_norm(x.permute(0, 2, 3, 1), (8,), w, b).permute(0, 3, 1, 2), approximate="tanh")


def resnet_end(x, r, w, b):
    y = F.batch_norm(x, None, None, w, b, True)
    y += F.batch_norm(r, None, None, b, w, True)
    return F.relu(y, inplace=True)


def sum_read_early(x, r, w):
    h = x + r
    return h.cumsum(0), llama(h, w)


def norm_read_twice(x):
    y = F.layer_norm(x, (8,))
    return y, y.relu()


def relu_as_a_statement(x):
    y = F.group_norm(x, 2)
    y.relu_()
    return y


def sum_into_a_view(x, r):
    both = torch.cat([x, x])
    half = both[:3]
    half += r
    return F.layer_norm(half, (8,)), both


def operand_overwritten(x, r):
    t = x.cumsum(0)
    h = t + r
    t.mul_(2)
    return F.group_norm(h, 2), t


def relu_without_gradient(x, r):
    y = F.group_norm(x, 2)
    with torch.no_grad():
        z = y.relu()
    return z + r


def viewed(x, w, b):
    return F.layer_norm(x.transpose(0, 1), (8,), w, b).view(15, 8)


def modulated(x, conditioning):
    scale, shift = conditioning[:, None].chunk(2, -1)
    return F.layer_norm(x, (8,)) * (1 + scale) + shift


def film(x, w, scale):
    return F.silu(F.group_norm(x, 2, w) * (scale + 1) + scale.flip(0))


def per_head(x, w):
    return llama(x.view(*x.shape[:-1], -1, 4), w).flatten(-2)


def response(x, w):
    length = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return x + w * (x * (length / (length.mean(-1, keepdim=True) + 1e-6)))


def both_moments(x):
    variance, mean = torch.var_mean(x.reshape(x.shape[0], 2, -1), -1, keepdim=True)
    return ((x.reshape(x.shape[0], 2, -1) - mean) * variance.rsqrt()).view_as(x)


def instance_norm_relu(x, b):
    # On a GPU, PyTorch 2.11 cannot differentiate a bias that has no weight beside it.
    return F.instance_norm(x, weight=b if x.is_cuda else None, bias=b).relu()


MATCHED = {
    "layer": (lambda x, w, b: F.layer_norm(x, (8,), w, b, 0.1), [ROW, VECTOR, VECTOR], ["layer norm"]),
    "two axes": (lambda x, w: torch.layer_norm(x, (5, 8), w), [ROW, (5, 8)], ["layer norm"]),
    "post-norm": (lambda x, r: F.layer_norm(x + r, (8,)), [ROW, ROW], ["add + layer norm"]),
    "rms": (lambda x, w: F.silu(F.rms_norm(x, (8,), w)), [ROW, VECTOR], ["RMS norm + silu"]),
    "pre-norm": (pre_norm, [ROW, ROW, VECTOR], ["add + RMS norm"]),
    "one token": (pre_norm, [(1, 1, 8), (1, 1, 8), VECTOR], ["add + RMS norm"]),
    "gemma": (lambda x, w: llama(x, 1.0 + w.float()), [ROW, VECTOR], ["RMS norm"]),
    "by hand": (channels_first_by_hand, [IMAGE, VECTOR, VECTOR], ["layer norm"]),
    "permuted": (permuted, [IMAGE, VECTOR, VECTOR], ["layer norm + gelu_tanh"]),
    "group": (lambda x, w: F.silu(F.group_norm(x, 4, w)), [IMAGE, VECTOR], ["group norm + silu"]),
    "instance": (instance_norm_relu, [IMAGE, VECTOR], ["instance norm + relu"]),
    "resnet": (resnet_end, [IMAGE, IMAGE, VECTOR, VECTOR], ["batch norm + add + relu", "batch norm"]),
    "checkpoint": (lambda *a: checkpoint(llama, *a, use_reentrant=False), [ROW, VECTOR], ["RMS norm"]),
    "viewed": (viewed, [ROW, VECTOR, VECTOR], ["layer norm"]),
    "stacked": (lambda x, w: llama(llama(x, w), w), [ROW, VECTOR], ["RMS norm", "RMS norm"]),
    "leaky": (lambda x: F.leaky_relu(F.instance_norm(x), 0.2, True), [IMAGE], ["instance norm + leaky_relu"]),
    "modulated": (modulated, [ROW, (3, 16)], ["layer norm + scale and shift"]),
    "film": (film, [IMAGE, VECTOR, (3, 8, 1, 1)], ["group norm + scale and shift + silu"]),
    "per head": (per_head, [ROW, (4,)], ["RMS norm"]),
    "normalize": (
        lambda x, w: F.normalize(x, dim=1) * 8**0.5 * w[:, None, None],
        [IMAGE, VECTOR],
        ["L2 norm"],
    ),
    "response": (response, [IMAGE, (5,)], ["L2 norm"]),
    "unbiased": (lambda x: (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6), [ROW], ["layer norm"]),
    "both moments": (both_moments, [IMAGE], ["layer norm"]),
    "detached": (lambda x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True)), [ROW], ["RMS norm"]),
    # In the rest, a neighbour must stay out of the op.
    "broadcast sum": (lambda x, r: F.group_norm(x + r, 2), [IMAGE, (8, 1, 1)], ["group norm"]),
    "scaled sum": (lambda x, r: F.group_norm(x.add(r, alpha=2), 2), [IMAGE, IMAGE], ["group norm"]),
    "sum read early": (sum_read_early, [ROW, ROW, VECTOR], ["RMS norm"]),
    "norm read twice": (norm_read_twice, [ROW], ["layer norm"]),
    "relu as a statement": (relu_as_a_statement, [IMAGE], ["group norm"]),
    "sum into a view": (sum_into_a_view, [ROW, ROW], ["layer norm"]),
    "operand overwritten": (operand_overwritten, [IMAGE, IMAGE], ["group norm"]),
    "gradient mode changes": (relu_without_gradient, [IMAGE, IMAGE], ["group norm"]),
}


def check(function, inputs, tolerance=None, everywhere=False, **options):
    rewriter = Rewriter(everywhere)
    actual = step(torch.compile(function, backend=rewriter, fullgraph=True, **options), inputs)
    expected = step(function, inputs)
    assert_same(actual, expected, tolerance)
    assert actual[0].is_contiguous() == expected[0].is_contiguous()
    return rewriter


@pytest.mark.parametrize("case", MATCHED)
def test_norms_are_found(case):
    function, shapes, expected = MATCHED[case]
    assert check(function, [random(*shape) for shape in shapes], everywhere=True).swapped == expected


@pytest.mark.parametrize("case", ["pre-norm", "by hand", "permuted", "resnet"])
def test_the_kernels_of_found_norms(case):
    if DEVICE == "cpu" and not can_emulate():
        pytest.skip("needs a GPU, or g++ on x86-64 Linux for the emulator")
    function, shapes, expected = MATCHED[case]
    with emulated() if DEVICE == "cpu" else nullcontext():
        assert check(function, [random(*shape) for shape in shapes]).swapped == expected


@pytest.mark.parametrize("case", ["pre-norm", "permuted", "group", "per head", "modulated"])
def test_dynamic_shapes_in_bf16(case):
    function, shapes, expected = MATCHED[case]
    inputs = [random(*shape, dtype=torch.bfloat16) for shape in shapes]
    assert check(function, inputs, dynamic=True).swapped == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
        lambda x: x.T * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: x / x.abs().sum(-1, keepdim=True),
        lambda x: x.pow(2).mean(-1, keepdim=True).sqrt(),
        lambda x: x * torch.rsqrt(x.double().pow(2).mean(-1, keepdim=True)),
    ],
)
def test_lookalikes_are_left(function):
    assert check(function, [random(8, 8)], everywhere=True).swapped == []


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x, r: F.layer_norm(F.dropout(x, 1.0) + r, (8,)), "before it"),
        (lambda x, r: F.layer_norm(x * r, (8,)), "before it"),
        (lambda x, r: F.layer_norm(x, (8,)) * r, "after it"),
        (lambda x, r: F.batch_norm(x, r[0, :, 0].detach(), r[1, :, 0].detach().exp()), "evaluation"),
    ],
)
def test_inductor_keeps_what_it_fuses_better(function, reason):
    rewriter = check(function, [random(*ROW), random(*ROW)])
    assert not rewriter.swapped and reason in rewriter.left[0]


@pytest.mark.parametrize("norm", [lambda t: F.layer_norm(t, (8,)), lambda t: llama(t, 2.0)])
def test_a_widened_copy_that_is_overwritten_is_not_read_from_its_origin(norm):
    def function(x):
        t = x.float()
        t.add_(3)
        return norm(t)

    check(function, [random(*ROW, dtype=torch.bfloat16)], everywhere=True)


def test_a_widened_input_is_read_as_it_is():
    def function(x, r):
        return F.silu(F.group_norm((x + r).float(), 2).type(x.dtype))

    inputs = [random(*IMAGE, dtype=torch.bfloat16) for _ in range(2)]
    assert check(function, inputs).swapped == ["add + group norm + silu"]


def check_module(make, x, backend, **options):
    original, twin = randomised(make()), make().to(DEVICE)
    twin.load_state_dict(original.state_dict())
    compiled = torch.compile(twin, backend=backend, fullgraph=True, **options)
    assert_same(step(compiled, [x], twin.parameters()), step(original, [x], original.parameters()), 2e-4)
    torch.testing.assert_close(twin.state_dict(), original.state_dict())
    return compiled


def convolutional(layout):
    layers = nn.Conv2d(8, 72, 1, bias=False), nn.BatchNorm2d(72), nn.ReLU(inplace=True), nn.Conv2d(72, 4, 3)
    return nn.Sequential(*layers).to(memory_format=layout)


@pytest.mark.parametrize("dynamic", [False, True])
def test_running_statistics_are_updated(dynamic):
    rewriter, x = Rewriter(), random(*IMAGE).contiguous(memory_format=torch.channels_last)
    check_module(lambda: convolutional(torch.channels_last), x, rewriter, dynamic=dynamic)
    assert set(rewriter.swapped) == {"batch norm + relu"}  # Dynamo may trace twice, to fix a float


def test_a_layout_that_inductor_would_copy_is_left():
    rewriter = Rewriter()
    check_module(lambda: convolutional(torch.contiguous_format), random(*IMAGE), rewriter)
    assert not rewriter.swapped and "channels-last" in rewriter.left[0]


def test_autocast():
    def block(x, r, w, matrix):
        with torch.autocast(DEVICE, torch.bfloat16):
            h = r + F.linear(x, matrix)
            return F.linear(F.layer_norm(h, (8,), w), matrix), F.layer_norm(F.linear(h, matrix), (8,), w)

    inputs = [random(*shape) for shape in (ROW, ROW, VECTOR, (8, 8))]
    assert check(block, inputs, 2**-5).swapped == ["add + layer norm", "layer norm"]


def test_the_backend_by_name_with_inductor(caplog, monkeypatch):
    x = random(*IMAGE).contiguous(memory_format=torch.channels_last)
    with caplog.at_level(logging.INFO, "normgen.torch"):
        model = check_module(lambda: convolutional(torch.channels_last), x, "normgen")
    passes, run = [], FastPaths.run
    monkeypatch.setattr(FastPaths, "run", lambda paths, *call: passes.append(paths) or run(paths, *call))
    step(model, [x])
    assert "swapped 1 x batch norm + relu" in caplog.text
    assert len(set(passes)) == 2  # forward and backward


def test_the_example(monkeypatch, capsys, caplog):
    without_inductor = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: without_inductor(graph, inputs)
    )
    with caplog.at_level(logging.INFO, "normgen.torch"):
        runpy.run_path(str(ROOT / "examples" / "offload.py"))
    assert "swapped 1 x GroupNorm" in capsys.readouterr().out
    assert "swapped 1 x group norm + silu" in caplog.text


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["normgen"]
    assert EntryPoint("normgen", value, "torch_dynamo_backends").load() is normgen.torch.backend
