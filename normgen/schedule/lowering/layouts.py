"""Copies a large tensor that lies unlike the others, so that no reduction has to stride through it."""

from collections import Counter
from dataclasses import replace

from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import Load, Node, Reduce
from normgen.schedule.loop_ir.effects import Lookup, Write, operands_of, rewritten
from normgen.schedule.loop_ir.space import Buffer
from normgen.schedule.lowering.context import Lowering, LoweringOption


def relay_odd_ones(lowering: Lowering) -> None:
    space, roots = lowering.space, operands_of(lowering.writes)
    states = {
        name for write in lowering.writes if write.overwrites for name in (write.tensor, write.overwrites)
    }
    given = [b for b in space.buffers.values() if not (b.temporary or b.dtype.is_packed or b.name in states)]
    largest = max(given, key=lambda buffer: space.typical(buffer.dims), default=None)
    if largest is None or len(largest.dims) < 2:
        return
    peers = [buffer for buffer in given if buffer.dims == largest.dims and 1 in buffer.strides.values()]
    innermost = Counter(next(iter(buffer.strides)) for buffer in peers)
    if len(innermost) < 2 or not any(isinstance(node, Reduce) for node in walk(roots)):
        return
    if not lowering.options.take(LoweringOption.RELAID):
        return
    usual = next(buffer for buffer in peers if next(iter(buffer.strides)) == innermost.most_common(1)[0][0])
    written = {write.tensor for write in lowering.writes}
    copies: dict[str, Buffer] = {
        buffer.name: space.add_temporary(buffer.name, buffer.dtype, usual.strides)
        for buffer in peers
        if next(iter(buffer.strides)) != next(iter(usual.strides))
    }

    def from_copy(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor in copies:
            return copies[node.tensor].load()
        if isinstance(node, Lookup) and node.tensor in copies:
            return Lookup(copies[node.tensor].name, node.paired, node.indexed, node.positions, node.kind)
        return node

    writes = rewritten(lowering.writes, rewrite(roots, from_copy, space.labels))
    lowering.writes = [
        *(
            Write(copy.name, space.buffers[name].load(), copy.dims)
            for name, copy in copies.items()
            if name not in written
        ),
        *(
            replace(write, tensor=copies[write.tensor].name) if write.tensor in copies else write
            for write in writes
        ),
        *(Write(name, copy.load(), copy.dims) for name, copy in copies.items() if name in written),
    ]
