"""What the runtime needs of whatever runs kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from normgen.codegen.plan import Address, Kernel, Launch
from normgen.device.cubins import Cubins
from normgen.schedule.target import Target

# Takes a stream and one number for each of `Launch.arguments`. Any thread may call it.
Launcher = Callable[[int, Sequence[int | float]], None]


def argument_formats(launch: Launch) -> str:
    """The `struct` format of each argument. Addresses are "q"."""
    return "".join("q" if isinstance(argument, Address) else argument.format for argument in launch.arguments)


class Device(ABC):
    """There is one object for each device. Addresses and streams are integers."""

    name: str  # for messages
    target: Target
    sms: int  # that launches fill

    @abstractmethod
    def load(self, kernels: Sequence[Kernel], cubins: Cubins) -> list[Any]:
        """A function for each kernel, to be given to `launcher`. A GPU gets their code from `cubins`."""

    def compile_ahead(self, kernels: Sequence[Kernel]) -> list[Future[Any]]:
        """Starts the slow part of `load`, and returns at once."""
        return []

    @abstractmethod
    def launcher(self, function: Any, launch: Launch, blocks: int) -> Launcher:
        """Does beforehand all that a launch of one or more blocks can do without its arguments."""

    def clustered_sms(self, function: Any, launch: Launch) -> int:
        """How many SMs the launch's clusters can fill, with one block on each."""
        return self.sms

    @abstractmethod
    def bad_index_record(self) -> int:
        """The address of 16 new, aligned zero bytes that host and kernels can both use for ever."""

    @abstractmethod
    def synchronize(self, stream: int | None = None) -> None:
        """Waits for the whole device, or for one stream unless that is being captured in a graph."""
