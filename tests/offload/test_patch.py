import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import normgen
from normgen.torch import patch
from tests.offload.support import DEVICE, Rewriter, assert_same, normgen_calls, random, randomised, step

BF16, F32 = torch.bfloat16, torch.float32
BY_HAND = [LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm, T5LayerNorm, CohereLayerNorm, OlmoLayerNorm]


class Scaler(nn.Module):
    """An RMS norm that nothing calls one."""

    def __init__(self, width):
        super().__init__()
        self.gain, self.tiny = nn.Parameter(torch.ones(width)), 1e-3

    def forward(self, x):
        return x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + self.tiny) * self.gain


class NarrowLayerNorm(nn.LayerNorm):
    def __init__(self):
        super().__init__(8, eps=0.1)


def pair(module):
    original = randomised(module)
    patched = copy.deepcopy(original)
    assert list(patch(patched).swapped) == [""]
    return original, patched


def assert_same_step(original, patched, x, tolerance=None):
    expected, actual = step(original, [x], original.parameters()), step(patched, [x], patched.parameters())
    assert normgen_calls(actual[0]) == 1
    assert_same(actual, expected, tolerance)
    return actual[0], expected[0]


@pytest.mark.parametrize(
    "make, shape",
    [
        (lambda: nn.LayerNorm((4, 8)), (3, 4, 8)),
        (NarrowLayerNorm, (3, 8)),
        (lambda: nn.RMSNorm(8), (3, 8)),
        (lambda: nn.GroupNorm(2, 6), (3, 6, 5)),
        (lambda: nn.BatchNorm1d(6, momentum=None), (7, 6)),
        (lambda: nn.BatchNorm2d(6), (3, 6, 2, 2)),
        (lambda: nn.BatchNorm3d(6).eval(), (3, 6, 2, 2, 2)),
        (lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True), (3, 6, 3, 3)),
        (lambda: Scaler(8), (3, 8)),
    ],
)
def test_results_and_state_stay_the_same(make, shape):
    original, patched = pair(make())
    assert_same_step(original, patched, random(*shape))
    torch.testing.assert_close(patched.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", BY_HAND)
@pytest.mark.parametrize("data, weight", [(F32, F32), (BF16, BF16), (BF16, F32), (F32, BF16)])
@pytest.mark.parametrize("autocast", [False, True])
def test_hugging_face_norms_round_where_the_original_does(kind, data, weight, autocast):
    original, patched = (module.to(weight) for module in pair(kind(64)))
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        tolerance = 2**-5 if BF16 in (data, weight) else None
        ours, theirs = assert_same_step(original, patched, random(2, 16, 64, dtype=data), tolerance)
    # A rounding more or fewer would change about a quarter of the values.
    assert (ours.to(BF16) != theirs.to(BF16)).float().mean() < 0.005


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(8), lambda: nn.RMSNorm(8), lambda: nn.GroupNorm(2, 8)])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_autocast_gives_the_original_dtype(make, dtype):
    with torch.autocast(DEVICE, BF16):
        assert_same_step(*pair(make()), random(16, 8, dtype=dtype), 2**-5)


def test_objects_hooks_and_flags_are_kept():
    model = nn.Sequential(nn.BatchNorm1d(8), LlamaRMSNorm(8).eval()).to(DEVICE)
    model[0].bias.requires_grad_(False)
    called = []
    for module in model:
        module.register_forward_hook(lambda module, *_: called.append(module))
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    patch(model)
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))
    assert [module.training for module in model] == [True, False]
    assert isinstance(model[1], LlamaRMSNorm) and not model[0].bias.requires_grad
    assert normgen_calls(model(random(4, 8))) == 2
    assert called == list(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("make", [lambda: LlamaRMSNorm(8), NarrowLayerNorm])
def test_copies_stay_patched(clone, make):
    original, patched = pair(make())
    assert_same_step(original, clone(patched), random(3, 8))


def test_a_setting_changed_after_a_call_counts():
    original, patched = pair(LlamaRMSNorm(8))
    for eps in (1e-6, 3.0):
        original.variance_epsilon = patched.variance_epsilon = eps
        assert_same_step(original, patched, random(3, 8))


class SometimesNorm(nn.Module):
    def forward(self, x, gate=None):
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        y = y if gate is None else y * gate
        return y.sin() if x.shape[0] == 5 else y


def test_calls_that_take_another_branch_run_the_original():
    original, patched = pair(SometimesNorm())
    assert_same_step(original, patched, random(3, 8))
    for inputs in ([random(5, 8)], [random(3, 8), random(3, 8)]):
        assert torch.equal(patched(*inputs), original(*inputs))


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledLlama(LlamaRMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def impostor(forward):
    members = {"forward": forward, "calls": 0, "__module__": __name__}
    module = type("LlamaRMSNorm", (nn.Module,), members)()
    module.weight = nn.Parameter(torch.ones(8))
    return module


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def counting(self, x):
    self.calls += 1
    return rms(x)


def with_own_forward():
    module = nn.LayerNorm(8)
    module.forward = lambda x: F.layer_norm(x, (8,))
    return module


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: Doubled(8), "overrides forward"),
        (lambda: DoubledLlama(8), "overrides forward"),
        (with_own_forward, "own forward"),
        (lambda: nn.SyncBatchNorm(8), "no module like it"),
        (nn.LazyBatchNorm1d, "lazy"),
        (lambda: normgen.torch.LayerNorm(8), "already"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.LayerNorm(8)), "parametrized"),
        (lambda: impostor(lambda self, x: rms(x).clamp(-1, 1)), "calls `clamp`"),
        (lambda: impostor(lambda self, x: rms(x) * self.weight.data), "not just a norm"),
        (lambda: impostor(lambda self, x: x / x.var(-1, keepdim=True).sqrt()), "not just a norm"),
        (lambda: impostor(lambda self, x: rms(x.mul_(2))), "calls `mul_`"),
        (lambda: impostor(lambda self, x: rms(x) if x.sum() > 0 else x), "calls `sum`"),
        (lambda: impostor(lambda self, x, gate: rms(x) * gate), "cannot be traced"),
        (lambda: impostor(lambda self, x: torch.no_grad()(rms)(x)), "gradients off"),
        (lambda: impostor(counting), "changes the module"),
    ],
)
def test_what_is_not_matched_is_left_with_a_reason(make, reason):
    module = make()
    kind, report = type(module), patch(nn.Sequential(module, nn.ReLU()))
    assert type(module) is kind and not report.swapped
    assert list(report.left) == ["0"] and reason in report.left["0"]


def test_the_report_groups_modules():
    model = nn.Sequential(*(GemmaRMSNorm(8) for _ in range(5)), nn.Linear(8, 8), Doubled(8))
    assert str(patch(model)).splitlines() == [
        "normgen swapped 5 and left 1",
        "  swapped 5 x GemmaRMSNorm (RMS norm)",
        "    0, 1, 2 and 2 more",
        "  left 1 x Doubled: its class overrides forward",
        "    6",
    ]
    assert not patch(model).swapped


def test_a_patched_model_compiles_as_one_graph():
    original = randomised(nn.Sequential(LlamaRMSNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)))
    patched, rewriter, x = copy.deepcopy(original), Rewriter(), random(3, 8)
    patch(patched)
    compiled = torch.compile(patched, backend=rewriter, fullgraph=True)
    assert_same(step(compiled, [x], patched.parameters()), step(original, [x], original.parameters()))
    assert rewriter.swapped == ["RMS norm"]


def test_only_modules_are_taken():
    with pytest.raises(normgen.CallError, match=r"torch\.nn\.Module, not dict"):
        patch({})
