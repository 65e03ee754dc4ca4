"""`normgen bench`."""

import json
import sys
from argparse import Namespace
from typing import Any

from normgen.cli.on_gpu import prepare
from normgen.tools.examples import TIMED_ELEMENTS
from normgen.tools.timing import Timing, benchmark
from normgen.tools.verification import Mismatch


def run(options: Namespace) -> int:
    workbench, workloads = prepare(options, TIMED_ELEMENTS)
    records, status = [], 0
    for workload in workloads:
        try:
            timings = dict(zip(("forward", "backward"), benchmark(workbench, workload), strict=True))
        except Mismatch as mismatch:
            print(f"error: not timed: {mismatch}", file=sys.stderr)
            status = 1
            continue
        record = {"op": workload.operator.__name__, "call": workload.label, "device": workbench.device.name}
        for name, timing in timings.items():
            record |= _fields(name, timing)
        records.append(record)
        if not options.json:
            lines = [_line(name, timing) for name, timing in timings.items()]
            print(f"{workload.label} on {workbench.device.name}", *lines, sep="\n  ", flush=True)
    if options.json:
        print(json.dumps(records, indent=2))
    return status


def _fields(name: str, timing: Timing | None) -> dict[str, Any]:
    return {
        f"{name}_time": timing and round(timing.microseconds, 2),
        f"{name}_copy_time": timing and round(timing.copy_microseconds, 2),
        f"{name}_bytes": timing and timing.bytes,
        f"{name}_gb_per_s": timing and round(timing.gigabytes_per_second, 1),
        f"{name}_share_of_copy": timing and round(timing.share_of_copy, 3),
    }


def _line(name: str, timing: Timing | None) -> str:
    title = f"{name + '_time':13}"
    if timing is None:
        return f"{title} none: the op has no gradient"
    return (
        f"{title} {timing.microseconds:9.1f} us {timing.gigabytes_per_second:7.0f} GB/s "
        f"{timing.share_of_copy:5.0%} of a copy's speed"
    )
