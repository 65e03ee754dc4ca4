"""A look inside an op, for tools, benchmarks and tests. Nothing here launches, and none of it is public."""

from dataclasses import dataclass
from typing import Any

from normgen import pipeline
from normgen.binding.jobs import Job, with_own_gradients
from normgen.binding.programs import Programs
from normgen.binding.signature import Wrt
from normgen.codegen.plan import Plan
from normgen.errors import CallError
from normgen.ir.op import Op
from normgen.pipeline import Knobs
from normgen.runtime.definition import Definition
from normgen.runtime.operator import Operator
from normgen.runtime.validate import validate_arguments
from normgen.schedule.target import Target


@dataclass(frozen=True)
class Pass:
    """What a call runs, forward or backward."""

    job: Job
    target: Target
    plan: Plan

    @property
    def candidates(self) -> list[Knobs]:
        return pipeline.candidates(self.job.program, self.plan.pattern, self.target)


def operator_of(op: Op) -> Operator:
    return Operator(Definition(Programs(op)))


def definition_in(operator: Operator) -> Definition:
    return operator._definition


def programs_of(operator: Operator) -> Programs:
    return operator._definition.programs


def with_knobs(operator: Operator, forward: Knobs | None = None, backward: Knobs | None = None) -> Operator:
    """A copy that compiles with these knobs. None leaves a pass its tuned ones; `{}` is the default."""
    return Operator(Definition(programs_of(operator), knobs=(forward, backward)))


def call_pass(operator: Operator, /, *inputs: Any, **keywords: Any) -> Pass:
    """For `operator(*inputs, **keywords)`."""
    return _passes(operator._definition, inputs, keywords, None)[0]


def vjp_passes(operator: Operator, /, *inputs: Any, wrt: Any = None, **keywords: Any) -> list[Pass]:
    """For `operator.vjp(*inputs, **keywords)`, and a pullback of gradients that lie like the outputs."""
    return _passes(operator._definition, inputs, keywords, operator._definition.signature.wrt(wrt))


def _passes(definition: Definition, inputs: Any, keywords: dict[str, Any], wrt: Wrt) -> list[Pass]:
    definition = definition.for_call(inputs, keywords)
    arrays, parameters, options = definition.signature.bind(inputs, keywords, wrt)
    views, (library, device) = validate_arguments(definition.signature, arrays)
    if device is None:
        raise CallError(f"{definition.op.name}: arrays on the CPU run no kernels")
    forward = definition.forward_job(views, parameters, options, library.storage)
    jobs = [forward]
    if wrt is not None:
        jobs.append(with_own_gradients(definition.programs, definition.backward_job(forward)))
    return [Pass(job, device.target, definition.plan(job, device.target)) for job in jobs]
