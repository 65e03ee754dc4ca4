"""The class of geometries that one set of kernels serves.

A pattern keeps what kernel text depends on (model sizes, memory order, alignment, rough batch sizes) and
leaves the rest as symbols, so that a new batch size finds the kernels of the last one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from math import gcd, prod

from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, Concat, Gather, Index, Reduce, Size, Split, is_map
from normgen.ir.program import Program
from normgen.schedule.geometry import MAX_VECTOR_WIDTH, VECTOR_BYTES, Geometry
from normgen.schedule.int_expr import IntExpr, evaluate, times

# Offsets and positions are 32-bit below this, which leaves room for the padding of a last tile.
NARROW_LIMIT = 2**30
# What a schedule assumes of a size that may be anything.
_TYPICAL_SIZE = 4096
# A small size that breaks up vectors (a 7x7 map) is compiled in, so that vectors can run across it.
_SMALL_SIZE = 256
# So is one that a thread reduces by itself, since padding it would cost registers.
_SHORT_STACK = 16
# A tensor with so many times fewer elements than another is not worth a pattern for each alignment.
_MUCH_SMALLER = 8


@dataclass(frozen=True)
class Dim:
    """An axis, or a part of a group that cannot be merged with its neighbours."""

    name: str  # the axis, with `#n` after it for the parts of a group
    axis: str
    size: IntExpr  # a number, or the symbol for it
    typical: int
    limit: int | None  # the size is at most this
    multiple_of: int

    def admits(self, size: int) -> bool:
        if isinstance(self.size, int):
            return size == self.size
        return 0 < size <= (self.limit or size) and size % self.multiple_of == 0


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie. Dims of size one are left out."""

    tensor: str
    strides: tuple[tuple[str, IntExpr], ...]  # by dim, innermost first; broadcast dims (0) come last
    alignment: int  # of the address, in bytes


@dataclass(frozen=True)
class Pattern:
    """The sizes, layouts and alignments that one plan's kernels assume."""

    dims: tuple[Dim, ...]
    layouts: tuple[Layout, ...]
    # Strides that are symbols: (symbol, tensor, dim, a number that divides it).
    free_strides: tuple[tuple[str, str, str, int], ...]
    wide: bool  # offsets need 64 bits
    deterministic: bool
    # More that is known of some of `dims`. It stands apart, as the names of tuning results spell those out.
    refined: tuple[Dim, ...] = ()

    def measure(self, geometry: Geometry) -> dict[str, int] | None:
        """The value of each symbol, or None if the geometry does not fit."""
        merged = _merge_groups(geometry, [layout.tensor for layout in self.layouts], self._axes())
        if merged.sizes.keys() != {dim.name for dim in self.dims} or (merged.wide and not self.wide):
            return None
        symbols: dict[str, int] = {}
        for dim in self.dims:
            size = merged.sizes[dim.name]
            if not dim.admits(size):
                return None
            if isinstance(dim.size, str):
                symbols[dim.size] = size
        if not all(dim.admits(merged.sizes[dim.name]) for dim in self.refined):
            return None
        for symbol, tensor, name, multiple_of in self.free_strides:
            symbols[symbol] = merged.strides[tensor][name] if merged.sizes[name] > 1 else 0
            if symbols[symbol] % multiple_of:
                return None
        for layout in self.layouts:
            strides = merged.strides[layout.tensor]
            if geometry.alignment[layout.tensor] % layout.alignment or any(
                merged.sizes[name] > 1 and strides[name] != evaluate(stride, symbols)
                for name, stride in layout.strides
            ):
                return None
        return symbols

    def _axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim.axis for dim in self.dims))


def classify(program: Program, geometry: Geometry, deterministic: bool = False) -> Pattern:
    """The pattern that a call compiles for."""
    # Knowing nothing of the batch axes is what makes a row's bits independent of them.
    unknown = program.batch_axes if deterministic else NO_AXES
    return _describe(program, geometry, unknown, deterministic, aligned=False)


def cover(program: Program, geometry: Geometry, unknown: Axes, deterministic: bool = False) -> list[Pattern]:
    """Patterns, fastest first, that together fit the geometry with any non-zero size of `unknown` axes.

    Give those axes a multiple of 8 in `geometry`: its strides show the memory order and the best alignment.
    """
    if not unknown:
        return [classify(program, geometry, deterministic)]
    unknown |= program.batch_axes if deterministic else NO_AXES
    fast = _describe(program, geometry, unknown, deterministic, aligned=not deterministic)
    general = _describe(program, geometry, unknown, deterministic, aligned=False)
    return list(dict.fromkeys([fast, replace(general, wide=True)]))


