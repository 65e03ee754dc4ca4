"""What `patch` swaps, and that a swapped module computes what it did."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import normgen
from normgen.torch import patch, unpatch
from tests.offload.compiling import compiled, logged
from tests.offload.support import (
    DEVICE,
    assert_same,
    assert_same_step,
    pair,
    random,
    randomised,
    rms,
    step,
    torchscript,
    watching,
)

pytestmark = pytest.mark.usefixtures("ran")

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


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class BatchNormAct(nn.BatchNorm2d):
    def __init__(self, width, activation):
        super().__init__(width)
        self.after = nn.Sequential(nn.Dropout(0.0), activation)

    def forward(self, x):
        return self.after(super().forward(x))


class Frozen(nn.Module):
    def __init__(self, width):
        super().__init__()
        for name in ("weight", "bias", "mean", "variance"):
            self.register_buffer(name, torch.rand(width) + 0.5)

    def forward(self, x):
        scale = (self.weight * (self.variance + 1e-5).rsqrt()).reshape(1, -1, 1, 1)
        return x * scale + (self.bias.reshape(1, -1, 1, 1) - self.mean.reshape(1, -1, 1, 1) * scale)


class WanRMS_norm(Scaler):
    def forward(self, x):
        return F.normalize(x, dim=1) * x.shape[1] ** 0.5 * self.gain[:, None, None]


class Response(Scaler):
    def forward(self, x):
        length = x.norm(p=2, dim=(1, 2), keepdim=True)
        return x + self.gain * (x * (length / (length.mean(-1, keepdim=True) + self.tiny)))


class PerHead(Scaler):
    def forward(self, x):
        return (rms(x.unflatten(-1, (-1, len(self.gain)))) * self.gain).flatten(-2)


class Gated(Scaler):
    def forward(self, x, gate=None):
        return super().forward(x) * F.silu(gate.float())


class PreNorm(Scaler):
    def forward(self, x, residual):
        stream = x + residual
        return super().forward(stream), stream


IMAGE = 3, 6, 4, 5


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "make, shapes",
    [
        (lambda: nn.LayerNorm((4, 8)), [(3, 4, 8)]),
        (NarrowLayerNorm, [(3, 8)]),
        (lambda: nn.RMSNorm(8), [(3, 8)]),
        (lambda: nn.GroupNorm(2, 6), [IMAGE]),
        (lambda: nn.GroupNorm(6, 6), [(1, 6, 5)]),
        (lambda: nn.BatchNorm1d(6), [(7, 6)]),
        (lambda: nn.BatchNorm2d(6), [IMAGE]),
        (lambda: nn.BatchNorm3d(6, track_running_stats=False).eval(), [(3, 6, 2, 2, 2)]),
        (lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True), [IMAGE]),
        (lambda: nn.InstanceNorm2d(6), [(6, 4, 5)]),
        (lambda: nn.LocalResponseNorm(3, 0.5), [IMAGE]),
        (lambda: Scaler(8), [(3, 8)]),
        (lambda: Doubled(8), [(3, 8)]),
        (lambda: ChannelsFirst(6), [IMAGE]),
        (lambda: BatchNormAct(6, nn.SiLU(inplace=True)), [IMAGE]),
        (lambda: BatchNormAct(6, nn.PReLU(6)), [IMAGE]),
        (lambda: BatchNormAct(6, nn.Hardswish()), [IMAGE]),
        (lambda: Frozen(6), [IMAGE]),
        (lambda: WanRMS_norm(6), [IMAGE]),
        (lambda: Response(5), [IMAGE]),
        (lambda: PerHead(4), [(3, 5, 12)]),
        (lambda: Gated(8), [(3, 5, 8)] * 2),
        (lambda: PreNorm(8), [(3, 5, 8)] * 2),
    ],
)
def test_results_strides_and_state_stay_the_same(make, shapes, transposed):
    original, patched = pair(make())
    for _ in range(3):  # a first call, one after the first backward pass, and a warm one
        inputs = [random(*shape) for shape in shapes]
        inputs = [x.movedim(1, -1).contiguous().movedim(-1, 1) if transposed else x for x in inputs]
        assert_same_step(original, patched, *inputs)
    with torch.no_grad(), watching() as ran:
        assert_same([*patched.eval()(*inputs)], [*original.eval()(*inputs)])
    assert ran == [patched]
    torch.testing.assert_close(patched.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", BY_HAND)
@pytest.mark.parametrize("data, weight", [(F32, F32), (BF16, BF16), (BF16, F32), (F32, BF16)])
@pytest.mark.parametrize("autocast", [False, True])
def test_hugging_face_norms_round_where_the_original_does(kind, data, weight, autocast):
    original, patched = (module.to(weight) for module in pair(kind(64)))
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        tolerance = 2**-5 if BF16 in (data, weight) else None
        ours, theirs = assert_same_step(original, patched, random(2, 16, 64, dtype=data), tolerance=tolerance)
    # A rounding more or fewer would change about a quarter of the values.
    assert (ours.to(BF16) != theirs.to(BF16)).float().mean() < 0.005


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(8), lambda: nn.RMSNorm(8), lambda: nn.GroupNorm(2, 8)])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_autocast_gives_the_original_dtype(make, dtype):
    with torch.autocast(DEVICE, BF16):
        assert_same_step(*pair(make()), random(16, 8, dtype=dtype), tolerance=2**-5)


def test_objects_hooks_and_flags_are_kept(ran):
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
    model(random(4, 8))
    assert called == ran == list(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("make", [lambda: LlamaRMSNorm(8), NarrowLayerNorm])
def test_copies_stay_patched(clone, make):
    original, patched = pair(make())
    assert_same_step(original, clone(patched), random(3, 8))


class SometimesNorm(nn.Module):
    def forward(self, x, gate=None):
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        y = y if gate is None else y * gate
        return y.sort().values if x.shape[0] == 5 else y


def test_each_branch_is_translated_or_runs_the_original():
    original, patched = pair(SometimesNorm())
    assert_same_step(original, patched, random(3, 8))
    assert_same_step(original, patched, random(5, 8), is_ours=False)
    assert_same_step(original, patched, random(4, 8), random(4, 8))
    x, gate = random(4, 8), random(4, 8)
    torch.testing.assert_close(patched(gate=gate, x=x), original(x, gate))


def impostor(forward):
    members = {"forward": forward, "calls": 0, "__module__": __name__}
    module = type("LlamaRMSNorm", (nn.Module,), members)()
    module.weight = nn.Parameter(torch.ones(8))
    return module


def counting(self, x):
    self.calls += 1
    return rms(x)


class Noisy(Scaler):
    def forward(self, x):
        return F.dropout(super().forward(x))


class AdaptiveNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 8)

    def forward(self, x):
        return F.layer_norm(x, (8,)) * self.projection(x)


class FinalNorm(Scaler):
    def __init_subclass__(cls):
        raise TypeError("it is final")


def with_own_forward():
    module = nn.LayerNorm(8)
    module.forward = lambda x: F.layer_norm(x, (8,))
    return module


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: Noisy(8), "random numbers"),
        (AdaptiveNorm, "layers of its own"),
        (lambda: FinalNorm(8), "takes no subclass"),
        pytest.param(lambda: torch.jit.script(nn.LayerNorm(8)), "own forward", marks=torchscript),
        (with_own_forward, "own forward"),
        (lambda: nn.SyncBatchNorm(8), "other ranks"),
        (nn.LazyBatchNorm1d, "lazy"),
        (lambda: normgen.torch.LayerNorm(8), "already"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.LayerNorm(8)), "parametrized"),
        (lambda: impostor(lambda self, x: rms(x).sort().values), "`sort`"),
        (lambda: impostor(lambda self, x: rms(x.mul_(2))), "overwrites"),
        (lambda: impostor(lambda self, x: rms(x) if x.sum() > 0 else x), "value in Python"),
        (lambda: impostor(lambda self, x: F.dropout(rms(x))), "random numbers"),
        (lambda: impostor(lambda self, x: rms(x) * x.shape[7]), "no input that fits"),
        (lambda: impostor(lambda self, x: x), "returns an input"),
        (lambda: impostor(counting), "changes `calls`"),
    ],
)
def test_what_is_not_matched_is_left_with_a_reason(make, reason):
    module = make()
    kind, report = type(module), patch(nn.Sequential(module, nn.ReLU()))
    assert type(module) is kind and not report.swapped
    assert reason in report.left["0"]


def test_a_model_may_get_its_memory_after_it_is_patched():
    with torch.device("meta"):
        report = patch(patched := BatchNormAct(6, nn.ReLU()))
    assert report.swapped == {"": "BatchNormAct (batch norm + relu)"}
    original = randomised(BatchNormAct(6, nn.ReLU()))
    patched.to_empty(device=DEVICE).load_state_dict(original.state_dict())
    assert_same_step(original, patched, random(*IMAGE))


@torchscript
def test_other_modules_are_passed_over():
    layers = nn.Linear(8, 8), nn.LazyLinear(8), nn.GELU(), nn.Softmax(-1), nn.MultiheadAttention(8, 2)
    graph = torch.fx.symbolic_trace(nn.Sequential(nn.Tanh()))
    report = patch(nn.Sequential(*layers, NewGELUActivation(), torch.jit.script(layers[0]), graph))
    assert not report.swapped and not report.left


def test_the_report_groups_modules():
    model = nn.Sequential(*(GemmaRMSNorm(8) for _ in range(5)), nn.Linear(8, 8), nn.SyncBatchNorm(8))
    assert str(patch(model)).splitlines() == [
        "normgen swapped 5 and left 1",
        "  swapped 5 x GemmaRMSNorm (RMS norm)",
        "    0, 1, 2 and 2 more",
        "  left 1 x SyncBatchNorm: it exchanges statistics with other ranks",
        "    6",
    ]
    assert not patch(model).swapped


@pytest.mark.parametrize("last", [nn.LayerNorm, Doubled])
def test_a_patched_model_compiles_as_one_graph(last):
    original = randomised(nn.Sequential(LlamaRMSNorm(8), nn.Linear(8, 8), last(8)))
    patched, x = copy.deepcopy(original), random(3, 8)
    patch(patched)
    with logged() as log:
        actual = step(compiled(patched), [x], patched.parameters())
    assert_same(actual, step(original, [x], original.parameters()))
    assert len(log.ops) == 2


def blocks():
    def block():
        return nn.ModuleDict({"norm1": nn.LayerNorm(8), "norm2": Scaler(8)})

    return nn.ModuleDict({"encoder": nn.ModuleList([block(), block()]), "head": block()})


@pytest.mark.parametrize(
    "skip, swapped",
    [
        (["encoder.*.norm1", Scaler], ["head.norm1"]),
        ("encoder", ["head.norm1", "head.norm2"]),
        (nn.LayerNorm, ["encoder.0.norm2", "encoder.1.norm2", "head.norm2"]),
    ],
)
def test_skipped_modules_are_left(skip, swapped):
    model = blocks()
    report = patch(model, skip=skip)
    assert list(report.swapped) == swapped and len(report.left) == 6 - len(swapped)
    assert all(reason.endswith("skipped") for reason in report.left.values())
    assert all(type(model.get_submodule(name)) is nn.LayerNorm for name in report.left if "norm1" in name)


def test_unpatch_restores_the_classes(ran):
    model = nn.Sequential(nn.Conv2d(6, 6, 1), nn.GroupNorm(2, 6), Scaler(5), nn.LayerNorm(5)).to(DEVICE)
    before = [(id(type(module)), list(vars(module))) for module in model]
    patch(model)
    model(random(*IMAGE))
    unpatch(model)
    model(random(*IMAGE))
    assert [(id(type(module)), list(vars(module))) for module in model] == before and len(ran) == 3


def test_unpatch_reaches_under_a_later_parametrization():
    patch(norm := nn.LayerNorm(8))
    unpatch(nn.utils.parametrizations.weight_norm(norm))
    assert type(norm).__bases__[0] is nn.LayerNorm


def test_mistakes_change_nothing():
    with pytest.raises(normgen.CallError, match=r"torch\.nn\.Module, not dict"):
        patch({})
    norm = nn.LayerNorm(8, device=DEVICE)
    with pytest.raises(normgen.CallError, match="names and classes, not LayerNorm"):
        patch(norm, skip=[norm])
    with pytest.raises(normgen.CallError, match="a tuple of arguments"):
        patch(norm, example_inputs=3)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patch(norm, example_inputs=(random(3, 7),))
    assert type(norm) is nn.LayerNorm
    with pytest.warns(UserWarning, match="no module's name matches 'nrom'"):
        patch(norm, skip=["nrom"])
