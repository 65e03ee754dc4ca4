"""Reads the sums of `split` and `concat` and the defaults of derived axes, and solves for the sizes."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from normgen.diagnostics import Code, Mistake, Span, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.limits import MAX_NESTING
from normgen.ir.nodes import AxisSum, Const, Factors, Node, Size, factors_text
from normgen.ir.op import is_group
from normgen.ir.primitives import FOR_OPERATOR, apply
from normgen.ir.sizes import SIZE_FUNCTIONS, SizeRules, sources_of
from normgen.ir.sums_of_axes import size_of, total_size

WITH_SUMS = {"split": "v, D = F + U", "concat": "a, b, L = S + T"}  # the functions, and how each is called

Names = tuple[syntax.Name, ...]


class WrittenSum(NamedTuple):
    """`D = F + F + U` as a call has it."""

    whole: Names
    terms: tuple[Names, ...]
    span: Span

    @property
    def names(self) -> Names:
        return tuple(chain(self.whole, *self.terms))

    @property
    def checked(self) -> AxisSum:
        whole, *terms = (tuple(name.text for name in factors) for factors in (self.whole, *self.terms))
        return AxisSum(whole, tuple(terms))


def sum_of(call: syntax.Call) -> WrittenSum:
    name = call.function.text
    if len(call.keywords) != 1 or call.keywords[0].otherwise is not None:
        fix = f"write `{name}({WITH_SUMS[name]})`"
        raise Mistake(Code.BAD_ARGUMENTS, f"`{name}` takes one sum of axes", call.span, fix)
    ((whole, total, _),) = call.keywords
    is_sum = isinstance(total, syntax.Chain) and all(operator.text == "+" for operator in total.operators)
    terms = total.operands if is_sum and isinstance(total, syntax.Chain) else (total,)
    return WrittenSum(_term(whole), tuple(map(_term, terms)), whole.span.to(total.span))


def _term(term: syntax.Expression) -> Names:
    if isinstance(term, syntax.Number) and term.value == 1:
        return ()
    if not isinstance(term, syntax.Name) or any(is_group(name.text) for name in term.factors):
        fix = "add up axes, factors such as `(G K)`, or `1`; declare any other size, as in `P: axis = 2`"
        raise Mistake(Code.BAD_ARGUMENTS, "this is no term of a sum of axes", term.span, fix)
    if len({name.text for name in term.factors}) < len(term.factors):
        raise Mistake(Code.DUPLICATE, "a factor is named twice", term.span, "give each its own name")
    return term.factors


def sums_in(
    lines: Iterable[syntax.Statement | syntax.Return], hidden: Container[str] = ()
) -> list[WrittenSum]:
    """Those that are well formed. `hidden` are the functions of the file, which replace built-in ones."""
    found = []
    for part in (part for line in lines for part in syntax.parts_of(line)):
        if (
            isinstance(part, syntax.Call)
            and part.function.text in WITH_SUMS
            and part.function.text not in hidden
        ):
            with suppress(Mistake):
                found.append(sum_of(part))
    return found


def size_expression(root: syntax.Expression, axes: Collection[str], named: Collection[str]) -> Node:
    """The default of a derived axis. Only the axes that are `named` as parameters are values too."""

    def axis(name: syntax.Expression) -> Iterator[str]:
        if not isinstance(name, syntax.Name):
            raise Mistake(Code.BAD_ARGUMENTS, "expected an axis", name.span, "write `size(D)`")
        for factor in name.factors:
            if factor.text not in axes:
                fix = suggestion(factor.text, axes, "use an axis that the signature names")
                raise Mistake(Code.UNKNOWN_AXIS, f"unknown axis `{factor.text}`", factor.span, fix)
            yield factor.text

    def value(part: syntax.Expression, depth: int) -> Node:
        if depth > MAX_NESTING:
            message = f"this size nests deeper than the limit of {MAX_NESTING}"
            raise Mistake(Code.LIMIT, message, root.span, "give some of its parts an axis of their own")
        match part:
            case syntax.Number(int() as number):
                return Const(number)
            case syntax.Name(text) if text in named:
                return size_of([text])
            case syntax.Unary("+" | "-" as sign, operand):
                inner = value(operand, depth + 1)
                return inner if sign == "+" else apply("neg", inner)
            case syntax.Chain((first, *others), operators):
                result = value(first, depth + 1)
                for operator, other in zip(operators, others, strict=True):
                    if (function := FOR_OPERATOR[operator.text, 2]) not in SIZE_FUNCTIONS:
                        raise _no_size(operator, axes)
                    result = apply(function, result, value(other, depth + 1))
                return result
            case syntax.Call(syntax.Name("size"), arguments, ()) if arguments:
                return Size(frozenset(name for argument in arguments for name in axis(argument)))
            case syntax.Call(syntax.Name("maximum" | "minimum" as function), (left, right), ()):
                return apply(function, value(left, depth + 1), value(right, depth + 1))
        raise _no_size(part, axes)

    return value(root, 0)


def _no_size(part: syntax.Expression, axes: Collection[str]) -> Mistake:
    fix = "use integers, `size(A)`, other `axis` parameters, `+ - * // %`, `maximum` and `minimum`"
    if isinstance(part, syntax.Name) and part.text in axes:
        fix = f"write `size({part.text})`"
    return Mistake(Code.BAD_NUMBER, "the size of an axis cannot follow from this", part.span, fix)


def size_rules(
    known: set[str],
    slots: Sequence[Names],
    defaults: Mapping[syntax.Name, Node],
    sums: Sequence[WrittenSum],
) -> SizeRules:
    """Adds to `known` each size that the slots of the inputs, the defaults and the sums give."""
    derived: dict[str, Node] = {}
    promised = {name.text for name in defaults}

    def unknown(names: Names) -> list[str]:
        return list(dict.fromkeys(name.text for name in names if name.text not in known))

    def follows() -> Iterator[tuple[str, Node | None]]:
        for name, expression in defaults.items():
            if name.text not in derived and sources_of(expression) <= known:
                yield name.text, expression
        yield from ((missing[0], None) for slot in slots if len(missing := unknown(slot)) == 1)
        for written in sums:
            if len(missing := unknown(written.names)) == 1 and missing[0] not in promised:
                yield missing[0], _solved(written.checked, missing[0])

    while found := next(follows(), None):
        known.add(found[0])
        if found[1] is not None:
            derived[found[0]] = found[1]

    for slot in (slot for slot in slots if unknown(slot)):
        names = [name for name in slot if name.text not in known]
        raise Mistake(
            Code.UNKNOWN_SIZE,
            f"the sizes in `{factors_text(tuple(name.text for name in slot))}` cannot be worked out",
            names[0].span.to(names[-1].span),
            f"add a parameter such as `{names[0].text} = 32`, or an input that has one of these axes",
            "all factors but one must be known",
        )
    for written in (written for written in sums if promised.isdisjoint(unknown(written.names))):
        if missing := unknown(written.names):
            fix = f"declare one, as in `{missing[0]}: axis = 32`; only one may follow from the sum"
            raise Mistake(Code.UNKNOWN_SIZE, f"nothing gives {listing(missing)} a size", written.span, fix)
    for name in (name for name in defaults if name.text not in derived):
        message = f"`{name.text}` follows from {listing(sorted(sources_of(defaults[name]) - known))}"
        fix = "let it follow from axes that inputs or parameters give a size"
        raise Mistake(Code.UNKNOWN_SIZE, f"{message}, which nothing gives a size", name.span, fix)
    return SizeRules(derived, tuple(dict.fromkeys(written.checked for written in sums)))


def _solved(axis_sum: AxisSum, axis: str) -> Node:
    """The size that makes the sum true, if any does."""

    def sides(terms: Sequence[Factors]) -> tuple[list[Factors], list[Factors]]:
        """What the axis is multiplied by, and the terms that lack it."""
        times = [tuple(factor for factor in term if factor != axis) for term in terms if axis in term]
        return times, [term for term in terms if axis not in term]

    def less(first: list[Factors], second: list[Factors]) -> Node:
        return apply("sub", total_size(first), total_size(second)) if second else total_size(first)

    own, other = sides([axis_sum.whole]), sides(axis_sum.terms)
    own, other = (own, other) if own[0] else (other, own)
    rest, times = less(other[1], own[1]), less(own[0], other[0])
    return rest if times is Const(1) else apply("floor_div", rest, times)
