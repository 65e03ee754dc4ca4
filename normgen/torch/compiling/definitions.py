"""The op of a region: some of its outputs are never stored, and its plans are kept on disk."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from normgen import frontend
from normgen.binding.jobs import Job
from normgen.binding.programs import Programs, Recipe
from normgen.binding.shapes import dimensions
from normgen.binding.signature import Number, Options
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Load
from normgen.ir.op import Op
from normgen.ir.program import Program
from normgen.ir.verify import mentioned_axes
from normgen.runtime.definition import Definition, Source, Views
from normgen.schedule.pattern import classify
from normgen.schedule.target import Target
from normgen.store import entries, tuned
from normgen.store.results import remembered


class _Programs(Programs):
    def __init__(self, op: Op, unstored: frozenset[str]) -> None:
        super().__init__(op)
        self.unstored = unstored

    def _derive(self, recipe: Recipe) -> Program:
        program = super()._derive(recipe)
        if recipe.backward or not self.unstored:
            return program
        stores = {name: value for name, value in program.stores.items() if name not in self.unstored}
        nodes = walk(stores.values())
        used = {node.tensor for node in nodes if isinstance(node, Load)}.union(stores)
        tensors = {name: tensor for name, tensor in program.tensors.items() if name in used}
        axes = NO_AXES.union(*map(mentioned_axes, nodes), *(tensor.axes for tensor in tensors.values()))
        return replace(
            program,
            axes=tuple(axis for axis in program.axes if axis in axes),
            tensors=tensors,
            stores=stores,
            model_axes=program.model_axes & axes,
            batch_axes=program.batch_axes & axes,
        )


class RegionDefinition(Definition):
    """Its forward pass stores only the first outputs. The caller makes the others, as views."""

    def __init__(self, text: str, stored: int) -> None:
        op = checked(text)
        self.unstored = [output.name for output in op.outputs[stored:]]
        super().__init__(_Programs(op, frozenset(self.unstored)))
        self.source = Source(text)  # for its derived ops; its handle names no op that a text alone makes
        self.skip_version_bump = frozenset(op.updates)  # as PyTorch's norms do for their running statistics

    def forward_job(self, views: Views, parameters: Sequence[Number], options: Options, *others: Any) -> Job:
        job = super().forward_job(views, parameters, options, *others)
        dtypes = dict(job.recipe.variant.outputs)
        for name in self.unstored:
            job.shapes[name] = shape = self.op.shapes[name]
            job.views[name] = views.get(name) or View.dense(dtypes[name], dimensions(shape, job.extents))
        return job

    def plan(self, job: Job, target: Target) -> Plan:
        pattern = classify(job.program, job.geometry, job.deterministic)
        knobs = tuned.tuned_knobs(self.op, target.arch, job.recipe, pattern)
        key = json.dumps(
            [self.op.text, self.unstored, entries.encode([job.recipe, pattern]), repr(target), knobs]
        )
        return remembered("plans", key, partial(super().plan, job, target))


@lru_cache(1024)
def checked(text: str) -> Op:
    (op,) = frontend.check(text, "<region>").values()
    return op


definition_for = lru_cache(1024)(RegionDefinition)
