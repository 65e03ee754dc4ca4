"""Finds the stores of a call in place that must pass through a temporary."""

from collections.abc import Callable
from dataclasses import replace

from normgen.codegen.plan import Plan
from normgen.runtime.jobs import Job
from normgen.runtime.overlap import Aliases


def with_detours(
    job: Job, aliases: Aliases, plan_for: Callable[[Job], Plan], discarded: frozenset[str] = frozenset()
) -> tuple[Job, Plan, list[str]]:
    """The job in which those stores go to their temporaries, its plan, and their names."""
    tensors = job.program.tensors
    read = [(stored, loaded) for stored, loaded in aliases if loaded in tensors]
    # Under other axes, as for a transposed output, one view puts an element in two places.
    reordered = {stored for stored, loaded in read if tensors[stored].axes != tensors[loaded].axes}
    detours = reordered | discarded
    while True:
        views = {name: view.compact() if name in detours else view for name, view in job.views.items()}
        moved = replace(job, views=views)
        plan = plan_for(moved)
        # A temporary may have other strides, and so another plan, with other pairs that are safe.
        unsafe = {stored for stored, loaded in read if (stored, loaded) not in plan.in_place}
        if unsafe <= detours:
            return moved, plan, sorted(detours)
        detours |= unsafe
