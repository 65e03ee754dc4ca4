"""Whatever a `forward` reads, a patched module gives what the plain one does, also once that changes."""

import array
import collections
import dataclasses
import enum
import functools
import numbers
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig
from transformers.activations import ACT2FN

from normgen.torch import patch
from tests.offload.support import DEVICE, assert_same, assert_same_step, pair, random, rms, step

pytestmark = pytest.mark.usefixtures("ran")


def scaled_by(read, state=None):
    class ReadingNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.state = nn.Parameter(torch.linspace(1, 2, 8, device=DEVICE)), state

        @property
        def scale_of_weight(self):
            return self.weight.scale

        def forward(self, x):
            return rms(x) * self.weight * read(self, x)

    return ReadingNorm()


def check(original, patched, *shape):
    x = random(*shape or (3, 8))
    assert_same(*(step(module, [x], module.parameters()) for module in (patched, original)))
    return original(x) / rms(x)


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 1.0


class Mode(enum.Enum):
    SOFT, HARD = 1, 2


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


class Computed:
    def __init__(self):
        self.values = {"scale": 1.0}

    def __getattr__(self, name):
        return self.values[name]


def first(self, x):
    return float(self.state[0])


def set_first(state):
    state[0] = 3


def scale(self, x):
    return self.state.scale


def set_scale(state):
    state.scale = 3.0


def local():
    (state := threading.local()).scale = 1.0
    return state


# How to make it, read it and change it in place.
ALLOWED = {
    "a list": (lambda: [1.0], first, set_first),
    "a list in a tuple": (lambda: ([1.0],), lambda self, x: self.state[0][0], lambda of: set_first(of[0])),
    "a dictionary": (dict, lambda self, x: self.state.get(0, 1.0), set_first),
    "a set": (set, lambda self, x: 1 + len(self.state), lambda state: state.add(1)),
    "a namespace": (lambda: SimpleNamespace(scale=1.0), scale, set_scale),
    "a dataclass": (Settings, scale, set_scale),
    "a `__getattr__`": (Computed, scale, lambda state: state.values.update(scale=3.0)),
    "a configuration": (lambda: LlamaConfig(scale=1.0), scale, set_scale),
    "an enumeration": (
        lambda: [Mode.SOFT],
        lambda self, x: 1 if self.state[0] is Mode.SOFT else self.state[0].value,
        lambda state: state.insert(0, Mode.HARD),
    ),
    "a partial function": (
        lambda: functools.partial(lambda by: by, by=1.0),
        lambda self, x: self.state(),
        lambda state: state.keywords.update(by=3.0),
    ),
    "a registry of classes": (
        lambda: ["relu"],
        lambda self, x: ACT2FN[self.state[0]](self.weight),
        lambda state: state.insert(0, "silu"),
    ),
    "a tensor in a list": (
        lambda: [torch.ones(8, device=DEVICE)],
        lambda self, x: self.state[0],
        lambda state: state[0].mul_(3),
    ),
    "which object it is": (
        lambda: [object(), object()],
        lambda self, x: 3 if self.state[0] is self.state[1] else 1,
        lambda state: state.__setitem__(0, state[1]),
    ),
}
REFUSED = {
    "an array": (lambda: np.ones(2), first, set_first),
    "an array in a namespace": (
        lambda: SimpleNamespace(scales=np.ones(2)),
        lambda self, x: float(self.state.scales.sum()),
        lambda state: set_first(state.scales),
    ),
    "a record of an array": (lambda: np.ones(1, "f,f")[0], first, set_first),
    "an array's method": (
        lambda: np.ones(1).item,
        lambda self, x: self.state(),
        lambda of: of.__self__.fill(3),
    ),
    "a buffer": (lambda: array.array("f", [1]), first, set_first),
    "bytes": (lambda: bytearray([1]), first, set_first),
    "a deque": (lambda: collections.deque([1]), first, set_first),
    "a default dictionary": (lambda: collections.defaultdict(lambda: 1), first, set_first),
    "slots": (Slotted, scale, set_scale),
    "a thread's own": (local, scale, set_scale),
    "a function's attribute": (
        lambda: lambda: None,
        lambda self, x: getattr(self.state, "scale", 1.0),
        set_scale,
    ),
    "a tensor's value": (lambda: torch.ones(2), first, set_first),
}


