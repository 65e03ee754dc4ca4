"""A model's step, without normgen and with it."""

import logging
from logging.handlers import BufferingHandler

import torch
from torch import Tensor, nn

from benchmarks.models.architectures import Task

DEVICE = "cuda"
COMPILE_THREADS = 4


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

    def __init__(self, task: Task, compiled: bool, everywhere: bool) -> None:
        import normgen.torch

        # Each is built anew, since the host takes about 1% longer to run a deep copy.
        self.task, self.plain, self.ours = task, Step(task, _build(task)), Step(task, _build(task))
        self._log = BufferingHandler(capacity=1000)
        if compiled:
            self._compile(everywhere)
        self._patched = [] if compiled else [normgen.torch.patch(self.ours.model)]

    def _compile(self, everywhere: bool) -> None:
        from torch._inductor import config

        config.compile_threads = COMPILE_THREADS
        logger = logging.getLogger("normgen.torch")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log)
        options = {"normgen.everywhere": True} if everywhere else None
        self.plain.run = torch.compile(self.task.run, backend="inductor")
        self.ours.run = torch.compile(self.task.run, backend="normgen", options=options)

    def inputs(self, batch: int) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return self.task.inputs(batch)

    def norms(self) -> tuple[int, int]:
        """How many were swapped, and how many left. The backend logs a report for each graph."""
        logged = [value for record in self._log.buffer for value in record.args if hasattr(value, "swapped")]
        reports = self._patched + logged
        return sum(len(report.swapped) for report in reports), sum(len(report.left) for report in reports)
