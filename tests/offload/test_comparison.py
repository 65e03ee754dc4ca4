"""An op is used only at shapes where it has agreed with the original, and comparing them disturbs nothing."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from normgen.torch import patch
from normgen.torch.patching import translation
from tests.offload.support import DEVICE, assert_same, assert_same_step, pair, random, rms, step, watching

pytestmark = pytest.mark.usefixtures("ran")
DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16


def tracking_norm():
    """Of a new class each time, so that it has no translation yet."""

    class TrackingNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(8))
            self.register_buffer("level", torch.zeros(8))

        def forward(self, x):
            self.level.add_(x.detach().mean(0) * 0.25)
            return x + self.gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 0.5)

    return TrackingNorm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "right, wrong",
    [("rsqrt(", "sqrt("), ("0.5", "5.0"), ("0.25", "0.5"), ("rsqrt(", "(1 / 3) * rsqrt(")],
    ids=["a function", "a constant", "the state", "a factor"],
)
def test_a_wrong_translation_is_never_used(monkeypatch, right, wrong, dtype):
    """Even if the first call could not show it, with its gain and its input all zero."""

    def miswritten(*arguments):
        spec = write(*arguments)
        return replace(spec, text=spec.text.replace(right, wrong))

    write = translation.write
    monkeypatch.setattr(translation, "write", miswritten)
    original = tracking_norm().to(DEVICE, dtype)
    report = patch(patched := copy.deepcopy(original))
    assert report.swapped
    for x in torch.zeros(6, 8, dtype=dtype, device=DEVICE, requires_grad=True), random(6, 8, dtype=dtype):
        assert_same_step(original, patched, x, is_ours=False)
        for module in original, patched:
            module.gain.data.fill_(2)
    assert torch.equal(patched.level, original.level)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_gradient_is_never_used(dtype):
    class StoppingNorm(nn.Module):
        def forward(self, x):
            scale = x.square().mean(-1, keepdim=True).rsqrt()
            return x * (scale.detach() if x.__class__ is torch.Tensor else scale)

    assert_same_step(*pair(StoppingNorm()), random(4, 4096, dtype=dtype), is_ours=False)


def test_each_shape_is_compared():
    class SizedNorm(nn.Module):
        def forward(self, x):
            return rms(x) * (2 if x.__class__ is torch.Tensor and len(x) == 5 else 1)

    original, patched = pair(SizedNorm())
    for rows in 3, 5, 3, 5, 4:
        assert_same_step(original, patched, random(rows, 8), is_ours=rows != 5)


class ByHand(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return F.relu(
            centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight + self.bias
        )


INPUTS = {
    "constant": lambda x: torch.ones_like(x),
    "zero": lambda x: x * 0,
    "far from zero": lambda x: x + 100,
    "tiny": lambda x: x * 1e-3,
    "with NaN and infinity": lambda x: (x.relu() / x.relu()) / (x > 1),
    "expanded": lambda x: x[:1].expand_as(x),
    "with gaps": lambda x: torch.cat([x, x], -1)[..., ::2],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("values", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize(
    "base, arguments, shape",
    [(nn.LayerNorm, (2,), (5, 2)), (nn.BatchNorm1d, (8,), (2, 8)), (ByHand, (32,), (16, 32))],
)
def test_rounding_rejects_no_right_translation(base, arguments, shape, values, dtype):
    _, patched = pair(type("FreshNorm", (base,), {})(*arguments).to(dtype))
    with watching() as ran:
        patched(values(random(*shape, dtype=dtype)))
    assert ran == [patched]


def test_a_first_call_leaves_only_the_traces_of_a_call():
    def traces(module):
        seen, x = [], torch.arange(48.0, device=DEVICE).reshape(6, 8).requires_grad_()
        module.register_forward_hook(lambda *call: seen.append("forward"))
        for tensor in x, module.gain:
            tensor.register_hook(lambda gradient: seen.append("gradient"))
        torch.manual_seed(3)
        tensors = x, module.gain, module.level
        before = [each._version for each in tensors]
        module(x)
        draws = torch.rand(2), torch.rand(2, device=DEVICE)
        assert x.grad is None and module.gain.grad is None and seen == ["forward"]
        return (
            draws,
            x,
            module.state_dict(),
            [of._version - was for of, was in zip(tensors, before, strict=True)],
        )

    with watching() as ran:
        torch.testing.assert_close(*map(traces, pair(tracking_norm())))
    assert ran


def test_positions_keep_their_values():
    class PickingNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = nn.Parameter(torch.rand(2, 8))

        def forward(self, x, levels):
            return rms(x) * self.gains.gather(0, ((levels - 8) * 4).long())

    original, patched = pair(PickingNorm())
    inputs = random(3, 8), torch.full((3, 8), 8.25, device=DEVICE)
    with watching() as ran:
        assert_same(*(step(module, inputs, module.parameters()) for module in (patched, original)))
    assert ran


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_model_may_forbid_waits():
    (_, patched), x = pair(tracking_norm()), random(6, 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with watching() as ran:
            patched(x)
        assert ran and torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
