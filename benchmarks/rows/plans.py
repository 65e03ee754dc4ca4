"""A row's plans for an H100, made from shapes alone."""

from dataclasses import dataclass

from benchmarks.rows.row import BACKWARD, FORWARD, Row
from normgen.binding.jobs import Job
from normgen.binding.view import View
from normgen.codegen.plan import Plan
from normgen.explain.figures import Figures
from normgen.ir.dtypes import DType
from normgen.runtime import inspection
from normgen.runtime.explain import costed
from normgen.schedule.target import Target
from normgen.tools import builds

H100 = Target.of(90)


@dataclass(frozen=True)
class Planned:
    job: Job
    plan: Plan
    figures: Figures


def jobs_of(row: Row) -> dict[str, Job]:
    programs = inspection.programs_of(row.operator)
    views = {name: View(DType(a.dtype), a.shape, a.strides) for name, a in row.inputs.items()}
    keywords = {parameter.name: parameter.default for parameter in programs.op.parameters} | dict(
        row.keywords
    )
    jobs = builds.passes(programs, views, keywords, usage=builds.Usage(row.wrt))
    if not row.trains:
        return {FORWARD: jobs[builds.FORWARD]}
    return {FORWARD: jobs[builds.TRAINING_FORWARD], BACKWARD: jobs[builds.BACKWARD]}


def plans_of(row: Row) -> dict[str, Planned]:
    untuned = inspection.with_knobs(row.operator, {}, {})
    definition = inspection.definition_in(untuned)
    return {
        direction: Planned(job, *costed(definition, job, H100)) for direction, job in jobs_of(row).items()
    }