def sharing(read, state):
    """Two modules that read the same state."""
    original, patched = scaled_by(read, state), scaled_by(read, state)
    return original, patched, patch(patched)


@pytest.mark.parametrize("case", ALLOWED)
def test_state_on_the_list_is_followed(case):
    make, read, change = ALLOWED[case]
    original, patched, _ = sharing(read, state := make())
    for _ in range(2):
        before, _ = assert_same_step(original, patched, x := random(3, 8))
    change(state)
    assert not torch.allclose(assert_same_step(original, patched, x)[0], before)


@pytest.mark.parametrize("case", REFUSED)
def test_other_state_leaves_the_module_alone(case):
    make, read, change = REFUSED[case]
    original, patched, report = sharing(read, state := make())
    before = [check(original, patched) for _ in range(2)][-1]
    change(state)
    assert not torch.allclose(check(original, patched), before)
    assert "`" in report.left[""]


@pytest.mark.parametrize("case", REFUSED)
def test_other_state_that_comes_after_patching(case):
    make, read, change = REFUSED[case]
    original, patched, _ = sharing(lambda self, x: 1 if self.state is None else read(self, x), None)
    assert_same_step(original, patched, random(3, 8))
    original.state = patched.state = state = make()
    before = [check(original, patched) for _ in range(2)][-1]
    change(state)
    assert not torch.allclose(check(original, patched), before)


def test_the_environment(monkeypatch):
    original, patched, _ = sharing(lambda self, x: float(os.environ.get("NORM_SCALE", 1)), None)
    before = check(original, patched)
    monkeypatch.setenv("NORM_SCALE", "3")
    assert not torch.allclose(check(original, patched), before)


def tried(self, x):
    try:
        return self.weight.scale
    except AttributeError:
        return 1


def tried_anyhow(self, x):
    try:
        return self.weight.scale
    except:  # noqa: E722
        return 1


TENSOR_ATTRIBUTES = {
    "getattr": lambda self, x: getattr(self.weight, "scale", 1),
    "hasattr": lambda self, x: 3 if hasattr(self.weight, "scale") else 1,
    "through a cast that does nothing": lambda self, x: getattr(self.weight.float(), "scale", 1),
    "__dict__": lambda self, x: self.weight.__dict__.get("scale", 1),
    "vars": lambda self, x: vars(self.weight).get("scale", 1),
    "dir": lambda self, x: 3 if "scale" in dir(self.weight) else 1,
    "try": tried,
    "a bare except": tried_anyhow,
    "a property": lambda self, x: getattr(self, "scale_of_weight", 1),
}


@pytest.mark.parametrize("read", TENSOR_ATTRIBUTES.values(), ids=TENSOR_ATTRIBUTES)
def test_an_attribute_of_a_parameter(read):
    original, patched, _ = sharing(read, None)
    before = [check(original, patched) for _ in range(2)][-1]
    original.weight.scale = patched.weight.scale = 3
    assert not torch.allclose(check(original, patched), before)


def matched(self, x):
    match x.size(-1):
        case int():
            return 3
    return 1


