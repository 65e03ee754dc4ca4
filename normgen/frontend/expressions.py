"""Checks expressions and turns them into IR nodes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce

from normgen.diagnostics import Code, Diagnostics, Mistake, Span
from normgen.frontend import syntax
from normgen.frontend.calls import Calls, Subscripts
from normgen.frontend.formulas import as_real
from normgen.frontend.limits import MAX_NESTING
from normgen.frontend.scope import AlreadyReported, SymbolTable
from normgen.frontend.spellings import number_of
from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Const, Gather, Load, Node, Param
from normgen.ir.notation import INFIX
from normgen.ir.op import is_group
from normgen.ir.primitives import FOR_OPERATOR, apply
from normgen.ir.sums_of_axes import positions_among

# The operators of integers, with what to write for reals.
_ON_INTEGERS = {
    "//": "for reals write `floor(a / b)`; a comment starts with `#`",
    "%": "for reals write `a - b * floor(a / b)`",
    "<<": "for reals write `a * exp2(b)`",
    ">>": "for reals write `a * exp2(-b)`",
    "&": "join conditions with `and`",
    "|": "join conditions with `or`",
    "^": "a power is `**`",
    "~": "negate a condition with `not`",
}


class _TooDeep(Exception):
    """Unwinds a whole statement, so that it is refused once."""


def too_deep(span: Span) -> Mistake:
    message = f"this expression nests deeper than the limit of {MAX_NESTING}"
    return Mistake(Code.LIMIT, message, span, "give some of its parts a name")


class Expressions:
    """Those of one op."""

    def __init__(self, scope: SymbolTable, diagnostics: Diagnostics, functions: Iterable[str]) -> None:
        """`functions` are the file's own, whose calls have been expanded."""
        self._scope = scope
        self._diagnostics = diagnostics
        self._depth = 0
        self.calls = Calls(scope, self, functions)
        self.outer_products: dict[Node, Span] = {}  # values whose axes no tensor has, and where those met

    def value_of(self, expression: syntax.Expression) -> Node | None:
        """The value of a statement, or None once its mistakes are reported."""
        try:
            return self.value(expression)
        except AlreadyReported:
            return None
        except _TooDeep:
            self._diagnostics.add(too_deep(expression.span))
            return None

    def parts_of(self, call: syntax.Call) -> list[Node] | None:
        """The same for a statement that receives the parts of a `split`."""
        with self._diagnostics.collecting(), suppress(AlreadyReported):
            try:
                return self.calls.parts(call)
            except _TooDeep:
                raise too_deep(call.span) from None
        return None

    def places_of(self, keywords: Sequence[syntax.Keyword]) -> Subscripts:
        """Those of a statement's target."""
        try:
            return self.places(keywords)
        except _TooDeep:
            raise too_deep(keywords[0].name.span.to(keywords[-1].value.span)) from None

    def value(self, expression: syntax.Expression) -> Node:
        if self._depth > MAX_NESTING:
            raise _TooDeep
        self._depth += 1
        try:
            return self._held(self._dispatch(expression), expression.span)
        except Mistake as mistake:
            self._diagnostics.add(mistake)
            raise AlreadyReported from None
        finally:
            self._depth -= 1

    def values(self, expressions: Iterable[syntax.Expression]) -> list[Node]:
        """Checks every one, even after one fails."""
        values, failed = [], False
        for expression in expressions:
            try:
                values.append(self.value(expression))
            except AlreadyReported:
                failed = True
        if failed:
            raise AlreadyReported
        return values

    def _held(self, value: Node, span: Span) -> Node:
        if not self._scope.is_held(value.axes):
            earlier = (self.outer_products[each] for each in value.operands if each in self.outer_products)
            self.outer_products.setdefault(value, next(earlier, span))
        return value

    def _dispatch(self, expression: syntax.Expression) -> Node:
        match expression:
            case syntax.Name():
                return self._scope.value(expression)
            case syntax.Number(value):
                return Const(value)
            case syntax.Unary("+", operand):
                return self.value(operand)
            case syntax.Unary("~", operand):
                inverted = self.value(operand)
                if inverted.kind is Kind.BOOL:
                    message = "`~` would make a condition -1 or -2"
                    raise Mistake(Code.NOT_AN_INTEGER, message, expression.span, _ON_INTEGERS["~"])
                return _on_integers(syntax.Name("~", expression.span), inverted, Const(-1))
            case syntax.Unary(operator, operand):
                return apply(FOR_OPERATOR[operator, 1], self.value(operand))
            case syntax.Chain():
                return self._chain(expression)
            case syntax.Subscript():
                return self._gather(expression)
            case syntax.Call():
                return self.calls.value(expression)

    def _chain(self, chain: syntax.Chain) -> Node:
        values = self.values(chain.operands)
        if INFIX[chain.operators[0].text] == INFIX["<"]:  # `a < b < c` is `a < b and b < c`
            pairs = zip(chain.operators, values, values[1:], strict=False)
            tests = [apply(FOR_OPERATOR[operator.text, 2], left, right) for operator, left, right in pairs]
            return reduce(lambda left, right: apply("and", left, right), tests)
        result = values[0]
        for operator, value in zip(chain.operators, values[1:], strict=True):
            if operator.text in _ON_INTEGERS:
                result = self._held(_on_integers(operator, result, value), operator.span)
            else:
                result = self._held(apply(FOR_OPERATOR[operator.text, 2], result, value), operator.span)
        return result

    def places(self, keywords: Sequence[syntax.Keyword]) -> Subscripts:
        """Of `A = i, B = j else ...`."""
        found: dict[str, Node] = {}
        for keyword, position in zip(keywords, self.values(k.value for k in keywords), strict=True):
            name, value, otherwise = keyword
            for factor in name.factors:
                if self._scope.axis(factor) in found:
                    raise Mistake(Code.DUPLICATE, f"`{factor.text}` is named twice", name.span, "remove one")
                if is_group(factor.text):
                    fix = "give that axis its own name in the signature"
                    raise Mistake(
                        Code.BAD_ARGUMENTS, "a position is along one axis, not a group", name.span, fix
                    )
                found[factor.text] = position
            if otherwise is not None and keyword is not keywords[-1]:
                fix = "it holds for them all, as in `v[H = i, W = j else 0]`"
                raise Mistake(Code.SYNTAX, "`else` comes after the last position", otherwise.span, fix)
            if position.kind is Kind.REAL:
                fix = _as_integer(position) or "round it with a cast, as in `i64(floor(v))`"
                raise Mistake(
                    Code.BAD_INDEX, "an index must be an integer", value.span, fix, "this is a real"
                )
            position = apply("add", position, 0) if position.kind is Kind.BOOL else position
            factors = tuple(factor.text for factor in name.factors)
            found.update(zip(factors, positions_among(factors, position), strict=True))
        return Subscripts(tuple(found), tuple(found.values()), keywords[-1].otherwise)

    def _gather(self, subscript: syntax.Subscript) -> Node:
        try:
            source = self.value(subscript.source)
        except AlreadyReported:
            self.values(place.value for place in subscript.places)
            raise
        places = self.places(subscript.places)
        for name in (name for place in subscript.places for name in place.name.factors):
            self._scope.axis_of(source, name, "gather along")
        fill = None if places.otherwise is None else Const(number_of(places.otherwise))
        if fill is not None and fill.kind is Kind.REAL:
            source = as_real(source)
        self._scope.add_placed(source.axes, places.axes_by_indexed)
        return Gather(source, places.indexed, places.positions, fill)


def _as_integer(real: Node) -> str | None:
    """How to declare it, if it is an argument."""
    if isinstance(real, Load):
        return f"declare it with an integer dtype, as in `{real.tensor}: int[...]`"
    return f"declare the parameter as `{real.name}: int`" if isinstance(real, Param) else None


def _on_integers(operator: syntax.Name, left: Node, right: Node) -> Node:
    fix = _ON_INTEGERS[operator.text]
    if real := next((operand for operand in (left, right) if operand.kind is Kind.REAL), None):
        fix = f"{_as_integer(real)}; {fix}" if _as_integer(real) else fix
        raise Mistake(Code.NOT_AN_INTEGER, f"`{operator.text}` takes integers, not reals", operator.span, fix)
    return apply(FOR_OPERATOR[operator.text.replace("~", "^"), 2], left, right)
