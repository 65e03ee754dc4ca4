"""Translates nodes of a graph by running them under the recorder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from normgen.torch.compiling import private
from normgen.torch.compiling.modes import modes_of
from normgen.torch.compiling.nodes import example, hints, meta_like, tensors_of
from normgen.torch.compiling.subgraph import Subgraph
from normgen.torch.translation.private import Mod, PythonMod
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.sizes import leaves
from normgen.torch.translation.terms import Term, in_order
from normgen.torch.translation.writer import write


class Output(NamedTuple):
    node: Node
    has_gradient: bool
    is_stored: bool  # or else it is a view of an input, or one more name for another output


class Formula(NamedTuple):
    """The op for a subgraph."""

    text: str
    inputs: tuple[int, ...]  # by their places among the subgraph's. A seed follows them if it is random.
    keywords: dict[str, float]
    is_random: bool


class Replay:
    """One run of a subgraph under the recorder. It raises Untranslatable."""

    def __init__(self, subgraph: Subgraph, outputs: Sequence[Output] = ()) -> None:
        self.done: list[Node] = []  # the members that have run
        self._subgraph, self._outputs = subgraph, outputs
        self._rounded = {output.node for output in outputs if output.is_stored}
        self._sizes: dict[sympy.Symbol, Any] = {}  # the graph's for each of the recorder's
        self._values: dict[Node, Any] = {}
        self._expected = {
            node: [(tensor.dtype, hints(tensor.shape)) for tensor in tensors_of(node)]
            for node in subgraph.members
        }
        with self._context():
            self._recorder = Recorder(rounds=False, products=True)

    def run(self) -> None:
        subgraph = self._subgraph
        with self._context():
            fakes = list(map(self._input, subgraph.inputs))
            try:
                self._values = self._recorder.run(lambda: subgraph.run(fakes, self._number, self._after))
            except Untranslatable:
                raise
            except Exception as error:
                raise Untranslatable(f"it does not run on its examples: {error}") from error

    def formula(self, name: str) -> Formula:
        recorder = self._recorder
        values = [recorder.value(self._values[output.node]) for output in self._outputs]
        pairs = zip(values, self._outputs, strict=True)
        spec = write(recorder, name, [value if of.has_gradient else value.detached() for value, of in pairs])
        text, keywords = spec.text, dict(spec.keywords)
        seeds = [keyword for keyword, value in keywords.items() if value is None]
        for seed in seeds:  # as a tensor, it changes when a CUDA graph is replayed
            del keywords[seed]
            text = text.replace(f" {seed}: int", f" {seed}: int[]", 1)
        return Formula(text, tuple(map(recorder.inputs.index, spec.inputs)), keywords, bool(seeds))

    def work(self) -> int:
        """The most elements that the last member computes, or reads of one tensor."""
        result = self._values[self._subgraph.members[-1]]
        results = result if isinstance(result, tuple | list) else [result]
        sizes = self._recorder.recording.sizes

        def elements(term: Term) -> int:
            return int(sizes.example(sizes.of(dict.fromkeys(leaves(term.axes)))))

        terms = in_order(self._recorder.value(tensor).term for tensor in results)
        reads = Counter[Term]()
        for term in (term for term in terms if term.head == "gather"):
            reads[term.operands[0]] += elements(term)
        return max(*(elements(term) for term in terms if term.head != "input"), *reads.values(), 0, 0)

    def conditions(self) -> list[Any]:
        """What the translation assumes of the graph's symbols. One that fixes a size is a refusal."""
        sizes = self._recorder.recording.sizes
        outer = {
            symbol: sympy.Integer(of) if isinstance(of, int) else of.node.expr
            for symbol, of in self._sizes.items()
        }
        needed = [of.xreplace(outer) for of in (*sizes.conditions, *sizes.bounds, *self._recorder.branches)]
        needed = [of for of in dict.fromkeys(needed) if of != sympy.true]
        needed = [of for of in needed if of == sympy.false or not private.is_known(of, self._any_symbol())]
        fixing = [of for of in needed if of.is_Equality and not _is_of_remainder(of)]
        if sympy.false in needed or not all(of.free_symbols <= self._widths() for of in fixing):
            raise Untranslatable("it holds only at one size, and the graph's sizes vary")
        return needed

    def _widths(self) -> set[sympy.Symbol]:
        """Under `dynamic=True` even a model's widths are symbols, though they are unlikely to change."""
        if not private.all_numbers_are_symbols():
            return set()
        tensors = [example(node) for node in self._subgraph.inputs]
        last = _symbols_in(size for of in tensors if of.is_floating_point() for size in of.shape[-1:])
        return last - _symbols_in(size for of in tensors for size in of.shape[:-1])

    def guard_sizes(self) -> None:
        """The graph is then compiled again for sizes at which the op would not hold."""
        for condition in self.conditions():
            if not self._any_symbol().node.shape_env.evaluate_expr(condition):
                raise Untranslatable("it does not hold at the example's sizes")

    def _any_symbol(self) -> Any:
        return next(of for of in self._sizes.values() if not isinstance(of, int))

    def _context(self) -> Any:
        return modes_of(self._subgraph.members[0]).for_replay()

    def _input(self, node: Node) -> Tensor:
        outer = example(node)
        fake = self._recorder.input("x" if outer.dim() > 1 else "w", meta_like(outer), outer.device)
        for dim, size in zip(self._recorder.value(fake).dims, outer.shape, strict=True):
            if not dim and not isinstance(size, int) and not size.node.expr.is_number:
                raise Untranslatable("a size that varies is one in the example")
            self._sizes |= {axis.size: size for axis in dim}
            if isinstance(size, int):  # so that views split and join axes by their true sizes
                self._recorder.recording.sizes.pin(self._recorder.recording.sizes.of(dim))
        return fake

    def _number(self, value: Any) -> Any:
        """A size stays a symbol, and so must follow from the operands' sizes."""
        expression = value.node.expr
        if isinstance(value, torch.SymInt):
            inner = {of.node.expr: symbol for symbol, of in self._sizes.items() if not isinstance(of, int)}
            expression = expression.xreplace({of: at for of, at in inner.items() if not of.is_number})
            if expression.free_symbols <= self._sizes.keys():
                return self._recorder.recording.sizes.for_code(expression)
        raise Untranslatable("it takes a number that varies, and does not follow from its tensors' sizes")

    def _after(self, node: Node, result: Any) -> Any:
        """Rounds a stored value, so that the members read what others will, and backward can read it."""
        sizes, expected = self._recorder.recording.sizes, self._expected[node]
        values = map(self._recorder.value, result if isinstance(result, tuple | list) else [result])
        found = [(of.dtype, tuple(sizes.example(sizes.of(dim)) for dim in of.dims)) for of in values]
        if found != expected:
            raise Untranslatable("it gives another dtype or shape than it did in the graph")
        if node in self._rounded and (dtype := expected[0][0]).is_floating_point:
            result = result.to(dtype, copy=True)
        self.done.append(node)
        return result


def _is_of_remainder(equality: Any) -> bool:
    return equality.rhs.is_number and isinstance(equality.lhs, Mod | PythonMod)


def _symbols_in(sizes: Iterable[Any]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.node.expr.free_symbols}
