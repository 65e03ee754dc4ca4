"""Sending values to memory: as whole vectors where they are neighbours, else lane by lane."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from normgen.codegen.loads import picked_coordinates
from normgen.codegen.scope import Loop, Scope
from normgen.codegen.table import Table
from normgen.codegen.text import C_TYPES, add, both, guarded
from normgen.codegen.values import Values
from normgen.ir.nodes import NO_AXES, Axes
from normgen.schedule.effects import Write


@dataclass(frozen=True)
class Sink:
    """Something that consumes each element of a sweep, in up to three parts around the loop over lanes."""

    loops: Loop
    element: Callable[[Scope], None]
    before: Callable[[Scope], None] = field(default=lambda scope: None)
    after: Callable[[Scope], None] = field(default=lambda scope: None)


def sweep(scope: Scope, sinks: list[Sink]) -> None:
    """One pass over a thread's packs and lanes."""
    for packs in (Loop.NONE, Loop.PACK):
        group = [sink for sink in sinks if sink.loops & Loop.PACK == packs]
        with scope.inside(packs) as body:
            for sink in group:
                sink.before(body)
            for lanes in (Loop.NONE, Loop.LANE):
                with body.inside(lanes) as inner:
                    for sink in group:
                        if sink.loops & Loop.LANE == lanes:
                            sink.element(inner)
            for sink in group:
                sink.after(body)


class Stores:
    def __init__(self, values: Values, table: Table | None) -> None:
        self.values = values
        self.places = values.places
        self.frame = values.frame
        self.tiling = self.frame.tiling
        self.table = table
        self.closing: list[str] = []  # for the end of the kernel

    def loops(self, write: Write) -> Loop:
        return self.places.ownership_loops(write.domain)

    def sink(self, write: Write, part: Mapping[str, str] | None = None, shared_out: Axes = NO_AXES) -> Sink:
        """`part` and `shared_out` are for partial results: this block's place, and the dims it sums."""
        frame, places, values = self.frame, self.places, self.values
        buffer, loops = frame.space.buffers[write.tensor], self.loops(write)

        def target(scope: Scope, lane: bool) -> tuple[str, str]:
            given, valid = picked_coordinates(values, scope, write)
            owner = places.owns(scope, write.domain, lane, shared_out)
            condition = both(places.exists(scope, write.domain, lane), owner, valid)
            if self.table is not None and write is self.tiling.tabled:
                return add("table.cells", self.table.cell(scope, *given.values())), condition
            offset = places.offset(scope, buffer, lane, {**given, **(part or {})})
            return add(frame.pointer(buffer, written=True), offset), condition

        def one_lane(scope: Scope) -> None:
            address, condition = target(scope, Loop.LANE in loops)
            value = values.of(scope, write.value)
            if write.combine == "store":
                scope.emit(guarded(condition, f"ng::store_one({address}, {value});"))
            else:
                c_type = frame.real if write is self.tiling.tabled else C_TYPES[buffer.dtype]
                scope.emit(guarded(condition, f"ng::atomic_{write.combine}({address}, ({c_type})({value}));"))

        alignment = self._alignment(write) if Loop.LANE in loops else None
        if alignment is None:
            return Sink(loops, one_lane)
        lanes = frame.name(("lanes", write), f"{write.tensor}_lanes")
        moved = values.fits(write.value, buffer.dtype)
        lane_type = C_TYPES[buffer.dtype] if moved else frame.type_of(write.value.kind)

        def whole_vector(scope: Scope) -> None:
            address, condition = target(scope, False)
            if self.tiling.ragged:
                column, width = places.position(scope, self.tiling.main), places.extent(self.tiling.main)
                call = f"store_within<{alignment}>({address}, {lanes}, {column}, {width})"
            elif write.combine == "add" and write.zeroed and self.tiling.family == "general":
                scope.emit(
                    guarded(condition, f"{self._adder(scope, write, alignment)}.add({address}, {lanes});")
                )
                return
            elif write.combine == "add":
                call = f"add_to<{alignment}>({address}, {lanes})"
            else:
                streaming = self.tiling.streaming and not (
                    buffer.temporary or self.tiling.stage.reads_back(write)
                )
                call = f"store<{alignment}{', true' if streaming else ''}>({address}, {lanes})"
            scope.emit(guarded(condition, f"ng::{call};"))

        return Sink(
            loops,
            before=lambda scope: scope.emit(f"{lane_type} {lanes}[LANES];"),
            element=lambda scope: scope.emit(f"{lanes}[j] = {values.of(scope, write.value)};"),
            after=whole_vector,
        )

    def _adder(self, scope: Scope, write: Write, alignment: int) -> str:
        def declare(home: Scope) -> str:
            name, dtype = self.frame.names.fresh("adder"), self.frame.space.buffers[write.tensor].dtype
            home.emit(f"ng::Adder<{C_TYPES[dtype]}, LANES, {alignment}> {name};")
            self.closing.append(f"{name}.finish();")
            return name

        return scope.once(("adder", write), Loop.NONE, declare)

    def _alignment(self, write: Write) -> int | None:
        buffer = self.frame.space.buffers[write.tensor]
        scattered = any(Loop.LANE in self.values.loops[position] for position in write.positions)
        if scattered or write.combine == "max" or write is self.tiling.tabled:
            return None
        return self.places.vector_alignment(buffer, buffer.dims.difference(write.picked))
