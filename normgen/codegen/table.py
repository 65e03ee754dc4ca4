"""A table in shared memory: filled before a gather, flushed after a scatter."""

from math import gcd

from normgen.codegen.places import Places
from normgen.codegen.scope import Scope
from normgen.codegen.text import C_TYPES, add, multiply
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.nest import NO_LOOPS
from normgen.schedule.loop_ir.tiling import round_up


class Table:
    def __init__(self, places: Places, access: Lookup | Write) -> None:
        self.places = places
        self.access = access
        self.buffer = places.space.buffers[access.tensor]
        (self.indexed,) = access.indexed
        first = places.tiling.runs[0]
        # Either the indexed dim is the contiguous one, or each of its positions has a few columns.
        self.columns = None if first is places.tiling.main else first

    def cell(self, scope: Scope, position: str) -> str:
        if self.columns is None:
            return position
        column = multiply(self.places.thread(self.columns), str(self.columns.vector_width))
        return add(
            multiply(position, str(self.columns.width)), column, "j" if self.columns.vector_width > 1 else "0"
        )

    def open(self, scope: Scope) -> None:
        signature, space, buffer = self.places.signature, self.places.space, self.buffer
        dtype = buffer.dtype if isinstance(self.access, Lookup) else space.real
        contiguous = self.columns.dims[0] if self.columns else self.indexed
        vector_width = gcd(16 // max(dtype.size, buffer.dtype.size), space.dims[contiguous].multiple_of)
        vector_width = space.alignment(buffer, [contiguous], vector_width) // buffer.dtype.size
        length, size = space.dims[self.indexed].limit or 0, signature.size(self.indexed)
        if self.columns is None:
            width, rows, shape = round_up(length, vector_width), 1, f"1, int({size})"
        else:
            width, rows, vector_width = self.columns.width, length, gcd(vector_width, self.columns.width)
            shape = f"int({size}), int({signature.size(contiguous)} - {self._first_column(scope)})"
        c_type, taken = C_TYPES[dtype], rows * width * dtype.size
        table = f"table{{({c_type}*)cells, {shape}}}"
        self.places.frame.reserve_shared(f"char* const cells = shared.take({taken});", taken)
        scope.emit(f"const ng::Table<{c_type}, {width}, {vector_width}, THREADS> {table};")
        scope.emit(
            f"table.fill({self._in_memory(scope)});" if isinstance(self.access, Lookup) else "table.clear();"
        )

    def close(self, scope: Scope) -> None:
        if isinstance(self.access, Write):
            scope.emit(f"table.flush({self._in_memory(scope)});")

    def _first_column(self, scope: Scope) -> str:
        assert self.columns is not None
        first = multiply(self.places.blocks.chunk(scope, self.columns), str(self.columns.width))
        return f"{self.places.signature.index}({first})"

    def _in_memory(self, scope: Scope) -> str:
        given = {self.indexed: "0"} | (
            {self.columns.dims[0]: self._first_column(scope)} if self.columns else {}
        )
        pointer = self.places.signature.pointer(self.buffer, written=isinstance(self.access, Write))
        start = add(pointer, self.places.offset(scope, self.buffer, NO_LOOPS, given))
        return f"{start}, {self.places.stride(self.buffer, self.indexed)}"
