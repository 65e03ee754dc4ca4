"""The hunter's regions: found with no GPU, and the same formula as a spec and in PyTorch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normgen
from benchmarks.models import zoo
from benchmarks.peers.formulas import formula_of
from benchmarks.rows import regions
from benchmarks.rows.plans import plans_of

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(5, 16), nn.Linear(16, 16)
        self.first, self.norm, self.second = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)

    def forward(self, ids):
        tokens = self.linear(F.layer_norm(self.table(ids) * 2, (16,)))
        images = self.first(F.gelu(tokens).permute(0, 3, 1, 2) * 2 + 1)
        return self.second(self.norm(images).relu() * 3)


def build(_small):
    ids = torch.randint(5, (2, 6, 4))
    return Model(), torch.autocast("cuda", torch.bfloat16)(lambda model: model(ids))


def made_up(array):
    if array.fill == "ids":
        return torch.randint(array.limit, array.shape)
    values = torch.rand(array.shape) + 0.5 if array.fill == "state" else torch.randn(array.shape)
    return torch.empty_strided(array.shape, array.strides, dtype=DTYPES[array.dtype]).copy_(values)


@pytest.fixture(scope="module")
def rows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(zoo.ALL_MODELS, "model", build)
        patch.setattr(regions, "LEAST_BYTES", 0)
        return regions.region_rows("model")


def test_the_regions_are_those_of_a_gpu(rows):
    embedding, activation, norm, _ = rows
    assert [array.limit for array in embedding.inputs.values() if array.fill == "ids"] == [5]
    assert activation.outputs[0].dtype == "bf16" and "order(" in activation.spec
    assert len(norm.names("state")) == 2
    assert regions.distinct([*rows, replace(norm, name="another")]) == rows
    for row in rows:
        assert plans_of(row).keys() == {"fwd", "bwd"}
        assert row.op in normgen.loads(f"{row.spec}\n{row.build}")


def test_a_spec_and_its_pytorch_agree(rows):
    torch.manual_seed(0)
    for row in rows:
        inputs = list(map(made_up, row.inputs.values()))
        wide = [tensor.float().clone() if tensor.is_floating_point() else tensor for tensor in inputs]
        (expected,), actual = formula_of(row)(*wide), row.operator(*inputs, **row.keywords)
        assert actual.stride() == expected.stride() == row.outputs[0].strides
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0.03, atol=0.03)
        torch.testing.assert_close(
            [of.float() for of in inputs], [of.float() for of in wide], rtol=0.01, atol=0.01
        )