@dataclass(frozen=True)
class _Merged:
    axis_of: dict[str, str]
    sizes: dict[str, int]
    strides: dict[str, dict[str, int]]
    wide: bool


def _merge_groups(geometry: Geometry, tensors: list[str], axes: tuple[str, ...]) -> _Merged:
    """Makes each group as few dims as its strides allow, and at least one."""
    axis_of: dict[str, str] = {}
    sizes: dict[str, int] = {}
    strides: dict[str, dict[str, int]] = {tensor: {} for tensor in tensors}
    for axis in axes:
        extents = geometry.extents[axis]
        steps = {t: geometry.strides[t][axis] for t in tensors if axis in geometry.strides[t]}
        parts: list[tuple[int, dict[str, int]]] = []
        for position, size in enumerate(extents):
            step = {tensor: steps[tensor][position] for tensor in steps}
            if size == 1:
                continue
            if parts and all(parts[-1][1][tensor] == step[tensor] * size for tensor in step):
                size *= parts.pop()[0]
            parts.append((size, step))
        if not parts or 0 in extents:
            parts = [(prod(extents), dict.fromkeys(steps, 0))]
        for number, (size, step) in enumerate(parts):
            name = axis if len(parts) == 1 else f"{axis}#{number}"
            axis_of[name], sizes[name] = axis, size
            for tensor in step:
                strides[tensor][name] = step[tensor]
    reach = [sum(abs(step) * (sizes[name] - 1) for name, step in of.items()) for of in strides.values()]
    counts = [prod(sizes[name] for name in of) for of in strides.values()]
    return _Merged(axis_of, sizes, strides, max([*reach, *counts, 0]) >= NARROW_LIMIT)


