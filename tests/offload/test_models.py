"""Whole models, patched and compiled. On a GPU they are small and random, so that no download is needed."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel

from normgen.torch import patch
from tests.kernels.harness import cases
from tests.offload.compiling import compiled, logged
from tests.offload.support import DEVICE, offloading, randomised, step

_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 2000}
CONFIGS = {
    "google-bert/bert-base-uncased": lambda: transformers.BertConfig(intermediate_size=128, **_SMALL),
    "openai-community/gpt2": lambda: transformers.GPT2Config(**_SMALL),
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: transformers.LlamaConfig(intermediate_size=128, **_SMALL),
    "microsoft/resnet-50": lambda: transformers.ResNetConfig(depths=[1, 2], hidden_sizes=[32, 64]),
}
BERT, GPT2, LLAMA, RESNET = CONFIGS


def small(name):
    return randomised(AutoModel.from_config(CONFIGS[name]()))


def prepare(name, model):
    """The input. Batch norm on so few values amplifies rounding, so ResNet is run in f64."""
    if name == RESNET:
        model.train().double().to(memory_format=torch.channels_last)
        return torch.randn(2, 64, 64, 3, dtype=torch.float64, device=DEVICE).permute(0, 3, 1, 2)
    model.eval().float()
    return torch.randint(1000, 2000, (2, 6), device=DEVICE)


def model_step(function, model, x):
    return step(lambda x: function(x).last_hidden_state, [x], model.parameters())


def assert_same_results(actual, expected):
    """Some gradients, such as a key bias's, are zero but for rounding; hence the floor."""
    floor = 1e-6 * max(tensor.norm() for tensor in expected[1:])
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error = (ours - theirs).norm()
        assert error <= 1e-4 * theirs.norm() + floor * (place > 0), (place, error, theirs.norm())


@cases("name", [GPT2, RESNET], CONFIGS)
def test_patched_models_give_the_same_outputs_and_gradients(name):
    model = small(name) if DEVICE == "cuda" else AutoModel.from_pretrained(name)
    x, norms = prepare(name, model), sum("Norm" in type(module).__name__ for module in model.modules())
    initial = copy.deepcopy(dict(model.named_buffers()))
    expected = model_step(model, model, x)
    expected_buffers = copy.deepcopy(dict(model.named_buffers()))
    model.load_state_dict(initial, strict=False)

    report = patch(model)
    with offloading() as ran:
        actual = model_step(model, model, x)
    assert not report.left and len(report.swapped) == len(ran) == norms
    assert_same_results(actual, expected)
    torch.testing.assert_close(dict(model.named_buffers()), expected_buffers)


@pytest.mark.parametrize("name", CONFIGS)
def test_compiled_models_give_the_same_outputs_and_gradients(name):
    model = small(name)
    x = prepare(name, model)
    with logged() as log:
        actual = model_step(compiled(model, fullgraph=False), model, x)
    assert_same_results(actual, model_step(model, model, x))
    assert sum("norm" in title or "rsqrt" in title for title in log.ops) >= 5
