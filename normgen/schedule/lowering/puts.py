"""`state[A = i] <- v`: stores at computed places, after every read of the old state."""

from dataclasses import replace

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Axes, Const, Load, Node, Put, axes_among
from normgen.ir.primitives import apply, flat_position
from normgen.ir.program import Tensor
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.lowering.context import Lowering
from normgen.schedule.lowering.gather import reporting


def lower_put(lowering: Lowering, state: Tensor, put: Put, domain: Axes) -> None:
    space = lowering.space

    def ahead(node: Node) -> Node:
        reads_state = any(isinstance(n, Load | Lookup) and n.tensor == state.owner for n in walk([node]))
        return lowering.through_memory(node) if reads_state else node

    places = {}
    for axis, position in zip(put.indexed, put.positions, strict=True):
        position, buffer = (
            reporting(space, position, axis) if put.reported else position,
            space.buffers[state.name],
        )
        if axis not in buffer.dims:  # of one element or none, so it has no dim to drop bad positions for us
            position = Const(-1) if axis in space.dims and not put.reported else position
            axis = space.add_dim("only", 1, 1)
            space.buffers[state.name] = replace(buffer, strides=buffer.strides | {axis: 0})
        places[axis] = ahead(position)
    if space.deterministic:
        places = _of_the_last(lowering, places, space.buffers[state.name].dims)
    lowering.writes.append(
        Write(
            state.name,
            ahead(put.value),
            domain,
            tuple(places),
            tuple(places.values()),
            overwrites=state.owner,
        )
    )


def _of_the_last(lowering: Lowering, places: dict[str, Node], dims: Axes) -> dict[str, Node]:
    """Moves all but the last writer of each place outside. Only places that are written are touched."""
    space, indexed, positions = lowering.space, tuple(places), tuple(places.values())
    paired, domain = dims.difference(indexed) & axes_among(positions), axes_among(positions)
    if not (writers := space.ordered(domain - paired)):
        return places
    last = space.add_temporary(
        "last", DType.I64, space.memory_order(paired.union(indexed)), rarely_touched=True
    )
    turn = flat_position(writers)
    lowering.writes.append(Write(last.name, Const(0), domain, indexed, positions))
    lowering.writes.append(Write(last.name, turn, domain, indexed, positions, "max"))
    is_last = apply("eq", Lookup(last.name, paired, indexed, positions, Kind.INT), turn)
    return {axis: apply("where", is_last, position, -1) for axis, position in places.items()}
