"""A checked call on a device. Repeating it allocates and launches, and does nothing else."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from normgen.errors import CallError, DeviceError
from normgen.runtime import bad_index
from normgen.runtime.arguments import Home, Number
from normgen.runtime.build_line import missing_build
from normgen.runtime.call import Call
from normgen.runtime.cubins import NotCompiled
from normgen.runtime.detours import with_detours
from normgen.runtime.jobs import Job
from normgen.runtime.memo import remember
from normgen.runtime.overlap import Aliases, Contacts
from normgen.runtime.plans import COPY_FROM, COPY_TO, Plans
from normgen.runtime.script import Location, Script
from normgen.runtime.shapes import axis_strides
from normgen.runtime.unrolled import define, listed
from normgen.schedule.geometry import Geometry

Run = Callable[..., None]  # as `DeviceCall.run`


class DeviceCall(Call):
    def __init__(self, plans: Plans, job: Job, home: Home, given: Mapping[str, int], count: int) -> None:
        super().__init__(plans, job, home, given, count)
        assert home.device is not None
        self._library, self._device = home.library, home.device
        self._by_contacts: dict[Contacts, Run] = {}
        self._by_aliases: dict[Aliases, Run] = {}
        bad_index.watch(home.device)

    def run(self, arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> None:
        with self._library.switch_to(self._device) or nullcontext():
            contacts = self._overlaps.contacts(addresses)
            run = self._by_contacts.get(contacts) or self._prepare(contacts)
            run(arrays, addresses, parameters, sorted_out=True)

    def _prepare(self, contacts: Contacts) -> Run:
        aliases = self._overlaps.aliases(contacts)
        with self._plans.lock:
            if aliases not in self._by_aliases:
                try:
                    script = self._write_script(aliases)
                except NotCompiled:
                    raise CallError(missing_build(self._op, self.job, self._device.target.arch)) from None
                self._by_aliases[aliases] = self._unroll(script, contacts)
                vars(self).setdefault("run", self._by_aliases[aliases])  # later calls try it first
            remember(self._by_contacts, contacts, self._by_aliases[aliases])
            return self._by_aliases[aliases]

    def _unroll(self, script: Script, usual: Contacts) -> Run:
        """Allocates, and runs the script. It hands any unusual call to `run`, which sorts it out."""
        library = self._library.shortcuts(self._device)
        made, count = [f"new{place}" for place in range(len(self._allocators))], script.scratch_bytes
        unusual = library.elsewhere + " or contacts(addresses) != usual" * self._overlaps.possible
        body = [
            f"if not sorted_out and ({unusual}): return general(call, arrays, addresses, parameters)",
            f"stream = {library.stream}",
            "for report in reports:",
            "    if report.record[1]: report.raise_pending(device, stream)",
            "try:",
            f"    {listed(made)} = {listed(f'allocate_{name}()' for name in made)}",
            f"    owner, scratch = get_scratch({count}, device, stream)" if count else "    scratch = 0",
            "except MemoryError as error:",
            f"    raise call._out_of_memory({count}) from error",
            f"arrays += {listed(made)}",
            f"addresses += {listed(map(library.address.format, made))}",
            *script.lines,
        ]
        names = {
            **{f"allocate_{name}": allocate for name, allocate in zip(made, self._allocators, strict=True)},
            "call": self,
            "contacts": self._overlaps.contacts,
            "device": self._device,
            "general": DeviceCall.run,
            "get_scratch": self._library.scratch,
            "reports": self._plans.reports,
            "usual": usual,
        }
        return define(
            "arrays, addresses, parameters, sorted_out=False", body, names | library.names | script.names
        )

    def _out_of_memory(self, scratch_bytes: int) -> DeviceError:
        needed = scratch_bytes + sum(self.job.views[name].bytes for name in self._allocated)
        return DeviceError(
            f"{self._op.name}: out of memory on {self._device.name}: the call needs {needed:,} bytes; "
            "free some arrays or use a smaller batch"
        )

    def _write_script(self, aliases: Aliases) -> Script:
        job, plan, detours = with_detours(
            self.job, aliases, lambda job: self._plans.for_job(job, self._device), self._discarded
        )
        script = Script(self._plans, self._device)
        homes = {name: Location(place) for name, place in self.places.items()}
        temporaries = {name: script.reserve(job.views[name].bytes) for name in detours}
        script.add_plan(plan, job.geometry, homes | temporaries)
        for name, temporary in temporaries.items():
            if name not in self._discarded:
                self._add_copy(script, name, homes[name], temporary)
        return script

    def _add_copy(self, script: Script, name: str, destination: Location, source: Location) -> None:
        view, extents, tensor = self.job.views[name], self.job.extents, self.job.program.tensors[name]
        if view.lies_like(view.compact()):
            script.add_copy(destination, source, view.bytes)
            return
        views = {COPY_FROM: view.compact(), COPY_TO: view}
        geometry = Geometry(
            {axis: extents[axis] for axis in tensor.axes},
            {side: axis_strides(self.job.shapes[name], of.strides, extents) for side, of in views.items()},
            {side: of.alignment for side, of in views.items()},
        )
        plan = self._plans.for_copy(tensor, geometry, self._device.target)
        script.add_plan(plan, geometry, {COPY_FROM: source, COPY_TO: destination})
