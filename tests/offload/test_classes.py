"""Libraries that derive, cache or wrap a module's class or `forward` neither lose a patch nor spread it."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_submodules
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils.parametrize import register_parametrization, remove_parametrizations

from normgen.torch import patch, unpatch
from tests.offload.support import DEVICE, WideningNorm, assert_same, assert_same_step, pair, random

pytestmark = pytest.mark.usefixtures("ran")


def runs_an_op(module):
    return "Differentiable" in type(module(random(3, 8)).grad_fn).__name__


def fresh_norms(count):
    """Of a class that no cache has met."""
    kind = type("FreshNorm", (nn.LayerNorm,), {})
    return [kind(8, device=DEVICE) for _ in range(count)]


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("order", [1, -1])
def test_fully_shard_on_a_plain_and_a_patched_norm(mesh, order):
    plain, patched, other = fresh_norms(3)
    patch(nn.ModuleList([patched, other]))
    for module in [plain, patched, other][::order]:
        assert isinstance(fully_shard(module, mesh=mesh), FSDPModule)
    assert list(map(runs_an_op, [plain, patched, other])) == [False, True, True]
    unpatch(patched)
    assert list(map(runs_an_op, [plain, patched, other])) == [False, False, True]
    assert type(patched) is type(plain)


@pytest.mark.parametrize("order", [1, -1])
def test_a_cache_of_classes_by_type(order):
    class Tripling:
        def forward(self, x):
            return 3 * super().forward(x)

    derive = functools.cache(lambda kind: type("DerivedNorm", (Tripling, kind), {}))
    plain, patched = fresh_norms(2)
    patch(patched)
    for module in [plain, patched][::order]:
        module.__class__ = derive(type(module))
    assert not runs_an_op(plain)
    assert_same_step(plain, patched, random(3, 8))
    unpatch(patched)
    assert not runs_an_op(patched)


def test_a_cache_of_methods_by_type():
    forward_of = functools.cache(lambda kind: kind.forward)
    plain, patched = fresh_norms(2)
    patch(patched)
    calls = [functools.partial(forward_of(type(module)), module) for module in (patched, plain)]
    assert list(map(runs_an_op, calls)) == [True, False]


def test_a_parametrization_comes_and_goes():
    original, patched = pair(nn.LayerNorm(8))
    for module in original, patched:
        register_parametrization(module, "weight", nn.Softplus())
    twin = copy.deepcopy(patched)
    assert type(twin) is type(patched)
    assert_same([patched(x := random(3, 8)), twin(x)], [original(x)] * 2)
    for module in original, patched:
        remove_parametrizations(module, "weight")
    assert type(patched) == nn.LayerNorm  # noqa: E721
    assert_same_step(original, patched, x)


def test_a_parametrization_outlasts_the_patch():
    original, patched = pair(nn.LayerNorm(8))
    for module in original, patched:
        register_parametrization(module, "weight", nn.Softplus())
    unpatch(patched)
    assert_same_step(original, patched, random(3, 8), is_ours=False)


def test_a_change_through_the_modules_class_reaches_plain_modules_too():
    plain, patched = fresh_norms(2)
    patch(patched)
    assert runs_an_op(patched)
    type(patched).eps = property(lambda self: 3.0)
    assert_same_step(plain, patched, x := random(3, 8))
    assert_same([plain(x)], [nn.functional.layer_norm(x, (8,), eps=3.0)])


def test_a_wrapper_around_the_forward_of_the_modules_class_runs_once():
    plain, patched = fresh_norms(2)
    patch(patched)
    inner = type(patched).forward
    type(patched).forward = lambda self, x: inner(self, x) * 3
    assert_same([patched(x := random(3, 8))], [plain(x) * 3])


def by_accelerate(model):
    cpu_offload(model, torch.device(DEVICE))
    return lambda: remove_hook_from_submodules(model)


def by_hand(model):
    inner = model[0].forward
    model[0].forward = functools.wraps(inner)(lambda x: inner(x))
    return lambda: setattr(model[0], "forward", inner)


@pytest.mark.parametrize("wrap", [by_accelerate, by_hand])
@pytest.mark.parametrize("make", [WideningNorm, lambda: nn.LayerNorm(8)])
def test_unpatch_and_patch_after_forward_was_wrapped_and_restored(wrap, make):
    original, model = pair(nn.Sequential(make()))
    restore, x = wrap(model), random(3, 8)
    assert_same([model(x)], [original(x)])
    restore()
    assert runs_an_op(model.to(DEVICE))
    unpatch(model)
    assert not runs_an_op(model) and not runs_an_op(pickle.loads(pickle.dumps(model)))
    assert patch(model).swapped
    assert_same_step(original, model, x)


@pytest.mark.parametrize("wrap", [by_accelerate, by_hand])
def test_unpatch_while_forward_is_wrapped(wrap):
    _, model = pair(nn.Sequential(WideningNorm()))
    restore = wrap(model)
    assert runs_an_op(model)
    unpatch(model)
    assert not runs_an_op(model)
    restore()
    assert not runs_an_op(model.to(DEVICE))
    assert patch(model).swapped and runs_an_op(model)
