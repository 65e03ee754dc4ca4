"""Turns a `build` line into a whole example call: every dtype, size, memory order and keyword."""

from dataclasses import dataclass, replace
from math import prod

from normgen.binding.call_text import call_text, default_dtype, implied_dtype
from normgen.binding.shapes import dimensions
from normgen.binding.view import View
from normgen.ir.dtypes import DType, Kind
from normgen.ir.evaluate import evaluate
from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Index, Map, Param, Put, Size, Top
from normgen.ir.op import Build, Example, Input, Op, Shape, Slot, is_group, shape_axes
from normgen.ir.program import Program, Tensor
from normgen.ir.ranking import MOST_PLACES
from normgen.ir.sizes import Extents
from normgen.tools.stand_ins import fitted

_Partial = dict[str, tuple[int | None, ...]]

# For `sized`: enough to fill a GPU, and few enough for the float64 reference.
TIMED_ELEMENTS = 2**24
# Above one, so that strides show the memory order, and whole vectors of any dtype.
_STAND_IN_SIZE = 16
_PLACES = 8  # of an `argtop`
# For a keyword with no default. The real serves as an epsilon, a probability or a momentum.
_STAND_IN_KEYWORD: dict[Kind, int | float] = {Kind.INT: 1, Kind.REAL: 0.125}


@dataclass(frozen=True, eq=False)
class ExampleCall:
    op: Op
    dtypes: dict[str, DType | None]  # None: the input is left out
    sizes: _Partial  # by axis, several for a group; None is `?`
    channels_last: frozenset[str]
    parameters: dict[str, int | float]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(tensor for tensor in self.op.inputs if self.dtypes[tensor.name] is not None)

    @property
    def unknown(self) -> frozenset[str]:
        return frozenset(axis for axis, sizes in self.sizes.items() if None in sizes)

    @property
    def extents(self) -> Extents:
        """The sizes, with a stand-in for each `?`."""
        needed = self._for_rankings()
        extents = {
            axis: tuple(needed.get(axis, _STAND_IN_SIZE) if size is None else size for size in sizes)
            for axis, sizes in self.sizes.items()
        }
        return fitted(self.op.sizes, extents, self.unknown)

    @property
    def keywords(self) -> dict[str, int | float]:
        """A value for every parameter."""
        extents = self.extents
        made_up = {
            parameter.name: extents[parameter.name][0]
            if parameter.name in extents
            else _STAND_IN_KEYWORD[parameter.kind]
            for parameter in self.op.parameters
        }
        return made_up | self.parameters

    def _for_rankings(self) -> dict[str, int]:
        """Sizes of the axes of each `argtop` that suit whatever the other one has."""
        tops = [node for node in walk(self.op.values) if isinstance(node, Top) and node.into]
        places = {str(top.into): min(_PLACES, self.sizes[top.axis][0] or _PLACES) for top in tops}
        return {top.axis: MOST_PLACES for top in tops} | places

    def view(self, tensor: Input) -> View:
        dtype, shape = self.dtypes[tensor.name], dimensions(tensor.shape, self.extents)
        assert dtype is not None
        like = View.channels_last(dtype, shape).strides if tensor.name in self.channels_last else None
        return View.holding(dtype, shape, like)

    def sized(self, elements: int, ragged: bool = False) -> "ExampleCall":
        """Gives each `?` a size, such that the largest tensors hold about `elements`.

        The sizes are powers of two, or if `ragged` distinct odd numbers, where the op takes those.
        """
        places = [
            (axis, at) for axis, sizes in self.sizes.items() for at, size in enumerate(sizes) if size is None
        ]
        shapes = [tensor.shape for tensor in self.inputs] + [tensor.shape for tensor in self.op.outputs]
        needed, tensors = self._for_rankings(), {axis for shape in shapes for axis in shape_axes(shape)}
        chosen = {
            place: needed.get(place[0], 2 if place[0] in tensors else _STAND_IN_SIZE) for place in places
        }
        fixed = {axis for axis, size in needed.items() if size <= _PLACES}
        places = [place for place in places if place[0] not in fixed.union(self.op.sizes.derived)]

        def extents() -> Extents:
            picked = {
                axis: tuple(chosen[axis, at] if size is None else size for at, size in enumerate(sizes))
                for axis, sizes in self.sizes.items()
            }
            return fitted(self.op.sizes, picked, self.unknown)

        while places:  # double each in turn, the last first, until none has room
            place = places.pop()
            counts = [prod(dimensions(shape, extents())) for shape in shapes if place[0] in shape_axes(shape)]
            if 0 < 2 * max(counts, default=0) <= elements and chosen[place] < elements:
                chosen[place] *= 2
                places.insert(0, place)
        if ragged:
            halved = [(tensor.shape, tensor.dtype) for tensor in self.op.inputs + self.op.outputs]
            fixed.update(*(shape_axes(shape)[-1:] for shape, of in halved if of is DType.F4E2M1))
            for number, (place, size) in enumerate(chosen.items()):
                chosen[place] = (
                    size if place[0] in fixed else size + 2 * number - 1 + 2 * (place[0] in needed)
                )
        sizes = extents()
        return replace(self, sizes=dict(sizes | self._reached(sizes)))

    def _reached(self, extents: Extents) -> Extents:
        """The size that a `?` needs, where it is written at positions that follow from sizes and keywords."""
        sizes, found = {axis: prod(of) for axis, of in extents.items()}, Extents()
        keywords = replace(self, sizes=dict(extents)).keywords
        for put in (value for value in self.op.updates.values() if isinstance(value, Put)):
            for axis, position in zip(put.indexed, put.positions, strict=True):
                if axis in self.unknown and all(
                    isinstance(n, Map | Index | Const | Size | Param) for n in walk([position])
                ):
                    probe = Tensor("position", tuple(sorted(position.axes)), DType.I64)
                    program = Program(self.op.name, self.op.axes, {probe.name: probe}, {probe.name: position})
                    reached = evaluate(program, {}, sizes, keywords)[probe.name]
                    found[axis] = (int(reached.max(initial=0)) + 1,)
        return found

    def __str__(self) -> str:
        sizes = {each.name: ", ".join(filter(None, map(self._spell, each.shape))) for each in self.inputs}
        return call_text(self.op, self.dtypes, sizes, self.channels_last, self.parameters)

    def _spell(self, slot: Slot) -> str:
        if _is_group_slot(slot):
            return ", ".join("?" if size is None else str(size) for size in self.sizes[slot[0]])
        return "?" if self.unknown.intersection(slot) else str(*dimensions((slot,), self.extents))


