"""The launches of a call with every expression evaluated, so that only addresses and parameters are left."""

from collections.abc import Mapping
from typing import NamedTuple

from normgen.codegen.plan import (
    BAD_INDEX,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Address,
    Argument,
    Keyword,
    Launch,
    Plan,
)
from normgen.device import bad_index
from normgen.device.base import Device
from normgen.runtime.code import Code, as_tuple
from normgen.runtime.definition import Definition
from normgen.schedule.geometry import Geometry
from normgen.schedule.int_expr import evaluate, gpu_symbols


class Location(NamedTuple):
    place: int | None  # among the call's addresses; None is the scratch memory
    offset: int = 0

    def __str__(self) -> str:
        base = "scratch" if self.place is None else f"address{self.place}"
        return f"{base} + {self.offset}" if self.offset else base


class Script:
    """Lines for `code` that launch, given `stream` and `scratch` besides the call's variables."""

    def __init__(self, definition: Definition, device: Device, code: Code) -> None:
        self._definition, self._device, self._code = definition, device, code
        self.scratch_bytes = 0
        self.lines = [
            f"for record in {code.name(definition.records)}:",
            f"    if record.words[1]: record.raise_pending({code.name(device)}, stream)",
        ]
        bad_index.watch(device)

    def reserve(self, count: int) -> Location:
        start = -(-self.scratch_bytes // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        if count:
            self.scratch_bytes = start + count
        return Location(None, start)

    def add_copy(self, destination: Location, source: Location, count: int) -> None:
        self.lines.append(f"{self._code.name(self._device.copy)}(stream, {destination}, {source}, {count})")

    def add_plan(self, plan: Plan, geometry: Geometry, tensors: Mapping[str, Location]) -> None:
        device, measured = self._device, plan.pattern.measure(geometry)
        assert measured is not None, "a geometry fits the pattern that was chosen for it"
        functions = dict(zip(plan.kernels, device.load(plan.kernels, self._definition.cubins), strict=True))
        filled = (
            device.clustered_sms(functions[step.kernel], step) for step in plan.steps if step.cluster > 1
        )
        symbols = measured | gpu_symbols(device.sms, min(filled, default=None))
        locations = {**tensors, WORKSPACE: self.reserve(evaluate(plan.cost.workspace_bytes, symbols))}
        for step in plan.steps:
            self.add_launch(step, symbols, locations)

    def add_launch(
        self, launch: Launch, symbols: Mapping[str, int], locations: Mapping[str, Location]
    ) -> None:
        definition, device = self._definition, self._device

        def spell(argument: Argument) -> str:
            if isinstance(argument, Keyword):
                return f"parameter{definition.signature.parameters[argument.name]}"
            if not isinstance(argument, Address):
                return str(evaluate(argument.value, symbols))
            offset = evaluate(argument.offset, symbols)
            if argument.base == BAD_INDEX:
                return str(definition.record(device).address + offset)
            base = locations[argument.base]
            return str(Location(base.place, base.offset + offset))

        if blocks := evaluate(launch.blocks, symbols):
            (function,) = device.load([launch.kernel], definition.cubins)
            launcher = self._code.name(device.launcher(function, launch, blocks))
            self.lines.append(f"{launcher}(stream, {as_tuple(map(spell, launch.arguments))})")
