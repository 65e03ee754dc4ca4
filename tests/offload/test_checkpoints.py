"""A checkpoint's recomputation runs the ops that its forward pass ran, whatever has changed in between."""

import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from normgen.torch import patch, unpatch
from normgen.torch.patching import profitability, router
from tests.heap import without_collections
from tests.offload.support import DEVICE, WideningNorm, assert_same, pair, random, watching

pytestmark = pytest.mark.usefixtures("ran")
recomputed = partial(checkpoint, use_reentrant=False)


class ActivatedNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(8)
        self.activation = nn.Tanh()

    def forward(self, x):
        y = super().forward(x)
        return self.activation(y if torch.backends.cudnn.benchmark else y.view_as(y))


def network():
    norms = nn.BatchNorm1d(8), nn.LayerNorm(8), WideningNorm(), ActivatedNorm(), nn.GroupNorm(2, 8)
    return nn.Sequential(*(layer for norm in norms for layer in (nn.Linear(8, 8, bias=False), norm)))


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextmanager
def deterministic(model):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def unpatched(model):
    was_patched = type(model[1]) is not nn.BatchNorm1d
    unpatch(model)
    yield
    assert type(model[1]) is nn.BatchNorm1d
    if was_patched:
        patch(model)


@contextmanager
def still_statistics(model):
    """As a script keeps a recomputation from updating them twice."""
    with mock.patch.object(model[1], "momentum", 0.0), mock.patch.object(model[7], "momentum", None):
        yield


CHANGES = {
    "a dispatch mode": lambda model: FlopCounterMode(display=False),
    "a function mode": lambda model: Passing(),
    "a default device": lambda model: torch.device(DEVICE),
    "forward mode": lambda model: torch.autograd.forward_ad.dual_level(),
    "a child's hook": lambda model: model[7].activation.register_forward_hook(lambda *call: None),
    "a global hook": lambda model: nn.modules.module.register_module_forward_hook(lambda *call: None),
    "a flag that it reads": lambda model: torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=False),
    "determinism": deterministic,
    "its settings": still_statistics,
    "unpatch": unpatched,
    "no more translations": lambda model: mock.patch.object(router, "_may_translate", lambda history: False),
}


def outcome(model, x, run=recomputed, forward=nullcontext, backward=nullcontext):
    with forward():
        y = run(model, x)
    with backward():
        y.sin().sum().backward()
    gradients = [leaf.grad for leaf in (x, *model.parameters())]
    x.grad = None
    model.zero_grad()
    return [y, *gradients, *(buffer.float() for buffer in model.buffers())]


def test_the_gradient_of_a_batch_norm_whose_backward_pass_is_counted():
    patch(norm := nn.BatchNorm1d(2, device=DEVICE))
    x = torch.tensor([[1.0, 1], [2, 2], [6, 6]], device=DEVICE, requires_grad=True)
    y = recomputed(norm, x)
    with FlopCounterMode(display=False):
        y.backward(torch.tensor([[1.0, 1], [0, 0], [0, 0]], device=DEVICE))
    assert x.grad[:, 0].tolist() == pytest.approx([0.176, -0.220, 0.044], abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*deterministic")
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_something_holds_in_only_one_pass(change, when):
    models = pair(network())
    for is_changed in True, False, True:  # cold, and then warm
        x = random(6, 8)
        expected, actual = (
            outcome(model, x, **{when: partial(change, model) if is_changed else nullcontext})
            for model in models
        )
        assert_same(actual, expected, 2e-4)


def nested(model, x):
    return recomputed(lambda x: model(recomputed(model, model(x))), x)


def with_a_mode_for_one_call(model, x):
    def block(x):
        with torch.no_grad():
            model(x)
        with Passing() if is_forward else nullcontext():
            x = model(x)
        return model(x)

    is_forward = True
    y, is_forward = recomputed(block, x), False
    return y


def selective(model, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return recomputed(model, x, context_fn=contexts)


def by_other_hooks(model, x):
    """A checkpoint of another library."""
    saved, count = [], iter(range(1000))

    def unpack(place):
        if not saved:
            with torch.enable_grad(), saved_tensors_hooks(lambda of: saved.append(of.detach()), lambda _: _):
                model(x)
        return saved[place]

    with saved_tensors_hooks(lambda tensor: next(count), unpack):
        return model(x)


def offloaded(model, x):
    with save_on_cpu():
        return model(recomputed(model, x))


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("backward", [nullcontext, Dispatching])
@pytest.mark.parametrize("run", [nested, with_a_mode_for_one_call, selective, by_other_hooks, offloaded])
def test_other_forms_of_checkpoint(run, backward):
    models = pair(network().double())
    for _ in range(2):
        x = random(6, 8, dtype=torch.float64)
        expected, actual = (outcome(model, x, run, backward=backward) for model in models)
        assert_same(actual, expected, 1e-8)


@pytest.mark.parametrize("run, calls", [(recomputed, 10), (offloaded, 15)])
def test_ops_run_in_both_passes(run, calls):
    _, patched = pair(nn.Sequential(*network(), nn.Tanh()))
    for _ in range(2):
        with watching() as ran:
            outcome(patched, random(6, 8), run)
        assert len(ran) == calls


def test_two_forward_passes_that_took_other_routes():
    x, gradients = random(6, 8), []
    for model in pair(network()):
        with Passing():
            first = recomputed(model, x)
        loss = (first * recomputed(model, x.cos())).sin().sum()
        gradients.append([torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)])
    assert_same(*gradients, 2e-4)


def test_a_call_in_between_finds_the_size_too_small(monkeypatch):
    class CastingNorm(nn.LayerNorm):
        def forward(self, x):
            y = super().forward(x)
            return y.tanh().sin().cos() if torch.is_grad_enabled() else y

    monkeypatch.setattr(profitability, "BUSY_WORK", 10**9)
    x, gradients = random(6, 8), []
    for module in pair(CastingNorm(8)):
        y = recomputed(module, x)
        with torch.no_grad():
            module(x)
        gradients.append(torch.autograd.grad(y.sin().sum(), (x, module.weight)))
    assert_same(*gradients)


def test_hooks_see_a_recomputation_once():
    seen = []
    for module in pair(nn.Sequential(ActivatedNorm(), nn.Tanh())):
        y = recomputed(module, random(6, 8))
        module[0].activation.register_forward_hook(lambda *call, module=module: seen.append(module))
        y.sum().backward()
    assert len(seen) == len(set(seen)) == 2


def test_a_recomputation_of_something_else_is_an_error():
    _, patched = pair(nn.LayerNorm(8))
    y = recomputed(patched, random(6, 8))
    patched.eps = 10.0
    with pytest.raises(CheckpointError, match="LayerNorm computes something else"):
        y.sum().backward()


def test_a_checkpoint_frees_its_input_with_its_graph():
    _, patched = pair(nn.LayerNorm(8))
    with without_collections():
        for _ in range(2):
            y = recomputed(patched, x := random(6, 8))
            y.sum().backward()
            reference = weakref.ref(x)
            del x, y
        assert reference() is None
