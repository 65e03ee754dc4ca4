"""Checks expressions and turns them into IR nodes."""

from collections.abc import Callable, Iterable
from functools import reduce
from math import nan

from normgen.diagnostics import Code, Diagnostics, Mistake, Span, suggestion
from normgen.frontend import syntax
from normgen.frontend.limits import MAX_NESTING
from normgen.frontend.scope import AlreadyReported, Scope
from normgen.frontend.spellings import find_dtype, number_of
from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import Cast, Const, Gather, Index, Load, Node, Param, Reduce, Size
from normgen.ir.op import is_group
from normgen.ir.primitives import PRIMITIVES, apply, flat_position
from normgen.ir.reductions import REDUCTIONS

_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_BINARY = {"+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow", "and": "and", "or": "or"}
_UNARY = {"-": "neg", "not": "not"}
_REDUCTIONS = (*(name for name, reduction in REDUCTIONS.items() if reduction.callable_in_spec), "l2")
_ELEMENTWISE = {name: primitive.arity for name, primitive in PRIMITIVES.items() if primitive.callable_in_spec}
_ARGUMENT_NAMES = {"where": "condition, a, b", "clamp": "v, low, high"}
_KNOWN_ELSEWHERE = {
    "pow": "a power is `a ** b`",
    "square": "write `v * v`",
    "std": "write `sqrt(var(v, D))`",
    "norm": "the Euclidean length is `l2(v, D)`",
    "gather": "a gather is `v[K = i]`",
    "int": "name the width, as in `i64(v)`",
}


class _TooDeep(Exception):
    """Unwinds a whole statement, so that it is refused once."""


