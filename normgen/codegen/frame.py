"""What one kernel declares: its arguments, constants and shared memory."""

from collections.abc import Hashable

from normgen.codegen.plan import Address, Argument, Keyword, Number
from normgen.codegen.text import C_TYPES, Names
from normgen.ir.dtypes import DType, Kind
from normgen.schedule.formula import Formula
from normgen.schedule.space import Buffer
from normgen.schedule.tiling import Tiling, round_up


class Frame:
    def __init__(self, tiling: Tiling, wide: bool) -> None:
        self.tiling = tiling
        self.space = tiling.space
        self.names = Names()
        self.index = "ng::i64" if wide else "int"
        self.real = C_TYPES[self.space.real]
        self.constants: list[str] = []
        self.shared_bytes = 0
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
        return self.argument(c_type, f"{buffer.name}_ptr", Address(buffer.name))

    def keyword(self, name: str, kind: Kind) -> str:
        form = "q" if kind is not Kind.REAL else "d" if self.space.real is DType.F64 else "f"
        return self.argument(self.real if kind is Kind.REAL else "ng::i64", name, Keyword(name, form))

    def number(self, formula: Formula, hint: str) -> str:
        if isinstance(formula, int):
            return str(formula)
        return self.argument(self.index, hint, Number(formula, "i" if self.index == "int" else "q"))

    def size(self, dim: str) -> str:
        size = self.space.dims[dim].size
        if not isinstance(size, int):
            return self.number(size, f"{dim_word(dim)}s" if dim[0] in ".$" else f"{dim}_size")
        if ("size", dim) not in self._known:
            name = self.name(("size", dim), f"{dim_word(dim)}s" if dim[0] in ".$" else dim)
            self.constants.append(f"constexpr {self.index} {name} = {size};")
        return self._known["size", dim]

    def reserve_shared(self, size: int) -> str:
        offset, self.shared_bytes = self.shared_bytes, self.shared_bytes + round_up(size, 16)
        return "ng::shared_memory()" + (f" + {offset}" if offset else "")

    @property
    def parameters(self) -> list[tuple[str, Argument]]:
        """Pointers, then keywords, then sizes."""
        return sorted(self._parameters, key=lambda entry: (Address, Keyword, Number).index(type(entry[1])))


def dim_word(dim: str) -> str:
    """What a position along the dim is called."""
    return dim.replace("...", "row").lower().strip("$'*")
