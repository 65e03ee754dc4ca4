"""The passes of an example call, and the plans that are compiled for them ahead of time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from normgen import pipeline
from normgen.binding.jobs import Job, backward_job, forward_job, with_own_gradients, with_passed_gradients
from normgen.binding.overlap import Aliases
from normgen.binding.programs import Programs, Recipe
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.diagnostics import listing
from normgen.errors import CallError
from normgen.explain.report import BACKWARD, FORWARD, TRAINING_FORWARD
from normgen.ir.dtypes import DType
from normgen.ir.graph import walk
from normgen.ir.op import Op, shape_axes
from normgen.ir.sizes import LARGEST_SIZE, Extents
from normgen.passes.axes import model_axes
from normgen.runtime.definition import Definition
from normgen.runtime.operator import Operator
from normgen.runtime.planners import Planners
from normgen.schedule.pattern import Pattern, cover
from normgen.schedule.target import Target
from normgen.store import tuned
from normgen.store.entries import Entry
from normgen.tools.examples import ExampleCall


@dataclass(frozen=True, eq=False)
class Unit:
    """One pass, for one pattern and one GPU."""

    pass_name: str
    job: Job
    entry: Entry
    exported: bool = False

    @cached_property
    def plan(self) -> Plan:
        return self.planned_by(pipeline.build)

    def planned_by(self, build: Callable[..., Plan]) -> Plan:
        """`build` does what `pipeline.build` does."""
        entry, target = self.entry, Target.of(self.entry.arch, self.entry.profile)
        if self.exported:  # the user's nvcc may build for an older GPU than the plan's
            target = replace(target, limits=target.limits._replace(cluster=1))
        return build(self.job.program, entry.pattern, target, dict(entry.knobs) or None)


def plan_side_by_side(units: Sequence[Unit]) -> None:
    """Gives each its `plan` now, if there are cores to spare."""
    with Planners() as planners:
        if not planners.count:
            return
        planners.expect(len(units))
        threads = ThreadPoolExecutor(planners.count, "normgen-planner")
        try:
            plans = threads.map(lambda unit: unit.planned_by(planners.build), units)
            for unit, plan in zip(units, plans, strict=True):
                vars(unit)["plan"] = plan
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Usage:
    """How an op is called, beyond its arguments."""

    wrt: tuple[str, ...] | None = None  # None: every input that can have a gradient
    in_place: Aliases = frozenset()  # of the plain call
    by_pullback: bool = False  # each gradient has an array of its own; for autograd, equal ones share one
    forward_only: bool = False  # no gradient is ever asked for


_USUAL, BY_PULLBACK = Usage(), Usage(by_pullback=True)


def as_declared(op: Op, views: Mapping[str, View]) -> dict[str, View]:
    """NumPy holds a packed input as bytes."""
    packed = {
        each.name: each.dtype for each in op.inputs if isinstance(each.dtype, DType) and each.dtype.is_packed
    }
    return {
        name: replace(view, dtype=packed[name]) if name in packed and view.dtype is DType.U8 else view
        for name, view in views.items()
    }


def passes(
    programs: Programs,
    inputs: Mapping[str, View],
    keywords: Mapping[str, int | float],
    exported: bool = False,
    *,
    unknown: Collection[str] = (),
    usage: Usage = _USUAL,
) -> dict[str, Job]:
    """A plain call and, given a gradient, `vjp` and a pullback of gradients that lie like the outputs.

    An `exported` launcher has the same parameters for every size and layout, so it always saves statistics.
    Any pass does if the choice rests on an `unknown` axis.
    """

    def may_recompute(recipe: Recipe, extents: Extents) -> bool:
        return not exported and model_axes(programs.op).union(recipe.recomputes).isdisjoint(unknown)

    sizes = {name: int(value) for name, value in keywords.items() if name in programs.op.axes}
    outs = {output: inputs[source] for output, source in usage.in_place}
    inputs = as_declared(programs.op, inputs)
    jobs = {FORWARD: forward_job(programs, inputs, sizes, outs=outs)}
    if usage.forward_only:
        return jobs
    if wrt := usage.wrt or programs.default_wrt(jobs[FORWARD].recipe.variant):
        training = forward_job(programs, inputs, sizes, wrt=wrt, may_recompute=may_recompute)
        if programs.has_gradient(training.recipe):
            backward = backward_job(programs, training)
            if usage.by_pullback:
                backward = with_own_gradients(programs, backward)
            elif not exported:
                backward = with_passed_gradients(programs, backward)
            jobs |= {TRAINING_FORWARD: training, BACKWARD: backward}
    return jobs


def example_passes(
    programs: Programs, call: ExampleCall, exported: bool = False, usage: Usage = _USUAL
) -> dict[str, Job]:
    _check_counts(call)
    inputs = {tensor.name: call.view(tensor) for tensor in call.inputs}
    return passes(programs, inputs, call.keywords, exported, unknown=call.unknown, usage=usage)


def _check_counts(call: ExampleCall) -> None:
    """A `build` line can name sizes that no array could have."""
    op = call.op
    of_tensors = (frozenset(shape_axes(shape)) for shape in op.shapes.values())
    for axes in dict.fromkeys([*of_tensors, *(node.axes for node in walk(op.values))]):
        if prod(size or 1 for axis in axes for size in call.sizes[axis]) > LARGEST_SIZE:
            raise CallError(
                f"{op.name}: a value over {listing(sorted(axes))} would pass the limit of 2^63 - 1 elements; "
                "choose smaller sizes"
            )


def units(
    programs: Programs, call: ExampleCall, target: Target, exported: bool = False, usage: Usage = _USUAL
) -> Iterator[Unit]:
    """What covers the call, with any tuned knobs. Within a pass, the fastest comes first."""
    for name, job in example_passes(programs, call, exported, usage).items():
        for pattern in cover(job.program, job.geometry, call.unknown):
            yield Unit(name, job, tuned_entry(programs.op, target, job.recipe, pattern), exported)


def tuned_entry(op: Op, target: Target, recipe: Recipe, pattern: Pattern) -> Entry:
    knobs = tuned.tuned_knobs(op, target.arch, recipe, pattern)
    return Entry(op.name, target.arch, target.profile, recipe, pattern, tuple(knobs.items()))


def packaged_units(programs: Programs, call: ExampleCall, target: Target, usage: Usage) -> list[Unit]:
    """What covers the call from every array library."""
    by_autograd = list(units(programs, call, target, usage=usage))
    recipes = {unit.job.recipe for unit in by_autograd}
    by_pullback = units(programs, call, target, usage=replace(usage, by_pullback=True))
    return [*by_autograd, *(unit for unit in by_pullback if unit.job.recipe not in recipes)]


def operator_running(programs: Programs, chosen: Sequence[Unit]) -> Operator:
    """An op that runs these units on the calls that they fit, as a compiled package would."""
    return Operator(Definition(programs, [unit.entry for unit in chosen]))