def example_calls(op: Op) -> list[ExampleCall]:
    """One call per `build` line; with no such line, f32 of any size."""
    return [resolve(op, build) for build in op.builds or [Build({}, {})]]


def compiled_calls(op: Op) -> list[ExampleCall]:
    """As `example_calls`, but with no `build` line the sizes that plain keywords give may be anything."""
    calls = example_calls(op)
    if op.builds:
        return calls
    declared = {parameter.name for parameter in op.parameters if parameter.declares_axis}
    free = [axis for axis in op.axes if not op.sizes.sources(axis) <= declared]
    keywords = {name: value for name, value in calls[0].parameters.items() if name not in free}
    return [replace(calls[0], sizes=calls[0].sizes | dict.fromkeys(free, (None,)), parameters=keywords)]


def resolve(op: Op, build: Build) -> ExampleCall:
    examples = {tensor.name: build.inputs.get(tensor.name, Example()) for tensor in op.inputs}
    default = default_dtype(op, {name: example.dtype for name, example in examples.items()})
    dtypes = {
        tensor.name: None
        if examples[tensor.name].absent
        else examples[tensor.name].dtype or implied_dtype(tensor, default)
        for tensor in op.inputs
    }
    parameters = {p.name: p.default for p in op.parameters if p.default is not None} | build.parameters

    sizes: _Partial = {name: (int(value),) for name, value in parameters.items() if name in op.axes}
    splits: list[tuple[Slot, int]] = []
    for tensor in op.inputs:
        for slot, given in _by_slot(tensor.shape, examples[tensor.name].sizes):
            if len(slot) == 1:
                known = sizes.get(slot[0], given)
                sizes[slot[0]] = tuple(b if a is None else a for a, b in zip(known, given, strict=True))
            elif slot and given[0] is not None:
                splits.append((slot, given[0]))
    sizes = {axis: sizes.get(axis, (None,)) for axis in op.axes}
    _solve_splits(op, splits, sizes)
    return ExampleCall(op, dtypes, sizes, _channels_last(op, examples), parameters)


def _is_group_slot(slot: Slot) -> bool:
    return len(slot) == 1 and is_group(slot[0])


def _by_slot(shape: Shape, sizes: tuple[int | None, ...] | None) -> list[tuple[Slot, tuple[int | None, ...]]]:
    if sizes is None:
        return []
    pairs, position = [], 0
    for slot in shape:
        count = len(sizes) - len(shape) + 1 if _is_group_slot(slot) else 1
        pairs.append((slot, sizes[position : position + count]))
        position += count
    return pairs


def _follow(op: Op, sizes: _Partial) -> None:
    """Finds the derived sizes that the others settle."""
    known = {axis: tuple(size or 0 for size in of) for axis, of in sizes.items() if None not in of}
    for axis, size in op.sizes.due(known):
        sizes[axis] = known[axis] = (size,)


def _solve_splits(op: Op, splits: list[tuple[Slot, int]], sizes: _Partial) -> None:
    """Finds the missing factor of each split axis. One answer may supply a factor of the next."""
    _follow(op, sizes)
    for slot, total in splits * len(splits):
        missing = [axis for axis in slot if sizes[axis] == (None,)]
        known = prod(size for axis in slot for size in sizes[axis] if size is not None)
        if len(missing) == 1 and known:
            sizes[missing[0]] = (total // known,)
            _follow(op, sizes)


def _channels_last(op: Op, examples: dict[str, Example]) -> frozenset[str]:
    """An input whose sizes the line leaves out lies in memory like the marked input of its shape."""
    marked = {tensor.shape for tensor in op.inputs if examples[tensor.name].channels_last}
    return frozenset(
        tensor.name
        for tensor in op.inputs
        if examples[tensor.name].channels_last
        or (tensor.shape in marked and examples[tensor.name].sizes is None)
    )
