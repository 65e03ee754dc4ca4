"""The table of elementwise functions: for each, its CUDA, its NumPy form, its error and its derivative."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial, reduce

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
class Primitive:
    arity: int
    typing: Typing
    cuda: str  # a format string over the operands and `real`; helpers are in templates/include/math.cuh
    numpy: Form
    error: ErrorRule
    derivative: Derivative | None = None  # None: it passes no gradient
    callable_in_spec: bool = True
    steps: bool = False  # it jumps, so the last bit of its operand can show
    instructions: int = 1  # roughly, in f32; those of the special-function unit count four times


def _operator(
    arity: int,
    typing: Typing,
    cuda: str,
    numpy: Form,
    error: ErrorRule,
    derivative: Derivative | None = None,
    instructions: int = 1,
) -> Primitive:
    return Primitive(arity, typing, cuda, numpy, error, derivative, False, instructions=instructions)


def _unary(
    name: str, numpy: Form, error: ErrorRule, instructions: int, slope: Callable[[Node, Node], Slope] | None
) -> Primitive:
    """`slope` takes the result and the operand. A function with none is flat between its steps."""
    derivative = None if slope is None else lambda y, x: (slope(y, x),)
    typing = Typing.EXACT if name in _KEEP_INTEGERS else Typing.REAL
    return Primitive(
        1, typing, f"ng::{name}({{0}})", numpy, error, derivative, True, slope is None, instructions
    )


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


def _one_minus_square(x: Node) -> Node:
    return apply("sub", 1.0, apply("mul", x, x))


def _bell(x: Node, rate: float) -> Node:
    return apply("exp", apply("mul", apply("mul", x, -rate), x))


def _silu_slope(y: Node, x: Node) -> Slope:
    gate = apply("sigmoid", x)
    return _times(apply("mul", gate, apply("add", apply("mul", x, apply("sub", 1.0, gate)), 1.0)))


def _gelu_slope(y: Node, x: Node) -> Slope:
    gate = apply("add", apply("mul", apply("erf", apply("mul", x, math.sqrt(0.5))), 0.5), 0.5)
    density = apply("mul", _bell(x, 0.5), 1 / math.sqrt(2 * math.pi))
    return _times(apply("add", apply("mul", x, density), gate))


def _gelu_tanh_slope(y: Node, x: Node) -> Slope:
    scale, cubic = numerics.GELU_SCALE, numerics.GELU_SCALE * numerics.GELU_CUBIC
    x = apply("clamp", x, -_SATURATED, _SATURATED)
    square = apply("mul", x, x)
    tanh = apply("tanh", apply("mul", x, apply("add", apply("mul", square, cubic), scale)))
    gate = apply("add", apply("mul", tanh, 0.5), 0.5)
    half_inner_slope = apply("add", apply("mul", square, 1.5 * cubic), 0.5 * scale)
    gate_slope = apply("mul", _one_minus_square(tanh), half_inner_slope)
    return _times(apply("add", apply("mul", x, gate_slope), gate))


_GIVES = {Typing.COMPARE: Kind.BOOL, Typing.TO_REAL: Kind.REAL, Typing.TO_INT: Kind.INT}
_SAME, _NEGATED = Slope(), Slope(coefficient=-1.0)
_LN2 = math.log(2)
_SATURATED = 20.0  # here the tanh in a GELU is 1 even in f64, and far beyond, its argument overflows
_SMOOTH, _SELECTS = rules.SMOOTH, rules.SELECTS
_LOGIC, _HASH, _WAVE = ErrorRule(rules.of_logic), ErrorRule(rules.of_hash), ErrorRule(rules.of_wave, 8)

_KEEP_INTEGERS = ("abs", "sign", "relu", "round", "floor", "ceil")
# name: (NumPy form, error rule, instructions, slope from the result y and the operand x)
_UNARY: dict[str, tuple[Form, ErrorRule, int, Callable[[Node, Node], Slope] | None]] = {
    # The factors are applied one by one, because y cubed leaves f32 long before the gradient does.
    "rsqrt": (numerics.rsqrt, _SMOOTH, 6, lambda y, x: _singular(y, y, y, by=-0.5)),
    "sqrt": (
        np.sqrt,
        ErrorRule(rules.of_root, 8, correctly_rounded=True),
        12,
        lambda y, x: _singular(reciprocal(y), by=0.5),
    ),
    "exp": (np.exp, _SMOOTH, 9, lambda y, x: _times(y)),
    "log": (np.log, _SMOOTH, 22, lambda y, x: _singular(reciprocal(x))),
    "tanh": (np.tanh, _SMOOTH, 17, lambda y, x: _times(_one_minus_square(y))),
    "erf": (numerics.erf, _SMOOTH, 24, lambda y, x: _times(_bell(x, 1.0), by=2 / math.sqrt(math.pi))),
    "erfc": (numerics.erfc, _SMOOTH, 40, lambda y, x: _times(_bell(x, 1.0), by=-2 / math.sqrt(math.pi))),
    "abs": (np.abs, ErrorRule(rules.of_sum), 0, lambda y, x: _times(apply("sign", x))),
    "round": (np.rint, _SELECTS, 4, None),
    "floor": (np.floor, _SELECTS, 4, None),
    "ceil": (np.ceil, _SELECTS, 4, None),
    "exp2": (np.exp2, _SMOOTH, 6, lambda y, x: _times(y, by=_LN2)),
    "log2": (np.log2, _SMOOTH, 24, lambda y, x: _singular(reciprocal(x), by=1 / _LN2)),
    "log1p": (np.log1p, _SMOOTH, 26, lambda y, x: _singular(reciprocal(apply("add", x, 1.0)))),
    "expm1": (np.expm1, _SMOOTH, 20, lambda y, x: _times(apply("exp", x))),
    "sin": (np.sin, _WAVE, 24, lambda y, x: _times(apply("cos", x))),
    "cos": (np.cos, _WAVE, 24, lambda y, x: _times(apply("sin", x), by=-1.0)),
    "sign": (numerics.sign, _SELECTS, 3, None),
    "sigmoid": (numerics.sigmoid, _SMOOTH, 12, lambda y, x: _times(y, apply("sub", 1.0, y))),
    "relu": (numerics.relu, _SELECTS, 1, lambda y, x: _unless(apply("le", x, 0.0))),
    "silu": (numerics.silu, rules.SILU, 13, _silu_slope),
    "gelu": (numerics.gelu, rules.GATES, 15, _gelu_slope),
    "gelu_tanh": (numerics.gelu_tanh, rules.GATES, 16, _gelu_tanh_slope),
    "softplus": (numerics.softplus, _SMOOTH, 36, lambda y, x: _times(apply("sigmoid", x))),
}

# name: (CUDA, NumPy form, instructions)
_ON_INTEGERS: dict[str, tuple[str, Form, int]] = {
    "floor_div": ("ng::floor_div({0}, {1})", np.floor_divide, 4),
    "remainder": ("ng::remainder({0}, {1})", np.remainder, 4),
    "shift_left": ("ng::shift_left({0}, {1})", np.left_shift, 1),
    "shift_right": ("ng::shift_right({0}, {1})", np.right_shift, 1),
    "bit_and": ("{0} & {1}", np.bitwise_and, 1),
    "bit_or": ("{0} | {1}", np.bitwise_or, 1),
    "bit_xor": ("{0} ^ {1}", np.bitwise_xor, 1),
}

PRIMITIVES: dict[str, Primitive] = {
    "add": _operator(2, Typing.EXACT, "{0} + {1}", np.add, rules.ADDS, lambda y, a, b: (_SAME, _SAME)),
    "sub": _operator(
        2, Typing.EXACT, "{0} - {1}", np.subtract, rules.ADDS, lambda y, a, b: (_SAME, _NEGATED)
    ),
    "mul": _operator(
        2, Typing.EXACT, "{0} * {1}", np.multiply, rules.MULTIPLIES, lambda y, a, b: (_times(b), _times(a))
    ),
    "neg": _operator(1, Typing.EXACT, "-{0}", np.negative, ErrorRule(rules.of_sum), lambda y, a: (_NEGATED,)),
    "div": _operator(2, Typing.REAL, "{0} / {1}", np.divide, ErrorRule(rules.of_quotient, 8), _div_slopes, 7),
    "pow": _operator(
        2, Typing.REAL, "ng::pow({0}, {1})", np.power, ErrorRule(rules.of_power, 8), _pow_slopes, 70
    ),
    "lt": _operator(2, Typing.COMPARE, "{0} < {1}", np.less, rules.COMPARES),
    "le": _operator(2, Typing.COMPARE, "{0} <= {1}", np.less_equal, rules.COMPARES),
    "gt": _operator(2, Typing.COMPARE, "{0} > {1}", np.greater, rules.COMPARES),
    "ge": _operator(2, Typing.COMPARE, "{0} >= {1}", np.greater_equal, rules.COMPARES),
    "eq": _operator(2, Typing.COMPARE, "{0} == {1}", np.equal, rules.COMPARES),
    "ne": _operator(2, Typing.COMPARE, "{0} != {1}", np.not_equal, rules.COMPARES),
    "and": _operator(2, Typing.LOGIC, "{0} && {1}", np.logical_and, _LOGIC),
    "or": _operator(2, Typing.LOGIC, "{0} || {1}", np.logical_or, _LOGIC),
    "not": _operator(1, Typing.LOGIC, "!{0}", np.logical_not, _LOGIC),
    "where": Primitive(
        3,
        Typing.SELECT,
        "{0} ? {1} : {2}",
        np.where,
        ErrorRule(rules.of_choice),
        lambda y, condition, a, b: (None, Slope(only_where=condition), _unless(condition)),
    ),
    "maximum": Primitive(
        2, Typing.EXACT, "ng::maximum({0}, {1})", np.maximum, _SELECTS, _extreme_slopes("lt")
    ),
    "minimum": Primitive(
        2, Typing.EXACT, "ng::minimum({0}, {1})", np.minimum, _SELECTS, _extreme_slopes("gt")
    ),
    "clamp": Primitive(3, Typing.EXACT, "ng::clamp({0}, {1}, {2})", numerics.clamp, _SELECTS, _clamp_slopes),
    **{name: _unary(name, *entry) for name, entry in _UNARY.items()},
    "leaky_relu": Primitive(
        2,
        Typing.REAL,
        "ng::leaky_relu({0}, {1})",
        numerics.leaky_relu,
        ErrorRule(rules.at_corners, 2),
        _leaky_slopes,
        instructions=2,
    ),
    **{
        name: _operator(2, Typing.INT, cuda, numpy, _HASH, None, instructions)
        for name, (cuda, numpy, instructions) in _ON_INTEGERS.items()
    },
    "detach": Primitive(1, Typing.EXACT, "{0}", np.positive, ErrorRule(rules.of_sum)),
    # `a * b`, but 0 wherever `a` is 0, even if `b` is infinite or NaN: how gradients cross a singularity.
    "mul_or_zero": _operator(
        2,
        Typing.REAL,
        "ng::mul_or_zero({0}, {1})",
        numerics.mul_or_zero,
        rules.MULTIPLIES,
        lambda y, a, b: (_singular(b), _singular(a)),
    ),
    # An integer in the order of the reals, as wide as they are, and the real back from it.
    "rank": _operator(1, Typing.TO_INT, "ng::rank({0})", ranking.rank, _HASH, None, 3),
    "of_rank": _operator(1, Typing.TO_REAL, "ng::of_rank<{real}>({0})", ranking.of_rank, _HASH, None, 4),
    # A weighted term of a `rescaled_sum`, whose reducer works it out.
    "times_exp": _operator(2, Typing.REAL, "{0} * ng::exp({1})", numerics.times_exp, _SMOOTH, None, 4),
    # Under a step function: rounded once, and never regrouped, fused or done through a bare reciprocal.
    "exact_mul": _operator(2, Typing.REAL, "{0} * {1}", np.multiply, replace(rules.MULTIPLIES, pinned=True)),
    "exact_div": _operator(
        2, Typing.REAL, "{0} / {1}", np.divide, ErrorRule(rules.of_quotient, 8, pinned=True), None, 12
    ),
    # A value less its extreme. Fused with a product before it, it would leave that one's rounding error.
    "shift": _operator(2, Typing.REAL, "ng::unfused_sub({0}, {1})", np.subtract, rules.ADDS),
    # A product with a power of two. It is fused into the sum that it feeds, or is taken once for a row.
    "scale": _operator(2, Typing.REAL, "{0} * {1}", np.multiply, rules.MULTIPLIES, None, 0),
    # A condition, and the `Check` that fails where it is false.
    "require": _operator(2, Typing.LOGIC, "{0}", np.logical_and, _LOGIC),
    # Dropout's mask: a key from (seed, which dropout), then a real in [0, 1) from (key, position).
    "random_key": _operator(2, Typing.INT, "ng::random_key({0}, {1})", numerics.random_key, _HASH),
    "uniform": _operator(
        2, Typing.TO_REAL, "{real}(ng::uniform({0}, {1}))", numerics.uniform, _HASH, None, 14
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
