"""Where a thread is: its position in each run and dim, whether that exists, and its offset in a buffer.

Positions are those of a vector's first element, but along the loops in `vector_loops`.
"""

from collections.abc import Mapping
from functools import reduce as fold
from math import gcd

from normgen.codegen.blocks import Blocks
from normgen.codegen.frame import dim_word, run_word
from normgen.codegen.plan import Number
from normgen.codegen.scope import Scope
from normgen.codegen.text import add, both, grouped, guarded, multiply
from normgen.ir.nodes import NO_AXES, Axes
from normgen.schedule.int_expr import IntExpr, Operation, ceil_div, same_product, times
from normgen.schedule.loop_ir.nest import NO_LOOPS, Loops
from normgen.schedule.loop_ir.space import MEMBER, STARTS, Buffer
from normgen.schedule.loop_ir.tiling import Run, Spread, Stretch


class Places:
    """C expressions for a thread's coordinates, offsets and masks."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.frame, self.signature = blocks, blocks.frame, blocks.signature
        self.tiling, self.nest, self.space = blocks.tiling, blocks.frame.nest, blocks.frame.space

    def thread(self, run: Run) -> str:
        if run.threads == 1:
            return "0"
        stride = self.tiling.thread_stride(run)
        text = "threadIdx.x" if stride == 1 else f"threadIdx.x / {stride}"
        return text if stride * run.threads == self.tiling.threads else f"{text} % {run.threads}"

    def _element(self, run: Run, vector_loops: Loops) -> str:
        loop = self.nest.vector_loops.get(run)
        return self.frame.counters[loop].name if loop and loop in vector_loops else "0"

    def position(self, scope: Scope, run: Run, vector_loops: Loops = NO_LOOPS) -> str:
        chunk, within = self.blocks.chunk(scope, run), multiply(self.thread(run), str(run.vector_width))
        if self.tiling.aligns_rows and run.spread is Spread.PERSISTENT:
            group = multiply(f"{grouped(chunk)} / VECTOR_WIDTH", str(run.threads))
            start = f"{multiply(add(group, within), 'VECTOR_WIDTH')} + {grouped(chunk)} % VECTOR_WIDTH"
        elif run.stretch is Stretch.STEPS:
            share = add(multiply(self.blocks.rank(scope), str(run.threads)), self.thread(run))
            share = f"{self.signature.index}({share})"
            start = multiply(
                add(multiply(share, self.blocks.steps), "step"), str(run.packs * run.vector_width)
            )
        else:
            within = multiply(within, str(run.packs)) if run.stretch is Stretch.PACKS else within
            start = add(multiply(chunk, str(run.width)), within)
        loops, word = self.nest.around(run), run_word(run.dims)
        word = f"padded_{word}" if self.tiling.ragged_dim in run.dims else word
        if pack := self.nest.pack_loops.get(run):
            apart = run.threads if run.stretch is Stretch.VECTOR else 1
            start = self.blocks.define(scope, ("start", run), f"first_{word}", loops - {pack}, start)
            start = add(start, multiply(self.frame.counters[pack].name, str(run.vector_width * apart)))
        return add(
            self.blocks.define(scope, ("position", run), word, loops, start), self._element(run, vector_loops)
        )

    def find_members(self, scope: Scope) -> None:
        """Defines where the thread's segment starts, the count of its rows, and the steps that they take."""
        signature, segment, bounds = self.signature, self.space.segment_dim, self.space.buffers[STARTS]
        start = add(signature.pointer(bounds), self.offset(scope, bounds, NO_LOOPS))
        first, count = self._first_row, signature.size(MEMBER)
        width, owner = self.tiling.main.width, self.tiling.thread_stride(self.nest.run_of[segment])
        scope.emit(
            f"int {first} = 0, {count} = 0;",
            guarded(self.exists(scope, bounds.dims), f"ng::find_members({start}, {first}, {count});"),
            f"const int {self.blocks.steps} = ng::steps_in_warp<{owner}>(({count} + {width - 1}) / {width});",
        )
        for dim in bounds.dims - {segment}:  # bounds count through the whole batch
            average = self.space.dims[MEMBER].size
            assert isinstance(average, Operation), "the rows, divided by the segments"
            scope.emit(
                f"{first} -= {multiply(self.coordinate(scope, dim), signature.number(average.left, 'rows'))};"
            )

    @property
    def _first_row(self) -> str:
        return self.signature.name("first row of a segment", "first_row")

    def extent(self, dims: tuple[str, ...]) -> str:
        """With the padding of ragged rows."""
        if self.tiling.ragged_dim in dims:
            padded = self.signature.number(self.tiling.size(dims[:1]), f"padded_{dim_word(dims[0])}_size")
            return multiply(padded, self.extent(dims[1:]))
        return fold(multiply, map(self.signature.size, dims), "1")

    def coordinate(self, scope: Scope, dim: str, vector_loops: Loops = NO_LOOPS) -> str:
        run = self.nest.run_of[dim]
        vector_dims = self.tiling.vector_dims(run)
        by_element = dim in vector_dims and self.nest.vector_loops[run] in vector_loops
        if by_element and len(vector_dims) == 1:
            return add(self.coordinate(scope, dim), self._element(run, vector_loops))
        vector_loops, place = (
            frozenset({self.nest.vector_loops[run]}) if by_element else NO_LOOPS,
            run.dims.index(dim),
        )
        text, loops = self._quotient(scope, run, place, vector_loops), self.nest.around(run) | vector_loops
        if dim != run.dims[-1]:
            text += f" - {multiply(self._quotient(scope, run, place + 1, vector_loops), self.extent((dim,)))}"
        if dim == self.tiling.ragged_dim:
            text += f" - {self._overhang(scope)}"
            loops = self.nest.of(frozenset({dim})) - self.nest.all_vector_loops
        elif len(run.dims) == 1:
            return text
        return self.blocks.define(scope, ("coordinate", dim, vector_loops), dim_word(dim), loops, text)

    def _overhang(self, scope: Scope) -> str:
        """How far before its row a ragged row's first vector starts."""
        tiling, dim = self.tiling, self.tiling.runs[0].dims[0]
        if tiling.keeps_columns:
            row = self.blocks.worker(scope) if tiling.aligns_rows else f"int({self.thread(tiling.runs[1])})"
            return f"{row} % VECTOR_WIDTH * {self.signature.size(dim)} % VECTOR_WIDTH"
        start = self.offset(scope, tiling.stage.streams[0], NO_LOOPS, {dim: "0"})
        return f"({grouped(start)} & (VECTOR_WIDTH - 1))"

    def _quotient(self, scope: Scope, run: Run, count: int, vector_loops: Loops) -> str:
        """The position in the run, counted in whole runs of its first `count` dims."""
        if count == 0:
            return self.position(scope, run, vector_loops)
        text, size = self.position(scope, run), self.tiling.size(run.dims[:count])
        # Elements that must agree get the same text, so that what they load is loaded once.
        span = gcd(self.space.divisor(size), run.vector_width)
        vector_loops = vector_loops if span < run.vector_width else NO_LOOPS
        if vector_loops:
            element = self._element(run, vector_loops)
            text = add(text, element if span == 1 else f"{element} / {span} * {span}")
        if self.signature.index != "int":
            text = f"{grouped(text)} / {grouped(self.extent(run.dims[:count]))}"
        elif isinstance(size, int):
            text = f"unsigned({text}) / {grouped(self.extent(run.dims[:count]))}"
        else:
            inverse, hint = Number(ceil_div(2**62, size), "q"), f"per_{run_word(run.dims[:count])}"
            text = f"ng::quotient({text}, {self.signature.argument('ng::i64', hint, inverse)})"
        key, word = ("quotient", run, count, vector_loops), run_word(run.dims[count:])
        return self.blocks.define(scope, key, word, self.nest.around(run) | vector_loops, text)

    def offset(
        self, scope: Scope, buffer: Buffer, vector_loops: Loops, given: Mapping[str, str] | None = None
    ) -> str:
        """In elements, as one term, so it is widened once. `given` overrides the thread's coordinates."""
        given = given or {}
        if MEMBER in buffer.dims:
            row = add(self._first_row, self.coordinate(scope, MEMBER))
            given = {**given, self.space.segment_dim: "0", MEMBER: row}
        terms = [
            multiply(grouped(text), self.stride(buffer, dim)) for dim, text in given.items() if text != "0"
        ]
        for run in reversed(self.tiling.all_runs):
            dims = [dim for dim in run.dims if dim in buffer.dims and dim not in given]
            is_whole = len(dims) == len(run.dims) > 0 and self.tiling.ragged_dim not in dims
            if is_whole and self.space.is_dense(buffer, run.dims):
                terms.append(multiply(self.position(scope, run, vector_loops), self.stride(buffer, dims[0])))
            else:
                terms += [
                    multiply(self.coordinate(scope, d, vector_loops), self.stride(buffer, d))
                    for d in dims[::-1]
                ]
        return grouped(add(*terms)) if sum(term != "0" for term in terms) > 1 else add(*terms)

    def stride(self, buffer: Buffer, dim: str) -> str:
        stride = buffer.strides[dim]
        dense: IntExpr = 1
        names: list[str] = []
        for inner in buffer.strides:
            if same_product(dense, stride):
                return fold(multiply, map(self.signature.size, names), "1")
            if inner == MEMBER:  # its size in a kernel is not the one that strides count with
                break
            dense = times(dense, self.space.dims[inner].size)
            names.append(inner)
        return self.signature.number(stride, f"{buffer.name}_{dim_word(dim)}_stride")

    # ---- Masks: the one place that knows about padding. ----

    def exists(self, scope: Scope, dims: Axes, vector_loops: Loops = NO_LOOPS) -> str:
        """Whether the thread's element lies inside the dims. Only a ragged vector may do so in part."""
        tiling, conditions = self.tiling, []
        if tiling.active_threads < tiling.threads:
            conditions.append(f"threadIdx.x < {tiling.active_threads}")
        for run in tiling.all_runs:
            is_row = run.dims == (tiling.ragged_dim,)
            if not (dims.isdisjoint(run.dims) or self._fits_exactly(run) or is_row):
                conditions.append(
                    self._below(run, self.position(scope, run), self.extent(run.dims), run.dims)
                )
        if (dim := tiling.ragged_dim) in dims:
            conditions += self._in_ragged_row(scope, tiling.runs[0], dim, vector_loops)
        return both(*conditions)

    def _below(self, run: Run, position: str, extent: str, dims: tuple[str, ...]) -> str:
        size, per_pack = self.space.size(dims), run.threads * run.vector_width
        if isinstance(size, int) and run.spread is Spread.WHOLE and run.packs > 1 and size >= per_pack:
            pack = self.frame.counters[self.nest.pack_loops[run]].name
            return (
                f"({pack} < {size // per_pack} || {position} < {extent})"  # lets the compiler drop the test
            )
        return f"{position} < {extent}"

    def _in_ragged_row(self, scope: Scope, run: Run, dim: str, vector_loops: Loops) -> list[str]:
        column, size = self.coordinate(scope, dim, vector_loops), self.signature.size(dim)
        if self.nest.vector_loops[run] not in vector_loops:
            return [self._below(run, column, size, (dim,))]
        if self.tiling.keeps_columns and run.packs > 1:
            return [f"(i > 0 || {column} >= 0)", self._below(run, column, size, (dim,))]
        loops, start = (
            self.nest.of(frozenset({dim})) - self.nest.all_vector_loops,
            self.coordinate(scope, dim),
        )
        inside = self.blocks.define(
            scope,
            ("inside",),
            "elements_inside",
            loops,
            f"ng::elements_inside<VECTOR_WIDTH>({start}, {size})",
        )
        return [f"({inside} >> j & 1)"]

    def _fits_exactly(self, run: Run) -> bool:
        size = self.tiling.size(run.dims)
        if self.tiling.keeps_columns or MEMBER in run.dims:
            return False
        if run.spread is Spread.WHOLE:
            return size == run.width
        if run.spread is Spread.TEAM:  # its blocks are counted for the largest size of the class
            return size == times(self.tiling.team, run.width)
        uneven = run.spread is Spread.STEPS and self.tiling.team != 1
        return not uneven and self.space.divisor(size) % run.width == 0

    def owns(self, scope: Scope, dims: Axes, vector_loops: Loops, shared_out: Axes = NO_AXES) -> str:
        """Selects one of the threads that have the same element of the dims.

        Along `shared_out`, each block has a result of its own.
        """
        conditions = []
        for run in self.tiling.all_runs:
            if not dims.isdisjoint(run.dims):
                conditions += [
                    f"{self.coordinate(scope, dim, vector_loops)} == 0" for dim in run.dims if dim not in dims
                ]
            elif run in self.tiling.runs:
                parts = [self.thread(run)]
                if shared_out.isdisjoint(run.dims):
                    parts.append(self.blocks.start(scope, run))
                conditions += [f"{part} == 0" for part in parts if part != "0"]
        return both(*conditions)
