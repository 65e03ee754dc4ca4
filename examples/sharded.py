"""Synchronised batch norm and tensor-parallel RMS norm, from the ops that one device runs.

    python examples/sharded.py

It starts two processes, on two GPUs, on one, or on the CPU.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

from normgen import std

RANKS = 2


def batch_norm(rank: int, device: torch.device) -> float:
    """One rank has five images and the other three; both normalise with the statistics of all eight."""
    images = torch.randn(8, 16, 7, 7, device=device)
    weight = torch.ones(16, device=device, requires_grad=True)
    mean, variance = torch.zeros(16, device=device), torch.ones(16, device=device)

    x = images.split([5, 3])[rank]
    y = std.batch_norm(x, weight, None, mean, variance, sharded={"N": dist.group.WORLD})
    y.square().sum().backward()
    dist.all_reduce(weight.grad)  # each rank has its own images' share, which DDP would average

    whole = functional.batch_norm(images, None, None, training=True)
    torch.testing.assert_close(weight.grad, 2 * whole.square().sum((0, 2, 3)), rtol=1e-5, atol=0)
    return (y - whole.split([5, 3])[rank]).abs().max().item()


def rms_norm(rank: int, device: torch.device) -> float:
    """Each rank has half of every row, and that half of the weight."""
    rows, weights = torch.randn(32, 1024, device=device), torch.rand(1024, device=device)

    x, weight = rows.chunk(RANKS, -1)[rank], weights.chunk(RANKS)[rank]
    y = std.rms_norm(x, weight, sharded={"D": dist.group.WORLD})

    whole = functional.rms_norm(rows, [1024], weights, 1e-6)
    return (y - whole.chunk(RANKS, -1)[rank]).abs().max().item()


def main(rank: int, store: str) -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus >= RANKS else "gloo"  # NCCL needs a GPU for each rank
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=RANKS)
    torch.manual_seed(0)  # every rank makes the whole input, to compare with
    for example in (batch_norm, rms_norm):
        difference = example(rank, device)
        assert difference < 1e-5
        print(f"rank {rank} on {device}: {example.__name__} is within {difference:.0e} of the unsharded one")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (Path(folder, "store").as_uri(),), RANKS)
