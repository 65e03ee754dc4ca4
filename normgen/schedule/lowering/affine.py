"""Gives each sum of multiples of indices one spelling, so that equal positions are one node."""

from collections import Counter
from functools import partial, reduce
from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.graph import rewrite
from normgen.ir.nodes import Const, Index, Map, Node, is_map
from normgen.ir.primitives import PRIMITIVES, Typing, apply
from normgen.passes.simplify import build, simplify
from normgen.schedule.loop_ir.effects import InRange, Lookup
from normgen.schedule.loop_ir.positions import is_static, span_of
from normgen.schedule.loop_ir.space import Space

_LARGEST = 2**31  # of the numbers in a sum, so that none wraps around


class _Affine(NamedTuple):
    steps: dict[str, int]  # by dim; none is 0
    start: int

    def plus(self, other: "_Affine", times: int = 1) -> "_Affine":
        steps = Counter(self.steps)
        steps.update({dim: step * times for dim, step in other.steps.items()})
        return _Affine({dim: step for dim, step in steps.items() if step}, self.start + other.start * times)

    def node(self) -> Node:
        terms = [build("mul", Index(dim), self.steps[dim]) for dim in sorted(self.steps)]
        if not terms:
            return Const(self.start)
        return build(
            "sub" if self.start < 0 else "add", reduce(partial(apply, "add"), terms), abs(self.start)
        )


_ZERO = _Affine({}, 0)


class AffineFolder:
    """A rule for `rewrite`. It also decides the tests and divisions whose outcome no index changes."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._forms: dict[Node, _Affine] = {}

    def __call__(self, node: Node) -> Node:
        form = self._form(node)
        if form is None or max(map(abs, [form.start, *form.steps.values()])) >= _LARGEST:
            return self._decided(node)
        node = form.node()
        self._forms[node] = form
        return node

    def _known(self, node: Node) -> _Affine | None:
        match node:
            case Index(dim):
                return _Affine({dim: 1}, 0)
            case Const(value) if node.kind is Kind.INT:
                return _Affine({}, int(value))
        return self._forms.get(node)

    def _form(self, node: Node) -> _Affine | None:
        if not isinstance(node, Map) or node.kind is not Kind.INT:
            return None
        match node.function, [self._known(operand) for operand in node.operands]:
            case "add" | "sub", [_Affine() as a, _Affine() as b]:
                return a.plus(b, 1 if node.function == "add" else -1)
            case "neg", [_Affine() as a]:
                return _ZERO.plus(a, -1)
            case "mul", [_Affine() as a, _Affine() as b] if not (a.steps and b.steps):
                return _ZERO.plus(a, b.start) if a.steps else _ZERO.plus(b, a.start)
            case "floor_div" | "remainder", [_Affine() as a, _Affine() as b] if not b.steps and b.start > 0:
                if (quotient := self._quotient(a, b.start)) is not None:
                    return quotient if node.function == "floor_div" else a.plus(quotient, -b.start)
        return None

    def _quotient(self, dividend: _Affine, divisor: int) -> _Affine | None:
        """None unless the steps that the divisor does not divide stay between two of its multiples."""
        whole = {dim: step // divisor for dim, step in dividend.steps.items() if step % divisor == 0}
        rest = {dim: step for dim, step in dividend.steps.items() if dim not in whole}
        span = span_of(_Affine(rest, dividend.start).node(), self._space)
        return (
            _Affine(whole, span[0] // divisor) if span and span[0] // divisor == span[1] // divisor else None
        )

    def _decided(self, node: Node) -> Node:
        match node:
            case Lookup(tensor, paired, indexed, positions, kind, counts):
                places = dict(zip(indexed, positions, strict=True))
                dims = tuple(self._space.ordered(indexed))
                return Lookup(tensor, paired, dims, tuple(places[dim] for dim in dims), kind, counts)
            case InRange(index, Const(size), reported) if span := span_of(index, self._space):
                if 0 <= span[0] <= span[1] < size:
                    return Const(True)
                is_outside = span[1] < 0 or span[0] >= size
                return Const(False) if is_outside and reported is Const(False) else node
            case Map("and", (Const(False), _) | (_, Const(False))):
                return Const(False)
            case Map(function, (left, right)) if PRIMITIVES[function].typing is Typing.COMPARE:
                a, b = self._known(left), self._known(right)
                if a is not None and b is not None and a.steps == b.steps:
                    return build(function, a.start, b.start)
            case Map("add" | "and" | "or" | "not" | "where"):
                return simplify(node)
            case Map(_, operands) if all(isinstance(operand, Const) for operand in operands):
                return simplify(node) if node.kind is not Kind.REAL else node
        return node


def without_division(space: Space, node: Node) -> Node:
    """A `//` or `%` as a sum of multiples of indices, where it is one."""
    folded = rewrite([node], AffineFolder(space))[node] if all(map(is_static, node.operands)) else node
    return node if is_map(folded, "floor_div", "remainder") else folded
