"""`normgen verify`."""

from argparse import Namespace

from normgen.cli.on_gpu import prepare
from normgen.cli.output import counted
from normgen.runtime.inspection import programs_of
from normgen.tools.builds import BACKWARD, operator_running
from normgen.tools.verification import Mismatch
from normgen.tools.workbench import Workbench
from normgen.tools.workloads import Workload

# Enough for many blocks, and checked in well under a second.
_ELEMENTS = 2**18


def run(options: Namespace) -> int:
    workbench, workloads = prepare(options, _ELEMENTS, also_ragged=True)
    passed = [_verify(workbench, workload) for workload in workloads]
    print(
        f"{sum(passed)} of {counted(len(passed), 'call')} agree with the reference on {workbench.device.name}"
    )
    return 0 if all(passed) else 1


def _verify(workbench: Workbench, workload: Workload) -> bool:
    verifier, has_backward = workload.verifier(workbench), BACKWARD in workload.passes
    operators = {"": workload.operator}
    if units := workload.any_size_units(workbench.device.target):
        operators[", as compiled for any size"] = operator_running(programs_of(workload.operator), units)
    for which, operator in operators.items():
        try:
            verifier.check_call(operator)
            if has_backward:
                verifier.check_vjp(operator)
        except Mismatch as mismatch:
            print(f"FAILED {workload.label}{which}\n{mismatch}", flush=True)
            return False
    print(f"ok     {workload.label}: forward{' and backward' * has_backward}", flush=True)
    return True
