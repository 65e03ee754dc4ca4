"""Times the candidate schedules of each pass, and stores the fastest that is right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from normgen import pipeline
from normgen.errors import DeviceError, Error
from normgen.explain.floor import least_bytes
from normgen.runtime.inspection import programs_of
from normgen.schedule.pattern import classify
from normgen.store import cache, tuned
from normgen.store.entries import Entry
from normgen.tools.builds import FORWARD, Unit, operator_running
from normgen.tools.compilation import compile_units
from normgen.tools.timing import time_pass
from normgen.tools.verification import Mismatch, Verifier
from normgen.tools.workbench import Workbench
from normgen.tools.workloads import Workload

# A smaller gain over the default is noise.
_WORTHWHILE = 0.99


@dataclass(frozen=True)
class Trial:
    unit: Unit
    microseconds: float | None
    fault: str = ""  # why there is no time


@dataclass(frozen=True)
class Contest:
    any_size: bool  # for the kernels of a `?`, which only `compile` builds
    trials: list[Trial]  # the default first

    @property
    def winner(self) -> Trial | None:
        times = {
            trial: trial.microseconds * (_WORTHWHILE if trial is self.trials[0] else 1)
            for trial in self.trials
            if trial.microseconds is not None
        }
        return min(times, key=times.__getitem__, default=None)


def tune(workbench: Workbench, workload: Workload) -> Iterator[Contest]:
    """Gives each contest once its winner is stored."""
    op, target = programs_of(workload.operator).op, workbench.device.target
    verifier = workload.verifier(workbench)
    own = [
        Unit(
            name,
            job,
            Entry(op.name, target.arch, target.profile, job.recipe, classify(job.program, job.geometry)),
        )
        for name, job in workload.passes.items()
    ]
    for unit in own + workload.any_size_units(target):
        candidates = [
            replace(unit, entry=replace(unit.entry, knobs=tuple(knobs.items())))
            for knobs in pipeline.candidates(unit.job.program, unit.entry.pattern, target)
        ]
        compile_units(candidates)
        contest = Contest(unit not in own, [_try(workbench, workload, verifier, one) for one in candidates])
        if contest.winner is not None and not tuned.store_tuned(op, contest.winner.unit.entry):
            raise Error(
                f"cannot store tuning results in {cache.folder()}\n"
                "help: set NORMGEN_CACHE_DIR to a writable folder"
            )
        yield contest


def _try(workbench: Workbench, workload: Workload, verifier: Verifier, unit: Unit) -> Trial:
    operator = operator_running(programs_of(workload.operator), [unit])
    check = verifier.check_call if unit.pass_name == FORWARD else verifier.check_vjp
    try:
        check(operator)
    except (Mismatch, DeviceError) as error:
        workbench.device.synchronize()  # raises if the GPU is lost, and not just this launch refused
        return Trial(unit, None, str(error))
    count = least_bytes(workload.passes[unit.pass_name])
    return Trial(unit, time_pass(workbench, verifier, operator, unit.pass_name, count))
