"""Runs many pieces of work in one launch of ranks, which meet through a file and talk over loopback."""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

Work = Callable[[dist.ProcessGroup, torch.device], Any]

ROOT = Path(__file__).parents[2]
_COLLECTIVE_LIMIT = timedelta(seconds=60)
_LAUNCH_LIMIT = timedelta(seconds=300)


def environment() -> dict[str, str]:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return os.environ | loopback | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}


def devices(launch: str) -> list[Any]:
    """Parameters of a fixture that launches ranks. One test process takes all its tests, so it runs once."""
    marks = {"cpu": [], "cuda": [pytest.mark.gpu]}
    return [pytest.param(of, marks=[*marks[of], pytest.mark.xdist_group(f"{launch}-{of}")]) for of in marks]


class Launch:
    def __init__(self, work: Mapping[str, Work], folder: Path, device: str, ranks=2, backend="gloo") -> None:
        (folder / "work").write_bytes(pickle.dumps((work, device, ranks, backend)))
        self._folder, self._ranks = folder, range(ranks)
        with open(folder / "log", "w") as log:
            processes = [
                subprocess.Popen(
                    [sys.executable, "-m", __name__, folder, str(rank)],
                    env=environment(),
                    stdout=log,
                    stderr=log,
                )
                for rank in self._ranks
            ]
        try:
            self.statuses = [process.wait(_LAUNCH_LIMIT.seconds) for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.wait()

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text()

    def __getitem__(self, name: str) -> list[Any]:
        """What each rank's work returned."""
        paths = [self._folder / f"{name}.{rank}" for rank in self._ranks]
        assert all(path.exists() for path in paths), f"{name} failed; statuses {self.statuses}\n{self.log}"
        return [pickle.loads(path.read_bytes()) for path in paths]


@cache
def exchange_on_the_host() -> list[torch.library.Library]:
    """NCCL refuses two ranks on one GPU, and Gloo lacks most of DTensor's collectives for CUDA tensors."""
    collectives = torch.ops._c10d_functional

    def through_host(op):
        return lambda tensor, *rest: collectives.wait_tensor(op(tensor.cpu(), *rest)).to(tensor.device)

    def move_shard(tensor, gathered, scattered, group):
        size, rank = dist.get_world_size(), dist.get_rank()
        parts = through_host(collectives.all_gather_into_tensor)(tensor.contiguous(), size, group).chunk(size)
        return torch.cat(parts, gathered).chunk(size, scattered)[rank].contiguous()

    libraries = [torch.library.Library(name, "IMPL") for name in ("_c10d_functional", "_dtensor")]
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"):
        libraries[0].impl(name, through_host(getattr(collectives, name)), "CUDA")
    libraries[1].impl("shard_dim_alltoall", move_shard, "CUDA")
    return libraries


def _serve(folder: Path, rank: int) -> None:
    work, device, ranks, backend = pickle.loads((folder / "work").read_bytes())
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_LAUNCH_LIMIT)
    for name, function in work.items():
        # A group for each, so that work which fails between two collectives spoils no other.
        group = dist.new_group(timeout=_COLLECTIVE_LIMIT)
        try:
            (folder / f"{name}.{rank}").write_bytes(pickle.dumps(function(group, torch.device(device))))
        except Exception:
            print(f"{name}, rank {rank}: {traceback.format_exc()}", flush=True)
        dist.destroy_process_group(group)
        del group
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
