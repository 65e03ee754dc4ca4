"""Puts the kernels of a program in order, lays out their workspace, and finds what may run in place."""

from dataclasses import replace
from functools import cache

from normgen.codegen.kernel import Written, write_kernel
from normgen.codegen.plan import WORKSPACE, WORKSPACE_ALIGNMENT, Address, Kernel, Launch, Number, Plan
from normgen.codegen.text import identifier
from normgen.ir.graph import walk
from normgen.ir.nodes import Load
from normgen.resources import TEMPLATES
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.formula import SMS, Formula, ceil_div, floor_div, least, plus, times
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.pattern import NARROW_LIMIT, Pattern
from normgen.schedule.space import Space
from normgen.schedule.stage import Stage
from normgen.schedule.tiling import Tiling

_LETTER_BYTES = 8
_CLEARING_THREADS = 256  # as in clear.cu


def assemble(name: str, pattern: Pattern, space: Space, kernels: list[tuple[Tiling, list[Write]]]) -> Plan:
    written: list[Written] = []
    zeroed: dict[str, Formula] = {}
    plain: dict[str, Formula] = {}
    for number, (tiling, partials) in enumerate(kernels):
        kernel_name = f"{identifier(name)}_kernel{number + 1 if number else ''}"
        wide = pattern.wide or _outgrows_its_tensors(tiling.stage)
        written.append(write_kernel(kernel_name, tiling, partials, wide))
        if written[-1].letters:
            zeroed[written[-1].mail] = times(tiling.blocks, 2 * written[-1].letters * _LETTER_BYTES)
        needs_zeros = {
            write.tensor: write.zeroed and write is not tiling.tabled for write in tiling.stage.writes
        }
        needs_zeros |= {write.tensor: False for write in partials}
        needs_zeros |= {r.tensor: True for r in tiling.stage.reads if isinstance(r, Lookup) and r.counts}
        for tensor, zero in needs_zeros.items():
            buffer = space.buffers[tensor]
            if buffer.temporary:
                (zeroed if zero else plain)[tensor] = times(space.size(buffer.dims), buffer.dtype.size)

    # What must start as zeros comes first, so that one launch covers it.
    offsets: dict[str, Formula] = {}
    end: Formula = 0
    steps: list[Launch] = []
    for sizes in (zeroed, plain):
        # Buffers of one size lie together, so that hundreds of them still make a short formula.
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
    in_place = _in_place(space, [tiling.stage for tiling, _ in kernels])
    fewest_sms = max((tiling.fewest_sms for tiling, _ in kernels), default=1)
    return Plan(pattern, tuple(steps), end, in_place, fewest_sms)


@cache
def clearing_kernel() -> Kernel:
    return Kernel("clear_workspace", (TEMPLATES / "clear.cu").read_text("utf-8"))


def _clear(count: Formula) -> Launch:
    vectors = floor_div(count, VECTOR_BYTES)
    blocks = least(ceil_div(vectors, _CLEARING_THREADS), times(SMS, 4))
    arguments = Address(WORKSPACE), Number(vectors, "q")
    return Launch(clearing_kernel(), blocks, _CLEARING_THREADS, 0, arguments, False, "Zeroes the workspace")


def _outgrows_its_tensors(stage: Stage) -> bool:
    """A gather that is reduced at once can have more elements than any tensor."""
    bounded = [b for b in stage.space.buffers.values() if not b.temporary or "$" in "".join(b.dims)]
    covered = any(buffer.dims >= stage.domain for buffer in bounded)
    return not covered and (stage.space.limit(stage.domain) or NARROW_LIMIT) >= NARROW_LIMIT


def _in_place(space: Space, stages: list[Stage]) -> frozenset[tuple[str, str]]:
    inputs = {read.tensor for stage in stages for read in stage.reads}
    return frozenset(
        (write.tensor, tensor)
        for number, stage in enumerate(stages)
        for write in stage.writes
        for tensor in inputs
        if not space.buffers[write.tensor].temporary
        and not any(read.tensor == tensor for later in stages[number + 1 :] for read in later.reads)
        and _may_overwrite(stage, write, tensor)
    )


def _may_overwrite(stage: Stage, write: Write, tensor: str) -> bool:
    """Whether the only reads of each element that matter are by the thread that then overwrites it."""
    reads = [read for read in stage.reads if read.tensor == tensor]
    if not reads:
        return True
    if stage.reads_back(write):  # it is written while later phases still read the inputs
        return False
    if not write.is_plain or not all(isinstance(read, Load) and read.axes == write.domain for read in reads):
        return False
    if write.domain == stage.domain:
        return True
    alongside = (write.domain, stage.phase(write))
    others = (s for s in stage.sinks if not isinstance(s, Write) or (s.domain, stage.phase(s)) != alongside)
    return reads[0] not in walk(operand for other in others for operand in other.operands)
