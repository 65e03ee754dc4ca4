"""Makes up inputs that an op accepts. What each must be like is read from the formula, never from a name."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from normgen.binding.view import View
from normgen.ir.dtypes import DType, Kind
from normgen.ir.evaluate import evaluate
from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Gather, Index, Load, Map, Node, Placing, Put, Reduce, Scatter, Top, is_map
from normgen.ir.numerics import unpacked
from normgen.ir.op import Input
from normgen.ir.primitives import PRIMITIVES, Typing
from normgen.ir.program import Program, Tensor
from normgen.passes import programs, specialize
from normgen.tools.examples import ExampleCall

Range = tuple[float, float]  # the upper end is left out

_POSITIVE: Range = (0.5, 1.5)
_FRACTION: Range = (0.1, 0.4)  # less than anything in _POSITIVE
_ANY_INTEGER: Range = (0, 100)


class _Place(NamedTuple):
    user: Placing
    axis: str
    position: Node


def make_inputs(call: ExampleCall, seed: int = 0) -> dict[str, np.ndarray]:
    """Random arrays for the inputs that the call passes, in its dtypes and memory order."""
    program = programs.forward(call.op, specialize.variant(call.op, call.dtypes))
    sizes = {axis: prod(extents) for axis, extents in call.extents.items()}
    nodes = walk(program.stores.values())
    places = [
        _Place(node, *place)
        for node in nodes
        if isinstance(node, Placing)
        for place in zip(node.indexed, node.positions, strict=True)
    ]
    ranges = _length_ranges(nodes, sizes) | _positive_ranges(nodes) | _index_ranges(places, sizes)
    random = np.random.default_rng(seed)

    def draw(tensor: Input) -> np.ndarray:
        return random_array(random, call.view(tensor), ranges.get(tensor.name))

    arrays = {tensor.name: draw(tensor) for tensor in call.inputs}
    # An index that is computed (`start + index(T)`) may still miss: narrow its inputs until it does not.
    for node, axis, position in places:
        sources = [tensor for tensor in call.inputs if tensor.name in _loads_behind(position)]
        is_reported = node.fill is None if isinstance(node, Gather) else node.reported
        while sources and not isinstance(position, Load) and is_reported:
            index = _values(position, program, call, arrays, sizes)
            if index.size == 0 or 0 <= index.min() <= index.max() < sizes[axis]:
                break
            narrowed = {tensor.name: _narrow(ranges[tensor.name], index.min() < 0) for tensor in sources}
            if narrowed.items() <= ranges.items():
                break
            ranges |= narrowed
            arrays |= {tensor.name: draw(tensor) for tensor in sources}
    for node, _, position in places:
        if isinstance(position, Load) and not isinstance(node, Gather):
            _arrange(arrays[position.tensor], node, random, ranges[position.tensor])
    return arrays


def _arrange(positions: np.ndarray, user: Scatter | Put, random: np.random.Generator, within: Range) -> None:
    """As users have them: segments are sorted, and slots differ if there are enough."""
    if isinstance(user, Scatter):
        positions[...] = np.sort(positions, axis=-1) if positions.ndim else positions
    elif positions.size <= (slots := min(int(within[1]), np.iinfo(positions.dtype).max)):
        positions[...] = random.choice(slots, positions.shape, replace=False)


def random_array(random: np.random.Generator, view: View, within: Range | None = None) -> np.ndarray:
    """Uniform in a range if one is given; otherwise normal reals, small integers or a mostly true mask."""
    order = np.argsort([-stride for stride in view.strides], kind="stable")
    dtype, shape = view.dtype, tuple(view.shape[at] for at in order)
    values: np.ndarray
    if dtype.is_packed:
        dtype, values = DType.U8, random.integers(0, 256, shape)
    elif dtype is DType.F8E8M0:
        values = np.exp2(random.integers(-3, 4, shape))
    elif dtype.kind is Kind.BOOL:
        values = random.random(shape, np.float32) < 0.75
    elif dtype.kind is Kind.INT:
        low, high = (int(np.ceil(end)) for end in within or _ANY_INTEGER)
        limit = int(np.iinfo(dtype.numpy).max)
        values = random.integers(min(low, limit), min(max(high, low + 1), limit + 1), shape)
    elif within is not None:
        values = random.uniform(*within, shape)
    else:
        values = random.standard_normal(shape, np.float64 if dtype is DType.F64 else np.float32)
    return np.asarray(values).astype(dtype.numpy).transpose(np.argsort(order))


def _carried(node: Node) -> tuple[Node, ...]:
    """The operands whose values, and not just whose truth or position, reach the result."""
    if isinstance(node, Placing):
        return node.operands[:1]
    if isinstance(node, Map) and node.function == "where":
        return node.arguments[1:]
    return () if node.kind is Kind.BOOL or isinstance(node, Top) else node.operands


def _loads_behind(root: Node) -> set[str]:
    seen, stack = {root}, [root]
    while stack:
        fresh = set(_carried(stack.pop())) - seen
        seen |= fresh
        stack += fresh
    return {node.tensor for node in seen if isinstance(node, Load)}


def _index_ranges(places: list[_Place], sizes: dict[str, int]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for _, axis, position in sorted(places, key=lambda place: -sizes[place.axis]):  # the shortest axis wins
        ranges |= dict.fromkeys(_loads_behind(position), (0, sizes[axis]))
    return ranges


def _length_ranges(nodes: list[Node], sizes: dict[str, int]) -> dict[str, Range]:
    """What is compared with a position along an axis is a length, and keeps at least one element."""
    ranges: dict[str, Range] = {}
    for node in nodes:
        if isinstance(node, Map) and PRIMITIVES[node.function].typing is Typing.COMPARE:
            for position, other in (node.arguments, node.arguments[::-1]):
                if isinstance(position, Index):
                    ranges |= dict.fromkeys(_loads_behind(other), (1, sizes[position.axis]))
    return ranges


def _singular_operands(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if not isinstance(node, Map):
            continue
        if PRIMITIVES[node.function].needs_positive:
            yield node.arguments[0]
        elif node.function == "div":
            yield node.arguments[1]
        elif node.function == "pow" and _whole_exponent(node) is None:
            yield node.arguments[0]


def _whole_exponent(power: Map) -> int | None:
    exponent = power.arguments[1]
    if isinstance(exponent, Const) and exponent.value >= 0 and float(exponent.value).is_integer():
        return int(exponent.value)
    return None


def _positive_ranges(nodes: list[Node]) -> dict[str, Range]:
    """Ranges that keep positive whatever goes under a root, a logarithm or a fraction bar."""
    ranges: dict[str, Range] = {}
    stack = [(node, _POSITIVE) for node in _singular_operands(nodes)]
    seen = set()
    while stack:
        node, wanted = entry = stack.pop()
        if entry in seen or (wanted is _POSITIVE and _is_never_negative(node)):
            continue
        seen.add(entry)
        if isinstance(node, Load):
            ranges[node.tensor] = min(wanted, ranges.get(node.tensor, wanted))
        elif isinstance(node, Map) and node.function == "sub":
            stack += [(node.arguments[0], wanted), (node.arguments[1], _FRACTION)]
        elif isinstance(node, Map) and node.function == "mul" and wanted is _POSITIVE:
            stack += [(factor, wanted) for factor in _unsquared_factors(node)]
        else:
            stack += [(operand, wanted) for operand in _carried(node)]
    return ranges


def _is_never_negative(node: Node) -> bool:
    if isinstance(node, Reduce | Scatter):
        return node.function == "var"
    if isinstance(node, Map) and node.function == "pow":
        return _whole_exponent(node) in range(0, 64, 2)
    if isinstance(node, Map) and node.function == "maximum":
        return any(isinstance(operand, Const) and operand.value >= 0 for operand in node.arguments)
    return isinstance(node, Map) and PRIMITIVES[node.function].never_negative


def _unsquared_factors(product: Node) -> list[Node]:
    """The factors that occur an odd number of times, and so decide the sign."""

    def is_factor(node: Node) -> bool:
        return not is_map(node, "mul")

    counts = Counter({product: 1})
    for node in reversed(walk([product], stop=is_factor)):
        for operand in () if is_factor(node) else node.operands:
            counts[operand] += counts[node]
    return [node for node, count in counts.items() if is_factor(node) and count % 2]


def _narrow(within: Range, from_below: bool) -> Range:
    low, high = within
    half = (high - low) // 2
    return (low + half, high) if from_below else (low, high - half)


def _values(
    node: Node, program: Program, call: ExampleCall, arrays: dict[str, np.ndarray], sizes: dict[str, int]
) -> np.ndarray:
    probe = Tensor("probe.index", tuple(sorted(node.axes)), DType.I64)
    loaded = {load.tensor: program.tensors[load.tensor] for load in walk([node]) if isinstance(load, Load)}
    flat = {
        name: (unpacked(arrays[name]) if loaded[name].dtype.is_packed else arrays[name]).reshape(
            [sizes[axis] for axis in loaded[name].axes]
        )
        for name in loaded
    }
    probing = replace(program, tensors={**loaded, probe.name: probe}, stores={probe.name: node})
    return evaluate(probing, flat, sizes, call.keywords)[probe.name]
