"""Bringing a thread's elements into registers: from global memory, from prefetch slots, or from a table."""

from collections.abc import Hashable, Mapping
from functools import partial, reduce

from normgen.codegen.frame import flattened
from normgen.codegen.scope import Counter, Scope
from normgen.codegen.table import Table
from normgen.codegen.text import C_TYPES, add, both, grouped, guarded, multiply
from normgen.codegen.values import Values
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Const, Index, Load, Map, Node
from normgen.ir.primitives import PRIMITIVES, Helper, apply
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.nest import NO_LOOPS, ROLLED, STEP, TILE, Loop, Loops, iterations
from normgen.schedule.loop_ir.positions import start_and_shift, with_one_shift
from normgen.schedule.loop_ir.stage import Read
from normgen.schedule.loop_ir.tiling import Spread
from normgen.schedule.loop_ir.windows import Window


def indexed_coordinates(
    values: Values, scope: Scope, access: Lookup | Write, shifts: Mapping[str, int]
) -> tuple[dict[str, str], str]:
    """The computed coordinates of a gather or scatter, with `shifts` added, and whether all are in range."""
    signature, coordinates, conditions = values.signature, {}, []
    for dim, position in zip(access.indexed, access.positions, strict=True):
        position = with_one_shift(apply("add", position, shifts[dim])) if dim in shifts else position
        text = values.position(scope, position)
        is_typed = signature.index == "int" and values.is_short(position)
        coordinates[dim] = text if is_typed else f"{signature.index}({text})"
        conditions.append(f"ng::in_range({text}, {signature.size(dim)})")
    return coordinates, both(*conditions)


