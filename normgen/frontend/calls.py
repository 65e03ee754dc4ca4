"""Checks the calls of built-in functions, and turns them into IR nodes."""

from collections.abc import Callable, Iterable, Sequence
from math import nan
from typing import NamedTuple, Protocol

from normgen.diagnostics import Code, Mistake, Span, suggestion
from normgen.frontend import formulas, syntax
from normgen.frontend.elsewhere import INSTEAD, is_well_known
from normgen.frontend.limits import MAX_TERMS
from normgen.frontend.scope import AlreadyReported, SymbolTable, declaring
from normgen.frontend.sizes import WITH_SUMS, sum_of
from normgen.frontend.spellings import find_dtype
from normgen.ir.checks import Check
from normgen.ir.dtypes import DType, Kind
from normgen.ir.nodes import (
    Axes,
    AxisSum,
    Cast,
    Concat,
    Const,
    Factors,
    Gather,
    Load,
    Node,
    Param,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
    Top,
    axes_among,
    factors_text,
)
from normgen.ir.op import is_group
from normgen.ir.overflow import length_in_sums
from normgen.ir.primitives import PRIMITIVES, apply, flat_position, reversed_order
from normgen.ir.ranking import MOST_PLACES
from normgen.ir.reductions import REDUCTIONS
from normgen.ir.scans import RESTARTED_SUM, SCANS

_REDUCTIONS = tuple(name for name, reduction in REDUCTIONS.items() if reduction.callable_in_spec)
_ELEMENTWISE = {name: primitive.arity for name, primitive in PRIMITIVES.items() if primitive.callable_in_spec}
_ARGUMENT_NAMES = {
    "where": "condition, a, b",
    "clamp": "v, low, high",
    "leaky_relu": "v, slope",
    "atan2": "y, x",
}
_KEYWORDS_ELSEWHERE = {
    **dict.fromkeys(["dim", "axis"], "name the axes after the value, as in `{}(v, D)`"),
    **dict.fromkeys(["keepdim", "keepdims"], "remove it; values broadcast by the names of their axes"),
    **dict.fromkeys(
        ["unbiased", "correction", "ddof"],
        "`var` divides by the count; multiply by `size(D) / (size(D) - 1)` for the unbiased one",
    ),
}


class Subscripts(NamedTuple):
    indexed: tuple[str, ...]
    positions: tuple[Node, ...]
    otherwise: syntax.Literal | None

    @property
    def axes_by_indexed(self) -> dict[str, Axes]:
        return {axis: position.axes for axis, position in zip(self.indexed, self.positions, strict=True)}

    def are_reported(self) -> bool:
        """For a write or a segment, which can only skip a bad position."""
        skips = isinstance(self.otherwise, syntax.Name) and self.otherwise.text == "skip"
        if self.otherwise is not None and not skips:
            message, fix = "a position outside the axis can only be skipped here", "write `else skip`"
            raise Mistake(Code.BAD_INDEX, message, self.otherwise.span, fix)
        return not skips


class ArgumentChecker(Protocol):
    """Checks what a call is given."""

    def value(self, expression: syntax.Expression) -> Node: ...
    def values(self, expressions: Iterable[syntax.Expression]) -> list[Node]: ...
    def places(self, keywords: Sequence[syntax.Keyword]) -> Subscripts: ...


