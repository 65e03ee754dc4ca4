"""The op of a region: some of its outputs are never stored, and its plans are kept on disk."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from normgen import frontend, pipeline
from normgen.binding.jobs import Job
from normgen.binding.shapes import dimensions
from normgen.binding.signature import Number, Options
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.ir.op import Op
from normgen.runtime.definition import Definition, Source, Views
from normgen.schedule.pattern import classify
from normgen.schedule.target import Target
from normgen.store import entries, tuned
from normgen.store.results import remembered
from normgen.torch.compiling.programs import RegionPrograms, Savings


class RegionDefinition(Definition):
    """Its forward pass stores only the first outputs. The caller makes the others, as views."""

    def __init__(self, text: str, savings: Savings) -> None:
        op = checked(text)
        super().__init__(programs := RegionPrograms(op, savings))
        self._savings, self._unstored = savings, programs.unstored
        self.source = Source(text)  # for its derived ops; its handle names no op that a text alone makes
        self.skip_version_bump = frozenset(op.updates)  # as PyTorch's norms do for their running statistics

    def forward_job(self, views: Views, parameters: Sequence[Number], options: Options, *others: Any) -> Job:
        job = super().forward_job(views, parameters, options, *others)
        dtypes = dict(job.recipe.variant.outputs)
        for name in self._unstored:
            job.shapes[name] = shape = self.op.shapes[name]
            job.views[name] = views.get(name) or View.dense(dtypes[name], dimensions(shape, job.extents))
        return job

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