class Loads:
    """A read lies in an array of packs. A pack has its vector, or else its innermost vector loop."""

    def __init__(self, values: Values, table: Table | None) -> None:
        self.values, self.table = values, table
        self.places, self.frame, self.signature, self.nest = (
            values.places,
            values.frame,
            values.signature,
            values.nest,
        )
        self.tiling = self.frame.tiling
        self.last_use = False  # whether no later phase reads what is loaded now
        values.readers[Load] = values.readers[Lookup] = self._element

    def _packed(self, read: Read) -> tuple[Loop, ...]:
        access = self.nest.access(read)
        return access.vector or tuple(sorted(access.loops & self.nest.all_vector_loops)[-1:])

    def _spread(self, read: Read) -> Loops:
        """The loops over its packs."""
        return self.nest.access(read).loops.difference(self._packed(read), ROLLED)

    def _pieces(self, scope: Scope, read: Lookup, window: Window) -> list[str]:
        """The packs of a window. Gathers that differ by a shift share them, and so does a plain load."""
        places, nest = dict(zip(read.indexed, read.positions, strict=True)), self.nest
        start, shift = start_and_shift(places.pop(window.indexed))
        whole = read.with_operands(*(places.get(dim, start or Const(0)) for dim in read.indexed)).plainest()
        names = []
        for piece in window.pieces:
            at = piece * window.length - window.first  # from the first element's position
            is_own = at + shift == 0 and window.length == iterations(nest.access(read).vector)
            if is_own and isinstance(whole, Load) and nest.access(whole).vector == nest.access(read).vector:
                names.append(self._packs(scope, whole))
            else:
                key, needs = ("piece", whole, window.dims, window.length, at + shift), self.values.loops(read)
                names.append(scope.once(key, needs & ROLLED, partial(self._load_piece, key, read, at)))
        return names

    def _load_piece(self, key: Hashable, read: Lookup, at: int, scope: Scope) -> str:
        access, spread = self.nest.access(read), self._spread(read)
        assert access.window is not None
        name, window = self.signature.name(key, read.tensor.removeprefix("saved.")), access.window
        with scope.inside(spread) as body, body.at_first(access.vector) as first:
            c_type = f"ng::Pack<{C_TYPES[access.buffer.dtype]}, {window.length}>"
            scope.emit(f"{c_type} {name}{self.frame.dimensions(spread)} = {{}};")
            pointer, offset, condition = self._address(first, read, {window.indexed: at})
            pack = name + self.frame.subscripts(spread)
            first.emit(guarded(condition, f"{pack}.load<{access.alignment}>({add(pointer, offset)});"))
        return name

    def _offset(self, node: Node) -> str:
        """Within a window, by the counters of the vector loops."""
        if isinstance(node, Index):
            return self.frame.counters[self.nest.vector_loops[self.nest.run_of[node.axis]]].name
        if not isinstance(node, Map):
            assert isinstance(node, Const)
            return str(node.value)
        form, operands = PRIMITIVES[node.function].cuda, [self._offset(operand) for operand in node.operands]
        if isinstance(form, Helper):
            return f"ng::{form.name}<int>({', '.join(operands)})"
        return form.format(*map(grouped, operands))

    def _element(self, scope: Scope, node: Node) -> str:
        assert isinstance(node, Load | Lookup)
        read, counters = self.tiling.stage.source_of(node), dict(self.frame.counters)
        if isinstance(node, Lookup) and read is not node:
            for dim, position in zip(node.indexed, node.positions, strict=True):
                loop = self.nest.vector_loops[self.nest.run_of[dim]]
                at = f"ng::index_within({self.values.of(scope, position, Kind.INT)}, {counters[loop].bound})"
                counters[loop] = Counter(at, counters[loop].bound)
        place = "".join(f"[{counters[loop].name}]" for loop in sorted(self._spread(read)))
        if isinstance(read, Lookup) and (window := self.nest.access(read).window):
            moved = with_one_shift(apply("sub", window.offset, window.pieces[0] * window.length))
            element, packs = self._offset(moved), [pack + place for pack in self._pieces(scope, read, window)]
        else:
            element = flattened(counters[loop] for loop in self._packed(read)).name
            packs = [self._packs(scope, read) + place]
        text = f"ng::across({element}, {', '.join(packs)})" if packs[1:] else f"{packs[0]}[{element}]"
        return self.values.as_computed(text, self.frame.space.buffers[read.tensor].dtype)

    def ensure(self, scope: Scope, read: Read) -> None:
        """Loads what the read needs, unless it is there already."""
        if isinstance(read, Lookup) and (window := self.nest.access(read).window):
            self._pieces(scope, read, window)
        else:
            self._packs(scope, read)

    def _packs(self, scope: Scope, read: Read) -> str:
        return scope.once(
            ("packs", read), self.values.loops(read) & ROLLED, lambda home: self._load(home, read)
        )

    def _load(self, scope: Scope, read: Read) -> str:
        access, spread = self.nest.access(read), self._spread(read)
        name = self.signature.name(("packs", read), read.tensor.removeprefix("saved."))
        c_type = f"ng::Pack<{C_TYPES[access.buffer.dtype]}, {self.frame.flat(self._packed(read)).bound}>"
        prefetched = (
            self._prefetched(scope, read)
            if isinstance(read, Load) and read in self.tiling.prefetched
            else None
        )
        if prefetched and not spread and not self.tiling.pinned:
            scope.emit(f"const {c_type} {name} = {prefetched}.get(slot, 0);")
            return name
        pack, place = name + self.frame.subscripts(spread), self.frame.flat(spread).name
        with scope.inside(spread) as body:
            scope.emit(f"{c_type} {name}{self.frame.dimensions(spread)} = {{}};")
            if prefetched and self.tiling.pinned:
                direct = self._whole_pack(body, read, pack)
                body.emit(
                    f"if (step < prefetched_steps) {pack} = {prefetched}.get(step, {place});",
                    f"else {direct}",
                )
            elif prefetched:
                body.emit(f"{pack} = {prefetched}.get(slot, {place});")
            elif access.vector or not (self._packed(read) or self._is_special(read)):
                body.emit(self._whole_pack(body, read, pack))
            else:
                with body.inside(self._packed(read)) as inner:
                    self._one_element(inner, read, pack)
        return name

    def _is_special(self, read: Read) -> bool:
        return isinstance(read, Lookup) and (read.counts or read is self.tiling.shared_table)

    def _address(self, scope: Scope, read: Read, shifts: Mapping[str, int] = {}) -> tuple[str, str, str]:
        """The pointer, the offset, and the condition for touching it."""
        access = self.nest.access(read)
        vector_loops, given, valid = access.loops.difference(access.vector), dict[str, str](), "true"
        if isinstance(read, Lookup):
            given, valid = indexed_coordinates(self.values, scope, read, shifts)
        condition = both(self.places.exists(scope, read.axes, vector_loops), valid)
        if self.table is not None and read is self.tiling.shared_table:
            return "table.cells", self.table.cell(scope, *given.values()), condition
        pointer = self.signature.pointer(access.buffer, written=isinstance(read, Lookup) and read.counts)
        return pointer, self.places.offset(scope, access.buffer, vector_loops, given), condition

    def _elements_left(self, read: Read, offset: str) -> str | None:
        """For a ragged vector, which may reach past the end of its tensor."""
        if not (self.tiling.ragged and self.nest.access(read).vector):
            return None
        return f"{reduce(multiply, map(self.signature.size, self.tiling.stage.order))} - ({offset})"

    def _whole_pack(self, scope: Scope, read: Read, pack: str) -> str:
        pointer, offset, condition = self._address(scope, read)
        address, alignment = add(pointer, offset), self.nest.access(read).alignment
        if left := self._elements_left(read, offset):
            return guarded(condition, f"{pack}.load_within<{alignment}>({address}, {left});")
        last = ", true" if self.last_use and self.tiling.stage.is_streamed(read) else ""
        return guarded(condition, f"{pack}.load<{alignment}{last}>({address});")

    def _one_element(self, scope: Scope, read: Read, pack: str) -> None:
        pointer, offset, condition = self._address(scope, read)
        element = self.frame.flat(self._packed(read)).name
        if isinstance(read, Lookup) and read.counts:
            statement = f"{pack}.word[{element}] = ng::atomic_add({add(pointer, offset)}, 1);"
        else:
            statement = f"{pack}.load_element({element}, {add(pointer, offset)});"
        scope.emit(guarded(condition, statement))

    def _prefetched(self, scope: Scope, load: Load) -> str:
        def declare(home: Scope) -> str:
            tiling, access = self.tiling, self.nest.access(load)
            name = self.signature.name(
                ("prefetched", load), f"{load.tensor.removeprefix('saved.')}_prefetched"
            )
            vector_width, packs = iterations(access.vector), iterations(self._spread(load))
            shape = f"{C_TYPES[access.buffer.dtype]}, {vector_width}, {packs}, THREADS, {access.alignment}"
            shape += "" if tiling.stage.is_streamed(load) or access.alignment < VECTOR_BYTES else ", true"
            size = tiling.depth * tiling.threads * self.nest.slot_bytes(load)
            self.frame.reserve_shared(f"const ng::Prefetched<{shape}> {name}(shared, DEPTH);", size)
            return name

        return scope.once(("prefetched", load), NO_LOOPS, declare)

    def prefetch(self, kernel: Scope) -> list[str]:
        """The body of the function that starts the prefetched loads of one tile, or of one step of it."""
        scope = kernel.child(TILE, STEP) if self.tiling.spread(Spread.STEPS) else kernel.child(TILE)
        for load in self.tiling.prefetched:
            with scope.inside(self._spread(load)) as body:
                pointer, offset, condition = self._address(body, load)
                arguments = f"slot, {self.frame.flat(self._spread(load)).name}, {add(pointer, offset)}"
                left = self._elements_left(load, offset)
                last = ", is_last_read" if self.tiling.evicts else ""
                call = f"fetch_within({arguments}, {left}{last})" if left else f"fetch({arguments}{last})"
                body.emit(guarded(condition, f"{self._prefetched(body, load)}.{call};"))
        return scope.lines
