"""All that the calls of one op share, and the one way from checked arguments to jobs and plans."""

import copy
import itertools
import json
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from weakref import WeakValueDictionary

import normgen
from normgen import caching, frontend, pipeline
from normgen.binding.jobs import Job, Storage, backward_job, forward_job, with_passed_gradients
from normgen.binding.programs import Programs, Recipe
from normgen.binding.signature import Number, Options, Signature
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.device.base import Device
from normgen.device.cubins import Cubins
from normgen.device.faults import Record
from normgen.errors import CallError
from normgen.forks import new_lock
from normgen.ir.op import Op
from normgen.ir.sizes import Extents
from normgen.passes.derive import Step, derived
from normgen.passes.specialize import Variant
from normgen.pipeline import Knobs
from normgen.runtime.groups import Sharding
from normgen.runtime.traced import Describe, Traced, describe_array
from normgen.schedule.pattern import Pattern, classify
from normgen.schedule.search.partial_plan import PartialPlan
from normgen.schedule.target import Target
from normgen.store import entries, package, tuned
from normgen.store.cache import digest
from normgen.store.entries import Entry

Views = Mapping[str, View]

_serial = itertools.count()
_living: WeakValueDictionary[str, "Definition"] = WeakValueDictionary()  # by handle
_pinned: dict[str, "Definition"] = {}  # those that a graph may call at any later time, and cannot do without


class Source(NamedTuple):
    """All that another process needs to make an op again."""

    text: str
    jit: bool = True
    folder: str = ""  # of the compiled package
    cases: str = ""  # of a traced op, as `binding/cases.py` encodes them

    @property
    def stored(self) -> tuple[Any, ...]:
        """As a pickle or a graph has it."""
        return tuple(self) if self.cases else self[:-1]


