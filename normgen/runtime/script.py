"""The launches of a call with every formula evaluated, so that only addresses and keywords are left."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from normgen.codegen.plan import BAD_INDEX, WORKSPACE, Address, Argument, Keyword, Launch, Plan
from normgen.runtime.device import Device, Launcher
from normgen.runtime.plans import Plans
from normgen.schedule.formula import SMS, evaluate
from normgen.schedule.geometry import Geometry

_SCRATCH_ALIGNMENT = 256


class Location(NamedTuple):
    place: int  # of an address in the table
    offset: int = 0


class Script:
    """Steps pick their arguments from one table: addresses of arrays and scratch, keywords, constants."""

    def __init__(self, plans: Plans, device: Device, array_count: int) -> None:
        self._plans, self._device = plans, device
        self._scratch = array_count
        parameters = plans.programs.op.parameters
        self._keywords = {parameter.name: array_count + 1 + at for at, parameter in enumerate(parameters)}
        self._constants: list[int] = []
        self._offsets: list[tuple[int, int]] = []  # (a constant, the address that is added to it)
        self._steps: list[tuple[Launcher, Callable[[list], Sequence]]] = []
        self.scratch_bytes = 0

    def run(
        self, stream: int, addresses: Sequence[int], scratch: int, parameters: Sequence[int | float]
    ) -> None:
        table = [*addresses, scratch, *parameters, *self._constants]
        for place, base in self._offsets:
            table[place] += table[base]
        for step, pick in self._steps:
            step(stream, pick(table))

    def only_step(self, parameters: Sequence[int | float]) -> tuple[Launcher, Callable, list] | None:
        """If a run is one step on the arrays alone: that step, its pick, and the table past the arrays."""
        if len(self._steps) != 1 or self._offsets or self.scratch_bytes:
            return None
        return *self._steps[0], [0, *parameters, *self._constants]

    def reserve(self, count: int) -> Location:
        start = -(-self.scratch_bytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if count:
            self.scratch_bytes = start + count
        return Location(self._scratch, start)

    def add_copy(self, destination: Location, source: Location, count: int) -> None:
        copy = self._device.copy
        places = [self._address(destination), self._address(source), self._constant(count)]
        self._add(lambda stream, arguments: copy(stream, *arguments), places)

    def add_plan(self, plan: Plan, geometry: Geometry, tensors: Mapping[str, Location]) -> None:
        device, measured = self._device, plan.pattern.measure(geometry)
        assert measured is not None, "a geometry fits the pattern that was chosen for it"
        symbols = {**measured, SMS: device.sms}
        functions = dict(zip(plan.kernels, device.load(plan.kernels, self._plans.cubins), strict=True))
        locations = {**tensors, WORKSPACE: self.reserve(evaluate(plan.workspace_bytes, symbols))}

        def place_of(argument: Argument) -> int:
            if isinstance(argument, Keyword):
                return self._keywords[argument.name]
            if not isinstance(argument, Address):
                return self._constant(evaluate(argument.value, symbols))
            offset = evaluate(argument.offset, symbols)
            if argument.base == BAD_INDEX:
                return self._constant(self._plans.report(device).address + offset)
            base = locations[argument.base]
            return self._address(Location(base.place, base.offset + offset))

        for step in plan.steps:
            if isinstance(step, Launch):
                if blocks := evaluate(step.blocks, symbols):
                    launcher = device.launcher(functions[step.kernel], step, blocks)
                    self._add(launcher, [place_of(argument) for argument in step.arguments])
            elif count := evaluate(step.bytes, symbols):
                places = [place_of(step.address), self._constant(count)]
                self._add(lambda stream, arguments: device.zero(stream, *arguments), places)

    def _add(self, step: Callable[[int, Sequence], None], places: Sequence[int]) -> None:
        # Of a single place, itemgetter gives the item and not a sequence.
        pick = itemgetter(*places) if len(places) > 1 else lambda table: [table[place] for place in places]
        self._steps.append((step, pick))

    def _constant(self, value: int) -> int:
        self._constants.append(value)
        return self._scratch + len(self._keywords) + len(self._constants)

    def _address(self, location: Location) -> int:
        if not location.offset:
            return location.place
        place = self._constant(location.offset)
        self._offsets.append((place, location.place))
        return place
