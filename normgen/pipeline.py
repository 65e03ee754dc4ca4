"""The back half of the compiler, from a program to kernels. Pure: it needs no GPU and no NVRTC."""

from collections.abc import Mapping

from normgen.codegen.plan import Plan
from normgen.ir.program import Program
from normgen.schedule.pattern import Pattern
from normgen.schedule.target import Target

# Overrides of the schedule's own choices, as `candidates` lists them. They survive JSON.
Knobs = Mapping[str, int]


def build(program: Program, pattern: Pattern, target: Target, knobs: Knobs | None = None) -> Plan:
    raise NotImplementedError


def candidates(program: Program, pattern: Pattern, target: Target) -> list[Knobs]:
    """The schedules worth timing, the default (no overrides) first."""
    raise NotImplementedError
