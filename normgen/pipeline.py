"""The back half of the compiler, from a program to kernels. Pure: it needs no GPU and no NVRTC."""

from normgen.codegen.assemble import assemble
from normgen.codegen.plan import Launch, Plan
from normgen.errors import CallError
from normgen.ir.program import Program
from normgen.schedule.families.config import Knobs, chosen
from normgen.schedule.families.registry import variations_of
from normgen.schedule.lowering.lower import lowerings
from normgen.schedule.pattern import Pattern
from normgen.schedule.search.best_first import Search, plainest
from normgen.schedule.search.branches import with_fallback, with_sorted_branch
from normgen.schedule.search.config import OTHER_PLANS, SearchConfig
from normgen.schedule.search.partial_plan import PartialPlan
from normgen.schedule.target import Target

__all__ = ["Knobs", "build", "build_with_stages", "candidates"]

MAX_ARGUMENTS = 32_764 // 8  # of one kernel, since CUDA 12.1


def build(program: Program, pattern: Pattern, target: Target, knobs: Knobs | None = None) -> Plan:
    """Knobs may be another release's: unknown ones are ignored, and so is a set that does not fit the GPU."""
    return build_with_stages(program, pattern, target, knobs)[0]


def build_with_stages(
    program: Program, pattern: Pattern, target: Target, knobs: Knobs | None = None
) -> tuple[Plan, PartialPlan]:
    """The plan, and the tiled stages that its kernels were written from."""
    partial = choose_plan(program, pattern, target, SearchConfig.of(knobs or {}))
    return _plan(program, pattern, target, partial, knobs or {})


def candidates(program: Program, pattern: Pattern, target: Target) -> list[Knobs]:
    """The distinct schedules worth timing, the default (no overrides) first."""
    usual = choose_plan(program, pattern, target, SearchConfig())
    configs = [*variations_of(usual.largest[0].tiling), *OTHER_PLANS] if usual.kernels else []
    distinct: dict[object, Knobs] = {}
    for config in [SearchConfig(), *configs]:
        partial = choose_plan(program, pattern, target, config) if isinstance(config, SearchConfig) else usual
        distinct.setdefault(_plan(program, pattern, target, partial, config.knobs)[0].steps, config.knobs)
    return list(distinct.values())


def choose_plan(program: Program, pattern: Pattern, target: Target, config: SearchConfig) -> PartialPlan:
    if config.plain:
        usual = plainest(next(lowerings(program, pattern)), target)
    else:
        usual = Search(target, max(config.rank or 0, 0) + 1).plans(lowerings(program, pattern))[-1]
    if not chosen(config.branched, not config.plain):
        return usual
    return with_sorted_branch(program, pattern, usual, forced=bool(config.branched))


def _plan(
    program: Program, pattern: Pattern, target: Target, partial: PartialPlan, knobs: Knobs
) -> tuple[Plan, PartialPlan]:
    tuned = _tuned(partial, knobs) if knobs.keys() - SearchConfig.of(knobs).knobs.keys() else partial
    plan = assemble(program.name, pattern, tuned)
    if tuned is not partial and not all(_fits(launch, target) for launch in plan.steps):
        tuned = partial
        plan = assemble(program.name, pattern, partial)
    if (count := max((len(launch.arguments) for launch in plan.steps), default=0)) > MAX_ARGUMENTS:
        raise CallError(
            f"{program.name}: a kernel would take {count:,} addresses, sizes and strides, "
            f"over CUDA's limit of {MAX_ARGUMENTS:,}; pass dense arrays, or split the op into smaller ones"
        )
    return plan, tuned


def _tuned(partial: PartialPlan, knobs: Knobs) -> PartialPlan:
    options = {kernel.choice: kernel.option for kernel in partial.largest}
    found = Search(partial.target, 1, options, knobs).plans([partial.lowering])
    if found and (fallback := partial.fallback):
        return with_fallback(found[0], _tuned(fallback.plan, knobs), fallback.segmentation)
    return [*found, partial][0]


def _fits(launch: Launch, target: Target) -> bool:
    return launch.shared_bytes <= target.shared_per_block(1) and launch.threads <= target.limits.threads
