"""A model's step, without normgen and with it."""

import torch
from torch import Tensor, nn

from benchmarks.models.architectures import Task

DEVICE = "cuda"


class Step:
    """Forward, backward and AdamW, or forward alone for a task that does not train."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self.model, self.run, self.trains = model.train(task.trains), task.run, task.trains
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def __call__(self, inputs: tuple[Tensor, ...]) -> Tensor:
        result = self.run(self.model, *inputs)
        if self.trains:
            result.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return result.detach()


def _build(task: Task) -> nn.Module:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return task.build().to(DEVICE)


class Pair:
    """A plain model and its twin on normgen. They share a process, since processes differ in speed."""

    def __init__(self, task: Task) -> None:
        import normgen.torch

        # Each is built anew, since the host takes about 1% longer to run a deep copy.
        self.task, self.plain, self.ours = task, Step(task, _build(task)), Step(task, _build(task))
        self._report = normgen.torch.patch(self.ours.model)

    def inputs(self, batch: int) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return self.task.inputs(batch)

    def norms(self) -> tuple[int, int]:
        """How many were swapped, and how many left."""
        return len(self._report.swapped), len(self._report.left)
