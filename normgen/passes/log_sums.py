"""Rewrites around the logarithm of a sum of exponentials, which keep the digits of small results."""

from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.exact import is_shift
from normgen.ir.nodes import Const, Gather, Map, Node, Reduce, Scatter
from normgen.ir.primitives import apply

_DEEPEST = 8


class _Signed(NamedTuple):
    node: Node
    sign: int


def logarithm_last(node: Map) -> Node | None:
    """Regroups `logsumexp(v) - z` as `log(sum) - (z - max(v))`, unless the logarithm is last already."""
    if node.kind is not Kind.REAL or not (halves := _terms(_Signed(node, 1))):
        return None
    terms = [term for half in halves for term in _opened(half)]
    small = [term for term in terms if _is_logarithm(term.node, _DEEPEST)]
    large = [term for term in terms if term not in small]
    if len(large) < 2 or not small:
        return None
    total = _joined([_joined(small), _joined(large)])
    return total.node if total.sign > 0 else apply("neg", total.node)


def as_softmax(node: Map) -> Node | None:
    """`exp(log_softmax(v))` as `softmax(v)`, whose exponentials are those of its own sum."""
    match node:
        case Map("exp", (Map("sub", (shifted, Map("log", (Reduce("sum", term) as total,)))),)):
            is_own = is_shift(shifted) and term is apply("exp", shifted)
            return apply("div", term, total) if is_own else None
    return None


def _terms(term: _Signed) -> list[_Signed]:
    match term.node:
        case Map("add" | "sub" as function, (a, b), Kind.REAL):
            return [_Signed(a, term.sign), _Signed(b, term.sign if function == "add" else -term.sign)]
    return []


def _opened(term: _Signed) -> list[_Signed]:
    """Its own two terms, if one is a logarithm and the other, as a maximum, has no more axes than that."""
    inner = _terms(term)
    logarithms = [each.node for each in inner if _is_logarithm(each.node, _DEEPEST)]
    return inner if len(logarithms) == 1 and logarithms[0].axes == term.node.axes else [term]


def _joined(terms: list[_Signed]) -> _Signed:
    """The sum of one or two."""
    if len(terms) == 1:
        return terms[0]
    plus, minus = sorted(terms, key=lambda term: -term.sign)
    if plus.sign == minus.sign:
        return _Signed(apply("add", plus.node, minus.node), plus.sign)
    # A value less its own maximum is compiled so that it is 0 at the maximum.
    if is_shift(reverse := apply("sub", minus.node, plus.node)):
        return _Signed(reverse, -1)
    return _Signed(apply("sub", plus.node, minus.node), 1)


def _is_logarithm(node: Node, depth: int) -> bool:
    """Whether it is `log(sum(exp(v - max(v))))`, which is small however large `v` is, or a sum of such."""
    match node if depth else None:
        case Map("log", (total,)):
            while isinstance(total, Gather):
                total = total.source
            match total:
                case Reduce(value=Map("exp", (exponent,))) | Scatter(value=Map("exp", (exponent,))):
                    return is_shift(exponent)
        case Map("where", (_, Const(0), inner)) | Gather(source=inner):
            return _is_logarithm(inner, depth - 1)
        case Map("add" | "sub", operands):
            return all(_is_logarithm(operand, depth - 1) for operand in operands)
    return False
