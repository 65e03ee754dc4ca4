"""Gathers whose positions make a fixed pattern across a vector, so that a few aligned loads serve them all.

A shift, a stride, a flip, an upsampling and the taps of a convolution are such patterns.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np

from normgen.ir.dtypes import Kind
from normgen.ir.evaluate import compute_map
from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Index, Map, Node, Size
from normgen.passes.simplify import build
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.loop_ir.effects import Lookup
from normgen.schedule.loop_ir.space import Space

_MOST_PIECES = 16
_LARGEST = 1 << 30  # of the numbers in a pattern


@dataclass(frozen=True)
class Window:
    """The pieces of a buffer's contiguous dim that a thread's elements of some dims lie in."""

    indexed: str
    dims: tuple[str, ...]
    offset: Node  # of an element from an aligned base. Its indices count within the thread's elements.
    first: int  # the offset of the first element
    length: int  # of a piece, in elements
    pieces: range  # counted from the base
    span: int  # from the lowest offset to the highest


class _Pattern(NamedTuple):
    """An integer as `base + offset`, where the base is the same for all the elements."""

    multiple: int  # of which the base is one; 0 if the base is 0
    offset: Node
    values: np.ndarray  # of the offset, for each element


def window_of(read: Lookup, space: Space, counts: Mapping[str, int]) -> Window | None:
    """`counts` has how many neighbours a thread takes of each dim. The first lies at a multiple of that."""
    buffer, places = space.buffers[read.tensor], dict(zip(read.indexed, read.positions, strict=True))
    indexed = next((dim for dim in places if buffer.strides[dim] == 1), None)
    if indexed is None or buffer.dtype.is_packed:
        return None
    position = places.pop(indexed)
    own = {dim: count for dim, count in counts.items() if dim in position.axes and dim not in read.paired}
    own = {dim: n for dim, n in own.items() if all(_is_shared(at, {dim: n}, space) for at in places.values())}
    # Taps that lie far apart are each a window of their own.
    for dims in (own, dict(list(own.items())[:1])) if own else ():
        pattern = _pattern(position, dims, space)
        if pattern and all(_is_shared(at, dims, space) for at in places.values()):
            low, high = int(pattern.values.min()), int(pattern.values.max())
            length = gcd(pattern.multiple, space.dims[indexed].multiple_of, VECTOR_BYTES // buffer.dtype.size)
            length = min(length, 1 << (high - low).bit_length())
            pieces = range(low // length, high // length + 1)
            if len(pieces) < min(pattern.values.size, _MOST_PIECES + 1) or (len(pieces) == 2 and length > 1):
                first = int(pattern.values.flat[0])
                return Window(indexed, tuple(dims), pattern.offset, first, length, pieces, high - low + 1)
    return None


def _is_shared(position: Node, counts: Mapping[str, int], space: Space) -> bool:
    """By all of a thread's elements of the dims."""
    if position.axes.isdisjoint(counts):
        return True
    pattern = _pattern(position, counts, space)
    return pattern is not None and not np.ptp(pattern.values)


def _pattern(position: Node, counts: Mapping[str, int], space: Space) -> _Pattern | None:
    grid = dict(zip(counts, np.indices(list(counts.values())), strict=True))
    zeros = np.zeros(list(counts.values()), np.int64)
    found: dict[Node, _Pattern | None] = {}
    for node in walk([position], stop=lambda node: not isinstance(node, Map) or node.kind is not Kind.INT):
        operands = [known for operand in node.operands if (known := found.get(operand))]
        match node:
            case Index(dim) if dim in counts:
                is_whole = space.dims[dim].size == counts[dim]
                found[node] = _Pattern(0 if is_whole else counts[dim], node, grid[dim])
            case Const(int(value)) if node.kind is Kind.INT and abs(value) < _LARGEST:
                found[node] = _Pattern(0, node, zeros + value)
            case Size(dims):
                found[node] = _Pattern(space.divisor(space.size(dims)), Const(0), zeros)
            case Map() if len(operands) == len(node.operands):
                found[node] = _of_map(node, operands)
        if found.get(node) is None and node.axes.isdisjoint(counts) and node.kind is Kind.INT:
            found[node] = _Pattern(1, Const(0), zeros)
        if (pattern := found.get(node)) and max(pattern.multiple, np.abs(pattern.values).max()) >= _LARGEST:
            return None
    return found.get(position)


def _of_map(node: Map, operands: list[_Pattern]) -> _Pattern | None:
    def applied(multiple: int, *patterns: _Pattern) -> _Pattern:
        with np.errstate(all="ignore"):
            values = compute_map(node, [pattern.values for pattern in patterns])
        return _Pattern(multiple, build(node.function, *(pattern.offset for pattern in patterns)), values)

    multiples = [operand.multiple for operand in operands]
    if node.function in ("add", "sub", "neg"):
        return applied(gcd(*multiples), *operands)
    if node.function == "mul":
        for value, factor in operands, operands[::-1]:
            if isinstance(factor.offset, Const) and not factor.multiple:
                return applied(abs(value.multiple * int(factor.offset.value)), *operands)
        are_bases = not any(operand.values.any() for operand in operands)
        return applied(multiples[0] * multiples[1], *operands) if are_bases else None
    if node.function not in ("floor_div", "remainder", "bit_xor"):
        return None
    value, by = operands
    number = int(by.offset.value) if isinstance(by.offset, Const) and not by.multiple else 0
    if node.function == "bit_xor":
        return applied(value.multiple, *operands) if 0 < number < value.multiple & -value.multiple else None
    if number > 0 and value.multiple % number == 0:
        return applied(value.multiple // number if node.function == "floor_div" else 0, *operands)
    # The elements stay between two multiples of the divisor, which is a number or a size.
    step = gcd(value.multiple, number or by.multiple)
    is_positive = number > 0 or isinstance(node.operands[1], Size)
    if not is_positive or np.ptp(value.values // step):
        return None
    if node.function == "floor_div":
        return _Pattern(1, Const(0), np.zeros_like(value.values))
    carried = int(value.values.flat[0]) // step * step
    return _Pattern(step, build("sub", value.offset, carried), value.values - carried)