class Expressions:
    """Those of one op."""

    def __init__(self, scope: Scope, diagnostics: Diagnostics) -> None:
        self._scope = scope
        self._diagnostics = diagnostics
        self._depth = 0
        self._dropouts = 0
        self.probabilities: list[Node] = []
        self._calls: dict[str, Callable[[syntax.Call], Node]] = {
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(_REDUCTIONS, self._reduction),
            "size": self._size,
            "index": self._index,
            "cast": self._cast,
            "dropout": self._dropout,
        }

    def value_of(self, expression: syntax.Expression) -> Node | None:
        """The value of a statement, or None once its mistakes are reported."""
        try:
            return self._value(expression)
        except AlreadyReported:
            return None
        except _TooDeep:
            message = f"this expression nests deeper than the limit of {MAX_NESTING}"
            self._diagnostics.add(
                Mistake(Code.LIMIT, message, expression.span, "give some of its parts a name")
            )
            return None

    def _value(self, expression: syntax.Expression) -> Node:
        if self._depth > MAX_NESTING:
            raise _TooDeep
        self._depth += 1
        try:
            with self._diagnostics.collecting():
                return self._held(self._dispatch(expression), expression.span)
            raise AlreadyReported
        finally:
            self._depth -= 1

    def _values(self, expressions: Iterable[syntax.Expression]) -> list[Node]:
        """Checks every one, even after one fails."""
        values, failed = [], False
        for expression in expressions:
            try:
                values.append(self._value(expression))
            except AlreadyReported:
                failed = True
        if failed:
            raise AlreadyReported
        return values

    def _held(self, value: Node, span: Span) -> Node:
        self._scope.order(value.axes, span)
        return value

    def _dispatch(self, expression: syntax.Expression) -> Node:
        match expression:
            case syntax.Name():
                return self._scope.value(expression)
            case syntax.Number(value):
                return Const(value)
            case syntax.Unary("+", operand):
                return self._value(operand)
            case syntax.Unary(operator, operand):
                return apply(_UNARY[operator], self._value(operand))
            case syntax.Chain():
                return self._chain(expression)
            case syntax.Pick():
                return self._gather(expression)
            case syntax.Call():
                return self._call(expression)

    def _chain(self, chain: syntax.Chain) -> Node:
        values = self._values(chain.operands)
        if chain.operators[0].text in _COMPARISONS:  # as in Python, `a < b < c` is `a < b and b < c`
            pairs = zip(chain.operators, values, values[1:], strict=False)
            tests = [apply(_COMPARISONS[operator.text], left, right) for operator, left, right in pairs]
            return reduce(lambda left, right: apply("and", left, right), tests)
        result = values[0]
        for operator, value in zip(chain.operators, values[1:], strict=True):
            result = self._held(apply(_BINARY[operator.text], result, value), operator.span)
        return result

    def _gather(self, pick: syntax.Pick) -> Node:
        source, position = self._values([pick.source, pick.position])
        axis = self._scope.axis_of(source, pick.axis, "gather along")
        if position.kind is Kind.REAL:
            fix = "round it with a cast, as in `i64(floor(v))`"
            if isinstance(position, Load):
                fix = f"declare it with an integer dtype, as in `{position.tensor}: int[...]`"
            raise Mistake(
                Code.BAD_INDEX, "an index must be an integer", pick.position.span, fix, "this is a real"
            )
        if position.kind is Kind.BOOL:
            position = apply("add", position, 0)

        fill = None if pick.fill is None else Const(number_of(pick.fill))
        if fill is not None and fill.kind is Kind.REAL:
            source = _as_real(source)
        source_axes = self._scope.order(source.axes, pick.source.span)
        added = self._scope.order(position.axes - (source.axes - {axis}), pick.position.span)
        at = source_axes.index(axis)
        self._scope.add_gather_result(source_axes[:at] + added + source_axes[at + 1 :])
        return Gather(source, axis, position, fill)

    def _call(self, call: syntax.Call) -> Node:
        name = call.function.text
        if name in self._calls:
            return self._calls[name](call)
        if (dtype := find_dtype(name)) is not None:
            _check_count(call, 1, "v")
            return Cast(self._value(call.arguments[0]), dtype, dtype.kind)
        known = [*self._calls, *(dtype.value for dtype in DType)]
        fix = _KNOWN_ELSEWHERE.get(name) or suggestion(
            name, known, f"the functions are {' '.join(self._calls)}"
        )
        raise Mistake(Code.UNKNOWN_FUNCTION, f"unknown function `{name}`", call.function.span, fix)

    def _elementwise(self, call: syntax.Call) -> Node:
        name = call.function.text
        _check_count(
            call, _ELEMENTWISE[name], _ARGUMENT_NAMES.get(name, "v" if _ELEMENTWISE[name] == 1 else "a, b")
        )
        return apply(name, *self._values(call.arguments))

    def _reduction(self, call: syntax.Call) -> Node:
        name = call.function.text
        fix = f"name the axes to reduce, as in `{name}(v, D)`"
        if name in ("max", "min"):
            fix += f"; to compare two values, use `{name}imum(a, b)`"
        if len(call.arguments) < 2:
            raise Mistake(Code.BAD_ARGUMENTS, f"`{name}` takes a value and its axes", call.span, fix)
        try:
            value = self._value(call.arguments[0])
        except AlreadyReported:
            self._axes(call.arguments[1:], fix)
            raise
        names = self._axes(call.arguments[1:], fix)
        over = frozenset(self._scope.axis_of(value, axis, "reduce over") for axis in names)
        if name != "l2":
            return Reduce(name, value, over)
        real = _as_real(value)
        squares = Reduce("sum", apply("mul", real, real), over)
        # The guard changes no value. It makes the gradient 0 at 0, where that of `sqrt` is infinite.
        return apply("where", apply("eq", squares, 0.0), 0.0, apply("sqrt", squares))

    def _axes(self, arguments: tuple[syntax.Expression, ...], fix: str) -> list[syntax.Name]:
        axes: dict[str, syntax.Name] = {}
        for argument in arguments:
            if not isinstance(argument, syntax.Name) or (
                argument.text in self._scope.values and argument.text not in self._scope.signature.axes
            ):
                raise Mistake(Code.BAD_ARGUMENTS, "expected an axis, found a value", argument.span, fix)
            if argument.text in axes:
                raise Mistake(
                    Code.DUPLICATE, f"`{argument.text}` is named twice", argument.span, "remove one"
                )
            axes[self._scope.axis(argument)] = argument
        return list(axes.values())

    def _size(self, call: syntax.Call) -> Node:
        fix = "name the axes, as in `size(D)`"
        if not call.arguments:
            raise Mistake(Code.BAD_ARGUMENTS, "`size` takes one or more axes", call.span, fix)
        return Size(frozenset(axis.text for axis in self._axes(call.arguments, fix)))

    def _index(self, call: syntax.Call) -> Node:
        _check_count(call, 1, "D")
        (axis,) = self._axes(call.arguments, "name the axis, as in `index(D)`")
        if is_group(axis.text):
            fix = "give that axis its own name in the signature"
            raise Mistake(Code.BAD_ARGUMENTS, "`index` takes one axis, not a group", axis.span, fix)
        return Index(axis.text)

    def _cast(self, call: syntax.Call) -> Node:
        _check_count(call, 2, "v, x")
        name = call.arguments[1]
        if not isinstance(name, syntax.Name):
            fix = "`cast(v, x)` rounds `v` to the dtype of the input `x`"
            raise Mistake(Code.BAD_ARGUMENTS, "expected the name of an input", name.span, fix)
        if name.text not in self._scope.values and (dtype := find_dtype(name.text)) is not None:
            message = "`cast` takes an input, not a dtype"
            raise Mistake(Code.BAD_ARGUMENTS, message, name.span, f"write `{dtype}(v)`")
        model = self._scope.input(name, Code.BAD_ARGUMENTS, "`cast` rounds to the dtype of an input")
        return Cast(self._value(call.arguments[0]), model.name, model.kind)

    def _dropout(self, call: syntax.Call) -> Node:
        _check_count(call, 3, "v, p, seed")
        value, p, seed = self._values(call.arguments)
        if isinstance(p, Const) and not 0 <= p.value <= 1:
            fix = "give the share to drop, from 0 to 1"
            raise Mistake(Code.BAD_DROPOUT, f"{p.value} is not a probability", call.arguments[1].span, fix)
        if not self._is_seed(seed):
            message = "a seed must be an `int` parameter with no default, or an `int[]` tensor"
            fix = "declare `seed: int` in the signature, and pass a new one at each call"
            raise Mistake(Code.BAD_DROPOUT, message, call.arguments[2].span, fix)
        key = apply("random_key", seed, self._dropouts)
        self._dropouts += 1
        position = flat_position(self._scope.order(value.axes, call.span))
        # Finite at `p = 1`, so that the gradient there is 0 and not 0 times infinity.
        scale = apply("where", apply("lt", p, 1.0), apply("div", 1.0, apply("sub", 1.0, p)), 0.0)
        if not isinstance(p, Const):
            # A call refuses a bad parameter. It cannot look into a tensor, so that gives NaN.
            self.probabilities.append(p)
            valid = apply("and", apply("ge", p, 0.0), apply("le", p, 1.0))
            p, scale = apply("where", valid, p, 0.0), apply("where", valid, scale, nan)
        kept = apply("ge", apply("uniform", key, position), p)
        return apply("where", kept, apply("mul", value, scale), 0.0)

    def _is_seed(self, seed: Node) -> bool:
        signature = self._scope.signature
        if seed.kind is not Kind.INT or seed.axes:
            return False
        if isinstance(seed, Param):
            return signature.parameters[seed.name].default is None
        return isinstance(seed, Load) and signature.inputs[seed.tensor].default is None


def _check_count(call: syntax.Call, count: int, usage: str) -> None:
    if len(call.arguments) != count:
        name = call.function.text
        message = f"`{name}` takes {count} argument{'s' * (count > 1)}, not {len(call.arguments)}"
        raise Mistake(Code.BAD_ARGUMENTS, message, call.span, f"write `{name}({usage})`")


def _as_real(value: Node) -> Node:
    return value if value.kind is Kind.REAL else apply("mul", value, 1.0)
