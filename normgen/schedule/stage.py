"""The work of one kernel, before any thread is given its share."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, Load, Map, Node, Reduce
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.space import Buffer, Space

Sink = Reduce | Write

_CHEAP = {"add", "sub", "mul", "neg", "abs", "where", "relu", "mul_or_zero", "lt", "le", "gt", "ge", "eq"}


def domain_of(sink: Sink) -> Axes:
    return sink.domain if isinstance(sink, Write) else sink.value.axes | sink.over


@dataclass(frozen=True, eq=False)
class Stage:
    space: Space
    domain: Axes
    inner: tuple[Reduce, ...]  # finished inside the kernel; their `over`s nest
    side: tuple[Reduce, ...]  # left as partial results, for a later kernel to finish
    writes: tuple[Write, ...]

    @property
    def sinks(self) -> list[Sink]:
        return [*self.inner, *self.side, *self.writes]

    @cached_property
    def slab(self) -> Axes:
        """The dims whose elements share a statistic."""
        return NO_AXES.union(*(reduce.over for reduce in self.inner))

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([*self.inner, *self.side, *(node for write in self.writes for node in write.operands)])

    @cached_property
    def reads(self) -> list[Load | Lookup]:
        return [node for node in self.nodes if isinstance(node, Load | Lookup)]

    @cached_property
    def streamed_reads(self) -> list[Load | Lookup]:
        return [read for read in self.reads if read.axes == self.domain]

    @cached_property
    def has_costly_functions(self) -> bool:
        return any(function not in _CHEAP for function in self._functions)

    @cached_property
    def instructions_per_byte(self) -> float:
        """A rough count."""
        instructions = sum(1 if function in _CHEAP else 15 for function in self._functions)
        return instructions / max(1, sum(stream.dtype.size for stream in self.streams))

    @cached_property
    def _functions(self) -> list[str]:
        return [node.function for node in self.nodes if isinstance(node, Map) and node.axes == self.domain]

    @cached_property
    def streams(self) -> list[Buffer]:
        """The buffers with an element for each of the domain, loaded ones first."""
        names = [read.tensor for read in self.streamed_reads]
        names += [write.tensor for write in self.writes if write.domain == self.domain]
        return [self.space.buffers[name] for name in dict.fromkeys(names)]

    @cached_property
    def order(self) -> tuple[str, ...]:
        """The domain's dims, innermost first."""
        return self.space.memory_order(self.domain, self.streams)

    @cached_property
    def phases(self) -> dict[Node, int]:
        """How many rounds of reduction each node waits for."""
        phases: dict[Node, int] = {}
        for node in self.nodes:
            phases[node] = max((phases[o] for o in node.operands), default=0) + isinstance(node, Reduce)
        return phases

    def phase(self, sink: Sink) -> int:
        return max(self.phases[operand] for operand in sink.operands)

    def read_by(self, sinks: Iterable[Sink]) -> set[Node]:
        """What the sinks themselves compute from, which stops at the results of other reductions."""
        operands = (operand for sink in sinks for operand in sink.operands)
        return set(walk(operands, stop=lambda node: isinstance(node, Reduce)))

    def reads_back(self, write: Write) -> bool:
        return write.is_plain and self.space.buffers[write.tensor].load() in self.reads

    def loads_over(self, dims: Axes) -> list[Load]:
        return [read for read in self.reads if isinstance(read, Load) and read.axes & dims]

    def item_bytes(self, read: Load | Lookup) -> int:
        return self.space.buffers[read.tensor].dtype.size

    def alike(self, dims: Axes) -> list[tuple[str, ...]]:
        """`dims` in classes that every reduction takes or leaves whole, all innermost first."""
        classes: dict[tuple[bool, ...], list[str]] = {}
        for dim in self.order:
            if dim in dims:
                classes.setdefault(tuple(dim in r.over for r in (*self.inner, *self.side)), []).append(dim)
        return [tuple(members) for members in classes.values()]

    def crossed_by_every_side(self, dims: tuple[str, ...]) -> bool:
        return all(reduce.over.issuperset(dims) for reduce in self.side)
