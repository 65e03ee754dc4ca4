"""`normgen tune`."""

import sys
from argparse import Namespace

from normgen.cli.on_gpu import prepare
from normgen.cli.output import counted
from normgen.store import cache
from normgen.tools.examples import TIMED_ELEMENTS
from normgen.tools.tuning import Contest, Trial, tune


def run(options: Namespace) -> int:
    workbench, workloads = prepare(options, TIMED_ELEMENTS)
    status = 0
    for workload in workloads:
        print(f"{workload.label} on {workbench.device.name}", flush=True)
        for contest in tune(workbench, workload):
            for trial in contest.trials:
                if trial.fault:
                    print(f"error: the candidate {_knobs(trial)} failed: {trial.fault}", file=sys.stderr)
                    status = 1
            print(f"  {_summary(contest)}", flush=True)
    print(f"the winners are stored in {cache.folder()}")
    return status


def _summary(contest: Contest) -> str:
    default, winner = contest.trials[0], contest.winner
    kernels = default.unit.pass_name + (", any size" if contest.any_size else "")
    title = f"{kernels}, {counted(len(contest.trials), 'candidate')}"
    if winner is None:
        return f"{title}: none is right"
    summary = f"{title}: {winner.microseconds:.1f} us with {_knobs(winner)}"
    if winner is not default and default.microseconds is not None:
        summary += f" (default: {default.microseconds:.1f} us)"
    return summary


def _knobs(trial: Trial) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial.unit.entry.knobs) or "the default"
