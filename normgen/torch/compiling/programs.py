"""The passes of a region's op, less the work that its place in a graph spares it."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from normgen.binding.programs import Programs, Recipe
from normgen.ir import graph
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Cast, Const, Node, is_map
from normgen.ir.op import Op
from normgen.ir.program import Program, Role, Tensor
from normgen.passes.prune import pruned
from normgen.passes.simplify import build, simplify, without_idle_cast


class Savings(NamedTuple):
    """An op's outputs are the stored ones, then views of its inputs, then more names for any of those."""

    stored: int
    repeated: tuple[int, ...]  # the earlier output that each of the last ones is
    inert: tuple[int, ...]  # inputs that only receive a gradient, and whose values change no result
    statistics: tuple[int, ...] = ()  # inputs whose writes autograd is not told of, as with PyTorch's norms
    reached: tuple[tuple[int, ...], ...] = ()  # for each output, the inputs that its gradient goes to


class RegionPrograms(Programs):
    """Forward stores only the first outputs, and backward first adds the gradients of an output's names."""

    def __init__(self, op: Op, savings: Savings) -> None:
        super().__init__(op)
        names = [output.name for output in op.outputs]
        self.unstored = names[savings.stored :]
        repeats = names[len(names) - len(savings.repeated) :]
        self._originals = {name: names[place] for name, place in zip(repeats, savings.repeated, strict=True)}
        self._inert = [op.inputs[place] for place in savings.inert]

    def _derive(self, recipe: Recipe) -> Program:
        if recipe.unstored:
            return super()._derive(recipe)
        if recipe.cotangents is None:
            program = super()._derive(recipe)
            stores = {name: value for name, value in program.stores.items() if name not in self.unstored}
            return pruned(self._without_inert(replace(program, stores=stores)))
        originals = {self._originals.get(name, name): dtype for name, dtype in recipe.cotangents}
        program = self._adding_gradients(
            super()._derive(replace(recipe, cotangents=tuple(originals.items()))), recipe
        )
        # A higher derivative reads the inert inputs, so the call keeps them.
        return pruned(self._without_inert(program), kept={each.name for each in self._inert})

    def _adding_gradients(self, program: Program, recipe: Recipe) -> Program:
        """The sum is rounded, as autograd's would be. A second sweep can then read it back from an output."""
        tensors, sums = dict(program.tensors), dict[Node, Node]()
        for original in (of for of in program.tensors.values() if of.owner in self._originals.values()):
            terms = [
                Tensor(Role.GRADIENT.of(name), original.axes, dtype, Role.GRADIENT, name)
                for name, dtype in recipe.cotangents or ()
                if self._originals.get(name, name) == original.owner
            ]
            tensors |= {term.name: term for term in terms}
            loads: list[Node] = [term.load() for term in terms]
            total = Cast(reduce(partial(build, "add"), loads), original.dtype, Kind.REAL)
            dtypes = {term.name: term.dtype for term in terms}
            sums[original.load()] = without_idle_cast(total, dtypes, program.real)
        labels = dict(program.labels)
        new = graph.replace(program.stores.values(), sums, labels)
        stores = {name: new[value] for name, value in program.stores.items()}
        return replace(program, tensors=tensors, stores=stores, labels=labels)

    def _without_inert(self, program: Program) -> Program:
        """Any value will do for such an input, and zero needs no load."""
        loads, folded = {each.load() for each in self._inert}, set[Node]()

        def fold(node: Node) -> Node:
            if node in loads or not folded.isdisjoint(node.operands):
                node = Const(0.0) if node in loads else simplify(node)
                if is_map(node, "add") and Const(0.0) in node.operands:
                    return node.operands[node.operands[0] is Const(0.0)]
                folded.update([node] if isinstance(node, Const) else [])
            return node

        return program.rewritten(fold)
