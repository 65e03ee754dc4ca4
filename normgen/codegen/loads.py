"""Bringing a thread's elements into registers: from global memory, from held slots, or from a table."""

from normgen.codegen.places import Places
from normgen.codegen.scope import UNROLLED, Loop, Scope
from normgen.codegen.table import Table
from normgen.codegen.text import C_TYPES, add, both, guarded
from normgen.codegen.values import Values
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Load, Node
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.tiling import Spread


def picked_coordinates(values: Values, scope: Scope, access: Lookup | Write) -> tuple[dict[str, str], str]:
    """The computed coordinates of a gather or scatter, and the condition that all are in range."""
    frame, coordinates, conditions = values.frame, {}, []
    for dim, position in zip(access.picked, access.positions, strict=True):
        text = values.of(scope, position, Kind.INT)
        coordinates[dim] = text if frame.index != "int" else f"int({text})"
        conditions.append(f"ng::in_range({text}, {frame.size(dim)})")
    return coordinates, both(*conditions)


class Loads:
    def __init__(self, values: Values, table: Table | None) -> None:
        self.values = values
        self.places: Places = values.places
        self.frame = values.frame
        self.tiling = self.frame.tiling
        self.table = table
        self.last_use = False  # whether no later phase reads what is loaded now
        values.readers[Load] = values.readers[Lookup] = self._element

    def _element(self, scope: Scope, read: Node) -> str:
        assert isinstance(read, Load | Lookup)
        lane = "j" if Loop.LANE in self.values.loops[read] else "0"
        text = f"{self._pack(self.ensure(scope, read), read)}[{lane}]"
        return self.values.as_computed(text, self.frame.space.buffers[read.tensor].dtype)

    def _pack(self, name: str, read: Load | Lookup) -> str:
        return f"{name}[i]" if Loop.PACK in self.values.loops[read] else name

    def ensure(self, scope: Scope, read: Load | Lookup) -> str:
        """The name of the packs that hold the read, which are loaded if they are not there yet."""
        return scope.once(
            ("packs", read), self.values.loops[read] & ~UNROLLED, lambda home: self._load(home, read)
        )

    def _load(self, scope: Scope, read: Load | Lookup) -> str:
        loops, buffer = self.values.loops[read], self.frame.space.buffers[read.tensor]
        name = self.frame.name(("packs", read), read.tensor)
        c_type = f"ng::Pack<{C_TYPES[buffer.dtype]}, {'LANES' if Loop.LANE in loops else 1}>"
        held = read if isinstance(read, Load) and read in self.tiling.held else None
        if held and Loop.PACK not in loops and not self.tiling.pinned:
            scope.emit(f"const {c_type} {name} = {self._held(scope, held)}.get(slot, 0);")
            return name
        scope.emit(f"{c_type} {name}{'[PACKS]' if Loop.PACK in loops else ''} = {{}};")
        pack = self._pack(name, read)
        with scope.inside(loops & Loop.PACK) as body:
            if held and self.tiling.pinned:
                get = f"{pack} = {self._held(body, held)}.get(step, {'i' if Loop.PACK in loops else 0});"
                direct = self._whole_pack(body, read, pack)
                body.emit(f"if (step < held_steps) {get}", f"else {direct}")
            elif held:
                body.emit(f"{pack} = {self._held(body, held)}.get(slot, i);")
            elif self._alignment(read) is not None:
                body.emit(self._whole_pack(body, read, pack))
            else:
                with body.inside(loops) as inner:
                    self._one_lane(inner, read, pack)
        return name

    def _alignment(self, read: Load | Lookup) -> int | None:
        """None if each lane needs an access of its own."""
        buffer, loops = self.frame.space.buffers[read.tensor], self.values.loops
        scattered = any(Loop.LANE in loops[position] for position in read.operands)
        if scattered or read is self.tiling.tabled or (isinstance(read, Lookup) and read.counts):
            return None
        own = read.paired if isinstance(read, Lookup) else read.axes
        return self.places.vector_alignment(buffer, own) if Loop.LANE in loops[read] else buffer.dtype.size

    def _address(self, scope: Scope, read: Load | Lookup, lane: bool) -> tuple[str, str, str]:
        """The pointer, the offset, and the condition for touching it."""
        buffer, lookup = self.frame.space.buffers[read.tensor], isinstance(read, Lookup)
        given, valid = (
            picked_coordinates(self.values, scope, read) if isinstance(read, Lookup) else ({}, "true")
        )
        condition = both(self.places.exists(scope, read.axes, lane), valid)
        if self.table is not None and read is self.tiling.tabled:
            return "table.cells", self.table.cell(scope, *given.values()), condition
        pointer = self.frame.pointer(buffer, written=lookup and getattr(read, "counts", False))
        return pointer, self.places.offset(scope, buffer, lane, given), condition

    def _overhangs(self, read: Load | Lookup) -> bool:
        return self.tiling.ragged and Loop.LANE in self.values.loops[read]

    def _elements_left(self, offset: str) -> str:
        return " * ".join(self.places.extent(run) for run in self.tiling.runs) + f" - ({offset})"

    def _whole_pack(self, scope: Scope, read: Load | Lookup, pack: str) -> str:
        pointer, offset, condition = self._address(scope, read, lane=False)
        address, alignment = add(pointer, offset), self._alignment(read)
        if self._overhangs(read):
            return guarded(
                condition, f"{pack}.load_within<{alignment}>({address}, {self._elements_left(offset)});"
            )
        last = ", true" if self.last_use and read.axes == self.tiling.stage.domain else ""
        return guarded(condition, f"{pack}.load<{alignment}{last}>({address});")

    def _one_lane(self, scope: Scope, read: Load | Lookup, pack: str) -> None:
        by_lane = Loop.LANE in scope.loops
        pointer, offset, condition = self._address(scope, read, by_lane)
        if isinstance(read, Lookup) and read.counts:
            statement = f"{pack}.word[{'j' if by_lane else 0}] = ng::atomic_add({add(pointer, offset)}, 1);"
        else:
            statement = f"{pack}.load_lane({'j' if by_lane else 0}, {add(pointer, offset)});"
        scope.emit(guarded(condition, statement))

    def _held(self, scope: Scope, load: Load) -> str:
        def declare(home: Scope) -> str:
            tiling, loops, dtype = (
                self.tiling,
                self.values.loops[load],
                self.frame.space.buffers[load.tensor].dtype,
            )
            lanes, packs = (
                (tiling.lanes if Loop.LANE in loops else 1),
                (tiling.main.packs if Loop.PACK in loops else 1),
            )
            memory = self.frame.reserve_shared(tiling.depth * tiling.threads * packs * lanes * dtype.size)
            name = self.frame.names.fresh(f"{load.tensor}_held")
            shape = f"{C_TYPES[dtype]}, {lanes}, {packs}, THREADS, {self._alignment(load)}"
            home.emit(f"const ng::Held<{shape}> {name}{{{memory}}};")
            return name

        return scope.once(("held", load), Loop.NONE, declare)

    def prefetch(self, kernel: Scope) -> list[str]:
        """The body of the function that starts the held loads of one tile, or of one step of it."""
        stepping = bool(self.tiling.spread(Spread.STEPS))
        scope = Scope(kernel, Loop.TILE | (Loop.STEP if stepping else Loop.NONE))
        for load in self.tiling.held:
            with scope.inside(self.values.loops[load] & Loop.PACK) as body:
                pointer, offset, condition = self._address(body, load, lane=False)
                place = f"slot, {'i' if body is not scope else 0}"
                call = f"fetch({place}, {add(pointer, offset)})"
                if self._overhangs(load):
                    call = f"fetch_within({place}, {add(pointer, offset)}, {self._elements_left(offset)})"
                body.emit(guarded(condition, f"{self._held(body, load)}.{call};"))
        return scope.lines
