"""Plans and compiles all the kernels of a graph at once."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import torch

from normgen.binding.jobs import Job
from normgen.codegen.plan import Plan
from normgen.device.base import Device
from normgen.device.gpu import open_gpu
from normgen.runtime.planners import Planners
from normgen.torch.compiling.definitions import RegionDefinition
from normgen.torch.compiling.progress import Progress


class Compilation:
    """A context for one graph. Plans are made within it, and their kernels go on compiling after it."""

    def __init__(self) -> None:
        self._contexts = ExitStack()
        self._progress, self._planners = Progress(), Planners()
        self._threads = ThreadPoolExecutor(max(self._planners.count, 1), "normgen-planner")

    def __enter__(self) -> "Compilation":
        self._contexts.enter_context(self._progress)
        self._contexts.enter_context(self._planners)
        self._contexts.callback(self._threads.shutdown, wait=False, cancel_futures=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.close()

    def gpu(self, device: torch.device) -> Device | None:
        """The one to plan and compile for."""
        return open_gpu(device.index) if device.type == "cuda" else None

    def expect_plans(self) -> None:
        """To be called for each region that the disk cache lacks."""
        self._planners.expect(2)

    def start(self, definition: RegionDefinition, job: Job, device: Device) -> Future[Plan]:
        def plan() -> Plan:
            found = definition.plan(job, device.target, self._planners.build)
            self._progress.add(device.compile_ahead(found.kernels))
            return found

        return self._threads.submit(plan)
