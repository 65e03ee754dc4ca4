"""What the steps of one lowering share."""

from dataclasses import dataclass, field
from enum import Flag, auto

from normgen.ir.dtypes import DType, holder_of
from normgen.ir.graph import Label, walk
from normgen.ir.nodes import Load, Node, Reduce
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.space import Space


class LoweringOption(Flag):
    """Choices that only the cost of a whole plan can settle."""

    PLAIN = 0
    SLICED = auto()  # each part of a `concat` is stored and reduced by itself
    TAPS = auto()  # each position of a short window is a read of its own
    SEPARATED = auto()  # a window over several axes is taken along one at a time
    STRIPS = auto()  # a thread takes a few neighbours along a window's dim, which share their reads
    FUSED_SCANS = auto()  # a scan is run in each kernel that needs it, and not stored
    RESCALED = auto()  # a maximum and its sum of exponentials share a sweep
    DIRECT = auto()  # a scatter adds into its output
    SPARSE = auto()  # it does so even where each destination could ask its few sources
    PATCHED = auto()  # an output is stored without a scatter's few terms, and then again at their places
    RANGES = auto()  # each destination of a scatter reads from its first source to its last
    BUCKETS = auto()  # each destination of a scatter lists its sources, and reads them
    STORED_ROWS = auto()  # and those are computed once, into memory
    REDUCED_AGAIN = auto()  # a gather of a reduction reduces the gathered elements
    PERIODIC = auto()  # rows of odd width are taken several at a time
    HOISTED = auto()  # small values are computed ahead, into memory
    RELAID = auto()  # a tensor that lies unlike the others is copied


@dataclass
class LoweringOptions:
    chosen: LoweringOption
    offered: LoweringOption = LoweringOption.PLAIN

    def take(self, option: LoweringOption) -> bool:
        """Ask only where the answer matters, since each question costs another lowering."""
        self.offered |= option
        return option in self.chosen


@dataclass(eq=False)
class Lowering:
    """A program as writes over dims, under one set of options."""

    space: Space
    options: LoweringOptions
    writes: list[Write] = field(default_factory=list)
    chunks: dict[tuple[str, int], tuple[str, Node]] = field(default_factory=dict)  # see `scatter._chunks`
    _stored: dict[Node, Load] = field(default_factory=dict)

    def through_memory(self, value: Node, dtype: DType | None = None) -> Load:
        if value not in self._stored:
            space, unnamed = self.space, value.function if isinstance(value, Reduce) else "value"
            name = space.labels.get(value, Label()).name or unnamed
            dtype = dtype or holder_of(value.kind, space.real)
            buffer = space.add_temporary(name, dtype, space.stored_order(value.axes))
            self.writes.append(Write(buffer.name, value, buffer.dims))
            self._stored[value] = buffer.load()
        return self._stored[value]

    def drop_unread(self) -> None:
        """Leaves out the temporaries that no output needs."""
        wanted: set[str] = set()
        seen: set[Node] = set()
        kept = []
        for write in reversed(self.writes):
            if not self.space.buffers[write.tensor].temporary or write.tensor in wanted:
                nodes = walk(write.operands, stop=seen.__contains__)
                wanted |= {node.tensor for node in nodes if isinstance(node, Load | Lookup)}
                seen.update(nodes)
                kept.append(write)
        self.writes = kept[::-1]
        self._stored = {value: load for value, load in self._stored.items() if load.tensor in wanted}
