"""The back half of the compiler, from a program to kernels. Pure: it needs no GPU and no NVRTC."""

from normgen.codegen.assemble import assemble
from normgen.codegen.plan import Launch, Plan
from normgen.ir.program import Program
from normgen.schedule.candidates import knobs_to_try
from normgen.schedule.cut import cut
from normgen.schedule.lower import lower
from normgen.schedule.pattern import Pattern
from normgen.schedule.target import Target
from normgen.schedule.tiling import Knobs

__all__ = ["Knobs", "build", "candidates"]


def build(program: Program, pattern: Pattern, target: Target, knobs: Knobs | None = None) -> Plan:
    space, writes = lower(program, pattern)
    return assemble(program.name, pattern, space, cut(space, writes, target, knobs or {}))


def candidates(program: Program, pattern: Pattern, target: Target) -> list[Knobs]:
    """The distinct schedules worth timing, the default (no overrides) first."""
    space, writes = lower(program, pattern)
    tilings = [tiling for tiling, _ in cut(space, writes, target, {})]
    largest = max(tilings, key=lambda tiling: space.typical(tiling.stage.domain), default=None)
    distinct: dict[object, Knobs] = {}
    for knobs in [{}, *(knobs_to_try(largest) if largest else [])]:
        steps = build(program, pattern, target, knobs).steps
        if all(_fits(step, target) for step in steps if isinstance(step, Launch)):
            distinct.setdefault(steps, knobs)
    return list(distinct.values())


def _fits(launch: Launch, target: Target) -> bool:
    return launch.shared_bytes <= target.shared_per_block(1) and launch.threads <= target.threads
