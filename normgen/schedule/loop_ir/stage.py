"""The work of one kernel, before any thread is given its share."""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from math import gcd, prod

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import depths, walk
from normgen.ir.nodes import NO_AXES, Axes, Load, Map, Node, Reduce, Scan, axes_among, is_map
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.program import Role
from normgen.ir.reductions import selects
from normgen.ir.scans import SCANS
from normgen.schedule.geometry import MAX_VECTOR_WIDTH, VECTOR_BYTES
from normgen.schedule.loop_ir.effects import Lookup, Write, operands_of
from normgen.schedule.loop_ir.positions import followed_dim, is_static
from normgen.schedule.loop_ir.space import Buffer, Space

MOST_UNROLLED = 81  # of all such dims together
WORTH_SHARING = 1 << 16  # elements of a tensor that a loop may keep in registers; less stays in L1 or L2
BYTES_PER_THREAD = 288  # of loads in registers; with more, too few warps fit an SM
BYTES_PER_TURN = 64  # that a thread asks for before it waits
FEWEST_IN_RUNS = 8  # rows for each place of a scatter, from which neighbours may well share one
SHORTEST_RUN_ROW = 64  # elements; threads that went along shorter rows would not read whole cache lines

Sink = Reduce | Write
Read = Load | Lookup


def domain_of(sink: Sink) -> Axes:
    return sink.domain if isinstance(sink, Write) else sink.value.axes | sink.over


