"""The op of a region: some of its outputs are never stored, and its plans are kept on disk."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from normgen import frontend, pipeline
from normgen.binding.jobs import Job
from normgen.binding.shapes import dimensions
from normgen.binding.signature import Number, Options
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.ir.op import Op, shape_axes
from normgen.ir.program import Role
from normgen.runtime.definition import Definition, Source, Views
from normgen.schedule.pattern import classify
from normgen.schedule.target import Target
from normgen.store import entries, tuned
from normgen.store.results import remembered
from normgen.torch.compiling.programs import RegionPrograms, Savings
from normgen.torch.patching import scratch


class RegionDefinition(Definition):
    """Its forward pass stores only the first outputs. The caller makes the others, as views."""

    def __init__(self, text: str, savings: Savings) -> None:
        op = checked(text)
        super().__init__(programs := RegionPrograms(op, savings))
        self._savings, self._unstored = savings, programs.unstored
        self.source = Source(text)  # for its derived ops; its handle names no op that a text alone makes
        self.take_zeros = scratch.take
        self.skip_version_bump = frozenset(op.inputs[place].name for place in savings.statistics)

    def forward_job(self, views: Views, parameters: Sequence[Number], options: Options, *others: Any) -> Job:
        job = super().forward_job(views, parameters, options, *others)
        dtypes = dict(job.recipe.variant.outputs)
        for name in self._unstored:
            job.shapes[name] = shape = self.op.shapes[name]
            job.views[name] = views.get(name) or View.dense(dtypes[name], dimensions(shape, job.extents))
        return job

    def backward_job(self, forward: Job, cotangents: Views | None = None, sums: Views | None = None) -> Job:
        """Equal gradients are stored once even if one input is a reshaped view of what the other is like."""
        job = super().backward_job(forward, cotangents, sums)
        shared, firsts = dict(job.recipe.shared), dict[Any, str]()
        for tensor in job.program.stored(Role.GRADIENT):
            view, axes = job.views[tensor.name], shape_axes(job.shapes[tensor.name])
            if not sums and view.lies_like(View.dense(view.dtype, view.shape)):
                first = firsts.setdefault((job.program.stores[tensor.name], view.dtype, axes), tensor.owner)
                shared |= {} if first == tensor.owner else {tensor.owner: first}
        pairs = tuple(
            (name, shared.get(shared[name], shared[name])) for name in job.recipe.wrt or () if name in shared
        )
        recipe = replace(job.recipe, shared=pairs)
        return replace(job, recipe=recipe, program=self.programs[recipe])

    def plan(self, job: Job, target: Target, build: Callable[..., Plan] = pipeline.build) -> Plan:
        pattern = classify(job.program, job.geometry, job.deterministic)
        knobs = tuned.tuned_knobs(self.op, target.arch, job.recipe, pattern)
        key = json.dumps(
            [self.op.text, self._savings, entries.encode([job.recipe, pattern]), repr(target), knobs]
        )
        return remembered("plans", key, partial(build, job.program, pattern, target, knobs or None))


@lru_cache(1024)
def checked(text: str) -> Op:
    (op,) = frontend.check(text, "<region>").values()
    return op


definition_for = lru_cache(1024)(RegionDefinition)
