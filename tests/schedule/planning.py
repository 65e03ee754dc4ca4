"""Plans for an H100, made from shapes alone."""

import normgen
from normgen import pipeline
from normgen.binding.view import View
from normgen.codegen.assemble import clearing_kernel
from normgen.codegen.plan import Plan
from normgen.ir.dtypes import DType
from normgen.runtime import inspection
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.pattern import classify
from normgen.schedule.target import Target
from normgen.tools.builds import BACKWARD, FORWARD, TRAINING_FORWARD, passes

H100 = Target.of(90)


def tensor(*shape, dtype="bf16", channels_last=False):
    order = (4, 1, 3, 2) if channels_last else None
    return View.dense(DType(dtype), shape, order)


class Planned:
    def __init__(self, job):
        pattern = classify(job.program, job.geometry)
        self.plan: Plan = pipeline.build(job.program, pattern, H100)
        self.symbols = pattern.measure(job.geometry) | gpu_symbols(H100.sms)
        self.launches = [step for step in self.plan.steps if step.kernel != clearing_kernel()]
        self.families = [launch.schedule.split()[0].lower() for launch in self.launches]
        self.workspace_bytes = evaluate(self.plan.cost.workspace_bytes, self.symbols)

    def blocks(self, launch):
        return evaluate(launch.blocks, self.symbols)


def jobs_of(op, inputs, **keywords):
    programs = inspection.programs_of(op)
    return passes(programs, inputs, {p.name: p.default for p in programs.op.parameters} | keywords)


def forward_of(op: normgen.Operator, inputs: dict[str, View], **keywords) -> Planned:
    return Planned(jobs_of(op, inputs, **keywords)[FORWARD])


def planned(op: normgen.Operator, **inputs: View) -> tuple[Planned, Planned]:
    """The forward pass of training, and the backward pass."""
    jobs = jobs_of(op, inputs)
    return Planned(jobs[TRAINING_FORWARD]), Planned(jobs[BACKWARD])
