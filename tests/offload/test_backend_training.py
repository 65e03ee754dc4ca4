"""Training through the backend follows eager PyTorch: for many steps, and under DDP, FSDP2 and DTensor."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from normgen.torch.compiling import logits
from tests.offload.compiling import compiled, logged
from tests.offload.support import DEVICE
from tests.sharded.processes import Launch, devices, exchange_on_the_host


@pytest.mark.parametrize("steps", [10, pytest.param(200, marks=pytest.mark.thorough)])
def test_a_language_model_follows_the_plain_loss(steps, monkeypatch):
    monkeypatch.setattr(logits, "LARGE_LOGITS", 0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "head_dim": 16,
        "vocab_size": 64,
        "num_hidden_layers": 2,
    }
    config = transformers.Qwen3Config(num_attention_heads=2, num_key_value_heads=1, use_cache=False, **sizes)
    plain = transformers.Qwen3ForCausalLM(config).to(DEVICE)
    starts, strides = torch.randint(1, 6, (2, steps, 8, 1), device=DEVICE)
    batches = (starts + strides * torch.arange(16, device=DEVICE)) % 64

    def train(model, compile):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
        loss_of = compile(lambda ids: model(input_ids=ids, labels=ids).loss)
        for ids in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                losses.append(loss_of(ids.clone()))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    with logged() as log:
        actual = train(copy.deepcopy(plain), partial(compiled, fullgraph=False))
    expected = train(plain, lambda function: function)
    assert "linear_loss" in log.ops and len(log.ops) > 8 and expected[-1] < 0.95 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.02)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 1 << 14), nn.Linear(1 << 14, 16)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.inner = nn.LayerNorm(16), Block()
        self.after = nn.Sequential(nn.RMSNorm(16), nn.Tanh(), nn.Linear(16, 16), nn.SiLU())

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


def ddp(model, group, device):
    """With buckets so small that Dynamo hands the backend a piece of the graph for each."""
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=1)


def fsdp(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    fully_shard(model.inner, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, group, device):
    plan = {"inner.up": ColwiseParallel(), "inner.down": RowwiseParallel()}
    return parallelize_module(model, DeviceMesh.from_group(group, device.type), plan)


def train_on_ranks(wrap, _, device):
    """The losses of the plain model and of the compiled one, and what the backend logged."""
    if device.type == "cuda":
        exchange_on_the_host()
    torch.compiler.reset()
    group = torch.distributed.group.WORLD  # DTensor keeps meshes in caches that outlive any other
    results = []
    with logged() as log:
        for compile in (lambda model: model, partial(compiled, fullgraph=False)):
            torch.manual_seed(0)
            model = wrap(Model().to(device), group, device)
            torch.manual_seed(1 if wrap is tensor_parallel else group.rank())
            x, target = torch.randn(2, 6, 16, device=device)
            optimizer, run, losses = (
                torch.optim.SGD(model.parameters(), 0.02, foreach=False),
                compile(model),
                [],
            )
            for _ in range(3):
                losses.append((run(x) - target).square().mean())
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            results.append([loss.item() for loss in losses])
    return *results, log.ops, len(log.reports)


WRAPPERS = {"ddp": ddp, "fsdp": fsdp, "dtensor": tensor_parallel}


@pytest.fixture(scope="module", params=devices("backend"))
def launch(request, tmp_path_factory):
    work = {name: partial(train_on_ranks, wrap) for name, wrap in WRAPPERS.items()}
    return Launch(work, tmp_path_factory.mktemp("ranks"), request.param)


@pytest.mark.thorough
@pytest.mark.parametrize("name", WRAPPERS)
def test_ranks_take_the_same_steps(launch, name):
    for expected, actual, ops, graphs in launch[name]:
        np.testing.assert_allclose(actual, expected, rtol=1e-3)
        assert expected[-1] < expected[0] and any("rms_norm" in title for title in ops)
        assert graphs > 1 or name == "dtensor"
