"""The training benchmark, as far as it can be checked with no GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import architectures
from benchmarks.models import row as model_row
from benchmarks.models.compiled_models import MODELS


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_compiled_attention_gets_no_mask(name):
    masks = []

    def backend(graph, inputs):
        calls = [node for node in graph.graph.nodes if node.target is F.scaled_dot_product_attention]
        masks.extend(node.kwargs["attn_mask"] for node in calls)
        return graph

    model, step = MODELS[name](True)
    step(torch.compile(model, backend=backend))
    assert masks == [None]


def test_the_standard_error_is_the_spread_of_the_median_even_with_a_stall():
    runs = np.random.default_rng(0).normal(1, 0.03, (400, 41))
    runs[:, 0] = 50
    medians, errors = np.transpose([model_row._median_and_error(list(run)) for run in runs])
    assert errors.mean() == pytest.approx(medians.std(), rel=0.15)


def test_every_target_names_a_row():
    assert all(batch in architectures.EAGER[model].batches for model, batch in model_row.EAGER_TARGETS)
