"""What one pass costs, in numbers and warnings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from normgen.binding.jobs import Job
from normgen.codegen.plan import Plan
from normgen.explain.causes import Cause, Causes
from normgen.explain.floor import least_bytes, needed_bytes
from normgen.explain.statements import Statements
from normgen.explain.timing import TimedPlan
from normgen.explain.wording import in_bytes
from normgen.ir.graph import walk
from normgen.ir.op import Op
from normgen.ir.program import Program, Role
from normgen.schedule.int_expr import gpu_symbols
from normgen.schedule.search.partial_plan import PartialPlan
from normgen.schedule.target import Target

SLOW = 2  # times the floor, over which an estimate gets a warning
_SECOND_CAUSE = 0.5  # of the first one's time, from which it is named too


@dataclass(frozen=True)
class Figures:
    """docs/cli.md describes each."""

    launches: int
    least_bytes: int
    moved_bytes: int
    workspace_bytes: int
    saved_bytes: int
    floor_us: float
    estimated_us: float
    warnings: list[str]


@dataclass(frozen=True)
class PlannedPass:
    op: Op
    job: Job
    forward: Program  # that saves what the job reads; its own, unless it is a backward pass
    plan: Plan
    stages: PartialPlan
    target: Target
    staged: list[str]  # the stores that go to a temporary, and are copied from there


def figures_of(planned: PlannedPass) -> Figures:
    job, plan, profile = planned.job, planned.plan, planned.target.profile
    measured = plan.pattern.measure(job.geometry)
    assert measured is not None, "a geometry fits the pattern that was chosen for it"
    timed = TimedPlan(planned.stages, measured | gpu_symbols(planned.target.sms), planned.target)
    needed = needed_bytes(planned.op, job, timed)
    floor = bool(plan.steps) * profile.launch_us + sum(needed.values()) / profile.dram_bytes_per_us
    copies = _copy_times(planned)
    copied = sum(job.views[name].bytes for name in planned.staged)
    figures = Figures(
        launches=plan.cost.launches + len(copies),
        least_bytes=least_bytes(job),
        moved_bytes=timed.value(plan.cost.moved_bytes) + 2 * copied,
        workspace_bytes=timed.value(plan.cost.workspace_bytes) + copied,
        saved_bytes=sum(_saved(planned).values()),
        floor_us=round(floor, 2),
        estimated_us=round(max(floor, timed.microseconds + sum(copies.values())), 2),
        warnings=[],
    )
    return replace(figures, warnings=list(_warnings(planned, timed, needed, figures)))


def _copy_times(planned: PlannedPass) -> dict[str, float]:
    profile, views = planned.target.profile, planned.job.views
    return {
        name: profile.launch_us + 2 * views[name].bytes / profile.dram_bytes_per_us for name in planned.staged
    }


def _saved(planned: PlannedPass) -> dict[str, int]:
    forward = planned.forward
    names = (name for name in forward.stores if forward.tensors[name].role.is_for_backward)
    return {name: planned.job.views[name].bytes for name in names}


def _warnings(
    planned: PlannedPass, timed: TimedPlan, needed: Mapping[str, int], figures: Figures
) -> Iterator[str]:
    op, views = planned.op, planned.job.views
    declared = [views[name].bytes for name in op.shapes if name in views]
    gradients = [views[name].bytes for name in map(Role.GRADIENT.of, op.shapes) if name in views]
    statements = Statements(op)
    causes = Causes(planned.job, timed, needed, statements)
    found = []
    if figures.saved_bytes > max(declared):
        text = f"{in_bytes(figures.saved_bytes)} are saved for backward, more than any tensor of the op holds"
        found.append(Cause(_saving_statement(planned, statements), text))
    if figures.workspace_bytes > sum(declared) + sum(gradients):
        text = f"the workspace is {in_bytes(figures.workspace_bytes)}, more than all tensors of the op"
        found.append(Cause(causes.largest_temporary(), text))
    if figures.estimated_us > SLOW * figures.floor_us:
        found += [
            Cause(statement, f"slow, because {text}")
            for statement, text in _slowest(planned, causes, statements)
        ]
    return (f"{statements.quoted(statement)}: {text}" for statement, text in found)


def _saving_statement(planned: PlannedPass, statements: Statements) -> str:
    saved, forward = _saved(planned), planned.forward
    of_node = statements.of_nodes(walk(forward.stores.values()), forward.labels)
    return of_node[forward.stores[max(saved, key=saved.__getitem__)]]


def _slowest(planned: PlannedPass, causes: Causes, statements: Statements) -> list[Cause]:
    """The cause that takes most time, and the next one if it is large and lies in another statement."""
    times = causes.microseconds()
    for name, time in _copy_times(planned).items():
        text = f"`{name}` cannot be written in place, so it is copied from a temporary"
        times[Cause(causes.statement_writing(name), text)] = time
    first, *others = sorted(times, key=times.__getitem__, reverse=True)
    large = [each for each in others[:1] if times[each] >= _SECOND_CAUSE * times[first]]
    return [
        first,
        *(each for each in large if statements.quoted(each.statement) != statements.quoted(first.statement)),
    ]