def _describe(
    program: Program, geometry: Geometry, unknown: Axes, deterministic: bool, aligned: bool
) -> Pattern:
    merged = _merge_groups(geometry, list(program.tensors), program.axes)
    # Dims along which some tensor with several dims is contiguous: there, divisibility buys vectors.
    widest = max((len(tensor.axes) for tensor in program.tensors.values()), default=0)
    contiguous = {
        name
        for tensor in program.tensors.values()
        for name, step in merged.strides[tensor.name].items()
        if step == 1 and len(tensor.axes) == widest
    }
    leading = {tensor.axes[0] for tensor in program.tensors.values() if len(tensor.axes) == widest > 0}
    dims: dict[str, Dim] = {}
    for number, (name, size) in enumerate(merged.sizes.items()):
        axis, symbol = merged.axis_of[name], f"size{number}"
        odd_and_small = name in contiguous and axis not in leading and size < _SMALL_SIZE and size % 8 != 0
        if axis in unknown and size > 0 and not (deterministic and axis in program.model_axes):
            multiple_of = gcd(size, VECTOR_BYTES // 2) if aligned and name in contiguous else 1
            dims[name] = Dim(name, axis, symbol, _TYPICAL_SIZE, None, multiple_of)
        elif size <= 1 or axis in program.model_axes or odd_and_small:
            dims[name] = Dim(name, axis, size, size, size, max(size, 1))
        else:
            limit = 1 << (size - 1).bit_length()
            dims[name] = Dim(
                name, axis, symbol, limit, limit, gcd(size, VECTOR_BYTES // 2) if name in contiguous else 1
            )

    layouts: list[Layout] = []
    free: list[tuple[str, str, str, int]] = []
    for tensor in program.tensors.values():
        steps = {
            name: step for name, step in merged.strides[tensor.name].items() if dims[name].size not in (0, 1)
        }
        vector_width = VECTOR_BYTES // tensor.dtype.size
        strides: list[tuple[str, IntExpr]] = []
        dense: IntExpr = 1  # the stride that the next dim has if the tensor has no gap there
        dense_step, dense_multiple = 1, 1
        for name in sorted(steps, key=lambda name: (steps[name] == 0, abs(steps[name]))):
            dim, step = dims[name], steps[name] if merged.sizes[name] > 1 else dense_step
            stride: IntExpr = dense if step == dense_step else 0
            # Rows of whole vectors take any aligned stride: a slice runs the kernels of a dense tensor.
            any_aligned = dim.limit is None and dense_multiple % vector_width == 0
            if step != 0 and (step != dense_step or any_aligned):
                stride, dense_multiple = f"stride{len(free)}", gcd(step, vector_width)
                free.append((stride, tensor.name, name, dense_multiple))
            strides.append((name, stride))
            if step != 0:
                dense, dense_step = times(stride, dim.size), step * merged.sizes[name]
                dense_multiple *= dim.multiple_of
        layouts.append(Layout(tensor.name, tuple(strides), geometry.alignment[tensor.name]))
    refined = {
        dim.name: dim
        for tensor, layout in zip(program.tensors.values(), layouts, strict=True)
        if len(tensor.axes) == widest
        for dim in _completing(
            layout, MAX_VECTOR_WIDTH * 2 // max(tensor.dtype.size, 2), dims, merged.sizes, leading
        )
    }
    for name in _in_vectors(program, merged) - contiguous - refined.keys():
        if isinstance(dims[name].size, str) and dims[name].limit:
            refined[name] = replace(dims[name], multiple_of=gcd(merged.sizes[name], VECTOR_BYTES // 2))
    for name in (*_short_stacks(program, dims), *_in_ratios(program, dims), *_twins(program, dims, merged)):
        size = merged.sizes[name]
        refined[name] = Dim(name, dims[name].axis, size, size, size, size)
    return Pattern(
        tuple(dims.values()), tuple(layouts), tuple(free), merged.wide, deterministic, tuple(refined.values())
    )


def _in_vectors(program: Program, merged: _Merged) -> set[str]:
    """The dims along which a large tensor of any rank is contiguous, and those that they index or join."""
    counts = {tensor: prod(map(merged.sizes.__getitem__, steps)) for tensor, steps in merged.strides.items()}
    large = [tensor for tensor, count in counts.items() if count * _MUCH_SMALLER > max(counts.values())]
    names = {name for tensor in large for name, step in merged.strides[tensor].items() if step == 1}
    names |= {axis for axis, other in _renamed(program) if other in names} & merged.sizes.keys()
    for node in walk(program.stores.values()):
        if isinstance(node, Split | Concat) and node.sum.whole[-1] in names:
            names |= {term[-1] for term in node.sum.terms if term} & merged.sizes.keys()
    return names


def _in_ratios(program: Program, dims: dict[str, Dim]) -> list[str]:
    """The dims of a quotient of sizes that an index is divided by, such as the heads that share a key."""
    nodes = walk(program.stores.values())
    divisors = (node.operands[1] for node in nodes if is_map(node, "floor_div", "remainder") and node.axes)
    ratios = [divisor for divisor in divisors if is_map(divisor, "floor_div") and not divisor.axes]
    axes = NO_AXES.union(*(node.of for node in walk(ratios) if isinstance(node, Size)))
    return [dim.name for dim in dims.values() if dim.axis in axes and isinstance(dim.size, str) and dim.limit]


def _renamed(program: Program) -> list[tuple[str, str]]:
    """Each axis that is gathered at the plain index of another, with that one."""
    gathers = (node for node in walk(program.stores.values()) if isinstance(node, Gather))
    places = (place for gather in gathers for place in zip(gather.indexed, gather.positions, strict=True))
    return [(axis, at.axis) for axis, at in places if isinstance(at, Index)]


def _twins(program: Program, dims: dict[str, Dim], merged: _Merged) -> list[str]:
    """The dims that a gather pairs with a fixed one of their own size, as the sides of a square matrix."""
    return [
        name
        for pair in _renamed(program)
        if dims.keys() >= set(pair)
        for name, other in permutations(pair)
        if isinstance(dims[name].size, str) and dims[name].limit and dims[other].size == merged.sizes[name]
    ]


def _short_stacks(program: Program, dims: dict[str, Dim]) -> list[str]:
    """The short dims that count whole tensors which are combined, such as a few layers' outputs."""
    reduces = (node for node in walk(program.stores.values()) if isinstance(node, Reduce))
    alone = {min(each.over) for each in reduces if len(each.over) == 1 and len(each.axes) > 1}
    return [
        dim.name
        for dim in dims.values()
        if isinstance(dim.size, str)
        and dim.name in alone - program.batch_axes
        and (dim.limit or _SHORT_STACK + 1) <= _SHORT_STACK
    ]


def _completing(
    layout: Layout, vector_width: int, dims: dict[str, Dim], sizes: dict[str, int], leading: set[str]
) -> Iterator[Dim]:
    """After fixed sizes that end inside a vector, what the next dims must be known to have to complete it."""
    length = 1
    for name, _ in layout.strides:
        dim, size, missing = dims[name], sizes[name], vector_width // gcd(vector_width, length)
        if isinstance(dim.size, str):
            if dim.limit is None or 1 in (length, missing):
                return
            if length * size >= _SMALL_SIZE or dim.axis in leading:
                yield from [replace(dim, multiple_of=missing)] if size % missing == 0 else []
                return
            yield Dim(name, dim.axis, size, size, size, size)
        length *= size
