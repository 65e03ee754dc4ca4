"""What a pass costs at the sizes of one call, in numbers."""

from collections.abc import Callable
from dataclasses import dataclass

from normgen.binding.jobs import Job
from normgen.binding.overlap import Aliases
from normgen.codegen.plan import Plan
from normgen.runtime.staged_outputs import with_staged_outputs
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.target import Target
from normgen.tools.builds import bytes_moved


@dataclass(frozen=True)
class Figures:
    launches: int
    least_bytes: int  # each tensor once
    moved_bytes: int  # what the kernels read and write, scratch, zeroing and second reads included
    workspace_bytes: int


def figures_of(
    job: Job, plan_for: Callable[[Job], Plan], target: Target, in_place: Aliases = frozenset()
) -> Figures:
    """An output that cannot be written in place takes a temporary, and a copy from there."""
    job, plan, staged = with_staged_outputs(job, in_place, plan_for)
    measured = plan.pattern.measure(job.geometry)
    assert measured is not None, "a geometry fits the pattern that was chosen for it"
    symbols, copied = measured | gpu_symbols(target.sms), sum(job.views[name].bytes for name in staged)
    return Figures(
        plan.cost.launches + len(staged),
        bytes_moved(job),
        evaluate(plan.cost.moved_bytes, symbols) + 2 * copied,
        evaluate(plan.cost.workspace_bytes, symbols) + copied,
    )
