"""A model from the zoo gives the same outputs, gradients and state through the backend, at two sizes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torchvision.ops import StochasticDepth

from normgen.torch.compiling import boundaries
from tests.offload.compiling import compiled, logged
from tests.offload.test_zoo import assert_close, step
from tests.offload.zoo import ZOO

QUICK = "transformers-llama", "timm-resnet"
# Even in f64, some of PyTorch's activations have constants in f32.
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}
SENSITIVE = {"diffusers-aura_flow": 2e-2}  # it takes the sines of angles near a million in f32
DROPOUTS = nn.modules.dropout._DropoutNd, StochasticDepth


def with_larger_batch(model):
    def grown(tensor):
        return torch.cat([tensor, tensor[:1].flip(-1)]) if tensor.shape[:1] == (2,) else tensor

    return lambda *args, **kwargs: model(
        *tree_map_only(torch.Tensor, grown, args), **tree_map_only(torch.Tensor, grown, kwargs)
    )


def _run(call, callee, model):
    return call(callee)


@pytest.mark.parametrize(
    "name", [pytest.param(of, marks=() if of in QUICK else pytest.mark.thorough) for of in ZOO]
)
def test_a_compiled_model_gives_the_same_results(name, monkeypatch):
    monkeypatch.setattr(boundaries, "LARGE", 0)
    plain, call = ZOO[name].build()
    for module in plain.modules():  # an op draws other masks
        rates = [key for key, value in vars(module).items() if "drop" in key and isinstance(value, float)]
        vars(module).update(dict.fromkeys(["p"] if isinstance(module, DROPOUTS) else rates, 0.0))
    twin, tolerance = copy.deepcopy(plain), SENSITIVE.get(name) or TOLERANCES[ZOO[name].dtype]
    ours = compiled(twin, fullgraph=False)
    for training, resized in (
        (True, lambda model: model),
        (True, with_larger_batch),
        (False, with_larger_batch),
    ):
        expected = step(plain, partial(_run, call, resized(plain)), [], training)
        with logged() as log:
            actual = step(twin, partial(_run, call, resized(ours)), [], training)
        assert log.ops or resized is with_larger_batch
        assert_close(actual.outputs, expected.outputs, tolerance)
        floor = 0.01 * max((gradient.norm().item() for gradient in expected.gradients.values()), default=0)
        assert_close(actual.gradients, expected.gradients, tolerance, floor)
        assert_close(twin.state_dict(), plain.state_dict(), tolerance)
