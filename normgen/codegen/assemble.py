"""Puts the kernels of a program in order, and lays out their workspace."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from normgen.codegen.branches import VERDICT_COUNT, VERDICTS, Branch, check_ids
from normgen.codegen.kernel import WrittenKernel, write_kernel
from normgen.codegen.plan import WORKSPACE, WORKSPACE_ALIGNMENT, Address, Cost, Kernel, Launch, Number, Plan
from normgen.codegen.text import identifier
from normgen.ir.dtypes import DType
from normgen.resources import TEMPLATES
from normgen.schedule.costs.workspace import temporaries, zeroed_buffers
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import SMS, IntExpr, ceil_div, floor_div, least, most, plus, times, total
from normgen.schedule.loop_ir.in_place import in_place
from normgen.schedule.loop_ir.space import ENDS, STARTS
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.pattern import NARROW_LIMIT, Pattern
from normgen.schedule.search.launches import share_launches
from normgen.schedule.search.partial_plan import Fallback, PartialPlan

_CLEARING_THREADS = 256  # as in clear.cu


class _Launches(NamedTuple):
    """Those of a plan, or of one of its branches."""

    steps: list[Launch]
    zeroed_bytes: IntExpr  # at the start of the workspace
    workspace_bytes: IntExpr
    moved_bytes: IntExpr
    in_place: frozenset[tuple[str, str]]


def assemble(name: str, pattern: Pattern, partial: PartialPlan) -> Plan:
    name = identifier(name)
    if partial.fallback:
        found = _branched(name, pattern, partial, partial.fallback)
    else:
        found = _launches(name, pattern, partial, None)
    steps = ([_clear(found.zeroed_bytes)] if found.zeroed_bytes != 0 else []) + found.steps
    cost = Cost(len(steps), found.moved_bytes, found.workspace_bytes, partial.expected_microseconds)
    return Plan(pattern, tuple(steps), cost, found.in_place)


def _branched(name: str, pattern: Pattern, partial: PartialPlan, fallback: Fallback) -> _Launches:
    """Only one of the branches runs, so they share their workspace."""
    usual = _launches(name, pattern, fallback.plan, Branch(is_sorted=False))
    own = _launches(f"{name}_sorted", pattern, partial, Branch(True, usual.zeroed_bytes))
    space, segmentation = partial.space, fallback.segmentation
    verdicts = most(own.workspace_bytes, usual.workspace_bytes)
    starts = plus(verdicts, VERDICT_COUNT * DType.I32.size)
    offsets = {VERDICTS: verdicts, STARTS: starts, ENDS: plus(starts, DType.I32.size)}
    starts_bytes = times(plus(segmentation.in_all(segmentation.segments), 1), DType.I32.size)
    steps = [
        check_ids(f"{name}_starts_kernel", space, fallback),
        *(replace(step, schedule=f"{step.schedule}, if they are") for step in own.steps),
        *(replace(step, schedule=f"{step.schedule}, if they are not") for step in usual.steps),
    ]
    return _Launches(
        [_in_workspace(step, offsets) for step in steps],
        own.zeroed_bytes,
        plus(starts, _padded(starts_bytes)),
        total([own.moved_bytes, segmentation.bytes_of_ids, starts_bytes]),
        own.in_place & usual.in_place,
    )


def _launches(name: str, pattern: Pattern, partial: PartialPlan, branch: Branch | None) -> _Launches:
    space, launches = partial.space, share_launches(partial.kernels, partial.target)
    tilings = [tiling for launch in launches for tiling in launch]
    written: list[WrittenKernel] = []
    zeroed = {buffer.name: space.bytes_of(buffer) for tiling in tilings for buffer in zeroed_buffers(tiling)}
    plain = {
        b.name: space.bytes_of(b) for tiling in tilings for b in temporaries(tiling) if b.name not in zeroed
    }
    # The largest kernel zeroes the workspace for the other branch.
    widest = max(tilings, key=lambda tiling: space.typical(tiling.stage.domain), default=None)
    for number, launch in enumerate(launches):
        kernel_name = f"{name}_kernel{number + 1 if number else ''}"
        wide = pattern.wide or any(_outgrows_its_tensors(tiling.stage) for tiling in launch)
        own = branch if widest in launch else branch and Branch(branch.is_sorted)
        written.append(write_kernel(kernel_name, space, launch, wide, own))
        zeroed |= written[-1].mailboxes

    # What must start as zeros comes first, so that one launch covers it.
    offsets: dict[str, IntExpr] = {}
    zeroed_end = _lay_out(zeroed, 0, offsets)
    end = _lay_out(plain, zeroed_end, offsets)
    moved = total([*zeroed.values(), *(kernel.cost.moved_bytes for kernel in partial.kernels)])
    steps = [_in_workspace(kernel.launch, offsets) for kernel in written]
    return _Launches(steps, zeroed_end, end, moved, in_place(tilings))


def _lay_out(sizes: dict[str, IntExpr], end: IntExpr, offsets: dict[str, IntExpr]) -> IntExpr:
    """Adds the offsets of these buffers, from `end` on, and gives the new end."""
    # Buffers of one size lie together, so that hundreds of them still make a short expression.
    for size in dict.fromkeys(sizes.values()):
        alike = [tensor for tensor in sizes if sizes[tensor] == size]
        offsets |= {tensor: plus(end, times(_padded(size), place)) for place, tensor in enumerate(alike)}
        end = plus(end, times(_padded(size), len(alike)))
    return end


def _padded(size: IntExpr) -> IntExpr:
    return times(ceil_div(size, WORKSPACE_ALIGNMENT), WORKSPACE_ALIGNMENT)


def _in_workspace(launch: Launch, offsets: dict[str, IntExpr]) -> Launch:
    arguments = tuple(
        Address(WORKSPACE, offsets[a.base]) if isinstance(a, Address) and a.base in offsets else a
        for a in launch.arguments
    )
    return replace(launch, arguments=arguments)


@cache
def clearing_kernel() -> Kernel:
    return Kernel("clear_workspace", (TEMPLATES / "clear.cu").read_text("utf-8"))


def _clear(count: IntExpr) -> Launch:
    vectors = floor_div(count, VECTOR_BYTES)
    blocks = least(ceil_div(vectors, _CLEARING_THREADS), times(SMS, 4))
    arguments = Address(WORKSPACE), Number(vectors, "q")
    return Launch(clearing_kernel(), blocks, _CLEARING_THREADS, 0, arguments, "Zeroes the workspace")


def _outgrows_its_tensors(stage: Stage) -> bool:
    """A gather that is reduced at once can have more elements than any tensor, and a temporary too."""
    space = stage.space
    given = [buffer.dims for buffer in space.buffers.values() if not buffer.temporary]
    touched = {space.buffers[access.tensor].dims for access in (*stage.reads, *stage.writes)}
    counted = [
        frozenset(dim for dim in dims if not space.has_parts(frozenset({dim})))
        for dims in (stage.domain, *touched)
    ]
    uncovered = (dims for dims in counted if not any(dims <= covering for covering in given))
    return any((space.limit(dims) or NARROW_LIMIT) >= NARROW_LIMIT for dims in uncovered if dims)
