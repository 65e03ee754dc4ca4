"""A patched model does all that the plain one did."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normgen.torch import patch
from normgen.torch.patching import approver, profitability, router
from tests.offload.support import (
    DEVICE,
    assert_same,
    assert_same_step,
    pair,
    random,
    step,
    torchscript,
    watching,
)

IMAGE = 3, 4, 6, 8


class HandNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x * 1.5
        return (1 + self.weight) * F.normalize(wide, dim=-1).to(x.dtype)


def network(first=nn.BatchNorm2d):
    norms = (
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.InstanceNorm2d(4, affine=True),
        nn.Tanh(),
        nn.LayerNorm(8),
        HandNorm(),
    )
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), first(4), nn.ReLU(), *norms)


@pytest.fixture
def models(ran):
    """Warm ones, in evaluation."""
    original, patched = pair(network())
    for _ in range(2):
        assert_same_step(original, patched, random(*IMAGE), tolerance=2e-4)
    with torch.no_grad():
        patched.eval()(random(*IMAGE))
    ran.clear()
    return original.eval(), patched


def through_onnx(model, x):
    onnxruntime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x: torch.tensor(session.run(None, {"x": x.cpu().numpy()})[0], device=DEVICE)


def saved(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "jit.trace": lambda model, x: saved(torch.jit.trace(model, x, check_trace=False)),
    "jit.script": lambda model, x: saved(torch.jit.script(model)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "onnx": through_onnx,
    "fuse_modules": lambda model, x: torch.ao.quantization.fuse_modules(model, ["0", "1", "2"]),
    "vmap": lambda model, x: lambda x: torch.vmap(model)(x[:, None])[:, 0],
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool", [pytest.param(name, marks=[torchscript] * ("jit" in name)) for name in TOOLS]
)
def test_tools_take_it(models, ran, tool):
    original, patched = models
    with torch.no_grad():
        converted, x = TOOLS[tool](patched, random(*IMAGE)), random(*IMAGE)
        assert_same([converted(x)], [original(x)], 2e-4)
        ran.clear()
        patched(x)
    assert len(ran) == 5


def test_graphs_are_the_plain_ones(models):
    original, patched = map(torch.fx.symbolic_trace, models)
    assert original.code == patched.code


def test_its_classes_count_as_the_old_ones(models):
    original, patched = models
    assert {type(module): 1 for module in original} == {type(module): 1 for module in patched}
    assert repr(original) == repr(patched) and type(patched[1]).__bases__ == (nn.BatchNorm2d,)


@torchscript
def test_a_script_has_the_forward_of_today(models, monkeypatch):
    def forward(self, x):
        return x + self.weight

    class Replaced(HandNorm):
        pass

    _, patched = pair(Replaced())
    Replaced.forward, x = forward, random(3, 8)
    torch.testing.assert_close(torch.jit.script(patched)(x), x + patched.weight)


def penalty(model, x):
    (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), list(model.parameters()))


def per_sample(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

    return list(torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


def jacobian(model, x):
    return [torch.autograd.functional.jacobian(lambda x: model(x)[0, 0], x, vectorize=True)]


def tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        return [
            torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x.cos())))[1]
        ]


def recomputed(model, x):
    return [step(lambda x: checkpoint(model, x, use_reentrant=False), [x], model.parameters()) for _ in "ab"][
        1
    ]


@pytest.mark.parametrize("derivative", [penalty, per_sample, jacobian, tangent, recomputed])
def test_any_derivative(ran, derivative):
    original, patched = pair(network(nn.PReLU).double())
    x = random(*IMAGE, dtype=torch.float64)
    assert_same(derivative(patched, x), derivative(original, x), 1e-9)
    assert bool(ran) == (derivative in (penalty, jacobian, recomputed))


def tripled(func, args, kwargs):
    return func(*args, **(kwargs or {})) * 3 if func is F.layer_norm else func(*args, **(kwargs or {}))


class Tripling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return tripled(func, args, kwargs)


class TriplingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return tripled(func, args, kwargs)


def test_modes_and_subclasses_see_every_call(models, ran):
    (original, patched), x = (model[7] for model in models), random(*IMAGE)
    with torch.no_grad():
        expected = original(x) * 3
        with Tripling():
            assert torch.equal(patched(x), expected)
        assert torch.equal(patched(x.as_subclass(TriplingTensor)), expected)
        with FlopCounterMode(display=False):
            patched(x)
        patched._parameters["weight"] = patched.weight.as_subclass(TriplingTensor)
        assert torch.equal(patched(x), expected) and not ran


def test_a_default_device_is_no_hindrance(models, ran):
    with torch.device(DEVICE), torch.no_grad():
        assert_same([models[1](x := random(*IMAGE))], [models[0](x)], 2e-4)
    assert len(ran) == 5


@pytest.mark.parametrize(
    "name, value", [("eps", torch.tensor(0.5)), ("momentum", torch.tensor(0.5)), ("momentum", None)]
)
def test_settings_that_only_pytorch_takes(ran, name, value):
    original, patched = pair(nn.BatchNorm1d(8))
    for module in (original, patched):
        setattr(module, name, value)
    assert_same_step(original, patched, random(5, 8), is_ours=False)
    torch.testing.assert_close(patched.state_dict(), original.state_dict())


@pytest.mark.parametrize("shape", [(1, 8), (5, 7), (5, 8, 2, 2), (0, 8)])
def test_odd_calls_end_as_pytorchs_do(ran, shape):
    outcomes = []
    for module in pair(nn.BatchNorm1d(8)):
        module(torch.eye(8, device=DEVICE))
        try:
            outcomes.append(module(random(*shape)).shape)
        except (RuntimeError, ValueError) as error:
            outcomes.append(repr(error))
        outcomes.append(module.num_batches_tracked.item())
    assert outcomes[:2] == outcomes[2:]


def test_training_between_an_evaluation_and_its_backward(ran):
    x, other, gradients = random(5, 8), random(5, 8), []
    for module in pair(nn.BatchNorm1d(8)):
        y = module.eval()(x)
        module.train()(other)
        gradients.append(torch.autograd.grad(y.sin().sum(), (x, module.weight)))
    assert_same(*gradients)
    assert len(ran) == 1


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2d(4)])
def test_only_a_channels_last_model_keeps_that_layout(ran, norm):
    original, patched = pair(nn.Sequential(nn.Conv2d(4, 4, 1), norm()))
    x = random(*IMAGE).contiguous(memory_format=torch.channels_last)
    assert_same_step(original[1], patched[1], x)
    for model in (patched.to(memory_format=torch.channels_last), copy.deepcopy(patched)):
        y = model[1](x)
        assert y.stride() == x.stride()
        assert_same([y], [original[1](x)])


def test_the_cpu_runs_the_original():
    patched, x = network(), torch.randn(IMAGE)
    original = copy.deepcopy(patched)
    patch(patched)
    with watching() as ran:
        assert all(torch.equal(patched(x), original(x)) for _ in range(2)) and not ran


def test_a_small_call_with_little_to_fuse_runs_pytorchs_kernel(ran, monkeypatch):
    monkeypatch.setattr(profitability, "BUSY_WORK", 40 * (8 + profitability.ELEMENTWISE_WIDTH))
    original, patched = pair(nn.LayerNorm(8))
    for rows in (4, 5, 4, 4):
        assert_same_step(original, patched, random(rows, 8), is_ours=rows == 5)
    assert_same_step(*pair(HandNorm()), random(4, 8))


class Negatable(nn.LayerNorm):
    def forward(self, x, sign=None):
        return super().forward(x) if sign is None else super().forward(x) * sign


class Listening(TorchFunctionMode):
    def __init__(self):
        self.heard = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.heard.append(function)
        return function(*args, **kwargs or {})


@torchscript
def test_after_small_calls_a_module_takes_every_form_of_call(monkeypatch):
    """Not under `watching`, which hides a module's route from its `forward`."""
    monkeypatch.setattr(router, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(profitability, "BUSY_WORK", 40 * (8 + profitability.ELEMENTWISE_WIDTH))
    (original, patched), x = pair(Negatable(8)), random(4, 8)
    for args, kwargs in [((x,), {}), ((), {"x": x}), ((x, -1), {}), ((x,), {"sign": -1})]:
        patched(x)
        assert torch.equal(patched(*args, **kwargs), original(*args, **kwargs))
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        patched()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        assert torch.equal(torch.jit.trace(patched, x)(x), original(x))
    with Listening() as mode:
        patched(x)
    assert mode.heard == [F.layer_norm]
    assert router.route_of(id(patched)) == 40
    assert type(patched(random(5, 8)).grad_fn) is not type(original(x).grad_fn)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.table = network(), nn.Embedding(3, 8, max_norm=0.1)
        self.calls, self.seen = 0, []

    def forward(self, x, *, ids):
        self.calls += 1
        self.seen.append(x)
        self.table.weight.data = self.table.weight.data * 2 if self.calls > 1 else self.table.weight.data
        return self.layers(F.dropout(x.mul_(2))) + self.table(ids)


@pytest.mark.parametrize("calls", [0, 1])
def test_example_inputs_prepare_every_call_and_change_nothing(ran, monkeypatch, calls):
    model, inputs = (
        Restless().to(DEVICE),
        {"x": random(*IMAGE).detach(), "ids": torch.tensor([1], device=DEVICE)},
    )
    model.calls = calls

    def state():
        generator = torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()
        return copy.deepcopy([model.state_dict(), inputs, generator, model.calls, len(model.seen)])

    before = state()
    patch(model, example_inputs=inputs)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())

    ran.clear()
    monkeypatch.setattr(approver.Approver, "_judge", None)
    monkeypatch.setattr("normgen.device.nvrtc.compile_kernel", None)
    model(**inputs).backward(torch.ones(IMAGE, device=DEVICE))
    assert len(ran) == 5
