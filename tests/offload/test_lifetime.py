"""Patching keeps nothing alive that the plain model would have freed."""

import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from normgen.torch import patch
from normgen.torch.patching import router, scratch
from tests.heap import without_collections
from tests.offload.support import DEVICE, WideningNorm, pair, random, rms


class Calling(WideningNorm):
    def forward(self, x):
        return rms(x) * self.weight * self.scale()


class Model(nn.Module):
    def __init__(self, link):
        super().__init__()
        self.factor, self.norm = 2.0, Calling()
        link(self)

    def scale(self):
        return self.factor

    def forward(self, x):
        return self.norm(x)


def by_a_class(model):
    class ClosedNorm(Calling):
        def scale(self):
            return model.factor

    model.norm = ClosedNorm()


def by_a_childs_class(model):
    class Scale(nn.Module):
        owner = (model,)

        def forward(self):
            return self.owner[0].factor

    model.norm.scale = Scale()


def holding(make):
    return lambda model: setattr(model.norm, "scale", make(model))


LINKS = {
    "a bound method": holding(lambda model: model.scale),
    "a closure": holding(lambda model: lambda: model.factor),
    "a default": holding(lambda model: lambda owner=model: owner.factor),
    "a partial function": holding(lambda model: functools.partial(Model.scale, model)),
    "a list": holding(lambda model: lambda owners=[model]: owners[0].factor),
    "a configuration": holding(lambda model: functools.partial(lambda of: 2, SimpleNamespace(owner=model))),
    "something refused": holding(lambda model: functools.cache(model.scale)),
    "a local class": by_a_class,
    "a child's local class": by_a_childs_class,
}


@pytest.mark.parametrize("link", LINKS)
def test_a_dropped_model_is_freed_though_its_norm_refers_to_it(ran, link):
    model = Model(LINKS[link]).to(DEVICE)
    patch(model)
    for _ in range(2):
        model(random(3, 8)).sum().backward()
    assert len(ran) == (0 if link == "something refused" else 2)
    references = weakref.ref(model), weakref.ref(model.norm.weight)
    del model, ran[:]
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_model_without_cycles_is_freed_at_once(ran):
    class DerivedNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) * 2

    with without_collections():
        patch(model := DerivedNorm(8, device=DEVICE))
        model(random(3, 8))
        reference = weakref.ref(model)
        del model, ran[:]
        assert reference() is None


@pytest.mark.usefixtures("ran")
@pytest.mark.parametrize("momentum", [0.37, None])
def test_a_first_call_keeps_no_activation_alive(momentum):
    _, patched = pair(nn.BatchNorm1d(8, momentum=momentum))
    with without_collections():
        patched(x := random(5, 8))
        reference = weakref.ref(x)
        del x
        assert reference() is None


@pytest.mark.usefixtures("ran")
def test_a_norm_does_not_keep_its_convolution():
    patch(model := nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)).to(DEVICE))
    reference, norm = weakref.ref(model[0]), model[1]
    del model
    gc.collect()
    assert reference() is None and norm(random(2, 4, 3, 3)).is_contiguous()


def test_scratch_goes_with_the_last_patched_module(ran, monkeypatch):
    monkeypatch.setattr(router, "_histories", {})
    _, patched = pair(WideningNorm())
    patched(random(3, 8))
    scratch._blocks.open[0, 0] = (block := torch.zeros(1)), 0, 0
    reference = weakref.ref(block)
    del block, patched, ran[:]
    gc.collect()
    assert reference() is None
