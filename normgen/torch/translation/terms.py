"""The expressions of a spec while it is being recorded. Their axes may yet be split, and have no names."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from normgen.torch.translation.sizes import Dim, flat, leaves

# The dtype that PyTorch promotes these to. An int stands for the dtype of the input at that position.
Promotion = frozenset[int | torch.dtype]
_WITHOUT_GRADIENT = {"detach", "argmax", "argmin", "argtop", "<", "<=", ">", ">=", "==", "!="}


def _operator(symbol: str, swapped: bool = False) -> Callable[[Any, Any], "Term"]:
    return lambda left, right: apply(symbol, right, left) if swapped else apply(symbol, left, right)


@dataclass(eq=False)
class Term:
    """`head` is an operator or function, or one of input, parameter, number, cast, gather and put.

    The operands of a `concat` lie along its `parts`. A `split` is the part whose number is `detail`.
    """

    head: str
    operands: tuple["Term", ...] = ()
    axes: Dim = ()  # that its value varies along
    over: Dim = ()  # the axes that a function takes after its operands
    indexed: tuple[Dim, ...] = ()  # one for each of the last operands, which are positions
    whole: Dim = ()  # that is as long as all the parts
    parts: tuple[Dim, ...] = ()
    detail: Any = None  # a number; the dtype of a cast; the constant after `else`
    promotion: Promotion = frozenset()  # how the dtype of an input or a cast follows from the inputs'
    name: str = field(default="", repr=False)  # a suggestion

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_operator, ("+", "-", "*", "/", "**"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(symbol, True) for symbol in "+-*/")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))

    def __neg__(self) -> "Term":
        return term(-self.detail) if self.head == "number" else apply("-", self)

    def equals(self, number: float | None) -> bool:
        return self.head == "number" and self.detail == number


class Value(NamedTuple):
    """What a tensor holds. It is the same all along any axis that its term lacks."""

    term: Term
    dims: tuple[Dim, ...]
    dtype: torch.dtype
    promotion: Promotion = frozenset()  # how that follows from the inputs' dtypes; the recorder fills it in

    def detached(self) -> "Value":
        is_real = self.dtype.is_floating_point or self.dtype.is_complex
        is_done = not is_real or self.term.head in ("detach", "number")
        return self if is_done else self._replace(term=apply("detach", self.term))

    def with_dims(self, place: int, *dims: Dim, count: int = 1) -> "Value":
        """With these in place of `count` dimensions."""
        return self._replace(dims=(*self.dims[:place], *dims, *self.dims[place + count :]))


def term(operand: Any) -> Term:
    if isinstance(operand, Term):
        return operand
    if isinstance(operand, bool):
        return apply("==" if operand else "!=", 0, 0)
    return term(math.inf) - math.inf if math.isnan(operand) else Term("number", detail=operand)


def apply(head: str, *operands: Any) -> Term:
    terms = tuple(map(term, operands))
    return Term(head, terms, tuple(dict.fromkeys(axis for each in terms for axis in each.axes)))


def where(condition: Term, chosen: Any, other: Any) -> Term:
    return apply("where", condition, chosen, other)


def times(operand: Term, factor: Any) -> Term:
    return operand if term(factor).equals(1) else operand * factor


def cast(operand: Term, dtype: torch.dtype, promotion: Promotion) -> Term:
    is_done = operand.head in ("cast", "input") and operand.promotion == promotion
    return operand if is_done else Term("cast", (operand,), operand.axes, detail=dtype, promotion=promotion)


def size(axes: Dim) -> Term:
    return Term("size", over=axes) if axes else term(1)


def index(dim: Dim) -> Term:
    return Term("index", axes=dim, over=dim) if dim else term(0)


def within(operand: Term, axes: Dim) -> tuple[Dim, Dim]:
    """The axes that a term varies along, and the others."""
    own = leaves(operand.axes)
    return tuple(a for a in leaves(axes) if a in own), tuple(a for a in leaves(axes) if a not in own)


def spread(operand: Term, axes: Dim) -> Term:
    """The same value with all these axes, which the language demands of one that is gathered from."""
    for axis in within(operand, axes)[1]:
        operand = where(index((axis,)) >= 0, operand, operand)
    return operand


def reduce(function: str, operand: Term, axes: Dim) -> Term:
    over, constant = within(operand, axes)
    if over:
        operand = Term(function, (operand,), _without(operand.axes, over), over)
    elif function in ("var", "l2"):
        operand = operand - operand if function == "var" else apply("abs", operand)
    if not constant or function in ("mean", "var", "max", "min"):
        return operand
    count = size(constant)
    if function == "logsumexp":
        return operand + apply("log", count)
    return operand * {"sum": count, "l2": apply("sqrt", count)}[function]


def pick(head: str, operand: Term, positions: dict[Dim, Term], over: Dim = (), otherwise: Any = None) -> Term:
    """A gather, or else a reduction into segments."""
    spanned = [axis for position in positions.values() for axis in position.axes]
    indexed = [axis for dim in positions for axis in dim]
    if head == "gather":
        axes = (*_without(operand.axes, tuple(indexed)), *spanned)
    else:
        axes = (*dict.fromkeys(_without((*operand.axes, *spanned), over)), *indexed)
    return Term(head, (operand, *positions.values()), axes, over, tuple(positions), detail=otherwise)


def gather(operand: Term, positions: dict[Dim, Term], otherwise: Any = None) -> Term:
    """Along a dimension that the operand is constant on, any position will do."""
    needed = {dim: at for dim, at in positions.items() if within(operand, dim)[0]}
    return pick("gather", spread(operand, flat(needed)), needed, otherwise=otherwise) if needed else operand


def gather_or(operand: Term, positions: Sequence[tuple[Dim, Term]], otherwise: float | None) -> Term:
    """A gather that has all the axes of its positions, and gives `otherwise` outside any dimension."""
    along = {dim: at for dim, at in positions if dim}
    found = pick("gather", spread(operand, flat(along)), along, otherwise=otherwise) if along else operand
    tests = [apply("==", at, 0) for dim, at in positions if not (dim or at.equals(0))]
    return where(all_of(tests), found, otherwise or 0) if tests else found


def element(operand: Term, dim: Dim, position: Any) -> Term:
    """A gather at one position, which sees through what was stacked along that dimension."""
    position = term(position)
    while position.head == "number" and (chosen := _stacked_at(operand, dim)) is not None:
        operand = operand.operands[1 if chosen == position.detail else 2]
    return gather(operand, {dim: position})


def one_of(operand: Term, dim: Dim, position: Term) -> Term:
    """A gather along a short dimension, as a sum. Its gradient needs no scatter."""
    return reduce("sum", where(apply("==", index(dim), position), operand, 0), dim) if dim else operand


def with_element(operand: Term, dim: Dim, position: Any, new: Term) -> Term:
    """The same, but for `new` at one position."""
    if not dim:
        return new
    if term(position).equals(_stacked_at(operand, dim)):
        operand = operand.operands[2]
    return where(apply("==", index(dim), position), new, operand)


def stacked(operands: Sequence[Term], dim: Dim) -> Term:
    chosen = operands[-1]
    for position in reversed(range(len(operands) - 1)):
        chosen = where(apply("==", index(dim), position), operands[position], chosen)
    return chosen


def _stacked_at(operand: Term, dim: Dim) -> Any:
    """The constant `c` in `where(index(dim) == c, ...)`, or None."""
    if operand.head != "where" or operand.operands[0].head != "==":
        return None
    left, right = operand.operands[0].operands
    is_test = left.head == "index" and leaves(left.over) == leaves(dim) and right.head == "number"
    return right.detail if is_test else None


def split(operand: Term, whole: Dim, parts: Sequence[Dim], number: int) -> Term:
    if not within(operand, whole)[0]:
        return operand
    if operand.head == "concat" and leaves(operand.whole) == leaves(whole) and operand.parts == tuple(parts):
        return operand.operands[number]
    axes = (*_without(operand.axes, whole), *parts[number])
    return Term("split", (spread(operand, whole),), axes, whole=whole, parts=tuple(parts), detail=number)


def concat(operands: Sequence[Term], whole: Dim, parts: Sequence[Dim]) -> Term:
    others = (axis for each, part in zip(operands, parts, strict=True) for axis in _without(each.axes, part))
    return Term("concat", tuple(operands), (*dict.fromkeys(others), *whole), whole=whole, parts=tuple(parts))


def all_of(conditions: Iterable[Term]) -> Term:
    return functools.reduce(lambda left, right: apply("and", left, right), conditions)


def plus(operand: Term, addend: Any) -> Term:
    addend = term(addend)
    if addend.head == "number" and addend.detail < 0:
        return operand - -addend
    return operand if addend.equals(0) else addend if operand.equals(0) else operand + addend


def reads_tensor(root: Term) -> bool:
    return any(each.head == "input" for each in in_order([root]))


def gradient_sources(root: Term) -> set[Term]:
    """The inputs that its gradient may flow to."""
    reached = {root}
    for each in reversed(in_order([root])):
        is_whole = each.head == "cast" and not each.detail.is_floating_point
        if each in reached and each.head not in _WITHOUT_GRADIENT and not is_whole:
            reached.update(each.operands[: len(each.operands) - len(each.indexed)])
    return {each for each in reached if each.head == "input" and each.detail.is_floating_point}


def in_order(roots: Iterable[Term]) -> list[Term]:
    """Operands come first."""
    done: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [operand for operand in pending[-1].operands if operand not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def reduced_axes(*roots: Term) -> Dim:
    return flat(each.over for each in in_order(roots) if each.operands)


def _without(axes: Dim, dropped: Dim) -> Dim:
    return tuple(axis for axis in leaves(axes) if axis not in leaves(dropped))
