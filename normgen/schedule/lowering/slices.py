"""Turns `split` and `concat` into slices of the tensors, each loaded and stored where it lies."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise

from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import AxisSum, Concat, Index, Load, Node, Put, Reduce, Scatter, Size, Split
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Role
from normgen.ir.sums_of_axes import size_of
from normgen.ir.verify import crossed_axes
from normgen.passes.simplify import simplify
from normgen.schedule.geometry import MAX_VECTOR_WIDTH
from normgen.schedule.int_expr import IntExpr, product, same_product, times, total
from normgen.schedule.pattern import Layout, Pattern

_MOST_STORES = 24  # that cutting may lead to; each may become a kernel
# Of nodes, at least and for each node of the program. Nested sums of axes would double them at each level.
_MOST_COPIES, _COPIES_PER_NODE = 1000, 16
_COMBINED_BY = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Slice:
    """Where a tensor lies in one of the call's."""

    base: str
    offset: IntExpr  # in elements


class Slicer:
    """Rewrites one program. It adds to `slices` each tensor that it gives its `program` and `pattern`."""

    def __init__(self, program: Program, pattern: Pattern, slices: dict[str, Slice]) -> None:
        self._original, self._pattern, self._slices = program, pattern, slices
        self._tensors, self._stores, self._labels = (
            dict(program.tensors),
            dict(program.stores),
            dict(program.labels),
        )
        self._layouts = {layout.tensor: layout for layout in pattern.layouts}
        self._sizes = {dim.name: dim.size for dim in pattern.dims}
        # Kernels are ordered by the names of the tensors that they read and overwrite.
        self._whole = {name for each in program.stored(Role.STATE) for name in (each.name, each.owner)}
        self._parts: dict[tuple[AxisSum, int], dict[Node, Node]] = {}
        self._copies_left = _MOST_COPIES + _COPIES_PER_NODE * len(self.nodes)

    @property
    def nodes(self) -> list[Node]:
        return walk(self._stores.values())

    @property
    def program(self) -> Program:
        loaded = {node.tensor for node in self.nodes if isinstance(node, Load)}
        tensors = {
            name: each for name, each in self._tensors.items() if name in loaded or name in self._stores
        }
        return replace(self._original, tensors=tensors, stores=self._stores, labels=self._labels)

    @property
    def pattern(self) -> Pattern:
        return replace(self._pattern, layouts=tuple(map(self._layouts.__getitem__, self.program.tensors)))

    def load_parts(self) -> None:
        """Moves each `split` down to the loads."""

        def rule(node: Node) -> Node:
            return self._part(node.value, node.sum, node.place) if isinstance(node, Split) else node

        new = rewrite(self._stores.values(), rule, self._labels)
        self._stores = {name: new[value] for name, value in self._stores.items()}

    def cut(self, axis_sum: AxisSum) -> None:
        """Reduces and stores each part of the whole by itself."""
        new = rewrite(self._stores.values(), partial(self._reduced_in_parts, axis_sum), self._labels)
        stores, places = {}, range(len(axis_sum.terms))
        for name, value in self._stores.items():
            slices = [self._slice(name, axis_sum, place) for place in places]
            if None in slices or isinstance(value, Put):
                stores[name] = new[value]
            else:
                stores |= {str(slices[place]): self._part(new[value], axis_sum, place) for place in places}
        if len(stores) <= max(_MOST_STORES, len(self._stores)):
            self._stores = stores

    def _scattered_in_parts(self, axis_sum: AxisSum, node: Scatter) -> Node:
        rest = node.over.difference(axis_sum.whole)
        if node.function != "sum" or node.in_runs or not (rest | node.axes).isdisjoint(axis_sum.axes):
            return node
        results: list[Node] = []
        for place, term in enumerate(axis_sum.terms):
            value, *positions = (self._part(operand, axis_sum, place) for operand in node.operands)
            results.append(
                Scatter(value, node.indexed, tuple(positions), rest.union(term), "sum", node.reported)
            )
        return reduce(partial(apply, "add"), results)

    def _reduced_in_parts(self, axis_sum: AxisSum, node: Node) -> Node:
        if isinstance(node, Scatter) and node.over.issuperset(axis_sum.whole):
            return self._scattered_in_parts(axis_sum, node)
        if not (
            isinstance(node, Reduce)
            and node.function in _COMBINED_BY
            and node.over.issuperset(axis_sum.whole)
        ):
            return node
        rest, combine = node.over.difference(axis_sum.whole), partial(apply, _COMBINED_BY[node.function])
        if not (rest | node.axes).isdisjoint(axis_sum.axes):
            return node
        results: list[Node] = []
        for term in dict.fromkeys(axis_sum.terms):  # parts along the same axes are combined first
            parts = [
                self._part(node.value, axis_sum, n) for n, each in enumerate(axis_sum.terms) if each == term
            ]
            if node.function == "mean":
                share = apply("div", size_of(term), Size(frozenset(axis_sum.whole)))
                parts = [apply("mul", part, share) for part in parts]
            result, over = reduce(combine, parts), rest.union(term)
            results.append(
                Reduce(node.function, result, over) if over or result.kind is not node.kind else result
            )
        return reduce(combine, results)

    def _part(self, root: Node, axis_sum: AxisSum, place: int) -> Node:
        """`Split`, moved through all that does not cross the axes of the sum."""
        parts, is_spent = self._parts.setdefault((axis_sum, place), {}), self._copies_left <= 0

        def is_end(node: Node) -> bool:
            is_apart = is_spent or node.axes.isdisjoint(axis_sum.whole)
            return node in parts or is_apart or not crossed_axes(node).isdisjoint(axis_sum.axes)

        for node in walk([root], stop=is_end):
            if node in parts:
                continue
            self._copies_left -= 1
            if isinstance(node, Load) and (name := self._slice(node.tensor, axis_sum, place)):
                parts[node] = self._tensors[name].load()
            elif is_end(node) or isinstance(node, Load | Index):
                parts[node] = simplify(Split(node, axis_sum, place))
            else:
                parts[node] = node.with_operands(*(parts[operand] for operand in node.operands))
            if node in self._labels and parts[node].operands:
                self._labels.setdefault(parts[node], self._labels[node])
        return parts[root]

    def _slice(self, name: str, axis_sum: AxisSum, place: int) -> str | None:
        """The tensor for that part of this one, if the whole steps through memory as one dim."""
        tensor, strides, term = self._tensors[name], dict(self._layouts[name].strides), axis_sum.terms[place]
        others = [axis for axis in tensor.axes if axis not in axis_sum.whole]
        if (
            name in self._whole
            or tensor.dtype.is_packed
            or len(others) + len(axis_sum.whole) != len(tensor.axes)
        ):
            return None
        whole = [axis for axis in reversed(axis_sum.whole) if axis in strides]  # a size of one has no stride
        if not axis_sum.axes.isdisjoint(others) or not all(
            same_product(strides[outer], times(strides[inner], self._sizes[inner]))
            for inner, outer in pairwise(whole)
        ):
            return None
        stride, size = strides[whole[0]] if whole else 0, product(map(self._sizes.__getitem__, whole))
        is_stream = len(tensor.axes) == max(len(each.axes) for each in self._original.tensors.values())
        if is_stream and stride == 1 and isinstance(size, int) and size <= MAX_VECTOR_WIDTH:
            return None  # one vector has all the parts
        start = total(product(map(self._sizes.__getitem__, each)) for each in axis_sum.terms[:place])
        within = self._slices.get(name, Slice(name, 0))
        found = Slice(within.base, total([within.offset, times(start, stride)]))
        steps = []
        for axis in (axis for axis in reversed(term) if self._sizes[axis] != 1):
            steps.append((axis, stride))
            stride = times(stride, self._sizes[axis])
        kept = [(axis, step) for axis, step in strides.items() if axis not in whole]
        at = list(strides).index(whole[0]) if whole else len(kept)
        layout, part = (*kept[:at], *steps, *kept[at:]), f"{name}.{place}"
        while part in self._layouts and (self._slices[part], self._layouts[part].strides) != (found, layout):
            part += "'"
        self._tensors[part] = replace(tensor, name=part, axes=(*others, *term))
        self._layouts[part], self._slices[part] = Layout(part, layout, self._layouts[name].alignment), found
        return part


def sums_of(nodes: list[Node]) -> list[AxisSum]:
    return list(dict.fromkeys(node.sum for node in nodes if isinstance(node, Split | Concat)))