class Calls:
    """Those of one op."""

    def __init__(self, scope: SymbolTable, arguments: ArgumentChecker, functions: Iterable[str]) -> None:
        self._scope, self._given, self._functions = scope, arguments, functions
        self._draws = 0
        self.probabilities: list[Node] = []

    def value(self, call: syntax.Call) -> Node:
        name = call.function.text
        if not is_built_in(name):
            raise unknown_function(call.function, self._functions)
        self._check_keywords(call)
        if (dtype := find_dtype(name)) is None:
            return _CHECKS[name](self, call)
        _check_count(call, 1, "v")
        return Cast(self._given.value(call.arguments[0]), dtype, dtype.kind)

    def _elementwise(self, call: syntax.Call) -> Node:
        name = call.function.text
        _check_count(
            call, _ELEMENTWISE[name], _ARGUMENT_NAMES.get(name, "v" if _ELEMENTWISE[name] == 1 else "a, b")
        )
        return apply(name, *self._given.values(call.arguments))

    def _value_and_axes(self, call: syntax.Call, action: str, usage: str = "v, D") -> tuple[Node, Axes]:
        name = call.function.text
        fix = f"name the axes{' to reduce' * (name in _REDUCTIONS)}, as in `{name}({usage})`"
        if name in ("max", "min"):
            fix += f"; to compare two values, use `{name}imum(a, b)`"
        if len(call.arguments) < 2:
            raise Mistake(Code.BAD_ARGUMENTS, f"`{name}` takes a value and its axes", call.span, fix)
        try:
            value = self._given.value(call.arguments[0])
        except AlreadyReported:
            self._axes(call.arguments[1:], fix)
            raise
        names = self._axes(call.arguments[1:], fix)
        if call.keywords and not value.axes:  # each element adds the same to its segment
            return value, frozenset(axis.text for axis in names)
        return value, frozenset(self._scope.axis_of(value, axis, action) for axis in names)

    def _reduction(self, call: syntax.Call) -> Node:
        name, (value, over) = call.function.text, self._value_and_axes(call, "reduce over")
        if not call.keywords:
            return Reduce(name, value, over)
        places = self._segments(call, value, over)

        def reduced(function: str, value: Node) -> Node:
            return Scatter(
                value, places.indexed, places.positions, over, function, places.are_reported(), True
            )

        if name == "l2":
            return length_in_sums(
                formulas.as_real(value),
                reduced,
                lambda unit: Gather(unit, places.indexed, places.positions, Const(1.0)),
            )
        return reduced(name, formulas.as_real(value) if name in ("mean", "var") else value)

    def _check_keywords(self, call: syntax.Call) -> None:
        function, signature = call.function.text, self._scope.signature
        for name in (
            () if function in WITH_SUMS else (name for each in call.keywords for name in each.name.factors)
        ):
            if function in _REDUCTIONS and name.text in (*signature.axes, *signature.parameters):
                continue
            if name.text in _KEYWORDS_ELSEWHERE and function not in _ELEMENTWISE:
                message = f"`{function}` has no keyword `{name.text}`"
                fix = _KEYWORDS_ELSEWHERE[name.text].format(function)
                raise Mistake(Code.BAD_ARGUMENTS, message, name.span, fix)
            if function not in _REDUCTIONS:
                fix = "give its arguments by position; a comparison is `==`"
                raise Mistake(Code.BAD_ARGUMENTS, f"`{function}` takes no keywords", name.span, fix)
            fix = f"a keyword here names the axis of the segments; declare it as `{name.text}: axis`"
            raise Mistake(Code.UNKNOWN_AXIS, f"unknown axis `{name.text}`", name.span, fix)

    def _segments(self, call: syntax.Call, value: Node, over: Axes) -> Subscripts:
        places = self._given.places(call.keywords)
        axes = value.axes or over | axes_among(places.positions)
        written = ((name, at) for factors, at, _ in call.keywords for name in factors.factors)
        for (name, at), position in zip(written, places.positions, strict=True):
            if name.text in axes - over:
                fix = "reduce over it too, or declare another axis for the segments"
                raise Mistake(Code.BAD_ARGUMENTS, f"this value has `{name.text}` already", name.span, fix)
            if lacking := position.axes - axes:
                message = f"these positions have {self._scope.describe(lacking)}, which the value lacks"
                raise Mistake(
                    Code.MISSING_AXIS, message, at.span, "give one for each element, or for each row"
                )
        first = self._scope.order(over)[0]
        self._scope.add_placed(axes, dict.fromkeys(over, frozenset()) | {first: frozenset(places.indexed)})
        return places

    def _over_axes(self, call: syntax.Call) -> Node:
        return formulas.OVER_AXES[call.function.text](*self._value_and_axes(call, "reduce over"))

    def _along_one(self, call: syntax.Call, action: str, usage: str = "v, D") -> tuple[Node, Factors]:
        _check_count(call, usage.count(",") + 1, usage)
        value, _ = self._value_and_axes(call._replace(arguments=call.arguments[:2]), action, usage)
        return value, self._factors(call, call.arguments[1])

    def _factors(self, call: syntax.Call, argument: syntax.Expression, fix: str = "name the axis") -> Factors:
        """Of what has to be one axis."""
        names = self._axes((argument,), fix)
        for name in names:
            _refuse_group(call, name.text, argument)
        return tuple(name.text for name in names)

    def _as_one(self, factors: Factors, span: Span, *values: Node) -> tuple[str, list[Node]]:
        """One axis for the factors, and the values along that."""
        if len(factors) == 1:
            return factors[0], list(values)
        joined = self._scope.joined(factors, span)
        return joined.terms[0][0], [self._part(value, joined, 0) for value in values]

    def _part(self, value: Node, axis_sum: AxisSum, place: int) -> Node:
        part = Split(value, axis_sum, place)
        self._scope.add_replaced(part.axes, axis_sum.whole, part.term)
        return part

    def _scanned(self, function: str, span: Span, factors: Factors, *operands: Node) -> Node:
        axis, (value, *factor) = self._as_one(factors, span, *operands)
        scan = Scan(function, value, axis, False, *factor)
        return scan if len(factors) == 1 else self._part(scan, AxisSum((axis,), (factors,)), 0)

    def _scan(self, call: syntax.Call) -> Node:
        value, factors = self._along_one(call, f"{SCANS[call.function.text].verb} along")
        return self._scanned(call.function.text, call.span, factors, value)

    def _linear_scan(self, call: syntax.Call) -> Node:
        _check_count(call, 3, "a, b, T")
        given = self._given.values(call.arguments[:2])
        function = RESTARTED_SUM if given[0].kind is Kind.BOOL else "linear_scan"
        factor, term = map(formulas.as_real, given)
        factors, step = self._factors(call, call.arguments[2]), apply("add", factor, term)
        for axis in factors:
            self._scope.axis_of(step, syntax.Name(axis, call.arguments[2].span), "scan along")
        self._scope.add_replaced(step.axes, factors, factors)
        return self._scanned(function, call.span, factors, term, factor)

    def _searched(self, call: syntax.Call, usage: str = "v, D") -> tuple[Node, str]:
        value, factors = self._along_one(call, "search along", usage)
        axis, (value,) = self._as_one(factors, call.span, value)
        return value, axis

    def _extreme_position(self, call: syntax.Call) -> Node:
        value, axis = self._searched(call)
        return Top(reversed_order(value) if call.function.text == "argmin" else value, axis, None)

    def _argtop(self, call: syntax.Call) -> Node:
        value, axis = self._searched(call, "v, D, K")
        fix = "declare an axis for the places, as in `K: axis = 8`"
        into, *others = self._axes(call.arguments[2:], fix)
        if others:
            raise Mistake(Code.BAD_ARGUMENTS, "the places lie along one axis, not factors", into.span, fix)
        _refuse_group(call, into.text, into)
        if into.text in value.axes:
            fix = "declare another axis for the places, as in `K: axis = 8`"
            raise Mistake(Code.BAD_ARGUMENTS, f"this value has `{into.text}` already", into.span, fix)
        parameter = self._scope.signature.parameters.get(into.text)
        if parameter is not None and (parameter.default or 0) > MOST_PLACES:
            message = f"`{into.text}` is {parameter.default}, over the limit of {MOST_PLACES} for `argtop`"
            raise Mistake(Code.LIMIT, message, into.span, "take fewer")
        self._scope.add_placed(value.axes, {axis: frozenset({into.text})})
        return Top(value, axis, into.text)

    def _axes(self, arguments: tuple[syntax.Expression, ...], fix: str) -> list[syntax.Name]:
        axes: dict[str, syntax.Name] = {}
        named = (each.factors if isinstance(each, syntax.Name) else (each,) for each in arguments)
        for argument in (argument for factors in named for argument in factors):
            if not isinstance(argument, syntax.Name) or (
                argument.text in self._scope.values and argument.text not in self._scope.signature.axes
            ):
                if isinstance(argument, syntax.Name) and argument.text in self._scope.signature.parameters:
                    fix += f"; {declaring(argument.text)}"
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
        return flat_position(self._factors(call, call.arguments[0], "name the axis, as in `index(D)`"))

    def _sum_of(self, call: syntax.Call) -> AxisSum:
        written = sum_of(call)
        if len(written.terms) > MAX_TERMS:
            message = f"this sum has {len(written.terms):,} terms, over the limit of {MAX_TERMS}"
            raise Mistake(Code.LIMIT, message, written.span, "make equal parts one term, as in `(G K)`")
        for name in written.names:
            self._scope.axis(name)
        return written.checked

    def parts(self, call: syntax.Call) -> list[Node]:
        """Of a `split`."""
        axis_sum = self._sum_of(call)
        _check_count(call, 1, WITH_SUMS["split"])
        value = self._given.value(call.arguments[0])
        for name in call.keywords[0].name.factors:
            self._scope.axis_of(value, name, "split along")
        self._refuse_others(value, axis_sum.whole, axis_sum, call.arguments[0])
        return [self._part(value, axis_sum, place) for place in range(len(axis_sum.terms))]

    def _split(self, call: syntax.Call) -> Node:
        first, *others = self.parts(call)
        if others:
            fix = "receive each in a name of its own, as in `a, b = split(v, D = F + U)`"
            raise Mistake(Code.BAD_ARGUMENTS, f"this gives {len(others) + 1} values, not 1", call.span, fix)
        return first

    def _concat(self, call: syntax.Call) -> Node:
        axis_sum, parts = self._sum_of(call), self._given.values(call.arguments)
        if len(parts) != len(axis_sum.terms):
            message = f"`concat` has {len(parts)} parts, and its sum has {len(axis_sum.terms)} terms"
            raise Mistake(Code.BAD_ARGUMENTS, message, call.span, f"write `concat({WITH_SUMS['concat']})`")
        for part, term, argument in zip(parts, axis_sum.terms, call.arguments, strict=True):
            self._refuse_others(part, term, axis_sum, argument)
        joined = Concat(tuple(parts), axis_sum)
        widest = max(range(len(parts)), key=lambda place: len(parts[place].axes))
        self._scope.add_replaced(joined.axes, axis_sum.terms[widest], axis_sum.whole)
        return joined

    def _refuse_others(self, value: Node, own: Factors, axis_sum: AxisSum, where: syntax.Expression) -> None:
        """Of the axes in a sum, a value may have only those of its own term, or of the whole."""
        if others := value.axes.difference(own) & axis_sum.axes:
            message = f"this value has {self._scope.describe(others)}, which `{axis_sum}` has elsewhere"
            fix = (
                f"it stands for `{factors_text(own)}`; check the order of the terms, or declare another axis"
            )
            raise Mistake(Code.BAD_ARGUMENTS, message, where.span, fix)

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
        return Cast(self._given.value(call.arguments[0]), model.name, model.kind)

    def _dropout(self, call: syntax.Call) -> Node:
        _check_count(call, 3, "v, p, seed")
        value, p, seed = self._given.values(call.arguments)
        if isinstance(p, Const) and not 0 <= p.value <= 1:
            fix = "give the share to drop, from 0 to 1"
            raise Mistake(Code.BAD_DROPOUT, f"{p.value} is not a probability", call.arguments[1].span, fix)
        draw = self._draw(seed, call.arguments[2], value.axes)
        # Finite at `p = 1`, so that the gradient there is 0 and not 0 times infinity.
        scale = apply("where", apply("lt", p, 1.0), apply("div", 1.0, apply("sub", 1.0, p)), 0.0)
        if not isinstance(p, Const):
            self.probabilities.append(p)
            valid = apply("and", apply("ge", p, 0.0), apply("le", p, 1.0))
            if not isinstance(p, Param):  # which the host tests before any launch
                valid = Check.PROBABILITY.of(valid)
            p, scale = apply("where", valid, p, 0.0), apply("where", valid, scale, nan)
        kept = apply("ge", draw, p)
        return apply("where", kept, apply("mul", value, scale), 0.0)

    def _uniform(self, call: syntax.Call) -> Node:
        fix = "write `uniform(seed, N, D)`"
        if not call.arguments:
            raise Mistake(Code.BAD_ARGUMENTS, "`uniform` takes a seed and axes", call.span, fix)
        axes = frozenset(axis.text for axis in self._axes(call.arguments[1:], fix))
        return self._draw(self._given.value(call.arguments[0]), call.arguments[0], axes)

    def _draw(self, seed: Node, where: syntax.Expression, axes: Axes) -> Node:
        """A real in [0, 1) for each position, unlike those of the op's other draws."""
        if not self._is_seed(seed):
            message = "a seed must be an `int` parameter with no default, or an `int[]` tensor"
            fix = "declare `seed: int` in the signature, and pass a new one at each call"
            raise Mistake(Code.BAD_DROPOUT, message, where.span, fix)
        key = apply("random_key", seed, self._draws)
        self._draws += 1
        return apply("uniform", key, flat_position(self._scope.order(axes)))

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


