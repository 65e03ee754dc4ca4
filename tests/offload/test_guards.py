"""A translation holds only while all that `forward` read is unchanged, and studying it changes nothing."""

import functools
import random as python_random
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import cached, register_parametrization

from normgen.torch import patch
from normgen.torch.patching import router
from tests.offload.support import DEVICE, assert_same, assert_same_step, pair, random, rms, step

pytestmark = pytest.mark.usefixtures("ran")
HERE, FACTOR, TABLE, LOG = sys.modules[__name__], 1.0, {"factor": 1.0}, []


def helper(x, factor=1.0):
    return x * factor


def multiplier(factor):
    return lambda x: x * factor


class Base(nn.Module):
    offset = 0.0

    def forward(self, x):
        return rms(x, getattr(self, "eps", 1e-6)) + self.offset


class BusyNorm(Base):
    """It reads something in every way that it can."""

    def __init__(self):
        super().__init__()
        self.weight, self.activation = nn.Parameter(torch.ones(8)), nn.LeakyReLU(0.5)
        self.config, self.dims, self.closure = SimpleNamespace(factor=1.0), [-1], multiplier(1.0)
        self.chosen, self.factor_a, self.factor_b, self._hidden, self.zero = "a", 1.0, 3.0, 1.0, 0.0

    @property
    def hidden(self):
        return self._hidden

    def forward(self, x):
        y = super().forward(x) * self.weight
        y = y * self.gain if hasattr(self, "gain") else y
        y = y * FACTOR * TABLE["factor"] * self.config.factor * getattr(self, f"factor_{self.chosen}")
        y = self.closure(helper(y)) * self.hidden + x.mean(self.dims, keepdim=True)
        y = y + torch.tanh(1 / (x * self.zero).detach())
        y = y * 2 if torch.backends.cudnn.benchmark or torch.are_deterministic_algorithms_enabled() else y
        return self.activation(F.softplus(y) - 1)


def on_modules(change):
    return lambda monkeypatch, modules: [change(module) for module in modules]


def setting(name, value):
    return on_modules(lambda module: setattr(module, name, value))


def outside(owner, name, value):
    return lambda monkeypatch, _: monkeypatch.setattr(owner, name, value, raising=False)


CHANGES = {
    "a new buffer": on_modules(
        lambda module: module.register_buffer("gain", torch.full((8,), 4.0, device=DEVICE))
    ),
    "a new NumPy number": setting("eps", np.float64(3.0)),
    "a tensor for a number": setting("eps", torch.tensor(3.0, device=DEVICE)),
    "a number for a class's": setting("offset", 2.0),
    "the sign of zero": setting("zero", -0.0),
    "a computed name": setting("chosen", "b"),
    "what a computed name names": setting("factor_a", 2.0),
    "behind a property": setting("_hidden", 2.0),
    "another parameter": on_modules(lambda m: setattr(m, "weight", nn.Parameter(m.weight[:1] * 2))),
    "another child": setting("activation", nn.Tanh()),
    "a child's setting": on_modules(lambda module: setattr(module.activation, "negative_slope", 0.1)),
    "a child's own forward": on_modules(lambda module: setattr(module.activation, "forward", torch.sin)),
    "a configuration": on_modules(lambda module: setattr(module.config, "factor", 2.0)),
    "a list": on_modules(lambda module: module.dims.append(0)),
    "a cell": on_modules(lambda module: setattr(module.closure.__closure__[0], "cell_contents", 2.0)),
    "a class's number": outside(Base, "offset", 2.0),
    "a class's new number": outside(Base, "eps", 2.0),
    "the class's forward": outside(BusyNorm, "forward", lambda self, x: rms(x) * self.weight * 5),
    "a base's forward": outside(Base, "forward", lambda self, x: rms(x) * 5),
    "a child's class": outside(nn.LeakyReLU, "forward", lambda self, x: x.sin()),
    "a global": outside(HERE, "FACTOR", 2.0),
    "a global function": outside(HERE, "helper", torch.sin),
    "a function's code": outside(helper, "__code__", (lambda x, factor: x - factor).__code__),
    "a default": outside(helper, "__defaults__", (2.0,)),
    "a global dictionary": lambda monkeypatch, _: monkeypatch.setitem(TABLE, "factor", 2.0),
    "a function of PyTorch": outside(F, "softplus", torch.cos),
    "a flag of PyTorch": outside(torch.backends.cudnn, "benchmark", True),
}


