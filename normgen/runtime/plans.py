"""Chooses the plan for a job, and builds each plan once."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from normgen import pipeline
from normgen.codegen.plan import Plan
from normgen.ir.program import Program, Tensor
from normgen.pipeline import Knobs
from normgen.runtime import tuned
from normgen.runtime.bad_index import Report
from normgen.runtime.cubins import Cubins
from normgen.runtime.device import Device
from normgen.runtime.groups import Sharding
from normgen.runtime.jobs import Job
from normgen.runtime.programs import Programs, Recipe
from normgen.runtime.shapes import Extents
from normgen.runtime.stored import Entry
from normgen.schedule.geometry import Geometry
from normgen.schedule.pattern import Pattern, classify
from normgen.schedule.target import Target

# The tensors of the program that moves a result from a temporary to its place.
COPY_FROM, COPY_TO = "temporary", "result"


class Plans:
    """All that the calls of one op share."""

    def __init__(
        self,
        programs: Programs,
        cubins: Cubins,
        precompiled: Sequence[Entry] = (),
        forward_knobs: Knobs | None = None,
        backward_knobs: Knobs | None = None,
    ) -> None:
        self.programs, self.cubins = programs, cubins
        self.lock = threading.RLock()  # held while a call is prepared, so that threads compile once
        self.reports: list[Report] = []
        self.sharding: Sharding | None = None
        self._precompiled = precompiled
        self._knobs = {False: forward_knobs, True: backward_knobs}
        self._plans: dict[tuple[Recipe | Tensor, Pattern, Target], Plan] = {}

    def on_shards(self, sharding: Sharding) -> "Plans":
        """The same plans, lock and reports, for calls that are sharded so."""
        sharded = copy.copy(self)
        sharded.sharding = sharding
        return sharded

    def may_recompute(self, recipe: Recipe, extents: Extents) -> bool:
        """Not on shards, whose ranks must agree, and not where only kernels that save are precompiled."""
        lean = [entry.pattern.dims for entry in self._precompiled if entry.recipe == recipe]
        fixed = self.programs[recipe].model_axes.union(recipe.recomputes)
        fits = any(
            all(dim.admits(prod(extents[dim.axis])) for dim in dims if dim.axis in fixed) for dims in lean
        )
        return self.sharding is None and (fits or not self._precompiled)

    def for_job(self, job: Job, device: Device) -> Plan:
        plan = self.for_target(job, device.target)
        if plan.fewest_sms > device.sms:
            return self.for_target(job, replace(device.target, sms=device.sms))
        return plan

    def for_target(self, job: Job, target: Target) -> Plan:
        pattern, knobs = self._choose(job, target)
        key = job.recipe, pattern, target
        if key not in self._plans:
            if knobs is None:
                knobs = tuned.tuned_knobs(self.programs.op, target.arch, job.recipe, pattern)
            self._plans[key] = pipeline.build(job.program, pattern, target, knobs or None)
        return self._plans[key]

    def _choose(self, job: Job, target: Target) -> tuple[Pattern, Knobs | None]:
        wanted = target.arch, job.recipe, job.deterministic
        for entry in self._precompiled:
            fits = (entry.arch, entry.recipe, entry.pattern.deterministic) == wanted
            if fits and entry.pattern.measure(job.geometry) is not None:
                return entry.pattern, dict(entry.knobs)
        return classify(job.program, job.geometry, job.deterministic), self._knobs[job.recipe.backward]

    def for_copy(self, like: Tensor, geometry: Geometry, target: Target) -> Plan:
        bits = like.dtype.bits
        source, result = (Tensor(name, like.axes, bits) for name in (COPY_FROM, COPY_TO))
        program = Program("copy", like.axes, {COPY_FROM: source, COPY_TO: result}, {COPY_TO: source.load()})
        key = source, classify(program, geometry), target
        if key not in self._plans:
            self._plans[key] = pipeline.build(program, key[1], target)
        return self._plans[key]

    def report(self, device: Device) -> Report:
        if not any(report.device is device for report in self.reports):
            self.reports.append(Report(self.programs.op.name, device))
        return next(report for report in self.reports if report.device is device)
