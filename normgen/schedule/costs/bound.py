"""A quick guess at work that has not been tiled: the time of one kernel that does nothing twice."""

from collections.abc import Iterable

from normgen.ir.graph import reduction_rounds
from normgen.ir.nodes import Axes, Load, Map, Node, Reduce
from normgen.ir.primitives import PRIMITIVES
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import Read, domain_of
from normgen.schedule.loop_ir.tiling import WARP
from normgen.schedule.target import Target

UNTRUSTED_BYTE = 4  # times its time in DRAM
OVERLAP = 3  # a kernel takes this norm of the times of its resources, which never overlap in full


def at_least(space: Space, nodes: Iterable[Node], writes: Iterable[Write], target: Target) -> float:
    touched = {write.tensor: write.domain for write in writes}
    loaded, listed = set(), {}
    instructions: dict[Axes, float] = {}
    for node in nodes:
        if isinstance(node, Read):
            touched[node.tensor] = node.axes
            if isinstance(node, Load):
                loaded.add(node.tensor)
            elif not node.axes.isdisjoint(space.filled):
                listed[node.tensor] = node.axes
        elif isinstance(node, Map) and not PRIMITIVES[node.function].shared_divisor:
            instructions[node.axes] = instructions.get(node.axes, 0) + PRIMITIVES[node.function].instructions
        elif isinstance(node, Reduce):
            instructions[domain_of(node)] = instructions.get(domain_of(node), 0) + 1
    if not touched:
        return 0.0
    # No kernel reads a tensor both in its order and in that of buckets.
    passes = [*touched.items(), *((name, dims) for name, dims in listed.items() if name in loaded)]
    strips = space.strips.values()
    moved = sum(
        buffer.dtype.size
        / (1 + buffer.dtype.is_packed)
        * min(space.typical(dims if dims.isdisjoint(strips) else buffer.dims), space.typical(buffer.dims))
        for name, dims in passes
        if not (buffer := space.buffers[name]).rarely_touched
    )
    run = sum(count * space.typical(dims.difference(space.filled)) for dims, count in instructions.items())
    per_us = target.sms * WARP * target.profile.instructions_per_cycle * target.profile.cycles_per_us
    times = moved / target.profile.dram_bytes_per_us, run / per_us, target.profile.load_us
    return target.profile.launch_us + overlapped(times) + traffic_penalty(moved, target)


def traffic_penalty(moved_bytes: float, target: Target) -> float:
    """What the search adds to a time where L2 is not trusted, so that it takes a plan which moves little."""
    return 0.0 if target.trusts_l2 else UNTRUSTED_BYTE * moved_bytes / target.profile.dram_bytes_per_us


def rounds_of(nodes: Iterable[Node]) -> int:
    """The longest chain of reductions among nodes that come operands first."""
    return max(reduction_rounds(nodes).values(), default=0)


def overlapped(times: Iterable[float]) -> float:
    return float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP))
