"""Finds the stores of a call in place that must pass through a temporary."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from normgen.binding.jobs import Job
from normgen.binding.overlap import Aliases
from normgen.binding.view import View
from normgen.codegen.plan import Plan


def with_staged_outputs(
    job: Job, aliases: Aliases, plan_for: Callable[[Job], Plan], temporaries: Mapping[str, View] | None = None
) -> tuple[Job, Plan, list[str]]:
    """The job in which those stores go to their temporaries, its plan, and their names.

    `temporaries` has the views of those that must in any case.
    """
    tensors = job.program.tensors
    read = [(stored, loaded) for stored, loaded in aliases if loaded in tensors]
    # Under other axes, as for a transposed output, one view puts an element in two places.
    reordered = {stored for stored, loaded in read if tensors[stored].axes != tensors[loaded].axes}
    staged = reordered | set(temporaries or ())
    while True:
        views = {name: view.compact() if name in staged else view for name, view in job.views.items()}
        moved = replace(job, views={**views, **(temporaries or {})})
        plan = plan_for(moved)
        # A temporary may have other strides, and so another plan, with other pairs that are safe.
        unsafe = {stored for stored, loaded in read if (stored, loaded) not in plan.in_place}
        if unsafe <= staged:
            return moved, plan, sorted(staged)
        staged |= unsafe
