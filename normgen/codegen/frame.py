"""What a kernel declares: its arguments and constants, and each of its stages' loops and shared memory."""

from collections.abc import Hashable, Iterable
from functools import reduce

from normgen.codegen.plan import Address, Argument, Keyword, Number
from normgen.codegen.scope import Counter
from normgen.codegen.text import C_TYPES, Names, add, multiply
from normgen.ir.dtypes import DType, Kind
from normgen.schedule.int_expr import IntExpr, times
from normgen.schedule.loop_ir.nest import ROLLED, Loop, Loops, Nest
from normgen.schedule.loop_ir.space import MEMBER, Buffer, Space
from normgen.schedule.loop_ir.tiling import Run, Spread, Tiling, round_up


class KernelSignature:
    """The parameters, constants and identifiers that the stages of one kernel share."""

    def __init__(self, space: Space, wide: bool) -> None:
        self.space = space
        self.names = Names()
        self.index = "ng::i64" if wide else "int"
        self.real = C_TYPES[space.real]
        self.constants: list[str] = []
        self._parameters: list[tuple[str, Argument]] = []
        self._known: dict[Hashable, str] = {}

    def type_of(self, kind: Kind) -> str:
        return {Kind.REAL: self.real, Kind.INT: "ng::i64", Kind.BOOL: "bool"}[kind]

    def name(self, key: Hashable, hint: str) -> str:
        """One identifier for each key, however many scopes define it."""
        if key not in self._known:
            self._known[key] = self.names.fresh(hint)
        return self._known[key]

    def argument(self, c_type: str, hint: str, argument: Argument) -> str:
        if argument not in self._known:
            self._parameters.append((f"{c_type} {self.name(argument, hint)}", argument))
        return self._known[argument]

    def pointer(self, buffer: Buffer, written: bool = False) -> str:
        c_type = f"{'' if written else 'const '}{C_TYPES[buffer.dtype]}*"
        address = Address(buffer.base or buffer.name, times(buffer.offset, buffer.dtype.size))
        name = self.argument(c_type, f"{buffer.name}_ptr", address)
        return f"ng::Nibbles({name})" if buffer.dtype.is_packed else name

    def keyword(self, name: str, kind: Kind) -> str:
        form = "q" if kind is not Kind.REAL else "d" if self.space.real is DType.F64 else "f"
        return self.argument(self.real if kind is Kind.REAL else "ng::i64", name, Keyword(name, form))

    def number(self, expression: IntExpr, hint: str) -> str:
        if isinstance(expression, int):
            return str(expression)
        return self.argument(self.index, hint, Number(expression, "i" if self.index == "int" else "q"))

    def size(self, dim: str) -> str:
        if dim == MEMBER:  # each stage defines it, for the thread's own segment
            return self.name(("size", dim), "members")
        size, plural = self.space.dims[dim].size, dim[0] in ".$" or " " in dim
        if not isinstance(size, int):
            return self.number(size, f"{dim_word(dim)}s" if plural else f"{dim}_size")
        if ("size", dim) not in self._known:
            name = self.name(("size", dim), f"{dim_word(dim)}s" if plural else dim)
            self.constants.append(f"constexpr {self.index} {name} = {size};")
        return self._known["size", dim]

    @property
    def parameters(self) -> list[tuple[str, Argument]]:
        """Pointers, then keywords, then sizes."""
        return sorted(self._parameters, key=lambda entry: (Address, Keyword, Number).index(type(entry[1])))


class Frame:
    """The loop counters and the shared-memory layout of one stage."""

    def __init__(self, signature: KernelSignature, tiling: Tiling, takes_turns: bool) -> None:
        self.signature, self.tiling, self.space = signature, tiling, signature.space
        self.takes_turns = takes_turns  # each block of the grid does the work of several
        self.nest = nest = Nest(tiling)
        self.shared: list[str] = []  # the declarations of what lies in shared memory, in its order there
        self.shared_bytes = 0
        self.counters = {
            loop: self._counter(run, loop)
            for of in (nest.pack_loops, nest.vector_loops)
            for run, loop in of.items()
        }

    def _counter(self, run: Run, loop: Loop) -> Counter:
        if loop == self.nest.pack_loops.get(self.tiling.main):
            return Counter("i", "PACKS")
        if loop == self.nest.vector_loops.get(self.tiling.runs[0]):
            return Counter("j", "VECTOR_WIDTH")
        word = run_word(run.dims)
        if run not in self.tiling.serial_runs or run.spread is Spread.TURNS:
            return Counter(self.signature.name(("counter", run), f"nth_{word}"), str(loop.length))
        bound = self.signature.size(run.dims[0]) if run.vector_width > 1 else str(loop.length)
        return Counter(self.signature.name(("counter", run), word), bound)

    def subscripts(self, loops: Iterable[Loop]) -> str:
        """Of an array with a dimension for each of the unrolled loops."""
        return "".join(f"[{self.counters[loop].name}]" for loop in sorted(set(loops) - ROLLED))

    def dimensions(self, loops: Iterable[Loop]) -> str:
        return "".join(f"[{self.counters[loop].bound}]" for loop in sorted(set(loops) - ROLLED))

    def flat(self, loops: Loops | tuple[Loop, ...]) -> Counter:
        """The place in one flat array for all of them, and its length. A tuple keeps its order."""
        return flattened(
            self.counters[loop] for loop in (loops if isinstance(loops, tuple) else sorted(loops))
        )

    def reserve_shared(self, declaration: str, size: int) -> None:
        """The declaration takes as many bytes from `shared`."""
        self.shared.append(declaration)
        self.shared_bytes += round_up(size, 16)


def flattened(counters: Iterable[Counter]) -> Counter:
    def within(outer: Counter, inner: Counter) -> Counter:
        return Counter(add(multiply(outer.name, inner.bound), inner.name), multiply(outer.bound, inner.bound))

    return reduce(within, counters, Counter("0", "1"))


def dim_word(dim: str) -> str:
    """What a position along the dim is called."""
    return dim.replace("...", "row").lower().strip("$'*")


def run_word(dims: tuple[str, ...]) -> str:
    return "_".join(dim_word(dim) for dim in reversed(dims)) or "element"
