"""Times the passes of a workload, and a copy of as many bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from normgen.explain.floor import least_bytes
from normgen.runtime.operator import Operator
from normgen.tools.builds import BACKWARD, FORWARD, TRAINING_FORWARD
from normgen.tools.verification import Verifier
from normgen.tools.workbench import Workbench
from normgen.tools.workloads import Workload

# Calls take turns on sets of arrays that together are many times the size of L2, so that it helps no one.
_ROTATED_BYTES = 800_000_000
_FEWEST_SETS, _MOST_SETS = 4, 64


@dataclass(frozen=True)
class Timing:
    microseconds: float
    copy_microseconds: float
    bytes: int

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.microseconds / 1000 if self.microseconds else 0.0

    @property
    def share_of_copy(self) -> float:
        return self.copy_microseconds / self.microseconds if self.microseconds else 0.0


def benchmark(workbench: Workbench, workload: Workload) -> tuple[Timing, Timing | None]:
    """Forward and backward, once their results are found right. Forward saves what backward needs."""
    verifier = workload.verifier(workbench)

    def measure(pass_name: str) -> Timing:
        count = least_bytes(workload.passes[pass_name])
        microseconds = time_pass(workbench, verifier, workload.operator, pass_name, count)
        copy = workbench.time([workbench.copier(count // 2) for _ in range(_sets(count))])
        return Timing(microseconds, copy, count)

    if BACKWARD not in workload.passes:
        verifier.check_call(workload.operator)
        return measure(FORWARD), None
    verifier.check_vjp(workload.operator)
    return measure(TRAINING_FORWARD), measure(BACKWARD)


def time_pass(
    workbench: Workbench, verifier: Verifier, operator: Operator, pass_name: str, count: int
) -> float:
    """Microseconds for a pass that moves `count` bytes, on the verifier's arrays."""

    def call_on_new_arrays() -> Callable[[], object]:
        inputs = verifier.in_order({name: workbench.to_device(a) for name, a in verifier.inputs.items()})
        if pass_name != BACKWARD:
            return partial(operator if pass_name == FORWARD else operator.vjp, *inputs, **verifier.keywords)
        cotangents = {name: workbench.to_device(array) for name, array in verifier.cotangents.items()}
        _, pullback = operator.vjp(*inputs, **verifier.keywords)
        return partial(pullback, *(cotangents.get(output.name) for output in verifier.op.outputs))

    return workbench.time([call_on_new_arrays() for _ in range(_sets(count))])


def _sets(count: int) -> int:
    return max(_FEWEST_SETS, min(_MOST_SETS, _ROTATED_BYTES // max(count, 1)))
