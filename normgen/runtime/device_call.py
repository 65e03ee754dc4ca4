"""A call on a device. Its lines allocate and launch, and do nothing else."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from normgen.binding.jobs import BUNDLE
from normgen.binding.overlap import Aliases
from normgen.binding.shapes import axis_strides
from normgen.binding.signature import Number
from normgen.binding.view import View
from normgen.codegen.strided_copy import DESTINATION, SOURCE, strided_copy
from normgen.device.base import Device
from normgen.device.cubins import NotCompiled
from normgen.errors import CallError, DeviceError
from normgen.runtime.build_line import missing_build, usual_outputs
from normgen.runtime.call import Call
from normgen.runtime.code import Code, as_tuple, variables
from normgen.runtime.definition import COPY_FROM, COPY_TO
from normgen.runtime.detours import with_detours
from normgen.runtime.script import Location, Script
from normgen.schedule.geometry import Geometry


class DeviceCall(Call):
    @property
    def _device(self) -> Device:
        assert self.home.device is not None
        return self.home.device

    @cached_property
    def _functions(self) -> dict[Aliases, Callable[..., None]]:
        return {}

    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        aliases = self._overlaps.aliases(addresses)
        if aliases not in self._functions:
            code = Code("arrays, addresses, parameters")
            code.unpack("address", self._count, "addresses")
            code.unpack("parameter", len(parameters), "parameters")
            made = self._write_body(code, aliases)
            code.body += [
                f"arrays += {variables('array', made)}",
                f"addresses += {variables('address', made)}",
            ]
            self._functions[aliases] = code.define()
        self._functions[aliases](arrays, addresses, parameters)

    def write(self, code: Code, addresses: Sequence[int]) -> None:
        overlaps, aliases = self._overlaps, self._overlaps.aliases(addresses)

        def overlap_alike(*addresses: int) -> bool:
            with suppress(CallError):
                return overlaps.aliases(addresses) == aliases
            return False

        moved = []  # as long as no pair comes or goes or slides, the exact check is spared
        for place, other, low, high in dict.fromkeys(overlaps.ranges.values()):
            distance, variable = addresses[place] - addresses[other], f"address{place} - address{other}"
            if place != other:
                moved.append(
                    f"{variable} != {distance}" if low < distance < high else f"{low} < {variable} < {high}"
                )
        if moved:
            given = set(self._given.values())
            every = as_tuple(f"address{place}" if place in given else "0" for place in range(self._count))
            code.give_up_if(f"({' or '.join(moved)}) and not {code.name(overlap_alike)}{every}")
        self._write_body(code, aliases)

    def _write_body(self, code: Code, aliases: Aliases) -> range:
        """The places of what it allocates."""
        library, device = self.home.library, self._device
        script, shortcuts = self._script(code, aliases), library.shortcuts(code, device)
        made, count = range(self._count, self._count + len(self._allocated)), script.scratch_bytes
        allocations = [
            f"array{at} = {code.name(new)}()" for at, new in zip(made, self._allocators, strict=True)
        ]
        allocations.append(
            library.scratch_line(code, count, device, shortcuts.address) if count else "scratch = 0"
        )
        code.body += [
            f"if {shortcuts.must_switch}:",
            f"    with {code.name(library.switch_to)}({code.name(device)}): return {code.recursion}",
            f"stream = {shortcuts.stream}",
            "try:",
            *(f"    {line}" for line in allocations),
            "except MemoryError as error:",
            f"    raise {code.name(self._out_of_memory)}({count}) from error",
            *(f"address{place} = {shortcuts.address.format(f'array{place}')}" for place in made),
            *script.lines,
        ]
        return made

    def _out_of_memory(self, scratch_bytes: int) -> DeviceError:
        needed = scratch_bytes + sum(self.job.views[name].bytes for name in self._allocated)
        return DeviceError(
            f"{self.op.name}: out of memory on {self._device.name}: the call needs {needed:,} bytes; "
            "free some arrays or use a smaller batch"
        )

    def _script(self, code: Code, aliases: Aliases) -> Script:
        with self.definition.lock:
            with suppress(NotCompiled):
                return self._script_with(code, aliases, {})
            with suppress(NotCompiled):  # what a `build` line compiles can still reach any `out=`
                return self._script_with(code, aliases, usual_outputs(self.op, self.job))
        raise CallError(missing_build(self.definition, self.job, self._device.target.arch))

    def _script_with(self, code: Code, aliases: Aliases, temporaries: dict[str, View]) -> Script:
        """The stores that are named go through a temporary that lies so, and others may have to."""
        temporaries = temporaries | {name: self.job.views[name].compact() for name in self.discarded}
        job, plan, detours = with_detours(
            self.job, aliases, lambda job: self.definition.plan(job, self._device), temporaries
        )
        script = Script(self.definition, self._device, code)
        homes = {name: Location(place) for name, place in self.places.items()}
        if BUNDLE in homes:
            homes |= {name: Location(self.places[BUNDLE], start) for name, start in job.bundle.items()}
        locations = {name: script.reserve(job.views[name].bytes) for name in detours}
        script.add_plan(plan, job.geometry, homes | locations)
        for name, location in locations.items():
            if name not in self.discarded:
                self._add_copy(script, name, job.views[name], location, homes[name])
        return script

    def _add_copy(self, script: Script, name: str, dense: View, source: Location, home: Location) -> None:
        view, extents, tensor = self.job.views[name], self.job.extents, self.job.program.tensors[name]
        if view.lies_like(dense):
            script.add_copy(home, source, view.bytes)
            return
        views = {COPY_FROM: dense, COPY_TO: view}
        geometry = Geometry(
            {axis: extents[axis] for axis in tensor.axes},
            {side: axis_strides(self.job.shapes[name], of.strides, extents) for side, of in views.items()},
            {side: of.alignment for side, of in views.items()},
        )
        try:
            plan = self.definition.plan_for_copy(tensor, geometry, self._device.target)
            script.add_plan(plan, geometry, {COPY_FROM: source, COPY_TO: home})
        except NotCompiled:
            if (launch := strided_copy(view.shape, dense.strides, view.strides, view.dtype.size)) is None:
                raise
            script.add_launch(launch, {}, {SOURCE: source, DESTINATION: home})