def warm_pair():
    original, patched = pair(BusyNorm())
    for _ in range(3):
        assert_same_step(original, patched, x := random(3, 8))
    return original, patched, x


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_warm_calls_counts(change, monkeypatch):
    original, patched, x = warm_pair()
    before = original(x)
    CHANGES[change](monkeypatch, (original, patched))
    assert not torch.allclose(assert_same_step(original, patched, x)[1], before)


def test_a_setting_of_pytorch_counts():
    original, patched, x = warm_pair()
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_step(original, patched, x)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_hook_on_a_child_runs():
    original, patched, x = warm_pair()
    hooks = [each.activation.register_forward_hook(lambda *call: -call[2]) for each in (original, patched)]
    assert_same_step(original, patched, x, is_ours=False)
    for hook in hooks:
        hook.remove()
    assert_same_step(original, patched, x)


def test_modules_and_sizes_share_one_translation(monkeypatch):
    class SharedNorm(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(width)), float("1e-5")

        def forward(self, x):
            batch, length, width = x.shape
            return rms(x.view(batch * length, width), self.eps).view(x.shape) * self.weight / width**0.5

    pairs, made, translate = [pair(SharedNorm(width)) for width in (8, 8, 12)], [], router.translate
    monkeypatch.setattr(router, "translate", lambda *call: made.append(call) or translate(*call))
    for length in (2, 5, 9):
        for original, patched in pairs:
            assert_same_step(original, patched, random(3, length, len(original.weight)))
    assert len(made) == 1


def test_a_setting_that_keeps_changing_stops_being_translated(monkeypatch):
    monkeypatch.setattr(router, "_FREE_TRANSLATIONS", 2)
    original, patched = pair(nn.BatchNorm1d(8))
    for number in range(4):
        original.momentum = patched.momentum = 0.21 + number / 10
        assert_same_step(original, patched, random(5, 8), is_ours=number < 2)
    torch.testing.assert_close(patched.state_dict(), original.state_dict())


@functools.cache
def cached_ones(width):
    return torch.ones(width, device=DEVICE)


def set_global(self, x):
    global FACTOR
    FACTOR += 1


EFFECTS = {
    "a global list": lambda self, x: LOG.append(x),
    "its own list": lambda self, x: self.dims.append(x),
    "a dictionary": lambda self, x: TABLE.update(seen=x),
    "setattr": lambda self, x: setattr(self, "seen", x),
    "a new buffer": lambda self, x: self.register_buffer("seen", x),
    "a global": set_global,
    "a cache": lambda self, x: cached_ones(8),
    "a random number": lambda self, x: python_random.random(),
    "a seed": lambda self, x: torch.manual_seed(5),
    "a warning": lambda self, x: warnings.warn("studied", stacklevel=1),
    "a line of output": lambda self, x: print("studied"),
}


@pytest.mark.filterwarnings("error:studied")
@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_a_forward_with_an_effect_is_left_before_it_has_it(effect, capsys):
    class RestlessNorm(BusyNorm):
        def forward(self, x):
            effect(self, x)
            return rms(x)

    def state():
        outer = FACTOR, len(TABLE), len(LOG), cached_ones.cache_info(), python_random.getstate()
        return outer, torch.initial_seed(), list(module.dims), hasattr(module, "seen"), capsys.readouterr()

    module = RestlessNorm()
    before = state()
    assert list(patch(module).left) == [""] and state() == before


class Doubled(nn.Module):
    def forward(self, value):
        return 2 * value


def test_a_class_that_is_derived_after_patching_still_runs_as_an_op():
    """As FSDP derives one."""

    class Mixin:
        def forward(self, x):
            return 3 * super().forward(x) if x.dim() == 3 else x

    original, patched = pair(nn.LayerNorm(8))
    for module in original, patched:
        module.__class__ = type("Derived", (Mixin, type(module)), {})
    for _ in range(3):
        assert_same_step(original, patched, random(2, 3, 8))


def test_parametrizations_after_warm_calls_count():
    original, patched = pair(nn.LayerNorm(8))
    x = random(3, 8)
    for name in "weight", "bias":
        step(patched, [x], patched.parameters())
        for module in original, patched:
            register_parametrization(module, name, Doubled())
        for context in nullcontext, nullcontext, cached:
            with context():
                assert_same(*(step(module, [x], module.parameters()) for module in (patched, original)))
