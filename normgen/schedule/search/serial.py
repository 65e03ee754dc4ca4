"""Which dims of a stage it may pay to leave to the loops of one thread."""

from collections.abc import Iterator
from itertools import combinations

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, Node, Reduce
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.positions import is_static
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import MOST_UNROLLED, WORTH_SHARING, Read, Sink, domain_of

LONGEST_UNROLLED = 16  # of one dim; past this the loads in flight are enough, and code only grows
SHORTEST_LOOP = 5
LONGEST_LOOP = 1024  # a running sum loses accuracy with its length, and a grid of few threads its speed

_MOST_GROUPS = 4  # of each kind


def serial_options(
    space: Space, domain: Axes, sinks: list[Sink], nodes: list[Node]
) -> Iterator[tuple[Axes, Axes]]:
    """Pairs of unrolled and rolled dims, the first with none."""
    if filled := domain.intersection(space.filled):
        yield NO_AXES, filled
        return
    near = [sink for sink in sinks if domain_of(sink) <= domain or _extends(space, domain_of(sink), domain)]
    groups = [sink.over for sink in near if isinstance(sink, Reduce) and sink.over]
    groups += [outer - inner for inner in set(groups) for outer in groups if inner < outer]
    groups += [
        sink.domain - domain
        for sink in sinks
        if isinstance(sink, Write) and sink.domain - domain and _is_ranked(sink)
    ]
    groups += _shared(space, domain, nodes)
    # The loop over a bucket ends at its destination's count.
    groups = [g for g in groups if all(space.filled[d].count.axes <= domain for d in g & space.filled.keys())]
    short = [*groups, *_indexed(domain, nodes), *_narrow(space, domain, nodes, sinks)]
    short = list(dict.fromkeys(group for group in short if _unrolls(space, group)))[:_MOST_GROUPS]
    looped = list(dict.fromkeys(group for group in groups if _rolls(space, group)))[:_MOST_GROUPS]
    unions = (NO_AXES.union(*some) for count in range(len(short) + 1) for some in combinations(short, count))
    for unrolled in dict.fromkeys(union for union in unions if _unrolls(space, union)):
        for rolled in (NO_AXES, *looped):
            if unrolled.isdisjoint(rolled):
                yield unrolled, rolled


def _extends(space: Space, other: Axes, domain: Axes) -> bool:
    """Whether a sink over `other` would fit if its further dims were serial."""
    return bool(other & domain) and _ends_soon(space, other - domain)


def _is_ranked(write: Write) -> bool:
    """Whether it has places of an `argtop`, which the kernel that finds them has at hand."""
    return any(isinstance(node, Reduce) and node.kind is Kind.INT for node in walk(write.operands))


def _unrolls(space: Space, dims: Axes) -> bool:
    limits = [space.dims[dim].limit or MOST_UNROLLED + 1 for dim in dims]
    return (
        max(limits, default=0) <= LONGEST_UNROLLED
        and space.typical(dims) <= MOST_UNROLLED
        and dims.isdisjoint(space.filled)
    )


def _rolls(space: Space, dims: Axes) -> bool:
    return _ends_soon(space, dims) and (space.limit(dims) or SHORTEST_LOOP) >= SHORTEST_LOOP


def _ends_soon(space: Space, dims: Axes) -> bool:
    is_filled = len(dims) == 1 and dims <= space.filled.keys()
    return is_filled or (space.limit(dims) or LONGEST_LOOP + 1) <= LONGEST_LOOP


def _shared(space: Space, domain: Axes, nodes: list[Node]) -> list[Axes]:
    """The dims along which a large tensor stays the same, so that a loop would read it once."""
    reads = [node for node in nodes if isinstance(node, Read) and node.axes < domain]
    innermost = frozenset(space.memory_order(domain)[:1])
    return [
        domain - read.axes
        for read in reads
        if read.axes & innermost and space.typical(read.axes) >= WORTH_SHARING
    ]


def _indexed(domain: Axes, nodes: list[Node]) -> list[Axes]:
    """Those that are gathered at places which unrolling makes constant."""
    lookups = (node for node in nodes if isinstance(node, Lookup) and node.axes <= domain)
    return [
        frozenset(n.indexed)
        for n in lookups
        if all(p.axes <= set(n.indexed) and is_static(p) for p in n.positions)
    ]


def _narrow(space: Space, domain: Axes, nodes: list[Node], sinks: list[Sink]) -> list[Axes]:
    """An innermost dim that does not make whole vectors."""
    groups = []
    streams = [read.tensor for read in nodes if isinstance(read, Read) and read.axes == domain]
    streams += [write.tensor for write in sinks if isinstance(write, Write) and write.domain == domain]
    for buffer in map(space.buffers.__getitem__, streams):
        for dim in list(buffer.strides)[:1]:
            size = space.dims[dim].size
            if dim in domain and isinstance(size, int) and size * buffer.dtype.size % VECTOR_BYTES:
                groups.append(frozenset({dim}))
    return groups
