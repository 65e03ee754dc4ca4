"""A look inside an op, for tools, benchmarks and tests. Nothing here launches, and none of it is public."""

from dataclasses import dataclass
from typing import Any

from normgen import pipeline
from normgen.codegen.plan import Plan
from normgen.errors import CallError
from normgen.ir.op import Op
from normgen.pipeline import Knobs
from normgen.runtime.call import Call
from normgen.runtime.cubins import Cubins
from normgen.runtime.jobs import Job, backward_job
from normgen.runtime.operator import Operator, Wrt
from normgen.runtime.plans import Plans
from normgen.runtime.programs import Programs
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
    return Operator(Plans(Programs(op), Cubins()))


def plans_of(operator: Operator) -> Plans:
    return operator._plans


def programs_of(operator: Operator) -> Programs:
    """Its `op` is the checked definition."""
    return operator._plans.programs


def with_knobs(operator: Operator, forward: Knobs | None = None, backward: Knobs | None = None) -> Operator:
    """A copy that compiles with these knobs. None leaves a pass its tuned ones; `{}` is the default."""
    return Operator(Plans(programs_of(operator), Cubins(), (), forward, backward))


def call_pass(operator: Operator, /, *inputs: Any, **keywords: Any) -> Pass:
    """For `operator(*inputs, **keywords)`."""
    call = _checked(operator, None, inputs, keywords)
    return _pass(operator, call, call.job)


def vjp_passes(operator: Operator, /, *inputs: Any, wrt: Any = None, **keywords: Any) -> tuple[Pass, Pass]:
    """For `operator.vjp(*inputs, **keywords)`, and a pullback of gradients that lie like the outputs."""
    call = _checked(operator, operator._wrt(wrt), inputs, keywords)
    programs = programs_of(operator)
    cotangents = {name: call.job.views[name] for name in programs.training(call.job.recipe).differentiable}
    return _pass(operator, call, call.job), _pass(
        operator, call, backward_job(programs, call.job, cotangents, share=True)
    )


def _checked(operator: Operator, wrt: Wrt, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    out, out_dtype = keywords.pop("out", None), keywords.pop("out_dtype", None)
    deterministic = keywords.pop("deterministic", False)
    arrays, parameters = operator._signature.arrange(inputs, keywords)
    if out is not None:
        arrays += operator._signature.outs(out)
    return operator._find(arrays, parameters, wrt, out_dtype, deterministic)[0].call


def _pass(operator: Operator, call: Call, job: Job) -> Pass:
    if call.home.device is None:
        raise CallError(f"{operator.__name__}: arrays on the CPU run no kernels")
    return Pass(job, call.home.device.target, operator._plans.for_job(job, call.home.device))