@dataclass(frozen=True, eq=False)
class Stage:
    """The reductions and writes of one kernel, over the dims of its domain and its serial loops."""

    space: Space
    domain: Axes  # the dims that threads share out
    block_reductions: tuple[Reduce, ...]  # finished inside the kernel, by several threads
    partial_reductions: tuple[Reduce, ...]  # left as partial results, for a later kernel to finish
    writes: tuple[Write, ...]
    # The serial dims, which each thread goes through by itself. Those within them are `thread_reductions`.
    unrolled: Axes = NO_AXES  # their elements are in registers together
    rolled: Axes = NO_AXES  # in one loop, whose turns load their elements
    finished_alone: tuple[Reduce, ...] = ()  # thread reductions that only a later kernel may need
    longest_vector: int = MAX_VECTOR_WIDTH  # less where many values would crowd the registers

    def in_space(self, space: Space) -> "Stage":
        """For a fork of its space. What is known of the stage holds there too."""
        moved = copy(self)
        vars(moved)["space"] = space
        return moved

    @property
    def sinks(self) -> list[Sink]:
        return [*self.block_reductions, *self.partial_reductions, *self.writes]

    @cached_property
    def serial(self) -> Axes:
        return self.unrolled | self.rolled

    @property
    def finishes_partials(self) -> bool:
        """Whether it is only as large as an earlier kernel's partial results."""
        return any(
            self.space.has_parts(domain_of(r)) and domain_of(r) >= self.domain
            for r in (*self.block_reductions, *self.thread_reductions)
        )

    @cached_property
    def is_overflow_fixup(self) -> bool:
        """Whether it only fixes up the rows whose buckets have overflowed."""
        return any(write.overflow_fixup for write in self.writes)

    @cached_property
    def scans(self) -> list[Scan]:
        return [node for node in self.nodes if isinstance(node, Scan)]

    @cached_property
    def scan_state_bytes(self) -> int:
        """Of shared memory, for each running result of a thread. A recurrence has two reals."""
        return 2 * self.space.real.size if any(scan.factor for scan in self.scans) else DType.I64.size

    @cached_property
    def adds_in_runs(self) -> bool:
        """Whether neighbouring rows of the domain mostly add into one place, as those of a segment do."""
        return any(at.axes & self.domain for write in self.writes if write.in_runs for at in write.positions)

    @cached_property
    def crowded_writes(self) -> list[Write]:
        """Those that add many long rows into each place. Their ids are often sorted, as experts' are."""
        typical = self.space.typical

        def is_crowded(write: Write) -> bool:
            placing = axes_among(write.positions)
            row = typical(takewhile(lambda dim: dim not in placing, self.order))
            places = typical(self.space.buffers[write.tensor].dims)
            return row >= SHORTEST_RUN_ROW and typical(write.domain) >= FEWEST_IN_RUNS * places

        adding = (w for w in self.writes if w.combine == "add" and w.domain >= self.domain and not w.in_runs)
        return [] if self.is_overflow_fixup or self.adds_in_runs else list(filter(is_crowded, adding))

    @property
    def is_pointwise(self) -> bool:
        """Whether no thread combines its values with another's."""
        return not (self.block_reductions or self.partial_reductions or self.scans or self.adds_in_runs)

    @property
    def only_leaves_partials(self) -> bool:
        """Whether it reduces across threads, but leaves every such reduction to a later kernel to finish."""
        return bool(self.partial_reductions) and not self.block_reductions

    @cached_property
    def overs(self) -> set[Axes]:
        """What each block reduction crosses of the domain."""
        return {reduce.over - self.serial for reduce in self.block_reductions}

    @cached_property
    def reduced_dims(self) -> Axes:
        """The dims whose elements share a statistic."""
        return NO_AXES.union(*self.overs)

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(
            [
                *self.block_reductions,
                *self.partial_reductions,
                *operands_of(self.writes),
                *self.finished_alone,
            ]
        )

    @cached_property
    def thread_reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce) and node.over <= self.serial]

    @cached_property
    def strict_nodes(self) -> set[Node]:
        """Those that must get the same bits in every kernel: all that an extreme or a comparison may see."""
        if not self.space.strict:
            return set()
        buffers = self.space.buffers
        handed_on = (
            write
            for write in self.writes
            if buffers[write.tensor].temporary or buffers[write.tensor].role.is_for_backward
        )
        compared = (
            node
            for node in self.nodes
            if node.kind is not Kind.REAL or isinstance(node, Scan) or selects(node)
        )
        return set(walk([*compared, *operands_of(handed_on)]))

    @cached_property
    def quick_nodes(self) -> set[Node]:
        """Those that may take the hardware's approximations, whose error is lost in that of a statistic."""
        inexact: set[Node] = set()
        for node in self.nodes if self.space.real is DType.F32 else ():
            is_saved = isinstance(node, Load) and self.space.buffers[node.tensor].role is Role.SAVED
            is_running = isinstance(node, Scan) and not SCANS[node.function].selects
            if is_saved or is_running or isinstance(node, Reduce) or not inexact.isdisjoint(node.operands):
                inexact.add(node)
        by_counts = {node for node in inexact if is_map(node, "div") and not node.operands[1].axes}
        return inexact - by_counts - self.strict_nodes

    def source_of(self, read: Read) -> Read:
        """For a gather among a thread's own registers, the load that fills them."""
        if isinstance(read, Lookup) and self.unrolled.issuperset(read.indexed) and not read.counts:
            fixed = all(isinstance(self.space.dims[dim].size, int) for dim in read.indexed)
            if fixed and all(
                position.axes <= self.unrolled and is_static(position) for position in read.positions
            ):
                return self.space.buffers[read.tensor].load()
        return read

    def _reads_among(self, nodes: Iterable[Node]) -> list[Read]:
        return list(dict.fromkeys(self.source_of(node) for node in nodes if isinstance(node, Read)))

    @cached_property
    def reads(self) -> list[Read]:
        return self._reads_among(self.nodes)

    def is_streamed(self, read: Read) -> bool:
        return read.axes >= self.domain

    @cached_property
    def streamed_reads(self) -> list[Read]:
        return [read for read in self.reads if self.is_streamed(read)]

    @cached_property
    def has_costly_functions(self) -> bool:
        return any(PRIMITIVES[node.function].is_costly for node in self._functions)

    @cached_property
    def instructions_per_byte(self) -> float:
        instructions = sum(
            PRIMITIVES[node.function].instructions * self.copies(node.axes) for node in self._functions
        )
        strips = {dim: strip for dim, strip in self.space.strips.items() if strip in self.domain}
        places = self.space.typical(strips) / self.space.typical(strips.values())
        return instructions / max(1, places * sum(map(self.element_bytes, self.streams)))

    @cached_property
    def _functions(self) -> list[Map]:
        return [node for node in self.nodes if isinstance(node, Map) and node.axes >= self.domain]

    @cached_property
    def streams(self) -> list[Buffer]:
        """The buffers with an element for each of the domain, loaded ones first."""
        names = [read.tensor for read in self.streamed_reads]
        names += [write.tensor for write in self.writes if write.domain >= self.domain]
        return [self.space.buffers[name] for name in dict.fromkeys(names)]

    @cached_property
    def order(self) -> tuple[str, ...]:
        """The domain's dims, innermost first. Where streams differ, those with the most bytes decide."""
        if not self.streams:  # as among all pairs of points
            read = {read.tensor: self.space.typical(read.axes) for read in self.reads}
            largest = sorted(read, key=lambda tensor: -read[tensor])[:1]
            return self.space.memory_order(self.domain, [self.space.buffers[name] for name in largest])
        along = Counter[str | None]()
        for stream in self.streams:
            along[self._contiguous_dim(stream)] += stream.dtype.size
        along[None] = max(along.values(), default=0)
        return self.space.memory_order(
            self.domain, sorted(self.streams, key=lambda stream: -along[self._contiguous_dim(stream)])
        )

    def _contiguous_dim(self, stream: Buffer) -> str | None:
        return next(
            (dim for dim, stride in stream.strides.items() if stride == 1 and dim in self.domain), None
        )

    @cached_property
    def crosswise_dim(self) -> str | None:
        """One along which a stream is contiguous, other than the innermost."""
        followed = (followed_dim(r, self.space) for r in self.streamed_reads if isinstance(r, Lookup))
        dims = [*map(self._contiguous_dim, self.streams), *followed]
        return next((dim for dim in dims if dim in self.order[1:]), None)

    @cached_property
    def phases(self) -> dict[Node, int]:
        """How many rounds of merging each node waits for."""
        return depths(self.nodes, lambda node: isinstance(node, Reduce) and not node.over <= self.serial)

    def phase(self, sink: Sink) -> int:
        return max(self.phases[operand] for operand in sink.operands)

    def read_by(self, sinks: Iterable[Sink]) -> set[Read]:
        """What the sinks themselves compute from, which stops at the results of merges."""
        operands = (operand for sink in sinks for operand in sink.operands)
        return set(
            self._reads_among(walk(operands, lambda n: isinstance(n, Reduce) and not n.over <= self.serial))
        )

    def reads_back(self, write: Write) -> bool:
        return write.is_plain and self.space.buffers[write.tensor].load() in self.reads

    def loads_over(self, dims: Axes) -> list[Load]:
        """Those that a thread makes once for each of its elements of the dims, and so can prefetch."""
        return [
            r for r in self.reads if isinstance(r, Load) and r.axes & dims and r.axes.isdisjoint(self.rolled)
        ]

    @cached_property
    def turn_packs(self) -> int:
        """The elements of the rolled dims that one turn of their loop takes."""
        if not self.rolled:
            return 1
        reads = [read for read in self.streamed_reads if read.axes & self.rolled]
        vector_bytes = VECTOR_BYTES * sum(self._unrolled_copies(read.axes) for read in reads)
        wanted = BYTES_PER_TURN // (2 if self.merges_in_turns or self.may_end_turns_early else 1)
        most = max(1, wanted // max(vector_bytes, VECTOR_BYTES))
        filled = self.space.filled.get(min(self.rolled))
        size = (
            max(1, round(filled.usual))
            if filled and not filled.at_random
            else self.space.typical(self.rolled)
        )
        return min(range(1, most + 1), key=lambda count: (-size % count > size // 8, -count))

    @property
    def may_end_turns_early(self) -> bool:
        """Where a bucket does. Threads that merge in their turns must all take the same."""
        return not (self.rolled.isdisjoint(self.space.filled) or self.merges_in_turns)

    @property
    def merges_in_turns(self) -> bool:
        return any(reduce.axes & self.rolled for reduce in (*self.block_reductions, *self.partial_reductions))

    def _unrolled_copies(self, axes: Axes) -> int:
        return self.space.typical(axes & self.unrolled)

    def copies(self, axes: Axes) -> int:
        """How many elements of a value a thread has at once, for each of the domain."""
        return self._unrolled_copies(axes) * (self.turn_packs if axes & self.rolled else 1)

    def item_bytes(self, read: Read) -> int:
        """Of all the copies."""
        return self.space.buffers[read.tensor].dtype.size * self.copies(read.axes)

    def typical_bytes(self, reads: Iterable[Read]) -> int:
        return sum(self.space.typical(read.axes) * self.item_bytes(read) for read in reads)

    def element_bytes(self, buffer: Buffer) -> int:
        return buffer.dtype.size * self.copies(buffer.dims)

    @cached_property
    def max_vector_width(self) -> int:
        """The elements of the domain that fill a vector of each heavy stream, as far as registers allow."""
        if any(w.combine == "add" and w.domain >= self.domain and not w.in_runs for w in self.writes):
            # Atomics cost by the sector, so neighbouring threads must fill one between them.
            return min(self._vector_width_for_loads, VECTOR_BYTES // 4, self.longest_vector)
        return min(self._vector_width_for_loads, self.longest_vector)

    @cached_property
    def _vector_width_for_loads(self) -> int:
        if not self.serial:
            return min(
                MAX_VECTOR_WIDTH,
                VECTOR_BYTES // min((stream.dtype.size for stream in self.streams), default=4),
            )
        heaviest = max(map(self.element_bytes, self.streams), default=0)
        pieces = [self._piece_bytes(s) for s in self.streams if 2 * self.element_bytes(s) >= heaviest]
        vector_width = min(
            MAX_VECTOR_WIDTH, max((VECTOR_BYTES // gcd(VECTOR_BYTES, piece) for piece in pieces), default=4)
        )
        # Values that wait for a reduction are widened.
        reduces = (*self.block_reductions, *self.thread_reductions)
        later: list[Sink] = [*self.writes, *self.partial_reductions]
        returns = [r for r in reduces if any(domain_of(sink) & r.over for sink in later)]
        waiting = max((self.copies(domain_of(reduce)) for reduce in returns), default=0)
        in_registers = max(sum(map(self.item_bytes, self.streamed_reads)), waiting * self.space.real.size)
        while vector_width > 1 and in_registers * vector_width > BYTES_PER_THREAD:
            vector_width //= 2
        return vector_width

    def _piece_bytes(self, buffer: Buffer) -> int:
        """What is contiguous of one element of the domain."""
        inner = []
        for dim in buffer.strides:
            if dim not in self.unrolled or not isinstance(self.space.dims[dim].size, int):
                break
            inner.append(self.space.dims[dim].typical)
        return prod(inner) * buffer.dtype.size

    def dim_classes(self, dims: Axes) -> list[tuple[str, ...]]:
        """`dims` in classes that every reduction takes or leaves whole, all innermost first."""
        classes: dict[tuple[bool, ...], list[str]] = {}
        for dim in self.order:
            if dim in dims:
                classes.setdefault(
                    tuple(dim in r.over for r in (*self.block_reductions, *self.partial_reductions)), []
                ).append(dim)
        return [tuple(members) for members in classes.values()]

    def crossed_by_every_partial(self, dims: tuple[str, ...]) -> bool:
        return all(reduce.over.issuperset(dims) for reduce in self.partial_reductions)
