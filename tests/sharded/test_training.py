"""Patched models take the same steps under DDP and FSDP as unpatched ones under DDP."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import normgen.torch
from normgen import std
from tests.offload.support import offloading
from tests.sharded.processes import Launch

STEPS = 3


def ddp(model, group, device):
    return DistributedDataParallel(model, process_group=group)


def fsdp(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    fully_shard(model[1], mesh=mesh)  # a norm that is a unit of its own
    return fully_shard(model, mesh=mesh)


def flat_fsdp(model, group, device):
    return FullyShardedDataParallel(model, process_group=group, device_id=torch.cuda.current_device())


def nodes_behind(node):
    return [node, *(found for parent, _ in node.next_functions if parent for found in nodes_behind(parent))]


def train(wrap, group, device):
    """For PyTorch's model and the patched one: the losses, and the kinds of node in the last graph."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    plain = nn.Sequential(
        nn.Conv1d(4, 8, 1, bias=False),
        nn.BatchNorm1d(8),
        nn.Tanh(),
        nn.GroupNorm(2, 8),
        nn.Linear(16, 32),
        nn.LayerNorm(32),
        nn.Tanh(),
        nn.RMSNorm(32),
    ).to(device)
    patched = copy.deepcopy(plain)
    normgen.torch.patch(patched)
    torch.manual_seed(1 + group.rank())
    x, target = torch.randn(6, 4, 16, device=device), torch.randn(6, 8, 32, device=device)
    results = []
    for model in ddp(plain, group, device), wrap(patched, group, device):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for _ in range(STEPS):
            with offloading(device.type):
                loss = (model(x) - target).square().mean()
            nodes = [node.name() for node in nodes_behind(loss.grad_fn)]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        results.append((losses, nodes))
    return results


def captured(group, device):
    """A sharded call, replayed from a CUDA graph on new data, and the unsharded call."""
    x = torch.zeros(6, 256, device=device)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        std.layer_norm(x, sharded={"D": group})
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = std.layer_norm(x, sharded={"D": group})
    x.normal_()
    graph.replay()
    results = y.cpu().numpy(), torch.nn.functional.layer_norm(x, [256]).cpu().numpy()
    graph.reset()  # NCCL does not shut down while a graph holds its work
    return results


def check(results):
    for (right, _), (losses, nodes) in results:
        assert sum("Differentiable" in name for name in nodes) == 4, nodes
        assert right[-1] < right[0]
        np.testing.assert_allclose(losses, right, rtol=1e-5)


def launch(wraps, folder, device, **options):
    return Launch({wrap.__name__: partial(train, wrap) for wrap in wraps}, folder, device, **options)


def test_ddp_and_fsdp_on_the_cpu(tmp_path):
    ranks = launch([ddp, fsdp], tmp_path, "cpu")
    check(ranks["ddp"])
    if torch.__version__ < "2.9":
        pytest.skip("there gloo sums the gradients that FSDP asks it to average")
    check(ranks["fsdp"])


@pytest.mark.gpu
def test_ddp_on_one_gpu(tmp_path):
    check(launch([ddp], tmp_path, "cuda")["ddp"])


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    """NCCL takes one rank for each GPU."""
    work = {"fsdp": partial(train, fsdp), "flat_fsdp": partial(train, flat_fsdp), "captured": captured}
    return Launch(work, tmp_path_factory.mktemp("nccl"), "cuda", ranks=1, backend="nccl")


@pytest.mark.gpu
@pytest.mark.xdist_group("nccl")
@pytest.mark.parametrize("name", ["fsdp", "flat_fsdp"])
def test_fsdp_on_one_gpu(nccl, name):
    check(nccl[name])


@pytest.mark.gpu
@pytest.mark.xdist_group("nccl")
def test_a_sharded_call_over_nccl_replays_from_a_graph(nccl):
    np.testing.assert_allclose(*nccl["captured"][0], atol=1e-5)