class Definition:
    """An op's programs, plans and compiled kernels, which every array library's calls share."""

    def __init__(
        self,
        programs: Programs,
        precompiled: Sequence[Entry] = (),
        knobs: tuple[Knobs | None, Knobs | None] = (None, None),  # forward, backward
        cubins: Cubins | None = None,
        source: Source | None = None,
        steps: tuple[Step, ...] = (),  # that lead to it from the op of `source`
    ) -> None:
        self.op, self.programs, self.signature = programs.op, programs, Signature(programs.op)
        self.puts = frozenset(filter(self.op.is_put, self.op.updates))
        self.cubins, self.source, self.steps = cubins or Cubins(), source, steps
        self.traced = Traced(self.op, source.cases) if source and source.cases else None
        self.lock = new_lock()  # held while a call is prepared, so that threads compile once
        self.records: list[Record] = []
        self.sharding: Sharding | None = None
        self.skip_version_bump: frozenset[str] = frozenset()  # state whose writes the library is not told of
        # Takes a device's ordinal with a stream, and a size. Gives the owner and address of zeroed scratch.
        self.take_zeros: Callable[[tuple[int, int], int], tuple[Any, int]] | None = None
        # For the first outputs, the places of the inputs that a gradient goes to. The others then get None.
        self.reached: Sequence[Collection[int]] = ()
        self.shares_reshaped = False  # see `backward_job`
        # The passes that PyTorch's registered ops have run, by all arguments that decide what a pass does.
        self.registered: dict[Hashable, Any] = {}
        self._precompiled, self._knobs = precompiled, knobs
        self._plans: dict[tuple[Recipe, Pattern, Target], Plan] = {}
        self._planning: dict[tuple[Recipe, Pattern, Target], Any] = {}  # a lock for each plan
        self._derived: dict[Step, Definition] = {}
        self._take_handle()

    @staticmethod
    def of(op: Op, jit: bool, folder: str, compiled: package.Package | None) -> "Definition":
        if compiled is not None:
            precompiled = tuple(entry for entry in compiled.entries if entry.op == op.name)
        else:
            precompiled = () if jit else entries.built_entries(op)
        cubins = Cubins(jit, compiled.cubins if compiled else {})
        return Definition(Programs(op), precompiled, cubins=cubins, source=Source(op.text, jit, folder))

    @staticmethod
    def restored(source: Source) -> "Definition":
        """The package serves only if it is still there, and has this very op."""
        (op,) = frontend.check(source.text, "<string>").values()
        if source.cases:
            return Definition(Programs(op), source=source)
        spec = Path(source.folder, package.SPEC)
        text = frontend.read_spec(spec) if source.folder and spec.is_file() else ""
        if text and op.text in (packaged.text for packaged in frontend.check(text, str(spec)).values()):
            return Definition.of(op, source.jit, source.folder, package.read(spec.parent, text))
        return Definition.of(op, source.jit, "", None)

    def for_call(
        self, inputs: Sequence[Any], keywords: Mapping[str, Any], describe: Describe = describe_array
    ) -> "Definition":
        """The one that runs a call. A traced op checks the call, and hands it to a plain op."""
        if self.traced is None:
            return self
        return self._plain(self.traced.text_for(inputs, keywords, describe, self.sharding))

    @caching.cached_on_owner
    def _plain(self, text: str) -> "Definition":
        plain = Definition.restored(Source(text))
        return plain.on_shards(self.sharding) if self.sharding else plain

    @caching.cached_on_owner
    def with_signature_of(self, plain: "Definition") -> "Definition":
        """The same op, taking the parameters of one that `for_call` gave."""
        if self.source is None or self.traced is None:
            return self
        return Definition.restored(self.source._replace(text=plain.op.text))

    def on_shards(self, sharding: Sharding) -> "Definition":
        """The same plans, lock and records, for calls that are sharded so."""
        sharded = copy.copy(self)
        sharded.sharding, sharded._derived, sharded.registered = sharding, {}, {}
        caching.forget(sharded)
        sharded._take_handle()
        return sharded

    def derived(self, *step: Any) -> "Definition":
        """That of a derivative or a batch, sharded as this one is. `passes/derive.py` has the steps."""
        with self.lock:
            if step not in self._derived:
                programs, steps = Programs(derived(self.op, step)), (*self.steps, step)
                new = Definition(programs, cubins=self.cubins, source=self.source, steps=steps)
                self._derived[step] = new.on_shards(self.sharding) if self.sharding else new
            return self._derived[step]

    def forward_job(
        self,
        views: Views,
        parameters: Sequence[Number],
        options: Options,
        storage: Storage = lambda dtype: dtype,
    ) -> Job:
        """`views` are those of the inputs that are given and of `out=`. Their sizes may be symbols."""
        inputs = {name: view for name, view in views.items() if name in self.signature.inputs}
        outs = {name: view for name, view in views.items() if name not in inputs}
        sizes = dict(self.signature.sizes(parameters))
        choices: dict[str, Any] = {"outs": outs, "storage": storage, "may_recompute": self._may_recompute}
        with self.lock:
            return forward_job(self.programs, inputs, sizes, **choices, **options._asdict())

    def backward_job(self, forward: Job, cotangents: Views | None = None, sums: Views | None = None) -> Job:
        with self.lock:
            job = backward_job(self.programs, forward, cotangents, sums, self.shares_reshaped)
            return job if self.sharding else with_passed_gradients(self.programs, job)

    def plan(self, job: Job, target: Target, build: Callable[..., Plan] | None = None) -> Plan:
        """`build` stands in for `pipeline.build`. Threads make different plans side by side."""
        pattern, target, knobs = self._planned_for(job, target)
        key = job.recipe, pattern, target
        with self._planning.setdefault(key, new_lock()):
            if key not in self._plans:
                knobs = self._or_tuned(knobs, job, pattern, target)
                self._plans[key] = self._new_plan(job, pattern, target, knobs, build or pipeline.build)
        return self._plans[key]

    def _new_plan(
        self, job: Job, pattern: Pattern, target: Target, knobs: Knobs | None, build: Callable[..., Plan]
    ) -> Plan:
        return build(job.program, pattern, target, knobs)

    def plan_with_stages(self, job: Job, target: Target) -> tuple[Plan, PartialPlan]:
        """Searches anew, since a plan that is kept has no stages."""
        pattern, target, knobs = self._planned_for(job, target)
        with self.lock:
            knobs = self._or_tuned(knobs, job, pattern, target)
            return pipeline.build_with_stages(job.program, pattern, target, knobs)

    def _planned_for(self, job: Job, target: Target) -> tuple[Pattern, Target, Knobs | None]:
        if entry := self._precompiled_for(job, target.arch):
            return entry.pattern, replace(target, profile=entry.profile), dict(entry.knobs)
        pattern = classify(job.program, job.geometry, job.deterministic)
        return pattern, target, self._knobs[job.recipe.backward]

    def _or_tuned(self, knobs: Knobs | None, job: Job, pattern: Pattern, target: Target) -> Knobs | None:
        if knobs is None:
            knobs = tuned.tuned_knobs(self.op, target.arch, job.recipe, pattern)
        return knobs or None

    def record(self, device: Device) -> Record:
        if not any(record.device is device for record in self.records):
            self.records.append(Record(self.op.name, device))
        return next(record for record in self.records if record.device is device)

    def _may_recompute(self, recipe: Recipe, extents: Extents) -> bool:
        """Not on shards, whose ranks must agree, and not where only kernels that save are precompiled."""
        lean = [entry.pattern.dims for entry in self._precompiled if entry.recipe == recipe]
        fixed = self.programs[recipe].model_axes.union(recipe.recomputes)
        fits = any(
            all(dim.admits(prod(extents[dim.axis])) for dim in dims if dim.axis in fixed) for dims in lean
        )
        trains = any(entry.recipe.wrt for entry in self._precompiled)
        return self.sharding is None and (fits or not trains)

    def is_forward_only(self, variant: Variant) -> bool:
        """Whether plain calls with these dtypes are precompiled, and no training is."""
        recipes = [entry.recipe for entry in self._precompiled if entry.recipe.variant == variant]
        return bool(recipes) and not any(recipe.wrt for recipe in recipes)

    def _precompiled_for(self, job: Job, arch: int) -> Entry | None:
        recipe = job.recipe
        if recipe.wrt and not recipe.backward and not self.programs.training(recipe).differentiable:
            recipe = replace(recipe, wrt=None)  # nothing is saved, so the plain call's kernels serve
        wanted = arch, recipe, job.deterministic
        for entry in self._precompiled:
            fits = (entry.arch, entry.recipe, entry.pattern.deterministic) == wanted
            if fits and entry.pattern.measure(job.geometry) is not None:
                return entry
        return None

    def _take_handle(self) -> None:
        """The op's name in a graph. Graphs are kept on disk, so it holds all that decides what is saved."""
        edition = digest(normgen.__version__, self.op.text, repr(self._precompiled))[:16]
        self.handle = f"{self.op.name}:{edition}:{self._origin or next(_serial)}"
        _living[self.handle] = self

    @property
    def is_restorable(self) -> bool:
        """Whether its handle alone makes it again, with no package or process group."""
        return self.source is not None and not self.source.folder and self.sharding is None

    @property
    def _origin(self) -> str:
        """Empty if no other process could tell what it is."""
        if self.source is None or (self.sharding and not self.sharding.group.name):
            return ""
        shards = self.sharding and (self.sharding.axis, self.sharding.group.name)
        return quote(json.dumps([self.source.stored, self.steps, shards]), safe=" ()[]{},:=+-*/<>")


def definition_of(handle: str) -> Definition:
    """The op that a graph names."""
    if (definition := definition_in_any_release(handle)).handle != handle:
        raise _stale(handle)
    return definition


def definition_in_any_release(handle: str) -> Definition:
    """For a graph that does not depend on what is saved. An op that was dropped is made again."""
    if definition := _pinned.get(handle):
        return definition
    if (definition := _living.get(handle)) and definition.is_restorable:
        return definition
    return _pinned.setdefault(handle, definition or _restored(handle))


def _restored(handle: str) -> Definition:
    origin = handle.split(":", 2)[2]
    source, steps, shards = (None, (), None) if origin.isdigit() else json.loads(unquote(origin))
    if source is None or shards:
        raise _stale(handle)
    definition = Definition.restored(Source(*source))
    for name, *arguments in steps:
        definition = definition.derived(name, *map(tuple, arguments))
    return definition


def _stale(handle: str) -> CallError:
    name = handle.partition(":")[0]
    return CallError(
        f"the graph calls `{name}` as another release, package or process group had it; trace it again"
    )
