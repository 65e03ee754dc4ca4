"""A patched model from the zoo runs its norms on normgen, and nothing else about it changes."""

import copy
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from normgen.torch import patch
from tests.offload.compiling import strides
from tests.offload.support import offloading
from tests.offload.zoo import ZOO
from tests.offload.zoo_norms import norms_of

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}
KEEP_CHANNELS_LAST = (nn.GroupNorm, nn.modules.instancenorm._InstanceNorm)


class Call(NamedTuple):
    dtype: torch.dtype
    strides: tuple
    input_strides: tuple


class Step(NamedTuple):
    outputs: dict
    gradients: dict
    calls: dict  # of each watched module, by its name


def reals(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def step(model, call, watched, training):
    calls = defaultdict(list)

    def record(name, module, args, kwargs, output):
        calls[name].append(Call(output.dtype, strides(output), strides(reals((args, kwargs))[0])))

    with ExitStack() as hooks, torch.set_grad_enabled(training):
        for name in watched:
            hook = partial(record, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        torch.manual_seed(1)
        outputs = reals(call(model.train(training)))
    model.zero_grad()
    if training:
        sum((y * torch.randn(y.shape).to(y)).sum() for y in outputs).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return Step(dict(enumerate(outputs)), gradients, dict(calls))


def assert_close(actual, expected, tolerance, floor=0):
    assert actual.keys() == expected.keys()
    for name, theirs in expected.items():
        ours = actual[name]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        error, size = (ours.double() - theirs).norm().item(), theirs.double().norm().item()
        assert error <= tolerance * (size + floor), f"{name} is off by {error:.3g} in {size:.3g}"


def assert_same_layouts(model, actual, expected, channels_last):
    assert actual.keys() == expected.keys()
    for name in expected:
        keeps_layout = channels_last and isinstance(model.get_submodule(name), KEEP_CHANNELS_LAST)
        for ours, theirs in zip(actual[name], expected[name], strict=True):
            assert ours.dtype == theirs.dtype, name
            assert ours.strides == theirs.strides or (keeps_layout and ours.strides == ours.input_strides), (
                name
            )


@pytest.mark.parametrize("architecture", ZOO.values(), ids=ZOO)
def test_a_patched_model_swaps_its_norms_and_gives_the_same_results(architecture):
    plain, call = architecture.build()
    patched, norms = copy.deepcopy(plain), norms_of(plain)
    report = patch(patched)
    unreported = norms.keys() - report.swapped.keys() - report.left.keys()
    assert not unreported
    left = {type(norm).__name__ for name, norm in norms.items() if name not in report.swapped}
    assert left == architecture.left.keys(), report

    # A child that is inlined in its parent's op is never called.
    parents = tuple(f"{name}." for name in report.swapped)
    watched = [name for name in norms | report.swapped if not name.startswith(parents)]
    tolerance = TOLERANCES[architecture.dtype]
    for training in (True, False):
        expected = step(plain, call, watched, training)
        with offloading() as offloaded:
            actual = step(patched, call, watched, training)
        assert expected.outputs and expected.calls and bool(expected.gradients) == training

        runs = Counter(offloaded)
        called = {name: len(calls) for name, calls in actual.calls.items() if name in report.swapped}
        fell_back = [name for name in called if runs[patched.get_submodule(name)] != called[name]]
        assert called and not fell_back, f"with {training=}: {fell_back}"
        assert_same_layouts(plain, actual.calls, expected.calls, architecture.channels_last)
        assert_close(actual.outputs, expected.outputs, tolerance)
        # Some gradients, such as a key bias's, are zero but for rounding.
        floor = 0.01 * max((gradient.norm().item() for gradient in expected.gradients.values()), default=0)
        assert_close(actual.gradients, expected.gradients, tolerance, floor)
        assert_close(patched.state_dict(), plain.state_dict(), tolerance)
