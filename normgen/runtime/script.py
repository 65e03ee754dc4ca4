"""The launches of a call with every formula evaluated, so that only addresses and keywords are left."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from normgen.codegen.plan import (
    BAD_INDEX,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Address,
    Argument,
    Keyword,
    Plan,
)
from normgen.runtime.device import Device
from normgen.runtime.plans import Plans
from normgen.runtime.unrolled import define, listed
from normgen.schedule.formula import evaluate, gpu_symbols
from normgen.schedule.geometry import Geometry


class Location(NamedTuple):
    place: int | None  # among the call's addresses; None is the scratch memory
    offset: int = 0

    def __str__(self) -> str:
        base = "scratch" if self.place is None else f"addresses[{self.place}]"
        return f"{base} + {self.offset}" if self.offset else base


class Script:
    """Lines of Python over `stream`, `addresses`, `scratch` and `parameters`, and the functions they call."""

    def __init__(self, plans: Plans, device: Device) -> None:
        self._plans, self._device = plans, device
        self._keywords = [parameter.name for parameter in plans.programs.op.parameters]
        self.lines: list[str] = []
        self.names: dict[str, Callable[..., None]] = {"copy": device.copy}
        self.scratch_bytes = 0

    @cached_property
    def run(self) -> Callable[[int, Sequence[int], int, Sequence[int | float]], None]:
        return define("stream, addresses, scratch, parameters", self.lines, self.names)

    def reserve(self, count: int) -> Location:
        start = -(-self.scratch_bytes // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        if count:
            self.scratch_bytes = start + count
        return Location(None, start)

    def add_copy(self, destination: Location, source: Location, count: int) -> None:
        self.lines.append(f"copy(stream, {destination}, {source}, {count})")

    def add_plan(self, plan: Plan, geometry: Geometry, tensors: Mapping[str, Location]) -> None:
        device, measured = self._device, plan.pattern.measure(geometry)
        assert measured is not None, "a geometry fits the pattern that was chosen for it"
        functions = dict(zip(plan.kernels, device.load(plan.kernels, self._plans.cubins), strict=True))
        filled = (
            device.clustered_sms(functions[step.kernel], step) for step in plan.steps if step.cluster > 1
        )
        symbols = measured | gpu_symbols(device.sms, min(filled, default=None))
        locations = {**tensors, WORKSPACE: self.reserve(evaluate(plan.cost.workspace_bytes, symbols))}

        def spell(argument: Argument) -> str:
            if isinstance(argument, Keyword):
                return f"parameters[{self._keywords.index(argument.name)}]"
            if not isinstance(argument, Address):
                return str(evaluate(argument.value, symbols))
            offset = evaluate(argument.offset, symbols)
            if argument.base == BAD_INDEX:
                return str(self._plans.report(device).address + offset)
            base = locations[argument.base]
            return str(Location(base.place, base.offset + offset))

        for step in plan.steps:
            if blocks := evaluate(step.blocks, symbols):
                name = f"launch{len(self.lines)}"
                self.names[name] = device.launcher(functions[step.kernel], step, blocks)
                self.lines.append(f"{name}(stream, {listed(map(spell, step.arguments))})")
