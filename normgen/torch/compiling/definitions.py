"""The op of a region: some of its outputs are never stored, and its plans are kept on disk."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from normgen import frontend
from normgen.binding.jobs import Job
from normgen.binding.shapes import dimensions
from normgen.binding.signature import Number, Options
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.op import Op
from normgen.passes.differentiate import carrying_gradient
from normgen.pipeline import Knobs
from normgen.runtime.definition import Definition, Source, Views
from normgen.schedule.pattern import Pattern
from normgen.schedule.target import Target
from normgen.store import entries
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
        self.shares_reshaped = True
        self.reached = savings.reached
        self.skip_version_bump = frozenset(op.inputs[place].name for place in savings.statistics)

    def forward_job(self, views: Views, parameters: Sequence[Number], options: Options, *others: Any) -> Job:
        job = super().forward_job(views, parameters, options, *others)
        dtypes = dict(job.recipe.variant.outputs)
        for name in self._unstored:
            job.shapes[name] = shape = self.op.shapes[name]
            job.views[name] = views.get(name) or View.dense(dtypes[name], dimensions(shape, job.extents))
        return job

    def _new_plan(
        self, job: Job, pattern: Pattern, target: Target, knobs: Knobs | None, build: Callable[..., Plan]
    ) -> Plan:
        key = [self.op.text, self._savings, entries.encode([job.recipe, pattern]), repr(target), knobs]
        return remembered(
            "plans", json.dumps(key), partial(super()._new_plan, job, pattern, target, knobs, build)
        )


@lru_cache(1024)
def checked(text: str) -> Op:
    (op,) = frontend.check(text, "<region>").values()
    return op


@lru_cache(1024)
def differentiable(text: str) -> list[bool]:
    """Whether each output of the op can carry a gradient."""
    op = checked(text)
    values = [output.value for output in op.outputs]
    active = carrying_gradient(values, {each.load() for each in op.inputs if each.load().kind is Kind.REAL})
    return [
        output.value in active and (not isinstance(output.dtype, DType) or output.dtype in FLOATS)
        for output in op.outputs
    ]


definition_for = lru_cache(1024)(RegionDefinition)
