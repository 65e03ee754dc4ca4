"""Puts the kernels of a program in order, and lays out their workspace."""

from dataclasses import replace
from functools import cache

from normgen.codegen.kernel import WrittenKernel, write_kernel
from normgen.codegen.plan import WORKSPACE, WORKSPACE_ALIGNMENT, Address, Cost, Kernel, Launch, Number, Plan
from normgen.codegen.text import identifier
from normgen.resources import TEMPLATES
from normgen.schedule.costs.workspace import temporaries, zeroed_buffers
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import SMS, IntExpr, ceil_div, floor_div, least, plus, times, total
from normgen.schedule.loop_ir.in_place import in_place
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.pattern import NARROW_LIMIT, Pattern
from normgen.schedule.search.launches import share_launches
from normgen.schedule.search.partial_plan import PartialPlan

_CLEARING_THREADS = 256  # as in clear.cu


def assemble(name: str, pattern: Pattern, partial: PartialPlan) -> Plan:
    space, launches = partial.space, share_launches(partial.kernels, partial.target)
    tilings = [tiling for launch in launches for tiling in launch]
    written: list[WrittenKernel] = []
    zeroed = {buffer.name: space.bytes_of(buffer) for tiling in tilings for buffer in zeroed_buffers(tiling)}
    plain = {
        b.name: space.bytes_of(b) for tiling in tilings for b in temporaries(tiling) if b.name not in zeroed
    }
    for number, launch in enumerate(launches):
        kernel_name = f"{identifier(name)}_kernel{number + 1 if number else ''}"
        wide = pattern.wide or any(_outgrows_its_tensors(tiling.stage) for tiling in launch)
        written.append(write_kernel(kernel_name, space, launch, wide))
        zeroed |= written[-1].mailboxes

    # What must start as zeros comes first, so that one launch covers it.
    offsets: dict[str, IntExpr] = {}
    end: IntExpr = 0
    steps: list[Launch] = []
    for sizes in (zeroed, plain):
        # Buffers of one size lie together, so that hundreds of them still make a short expression.
        for size in dict.fromkeys(sizes.values()):
            alike = [tensor for tensor in sizes if sizes[tensor] == size]
            padded = times(ceil_div(size, WORKSPACE_ALIGNMENT), WORKSPACE_ALIGNMENT)
            offsets |= {tensor: plus(end, times(padded, place)) for place, tensor in enumerate(alike)}
            end = plus(end, times(padded, len(alike)))
        if sizes is zeroed and zeroed:
            steps.append(_clear(end))
    for kernel in written:
        arguments = tuple(
            Address(WORKSPACE, offsets[a.base]) if isinstance(a, Address) and a.base in offsets else a
            for a in kernel.launch.arguments
        )
        steps.append(replace(kernel.launch, arguments=arguments))
    moved = total([*zeroed.values(), *(kernel.cost.moved_bytes for kernel in partial.kernels)])
    return Plan(
        pattern, tuple(steps), Cost(len(steps), moved, end, partial.expected_microseconds), in_place(tilings)
    )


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
