"""The emulator as a device of the runtime. Work is done at once, so streams mean nothing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normgen.codegen.plan import Address, Kernel, Launch
from normgen.device.base import Device, Launcher
from normgen.device.cubins import Cubins
from normgen.schedule.profiles.profile import H100
from normgen.schedule.target import PLAIN_SHARED_BYTES, Limits, Target
from tests.emulator.compiler import KernelFault
from tests.emulator.launcher import EmulatedKernel, Region
from tests.emulator.memory import allocate, allocation_at

# So small that arrays of a few thousand elements need teams of blocks, and are read twice.
TINY_GPU = Target(90, Limits(shared_kb=32, threads=1024, blocks=32, cluster=2), replace(H100, sms=4))
_RESERVED_SHARED_BYTES = 1024  # what a GPU keeps for itself in each block


class EmulatedDevice(Device):
    name = "the emulated GPU"

    def __init__(self, target: Target = TINY_GPU) -> None:
        self.target, self.sms = target, target.sms
        self.backwards = False  # the order in which blocks and threads run
        self.most_resident: int | None = None  # blocks of teams, as if other work had the rest of the GPU
        self._kernels: dict[Kernel, EmulatedKernel] = {}
        self._records: list[np.ndarray] = []

    def load(self, kernels: Sequence[Kernel], cubins: Cubins) -> list[EmulatedKernel]:
        from normgen.codegen.render import headers

        for kernel in kernels:
            if kernel not in self._kernels:
                self._kernels[kernel] = EmulatedKernel(kernel.name, kernel.source, headers())
        return [self._kernels[kernel] for kernel in kernels]

    def launcher(self, function: EmulatedKernel, launch: Launch, blocks: int) -> Launcher:
        formats = "".join("P" if isinstance(each, Address) else each.format for each in launch.arguments)
        if formats != function.formats:
            raise KernelFault(f"{launch.kernel.name} takes `{function.formats}`, and is given `{formats}`")
        fitting = self._fitting_blocks(launch)

        def run(stream: int, values: Sequence[int | float]) -> None:
            regions = [
                Region(*found, argument.base.encode())
                for argument, value in zip(launch.arguments, values, strict=True)
                if isinstance(argument, Address) and (found := allocation_at(int(value)))
            ]
            resident = (
                min(fitting, self.most_resident or fitting) if "ng::Team" in launch.kernel.source else 1
            )
            options = launch.shared_bytes, resident, True, self.backwards, launch.cluster
            function.launch(blocks, launch.threads, values, regions, *options)

        return run

    def bad_index_record(self) -> int:
        record = allocate(16)
        record[:] = 0
        self._records.append(record)
        return record.ctypes.data

    def synchronize(self, stream: int | None = None) -> None:
        pass

    def _fitting_blocks(self, launch: Launch) -> int:
        by_memory = self.target.shared_bytes // (launch.shared_bytes + _RESERVED_SHARED_BYTES)
        if "ng::TransposedStore<" in launch.kernel.source and launch.shared_bytes <= PLAIN_SHARED_BYTES:
            by_memory = max(by_memory, 1)  # they count on what every real GPU has, which the tiny one lacks
        resident = self.sms * min(by_memory, self.target.limits.threads // launch.threads)
        if resident < launch.cluster:
            raise KernelFault(
                f"{launch.kernel.name} launches blocks of {launch.threads} threads and "
                f"{launch.shared_bytes} bytes of shared memory, but {self.target} holds {resident}"
            )
        return resident