REAL_OR_FAKE = {
    "a size is an int": lambda self, x: 3 if isinstance(x.size(-1), int) else 1,
    "a size is a number": lambda self, x: 3 if isinstance(x.numel() / 2, numbers.Real) else 1,
    "a size's type": lambda self, x: 3 if type(x.shape[0]) is int else 1,
    "a size's class": lambda self, x: 3 if x.shape[0].__class__ is int else 1,
    "a size's pattern": matched,
    "a size as text": lambda self, x: len(str(x.shape[-1])),
    "a size in a set": lambda self, x: 3 if x.shape[-1] in {4, 8} else 1,
    "a size's attribute": lambda self, x: 1 if hasattr(x.shape[0], "node") else 3,
    "a comparison is true": lambda self, x: 3 if (x.shape[-1] == 8) is True else 1,
    "a tensor's type": lambda self, x: 3 if type(x) is torch.Tensor else 1,
    "a tensor's class": lambda self, x: 3 if x.__class__ is torch.Tensor else 1,
    "a parameter's type": lambda self, x: 3 if type(self.weight) is nn.Parameter else 1,
    "a fake's attribute": lambda self, x: 1 if hasattr(x, "fake_mode") else 3,
    "a result needs a gradient": lambda self, x: 3 if (x * 2).requires_grad else 1,
    "a leaf": lambda self, x: 3 if x.is_leaf else 1,
    "a mode": lambda self, x: 1 if torch.overrides.has_torch_function((x,)) else 3,
    "the module's class": lambda self, x: 3 if self.__class__.__name__ == "ReadingNorm" else 1,
}


@pytest.mark.parametrize("read", REAL_OR_FAKE.values(), ids=REAL_OR_FAKE)
def test_code_that_tells_real_sizes_and_tensors_from_fakes(read):
    original, patched, _ = sharing(read, None)
    for rows in 3, 3, 5:
        check(original, patched, rows, 8)


@pytest.mark.parametrize(
    "case", ["a size is an int", "a size's pattern", "a size as text", "a size in a set"]
)
def test_code_that_needs_plain_sizes_still_runs_as_an_op(case):
    original, patched, _ = sharing(REAL_OR_FAKE[case], None)
    assert_same_step(original, patched, random(3, 8))


@pytest.mark.parametrize(
    "read",
    [
        lambda self, x: getattr(self, f"scale_{x.size(-1)}", 1),
        lambda self, x: getattr(self, "scale_8", 1) if x.size(-1).__class__ is int else 1,
    ],
)
def test_an_attribute_that_is_read_only_with_plain_sizes(read):
    original, patched, _ = sharing(read, None)
    before = [check(original, patched) for _ in range(2)][-1]
    original.scale_8 = patched.scale_8 = 3
    assert not torch.allclose(check(original, patched), before)


def test_one_tensor_as_two_arguments():
    class PairNorm(nn.Module):
        def forward(self, x, other):
            return rms(x) if other is x else rms(x + other) * 2

    original, patched = pair(PairNorm())
    x, other = random(3, 8), random(3, 8)
    for inputs in [(x, other), (x, x), (x, other), (x, x)]:
        assert_same_step(original, patched, *inputs)


class Decorated(nn.Module):
    """It has the forms that hand-written norms often take."""

    def __init__(self):
        super().__init__()
        self.weight, self.method = nn.Parameter(torch.ones(8)), self.scaled

    @staticmethod
    def normed(x):
        return F.normalize(x, dim=-1) * np.sqrt(8)

    @torch.no_grad()
    def shift(self, x):
        return x.mean(-1, keepdim=True)

    def scaled(self, x):
        import math

        try:
            gain = self.gain
        except AttributeError:
            gain = math.e
        return nn.Tanh()(x) * next(self.parameters()) * gain

    @torch.autocast(DEVICE, enabled=False)
    def forward(self, x):
        return self.method(Decorated.normed(x - self.shift(x)))


def test_usual_forms_are_on_the_list():
    assert_same_step(*pair(Decorated()), random(3, 8))


def test_a_tracer_of_lines_keeps_working():
    """As a debugger or a coverage tool has one."""
    calls, module, before = [], scaled_by(lambda self, x: 2), sys.gettrace()
    sys.settrace(lambda frame, event, argument: calls.append(frame.f_code.co_name))
    try:
        report = patch(module)
    finally:
        sys.settrace(before)
    assert report.swapped and "rms" in calls
