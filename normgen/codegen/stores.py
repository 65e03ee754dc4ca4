"""Sending values to memory: as whole vectors where they are neighbours, else one by one."""

from normgen.codegen.loads import indexed_coordinates
from normgen.codegen.scope import Scope
from normgen.codegen.sweep import Visitor
from normgen.codegen.table import Table
from normgen.codegen.text import C_TYPES, add, both, guarded
from normgen.codegen.values import Values
from normgen.ir.dtypes import DType
from normgen.ir.nodes import NO_AXES, Reduce
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.nest import NO_LOOPS, iterations


class Stores:
    """Emits the stores and atomics of a stage."""

    def __init__(self, values: Values, table: Table | None) -> None:
        self.values, self.table = values, table
        self.places, self.frame, self.signature, self.nest = (
            values.places,
            values.frame,
            values.signature,
            values.nest,
        )
        self.tiling = self.frame.tiling
        self.closing: list[str] = []  # for the end of the kernel

    def visitor(self, write: Write) -> Visitor:
        frame, values, access = self.frame, self.values, self.nest.access(write)
        if not access.vector:
            return Visitor(access.loops, lambda scope: self._one_element(scope, write))
        name = self.signature.name(("vector", write), f"{write.tensor}_vector")
        moved = values.fits(write.value, access.buffer.dtype)
        c_type = C_TYPES[access.buffer.dtype] if moved else self.signature.type_of(write.value.kind)
        # Loops that lie among those of the vector, and are not of it, make several vectors at once.
        among = [loop for loop in access.loops if loop > min(access.vector) and loop not in access.vector]
        place = frame.flat(access.vector)
        vector = name + frame.subscripts(among)

        def whole_vectors(scope: Scope) -> None:
            with scope.inside(among) as body:
                self._whole_vector(body, write, vector)

        return Visitor(
            access.loops,
            element=lambda scope: scope.emit(f"{vector}[{place.name}] = {values.of(scope, write.value)};"),
            around=min(access.vector),
            before=lambda scope: scope.emit(f"{c_type} {name}{frame.dimensions(among)}[{place.bound}];"),
            after=whole_vectors,
        )

    def _target(self, scope: Scope, write: Write) -> tuple[str, str]:
        """The address, and the condition for touching it."""
        places, access = self.places, self.nest.access(write)
        vector_loops, shared_out = access.loops.difference(access.vector), NO_AXES
        given, valid = indexed_coordinates(self.values, scope, write, {})
        if write in self.tiling.partials:
            assert isinstance(write.value, Reduce)
            shared_out = write.value.over
            given = {dim: places.blocks.part(scope, write.value) for dim in access.buffer.dims - write.domain}
        condition = both(
            places.exists(scope, write.domain, vector_loops),
            places.owns(scope, write.domain, vector_loops, shared_out),
            valid,
        )
        if self.table is not None and write is self.tiling.shared_table:
            return add("table.cells", self.table.cell(scope, *given.values())), condition
        offset = places.offset(scope, access.buffer, vector_loops, given)
        return add(self.signature.pointer(access.buffer, written=True), offset), condition

    def _one_element(self, scope: Scope, write: Write) -> None:
        (address, condition), value = self._target(scope, write), self.values.of(scope, write.value)
        if write.combine == "store":
            scope.emit(guarded(condition, f"ng::store_one({address}, {value});"))
        elif (write.in_runs and write is not self.tiling.shared_table) or self.tiling.keeps_sum_of(write):
            c_type = C_TYPES[self.frame.space.buffers[write.tensor].dtype]
            self._add_up(scope, write, address, condition, f"({c_type})({value})")
        else:
            dtype = self.frame.space.buffers[write.tensor].dtype
            c_type = self.signature.real if write is self.tiling.shared_table else C_TYPES[dtype]
            scope.emit(guarded(condition, f"ng::atomic_{write.combine}({address}, ({c_type})({value}));"))

    def _whole_vector(self, scope: Scope, write: Write, vector: str) -> None:
        tiling, access = self.tiling, self.nest.access(write)
        address, condition = self._target(scope, write)
        if write in self.nest.transposed_stores:
            scope.emit(f"{self._transposer(scope, write)}.store({condition}, {address}, {vector});")
            return
        if dim := tiling.ragged_dim:
            column, width = self.places.coordinate(scope, dim), self.signature.size(dim)
            call = f"ng::store_within<{access.alignment}>({address}, {vector}, {column}, {width})"
        elif write.combine == "store":
            streaming = tiling.streaming and not (access.buffer.temporary or tiling.stage.reads_back(write))
            call = f"ng::store<{access.alignment}{', true' if streaming else ''}>({address}, {vector})"
        elif (
            write.in_runs
            or tiling.keeps_sum_of(write)
            or (tiling.stage.is_pointwise and not (tiling.shared_table or access.buffer.rarely_touched))
        ):
            self._add_up(scope, write, address, condition, vector)
            return
        else:
            call = f"ng::add_to<{access.alignment}>({address}, {vector})"
        scope.emit(guarded(condition, f"{call};"))

    def _add_up(self, scope: Scope, write: Write, address: str, condition: str, value: str) -> None:
        tiling, adder = self.tiling, self._adder(scope, write)
        if tiling.merges_rows and write.in_runs:
            place = f"{condition} ? {address} : nullptr"
            scope.emit(f"{adder}.add_rows<{tiling.thread_stride(tiling.main)}>({place}, {value});")
        else:
            scope.emit(guarded(condition, f"{adder}.add({address}, {value});"))

    def _transposer(self, scope: Scope, write: Write) -> str:
        def declare(home: Scope) -> str:
            name, access = self.signature.names.fresh(f"{write.tensor}_transposer"), self.nest.access(write)
            shape = (
                f"{C_TYPES[access.buffer.dtype]}, {iterations(access.vector)}, THREADS, {access.alignment}"
            )
            self.frame.reserve_shared(
                f"const ng::TransposedStore<{shape}> {name}(shared);", self.nest.transposed_stores[write]
            )
            return name

        return scope.once(("transposer", write), NO_LOOPS, declare)

    def _adder(self, scope: Scope, write: Write) -> str:
        loops = self.nest.adders(write)
        place = self.frame.flat(loops)

        def declare(home: Scope) -> str:
            name, access = self.signature.names.fresh("adder"), self.nest.access(write)
            length = self.frame.flat(access.vector).bound
            total = C_TYPES[access.buffer.dtype]
            own = self.signature.real if access.buffer.dtype is DType.F64 else total
            rest = ", true" if write.combine == "max" else f", false, {total}" if own != total else ""
            several = f"[{place.bound}]" if loops else ""
            home.emit(f"ng::Adder<{own}, {length}, {access.alignment}{rest}> {name}{several};")
            self.closing.append(f"ng::finish_all({name});" if loops else f"{name}.finish();")
            return name

        return scope.once(("adder", write), NO_LOOPS, declare) + (f"[{place.name}]" if loops else "")