def _refuse_group(call: syntax.Call, axis: str, argument: syntax.Expression) -> None:
    if is_group(axis):
        message, fix = (
            f"`{call.function.text}` takes one axis, not a group",
            "give that axis its own name in the signature",
        )
        raise Mistake(Code.BAD_ARGUMENTS, message, argument.span, fix)


_CHECKS: dict[str, Callable[[Calls, syntax.Call], Node]] = {
    **dict.fromkeys(_ELEMENTWISE, Calls._elementwise),
    **dict.fromkeys(_REDUCTIONS, Calls._reduction),
    **dict.fromkeys(formulas.OVER_AXES, Calls._over_axes),
    **dict.fromkeys(["argmax", "argmin"], Calls._extreme_position),
    "argtop": Calls._argtop,
    **dict.fromkeys((name for name in SCANS if name != RESTARTED_SUM), Calls._scan),
    "linear_scan": Calls._linear_scan,
    "split": Calls._split,
    "concat": Calls._concat,
    "size": Calls._size,
    "index": Calls._index,
    "cast": Calls._cast,
    "dropout": Calls._dropout,
    "uniform": Calls._uniform,
}
BUILT_INS = tuple(_CHECKS)


def is_built_in(name: str) -> bool:
    return name in _CHECKS or find_dtype(name) is not None


def unknown_function(name: syntax.Name, others: Iterable[str]) -> Mistake:
    if is_well_known(name.text):
        lacking = f"there is no built-in `{name.text}`; write it as a `fn` of {' '.join(_CHECKS)}"
        fix = INSTEAD.get(name.text) or suggestion(name.text, others, lacking)
    else:
        known = [*others, *_CHECKS, *(dtype.value for dtype in DType)]
        fix = suggestion(name.text, known, f"`use` the file that has it, or call one of {' '.join(_CHECKS)}")
    return Mistake(Code.UNKNOWN_FUNCTION, f"unknown function `{name.text}`", name.span, fix)
