"""The table of elementwise functions: for each, its CUDA, its NumPy form, its error and its derivative."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from functools import partial, reduce
from typing import Any

import numpy as np

from normgen.ir import error_rules as rules
from normgen.ir import numerics, ranking
from normgen.ir.dtypes import Kind
from normgen.ir.error_rules import ErrorRule, Form
from normgen.ir.nodes import Const, Index, Map, Node, Size


class Typing(Enum):
    """The kind that a primitive computes in and gives."""

    REAL = "real"  # operands become reals
    EXACT = "exact"  # integer if no operand is real
    COMPARE = "compare"  # compares as EXACT does, gives a bool
    LOGIC = "logic"  # operands become bools (non-zero is true)
    SELECT = "select"  # the first operand becomes a bool, the others as EXACT
    INT = "int"  # integers only
    TO_REAL = "to real"  # takes integers
    TO_INT = "to int"  # takes reals


@dataclass(frozen=True)
class Slope:
    """What a gradient is multiplied by on its way from a result to one operand."""

    factors: tuple[Node, ...] = ()
    coefficient: float = 1.0
    singular: bool = False  # a zero gradient stays zero, whatever the factors are
    only_where: Node | None = None  # elsewhere the gradient is dropped, even a NaN
    then: tuple[Node, ...] = ()  # more factors, which are not singular


# (the result, the operands...) -> a slope for each operand, None where no gradient flows.
Derivative = Callable[..., tuple[Slope | None, ...]]


@dataclass(frozen=True)
class Helper:
    """A function of templates/include/math.cuh, which takes the operands. `{real}` is the type of reals."""

    name: str


@dataclass(frozen=True)
class Primitive:
    """All that the compiler knows of one elementwise function."""

    arity: int
    typing: Typing
    cuda: Helper | str  # or a format string over the operands and `real`
    numpy: Form
    error: ErrorRule
    derivative: Derivative | None = None  # None: it passes no gradient
    _: KW_ONLY
    instructions: int = 1  # roughly, in f32; those of the special-function unit count four times
    callable_in_spec: bool = False
    symbol: str = ""  # the language's operator for it
    steps: bool = False  # it jumps, so the last bit of its operand can show
    never_negative: bool = False
    needs_positive: bool = False  # operand, to be finite and smooth
    quick: Helper | None = None  # by the hardware's approximations
    instructions_when_quick: int = 0
    unfused: Helper | None = None  # never part of a multiply-add
    shared_divisor: Helper | None = None  # prepares a divisor that serves many dividends
    instructions_when_shared: int = 0

    @property
    def is_costly(self) -> bool:
        return self.instructions > 2


def _operator(
    symbol: str, typing: Typing, numpy: Form, error: ErrorRule, *rest: Any, **facts: Any
) -> Primitive:
    """Of two operands. C spells it as the language does, unless `facts` has `cuda`."""
    cuda = facts.pop("cuda", f"{{0}} {symbol} {{1}}")
    return Primitive(2, typing, cuda, numpy, error, *rest, symbol=symbol, **facts)


def _function(name: str, arity: int, typing: Typing, *rest: Any, **facts: Any) -> dict[str, Primitive]:
    """One that specs call by the name of its helper."""
    return {name: Primitive(arity, typing, Helper(name), *rest, callable_in_spec=True, **facts)}


def _unary(
    name: str,
    numpy: Form,
    error: ErrorRule,
    instructions: int,
    slope: Callable[[Node, Node], Slope] | None,
    typing: Typing = Typing.REAL,
    **facts: Any,
) -> dict[str, Primitive]:
    """`slope` takes the result and the operand. A function with none is flat between its steps."""
    derivative = None if slope is None else lambda y, x: (slope(y, x),)
    facts |= {"instructions": instructions, "steps": slope is None}
    return _function(name, 1, typing, numpy, error, derivative, **facts)


def _times(*factors: Node, by: float = 1.0) -> Slope:
    return Slope(factors, by)


def _singular(*factors: Node, by: float = 1.0) -> Slope:
    return Slope(factors, by, singular=True)


def _unless(blocked: Node, *factors: Node) -> Slope:
    return Slope(factors, only_where=apply("not", blocked))


def reciprocal(value: Node) -> Node:
    return apply("div", 1.0, value)


def _div_slopes(y: Node, a: Node, b: Node) -> tuple[Slope, Slope]:
    return _singular(reciprocal(b)), _singular(y, reciprocal(b), by=-1.0)


def _pow_slopes(y: Node, a: Node, b: Node) -> tuple[Slope, Slope]:
    lowered = apply("pow", a, apply("sub", b, 1.0))
    flat = apply("and", apply("eq", a, 0.0), apply("ge", b, 0.0))
    return (
        Slope((b, lowered), singular=True, only_where=apply("ne", b, 0.0)),
        _singular(apply("where", flat, 0.0, apply("mul", y, apply("log", a)))),
    )


def _extreme_slopes(loses: str) -> Derivative:
    def slopes(y: Node, a: Node, b: Node) -> tuple[Slope, Slope]:
        share = apply("where", apply("eq", a, b), 0.5, 1.0)
        return _unless(apply(loses, a, b), share), _unless(apply(loses, b, a), share)

    return slopes


def _clamp_slopes(y: Node, x: Node, low: Node, high: Node) -> tuple[Slope, Slope, Slope]:
    return (
        Slope(only_where=apply("and", apply("ge", x, low), apply("le", x, high))),
        Slope(only_where=apply("and", apply("lt", x, low), apply("lt", low, high))),
        Slope(only_where=apply("or", apply("gt", x, high), apply("lt", high, low))),
    )


def _leaky_slopes(y: Node, x: Node, slope: Node) -> tuple[Slope, Slope]:
    is_positive = apply("gt", x, 0.0)
    return _times(apply("where", is_positive, 1.0, slope)), _unless(is_positive, x)


def _square(x: Node) -> Node:
    return apply("mul", x, x)


def _one_minus_square(x: Node) -> Node:
    return apply("sub", 1.0, _square(x))


def _angle_slopes(angle: Node, y: Node, x: Node) -> tuple[Slope, Slope]:
    """0 at the origin, as in PyTorch. The point is scaled first, so that no square leaves the range."""
    unit = apply("detach", apply("maximum", apply("abs", x), apply("abs", y)))
    is_origin = apply("eq", unit, 0.0)
    unit = apply("where", is_origin, 1.0, unit)
    across, up = apply("div", x, unit), apply("div", y, unit)
    radius = apply("where", is_origin, 1.0, apply("add", _square(across), _square(up)))
    share = reciprocal(apply("mul", radius, unit))
    return _times(across, share), _times(up, share, by=-1.0)


def _bell(x: Node, rate: float) -> Node:
    return apply("exp", apply("mul", apply("mul", x, -rate), x))


def _silu_slope(y: Node, x: Node) -> Slope:
    gate = apply("sigmoid", x)
    return _times(apply("mul", gate, apply("add", apply("mul", x, apply("sub", 1.0, gate)), 1.0)))


def gelu_gate(x: Node) -> Node:
    return apply("add", apply("mul", apply("erf", apply("mul", x, math.sqrt(0.5))), 0.5), 0.5)


def _gelu_slope(y: Node, x: Node) -> Slope:
    density = apply("mul", _bell(x, 0.5), 1 / math.sqrt(2 * math.pi))
    return _times(apply("add", apply("mul", x, density), gelu_gate(x)))


def _gelu_tanh_slope(y: Node, x: Node) -> Slope:
    """The gate is spelt as in math.cuh, so that a kernel which needs the result too finds it once."""
    scale, cubic = 2 * numerics.GELU_SCALE, 2 * numerics.GELU_SCALE * numerics.GELU_CUBIC
    gate = apply("sigmoid", apply("mul", x, apply("add", apply("mul", _square(x), cubic), scale)))
    x = apply("clamp", x, -_SATURATED, _SATURATED)
    inner_slope = apply("mul", x, apply("add", apply("mul", _square(x), 3 * cubic), scale))
    return _times(gate, apply("add", apply("mul", inner_slope, apply("sub", 1.0, gate)), 1.0))


_GIVES = {Typing.COMPARE: Kind.BOOL, Typing.TO_REAL: Kind.REAL, Typing.TO_INT: Kind.INT}
_SAME, _NEGATED = Slope(), Slope(coefficient=-1.0)
_LN2, _ERF_SCALE = math.log(2), 2 / math.sqrt(math.pi)
_SATURATED = 20.0  # here the gate of a GELU is 0 or 1 even in f64, and far beyond, its slope overflows
_SMOOTH, _SELECTS = rules.SMOOTH, rules.SELECTS
_LOGIC, _HASH, _WAVE = ErrorRule(rules.of_logic), ErrorRule(rules.of_hash), ErrorRule(rules.of_wave, 8)

_EXACT, _REAL, _INT, _COMPARE = Typing.EXACT, Typing.REAL, Typing.INT, Typing.COMPARE
_ROOT, _QUOTIENT = ErrorRule(rules.of_root, 8, correctly_rounded=True), ErrorRule(rules.of_quotient, 8)
_KEEPS_ERROR, _POLES = ErrorRule(rules.of_sum), ErrorRule(rules.of_tangent, 8)
_OF_POSITIVE: dict[str, Any] = {"needs_positive": True, "never_negative": True}

# Each has its name, NumPy form, error rule, instructions, and slope from the result y and the operand x.
_UNARY: dict[str, Primitive] = {
    # The factors are applied one by one, because y cubed leaves f32 long before the gradient does.
    **_unary("rsqrt", numerics.rsqrt, _SMOOTH, 6, lambda y, x: _singular(y, y, y, by=-0.5), **_OF_POSITIVE),
    **_unary("sqrt", np.sqrt, _ROOT, 12, lambda y, x: _singular(reciprocal(y), by=0.5), **_OF_POSITIVE),
    **_unary("exp", np.exp, _SMOOTH, 9, lambda y, x: _times(y), never_negative=True),
    **_unary("log", np.log, _SMOOTH, 22, lambda y, x: _singular(reciprocal(x)), needs_positive=True),
    **_unary("tanh", np.tanh, _SMOOTH, 17, lambda y, x: _times(_one_minus_square(y))),
    **_unary("erf", numerics.erf, _SMOOTH, 24, lambda y, x: _times(_bell(x, 1.0), by=_ERF_SCALE)),
    **_unary("erfc", numerics.erfc, _SMOOTH, 40, lambda y, x: _times(_bell(x, 1.0), by=-_ERF_SCALE)),
    **_unary(
        "abs", np.abs, _KEEPS_ERROR, 0, lambda y, x: _times(apply("sign", x)), _EXACT, never_negative=True
    ),
    **_unary("round", np.rint, _SELECTS, 4, None, _EXACT),
    **_unary("floor", np.floor, _SELECTS, 4, None, _EXACT),
    **_unary("ceil", np.ceil, _SELECTS, 4, None, _EXACT),
    **_unary("exp2", np.exp2, _SMOOTH, 6, lambda y, x: _times(y, by=_LN2), never_negative=True),
    **_unary(
        "log2", np.log2, _SMOOTH, 24, lambda y, x: _singular(reciprocal(x), by=1 / _LN2), needs_positive=True
    ),
    **_unary(
        "log1p",
        np.log1p,
        _SMOOTH,
        26,
        lambda y, x: _singular(reciprocal(apply("add", x, 1.0))),
        needs_positive=True,
    ),
    **_unary("expm1", np.expm1, _SMOOTH, 20, lambda y, x: _times(apply("exp", x))),
    **_unary("sin", np.sin, _WAVE, 24, lambda y, x: _times(apply("cos", x))),
    **_unary("cos", np.cos, _WAVE, 24, lambda y, x: _times(apply("sin", x), by=-1.0)),
    **_unary("tan", np.tan, _POLES, 30, lambda y, x: _times(apply("add", _square(y), 1.0))),
    **_unary("atan", np.arctan, _SMOOTH, 24, lambda y, x: _times(reciprocal(apply("add", _square(x), 1.0)))),
    **_unary("sign", numerics.sign, _SELECTS, 3, None, _EXACT),
    **_unary(
        "sigmoid",
        numerics.sigmoid,
        _SMOOTH,
        12,
        lambda y, x: _times(y, apply("sub", 1.0, y)),
        never_negative=True,
        quick=Helper("quick_sigmoid"),
        instructions_when_quick=8,
    ),
    **_unary(
        "relu",
        numerics.relu,
        _SELECTS,
        1,
        lambda y, x: _unless(apply("le", x, 0.0)),
        _EXACT,
        never_negative=True,
    ),
    **_unary(
        "silu",
        numerics.silu,
        rules.SILU,
        13,
        _silu_slope,
        quick=Helper("quick_silu"),
        instructions_when_quick=9,
    ),
    **_unary("gelu", numerics.gelu, rules.GATES, 15, _gelu_slope),
    **_unary("gelu_tanh", numerics.gelu_tanh, rules.GATES, 16, _gelu_tanh_slope),
    **_unary(
        "softplus",
        numerics.softplus,
        _SMOOTH,
        19,
        lambda y, x: _times(apply("sigmoid", x)),
        never_negative=True,
    ),
}

# What the language's operators stand for.
_OPERATORS: dict[str, Primitive] = {
    "add": _operator(
        "+", _EXACT, np.add, rules.ADDS, lambda y, a, b: (_SAME, _SAME), unfused=Helper("unfused_add")
    ),
    "sub": _operator(
        "-", _EXACT, np.subtract, rules.ADDS, lambda y, a, b: (_SAME, _NEGATED), unfused=Helper("unfused_sub")
    ),
    "mul": _operator(
        "*",
        _EXACT,
        np.multiply,
        rules.MULTIPLIES,
        lambda y, a, b: (_times(b), _times(a)),
        unfused=Helper("unfused_mul"),
    ),
    "neg": Primitive(1, _EXACT, "-{0}", np.negative, _KEEPS_ERROR, lambda y, a: (_NEGATED,), symbol="-"),
    "div": _operator(
        "/",
        _REAL,
        np.divide,
        _QUOTIENT,
        _div_slopes,
        instructions=7,
        quick=Helper("quick_div"),
        instructions_when_quick=7,
        shared_divisor=Helper("Divisor"),
        instructions_when_shared=2,
    ),
    "pow": _operator(
        "**",
        _REAL,
        np.power,
        ErrorRule(rules.of_power, 8),
        _pow_slopes,
        instructions=70,
        cuda=Helper("pow"),
        quick=Helper("quick_pow"),
        instructions_when_quick=22,
    ),
    "lt": _operator("<", _COMPARE, np.less, rules.COMPARES),
    "le": _operator("<=", _COMPARE, np.less_equal, rules.COMPARES),
    "gt": _operator(">", _COMPARE, np.greater, rules.COMPARES),
    "ge": _operator(">=", _COMPARE, np.greater_equal, rules.COMPARES),
    "eq": _operator("==", _COMPARE, np.equal, rules.COMPARES),
    "ne": _operator("!=", _COMPARE, np.not_equal, rules.COMPARES),
    "and": _operator("and", Typing.LOGIC, np.logical_and, _LOGIC, cuda="{0} && {1}"),
    "or": _operator("or", Typing.LOGIC, np.logical_or, _LOGIC, cuda="{0} || {1}"),
    "not": Primitive(1, Typing.LOGIC, "!{0}", np.logical_not, _LOGIC, symbol="not"),
    "floor_div": _operator("//", _INT, np.floor_divide, _HASH, cuda=Helper("floor_div"), instructions=4),
    "remainder": _operator("%", _INT, np.remainder, _HASH, cuda=Helper("remainder"), instructions=4),
    "shift_left": _operator("<<", _INT, np.left_shift, _HASH, cuda=Helper("shift_left")),
    "shift_right": _operator(">>", _INT, np.right_shift, _HASH, cuda=Helper("shift_right")),
    "bit_and": _operator("&", _INT, np.bitwise_and, _HASH),
    "bit_or": _operator("|", _INT, np.bitwise_or, _HASH),
    "bit_xor": _operator("^", _INT, np.bitwise_xor, _HASH),
}
# (symbol, arity) -> the name of its primitive
FOR_OPERATOR = {(primitive.symbol, primitive.arity): name for name, primitive in _OPERATORS.items()}

PRIMITIVES: dict[str, Primitive] = {
    **_OPERATORS,
    "where": Primitive(
        3,
        Typing.SELECT,
        "{0} ? {1} : {2}",
        np.where,
        ErrorRule(rules.of_choice),
        lambda y, condition, a, b: (None, Slope(only_where=condition), _unless(condition)),
        callable_in_spec=True,
    ),
    **_function("maximum", 2, _EXACT, np.maximum, _SELECTS, _extreme_slopes("lt")),
    **_function("minimum", 2, _EXACT, np.minimum, _SELECTS, _extreme_slopes("gt")),
    **_function("clamp", 3, _EXACT, numerics.clamp, _SELECTS, _clamp_slopes),
    **_UNARY,
    **_function("atan2", 2, _REAL, np.arctan2, ErrorRule(rules.of_angle, 8), _angle_slopes, instructions=40),
    **_function(
        "leaky_relu",
        2,
        _REAL,
        numerics.leaky_relu,
        ErrorRule(rules.at_corners, 2),
        _leaky_slopes,
        instructions=2,
    ),
    "detach": Primitive(1, _EXACT, "{0}", np.positive, _KEEPS_ERROR, callable_in_spec=True),
    # `a * b`, but 0 wherever `a` is 0, even if `b` is infinite or NaN: how gradients cross a singularity.
    "mul_or_zero": Primitive(
        2,
        _REAL,
        Helper("mul_or_zero"),
        numerics.mul_or_zero,
        rules.MULTIPLIES,
        lambda y, a, b: (_singular(b), _singular(a)),
    ),
    # An integer in the order of the reals, as wide as they are, and the real back from it.
    "rank": Primitive(1, Typing.TO_INT, Helper("rank"), ranking.rank, _HASH, instructions=3),
    "of_rank": Primitive(
        1, Typing.TO_REAL, Helper("of_rank<{real}>"), ranking.of_rank, _HASH, instructions=4
    ),
    # A term of a `weighted_sum` or a `moment`, whose reducer works it out.
    "times_exp": Primitive(2, _REAL, "{0} * ng::exp({1})", numerics.times_exp, _SMOOTH, instructions=4),
    # Under a step function: rounded once, and never regrouped, fused or done through a bare reciprocal.
    "exact_mul": _operator(
        "*", _REAL, np.multiply, replace(rules.MULTIPLIES, pinned=True), unfused=Helper("unfused_mul")
    ),
    "exact_div": _operator(
        "/",
        _REAL,
        np.divide,
        replace(_QUOTIENT, pinned=True),
        instructions=12,
        shared_divisor=Helper("ExactDivisor"),
        instructions_when_shared=6,
    ),
    # A value less its extreme. Fused with a product before it, it would leave that one's rounding error.
    "shift": _operator("-", _REAL, np.subtract, rules.ADDS, cuda=Helper("unfused_sub")),
    # `gelu_gate`, by the polynomial of `gelu`.
    "normal_cdf": Primitive(1, _REAL, Helper("normal_cdf"), numerics.normal_cdf, _SMOOTH, instructions=14),
    # One over a small whole number, by the hardware's approximation.
    "per_count": Primitive(1, _REAL, Helper("reciprocal"), np.reciprocal, _SMOOTH, instructions=4),
    # A product with a power of two. It is fused into the sum that it feeds, or is taken once for a row.
    "scale": Primitive(2, _REAL, "{0} * {1}", np.multiply, rules.MULTIPLIES, instructions=0),
    # A condition, and the `Check` that fails where it is false.
    "require": Primitive(2, Typing.LOGIC, "{0}", np.logical_and, _LOGIC),
    # Random numbers: a key from (seed, which draw of the op), then a real in [0, 1) from (key, position).
    "random_key": Primitive(2, _INT, Helper("random_key"), numerics.random_key, _HASH),
    "uniform": Primitive(
        2,
        Typing.TO_REAL,
        "{real}(ng::uniform({0}, {1}))",
        numerics.uniform,
        _HASH,
        instructions=14,
        never_negative=True,
    ),
}


def operand_kinds(function: str, operands: tuple[Node, ...]) -> tuple[Kind, ...]:
    """The kind that each operand is converted to before the function sees it."""
    typing = PRIMITIVES[function].typing
    values = operands[1:] if typing is Typing.SELECT else operands
    if typing is Typing.LOGIC:
        common = Kind.BOOL
    elif typing in (Typing.REAL, Typing.TO_INT) or any(value.kind is Kind.REAL for value in values):
        common = Kind.REAL
    else:
        common = Kind.INT
    return (Kind.BOOL,) * (len(operands) - len(values)) + (common,) * len(values)


def apply(function: str, *operands: Node | float) -> Node:
    nodes = tuple(operand if isinstance(operand, Node) else Const(operand) for operand in operands)
    return Map(function, nodes, _GIVES.get(PRIMITIVES[function].typing) or operand_kinds(function, nodes)[-1])


def reversed_order(value: Node) -> Node:
    """Turns the least into the greatest, and back. No integer overflows."""
    return apply("neg", value) if value.kind is Kind.REAL else apply("bit_xor", value, -1)


def all_inside(axes: Sequence[str], positions: Sequence[Node]) -> Node:
    """Whether each position lies in its axis."""
    tests = (
        apply("and", apply("ge", at, 0), apply("lt", at, Size(frozenset({axis}))))
        for axis, at in zip(axes, positions, strict=True)
    )
    return reduce(partial(apply, "and"), tests)


def flat_position(axes: Sequence[str]) -> Node:
    """The row-major position over `axes`, outermost first."""
    position: Node = Index(axes[0]) if axes else Const(0)
    for axis in axes[1:]:
        position = apply("add", apply("mul", position, Size(frozenset({axis}))), Index(axis))
    return position
