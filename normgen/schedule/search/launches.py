"""Lets kernels that do not wait for each other share a launch."""

from dataclasses import replace

from normgen.schedule.costs.workspace import zeroed_buffers
from normgen.schedule.loop_ir.tiling import Spread, Tiling
from normgen.schedule.search.lookahead import with_lookahead
from normgen.schedule.search.partial_plan import PlannedKernel
from normgen.schedule.search.work import MOST_SINKS
from normgen.schedule.target import Target

BRIEF_US = 8.0  # kernels under this gain more by sharing a launch than they lose by sharing its limits

_NEARLY_AS_MANY = 1.3  # times the blocks on an SM; the longer kernel is slower with still fewer
_MOST_SHARING = 4  # their code is compiled as one, and so not side by side


def share_launches(kernels: tuple[PlannedKernel, ...], target: Target) -> list[list[Tiling]]:
    """Each kernel joins the earliest launch that it may, after all that it depends on."""
    assert _read_when_whole(kernels), "a kernel would read what a later one writes"
    launches: list[list[PlannedKernel]] = []
    for kernel in kernels:
        home = None
        for launch in reversed(launches):
            if any(_conflict(kernel.tiling, other.tiling) for other in launch):
                break
            sinks = sum(len(each.tiling.stage.sinks) for each in (*launch, kernel))
            has_room = len(launch) < _MOST_SHARING and sinks <= MOST_SINKS
            if has_room and all(_go_together(kernel, other, target) for other in launch):
                home = launch
        if home is None:
            launches.append([kernel])
        else:
            home.append(kernel)
    return [_in_one_launch([kernel.tiling for kernel in launch], target) for launch in launches]


def _in_one_launch(tilings: list[Tiling], target: Target) -> list[Tiling]:
    threads = max(tiling.threads for tiling in tilings)
    return [with_lookahead(replace(tiling, least_threads=threads), target) for tiling in tilings]


def _read_when_whole(kernels: tuple[PlannedKernel, ...]) -> bool:
    last = {name: number for number, kernel in enumerate(kernels) for name in _written(kernel.tiling)}
    return all(
        last.get(read.tensor, number) <= number
        for number, kernel in enumerate(kernels)
        for read in kernel.tiling.stage.reads
    )


def _written(tiling: Tiling) -> set[str]:
    return {write.tensor for write in (*tiling.stage.writes, *tiling.partials)} | {
        b.name for b in zeroed_buffers(tiling)
    }


def _conflict(later: Tiling, earlier: Tiling) -> bool:
    """Also where an output may be the memory of an input that the other one reads."""
    space, read = later.space, {read.tensor for read in later.stage.reads}
    if (read | _written(later)) & _written(earlier):
        return True
    inputs = [space.buffers[read.tensor] for read in earlier.stage.reads]
    outputs = [space.buffers[name] for name in _written(later)]
    whole = [[b.dims for b in buffers if not (b.temporary or b.base)] for buffers in (outputs, inputs)]
    return not set(whole[0]).isdisjoint(whole[1])


def _go_together(one: PlannedKernel, other: PlannedKernel, target: Target) -> bool:
    """A launch has one block size, one limit on registers and one amount of shared memory."""
    tilings = one.tiling, other.tiling
    if any(tiling.team != 1 or tiling.stagger or tiling.shared_table for tiling in tilings):
        return False
    narrow, wide = sorted(tilings, key=lambda tiling: tiling.threads)
    widened = replace(narrow, least_threads=wide.threads)
    if narrow.threads < wide.threads and widened.scratch_limit > target.shared_per_block(1):
        return False
    if (
        len({(t.family, t.threads, t.blocks_per_sm, t.depth, t.main.packs, t.vector_width) for t in tilings})
        == 1
    ):
        return True
    fewer, more = sorted(tiling.blocks_per_sm for tiling in tilings)
    is_plain = all(
        t.stage.block_reductions and t.reduces_in_registers and not t.spread(Spread.PERSISTENT)
        for t in tilings
    )
    longer = max(one, other, key=lambda kernel: kernel.cost.microseconds)
    is_crowded = more >= 2 * fewer or longer.tiling.blocks_per_sm >= _NEARLY_AS_MANY * fewer
    if narrow.threads == wide.threads and is_plain and not is_crowded:
        return True
    return all(
        kernel.cost.microseconds < BRIEF_US and not kernel.tiling.prefetched for kernel in (one, other)
    )
