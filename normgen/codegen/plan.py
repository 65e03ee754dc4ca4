"""What the compiler hands to a runtime: kernels, and the steps that launch them."""

from dataclasses import dataclass

from normgen.schedule.int_expr import IntExpr
from normgen.schedule.pattern import Pattern

# Memory that is no tensor of the program.
WORKSPACE = ".workspace"  # `Cost.workspace_bytes` of scratch, private to one call
BAD_INDEX = ".bad_index"  # two i64 in mapped host memory, 16-byte aligned: the index, and its size + 1
WORKSPACE_ALIGNMENT = 256  # bytes; of its start, and of each buffer in it


@dataclass(frozen=True)
class Kernel:
    name: str  # of the `extern "C"` function
    source: str  # includes the headers of `codegen.render.headers()`
    register_capped: bool = (
        False  # its registers are capped so that blocks share an SM, but nothing relies on that
    )


@dataclass(frozen=True)
class Address:
    """A pointer argument: a tensor's first element, WORKSPACE or BAD_INDEX, plus some bytes."""

    base: str
    offset: IntExpr = 0


@dataclass(frozen=True)
class Keyword:
    """A `Param` of the program, passed as the `struct` format "f", "d" or "q"."""

    name: str
    format: str


@dataclass(frozen=True)
class Number:
    """A size or a stride, passed as the `struct` format "i" or "q"."""

    value: IntExpr
    format: str


Argument = Address | Keyword | Number


@dataclass(frozen=True)
class Launch:
    """A launch on a one-dimensional grid of one-dimensional blocks.

    It may start while the kernel before it drains, because every kernel waits before its first access.
    """

    kernel: Kernel
    blocks: IntExpr
    threads: int
    shared_bytes: int  # dynamic; above 48 KB the function must opt in
    arguments: tuple[Argument, ...]
    schedule: str  # in words, for `normgen explain`
    cluster: int = 1  # neighbouring blocks that run together, and reach each other's shared memory


@dataclass(frozen=True)
class Cost:
    launches: int
    moved_bytes: IntExpr  # what the kernels read and write, scratch, zeroing and second reads included
    workspace_bytes: IntExpr
    microseconds: float  # a guess for the target, at the largest sizes that the pattern admits


@dataclass(frozen=True, eq=False)
class Plan:
    """Runs a program on any geometry that fits `pattern`.

    Expressions are over the symbols of `pattern.measure(geometry)` and `int_expr.gpu_symbols`.
    """

    pattern: Pattern
    steps: tuple[Launch, ...]  # in stream order; none if there is nothing to write
    cost: Cost
    # (stored, loaded) tensors that may be the very same view. Any other pair needs a temporary.
    in_place: frozenset[tuple[str, str]]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(step.kernel for step in self.steps))
