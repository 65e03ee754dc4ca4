"""The back half of the compiler, from a program to kernels. Pure: it needs no GPU and no NVRTC."""

from normgen.codegen.assemble import assemble
from normgen.codegen.plan import Launch, Plan
from normgen.errors import CallError
from normgen.ir.program import Program
from normgen.schedule.candidates import knobs_to_try
from normgen.schedule.cut import cut
from normgen.schedule.lower import lower
from normgen.schedule.pattern import Pattern
from normgen.schedule.target import Target
from normgen.schedule.tiling import Knobs

__all__ = ["Knobs", "build", "candidates"]

MAX_ARGUMENTS = 32_764 // 8  # of one kernel, since CUDA 12.1


def build(program: Program, pattern: Pattern, target: Target, knobs: Knobs | None = None) -> Plan:
    """Knobs may be another release's: unknown ones are ignored, and so is a set that does not fit the GPU."""
    space, writes = lower(program, pattern)
    plan = assemble(program.name, pattern, space, cut(space, writes, target, knobs or {}))
    if knobs and not all(_fits(launch, target) for launch in plan.steps):
        return build(program, pattern, target)
    if (count := max((len(launch.arguments) for launch in plan.steps), default=0)) > MAX_ARGUMENTS:
        raise CallError(
            f"{program.name}: a kernel would take {count:,} addresses, sizes and strides, "
            f"over CUDA's limit of {MAX_ARGUMENTS:,}; pass dense arrays, or split the op into smaller ones"
        )
    return plan


def candidates(program: Program, pattern: Pattern, target: Target) -> list[Knobs]:
    """The distinct schedules worth timing, the default (no overrides) first."""
    space, writes = lower(program, pattern)
    tilings = [tiling for tiling, _ in cut(space, writes, target, {})]
    largest = max(tilings, key=lambda tiling: space.typical(tiling.stage.domain), default=None)
    distinct: dict[object, Knobs] = {}
    for knobs in [{}, *(knobs_to_try(largest) if largest else [])]:
        distinct.setdefault(build(program, pattern, target, knobs).steps, knobs)
    return list(distinct.values())


def _fits(launch: Launch, target: Target) -> bool:
    return launch.shared_bytes <= target.shared_per_block(1) and launch.threads <= target.threads
