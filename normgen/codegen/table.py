"""The gather family's table in shared memory: filled before a gather, flushed after a scatter."""

from math import gcd

from normgen.codegen.places import Places
from normgen.codegen.scope import Scope
from normgen.codegen.text import C_TYPES, add, multiply
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.tiling import round_up


class Table:
    def __init__(self, places: Places, access: Lookup | Write) -> None:
        self.places = places
        self.access = access
        self.buffer = places.space.buffers[access.tensor]
        (self.picked,) = access.picked
        first = places.tiling.runs[0]
        # Either the picked dim is the contiguous one, or each of its positions has a few columns.
        self.columns = None if first is places.tiling.main else first

    def cell(self, scope: Scope, position: str) -> str:
        if self.columns is None:
            return position
        column = multiply(self.places.thread(self.columns), str(self.columns.lanes))
        return add(
            multiply(position, str(self.columns.width)), column, "j" if self.columns.lanes > 1 else "0"
        )

    def open(self, scope: Scope) -> None:
        frame, space, buffer = self.places.frame, self.places.space, self.buffer
        dtype = buffer.dtype if isinstance(self.access, Lookup) else space.real
        contiguous = self.columns.dims[0] if self.columns else self.picked
        lanes = gcd(16 // max(dtype.size, buffer.dtype.size), space.dims[contiguous].multiple_of)
        lanes = space.alignment(buffer, [contiguous], lanes) // buffer.dtype.size
        length, size = space.dims[self.picked].limit or 0, frame.size(self.picked)
        if self.columns is None:
            width, rows, shape = round_up(length, lanes), 1, f"1, int({size})"
        else:
            width, rows, lanes = self.columns.width, length, gcd(lanes, self.columns.width)
            shape = f"int({size}), int({frame.size(contiguous)} - {self._first_column(scope)})"
        memory, c_type = frame.reserve_shared(rows * width * dtype.size), C_TYPES[dtype]
        scope.emit(
            f"const ng::Table<{c_type}, {width}, {lanes}, THREADS> table{{({c_type}*)({memory}), {shape}}};"
        )
        scope.emit(
            f"table.fill({self._in_memory(scope)});" if isinstance(self.access, Lookup) else "table.clear();"
        )

    def close(self, scope: Scope) -> None:
        if isinstance(self.access, Write):
            scope.emit(f"table.flush({self._in_memory(scope)});")

    def _first_column(self, scope: Scope) -> str:
        assert self.columns is not None
        first = multiply(self.places.chunk(scope, self.columns), str(self.columns.width))
        return f"{self.places.frame.index}({first})"

    def _in_memory(self, scope: Scope) -> str:
        given = {self.picked: "0"} | (
            {self.columns.dims[0]: self._first_column(scope)} if self.columns else {}
        )
        pointer = self.places.frame.pointer(self.buffer, written=isinstance(self.access, Write))
        start = add(pointer, self.places.offset(scope, self.buffer, False, given))
        return f"{start}, {self.places.stride(self.buffer, self.picked)}"
