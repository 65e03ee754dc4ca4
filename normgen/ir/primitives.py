"""The table of elementwise functions."""

from dataclasses import dataclass
from enum import Enum

from normgen.ir.dtypes import Kind
from normgen.ir.nodes import Const, Map, Node


class Typing(Enum):
    """The kind that a primitive computes in and gives."""

    REAL = "real"  # operands become reals
    EXACT = "exact"  # integer if no operand is real
    COMPARE = "compare"  # compares as EXACT does, gives a bool
    LOGIC = "logic"  # operands become bools (non-zero is true)
    SELECT = "select"  # the first operand becomes a bool, the others as EXACT
    INT = "int"  # integers only


@dataclass(frozen=True)
class Primitive:
    arity: int
    typing: Typing
    cuda: str  # a format string over the operands; helpers are in templates/include/math.cuh
    callable_in_spec: bool = True


def _operator(arity: int, typing: Typing, cuda: str) -> Primitive:
    return Primitive(arity, typing, cuda, callable_in_spec=False)


PRIMITIVES: dict[str, Primitive] = {
    "add": _operator(2, Typing.EXACT, "{0} + {1}"),
    "sub": _operator(2, Typing.EXACT, "{0} - {1}"),
    "mul": _operator(2, Typing.EXACT, "{0} * {1}"),
    "neg": _operator(1, Typing.EXACT, "-{0}"),
    "div": _operator(2, Typing.REAL, "{0} / {1}"),
    "pow": _operator(2, Typing.REAL, "ng::pow({0}, {1})"),
    "lt": _operator(2, Typing.COMPARE, "{0} < {1}"),
    "le": _operator(2, Typing.COMPARE, "{0} <= {1}"),
    "gt": _operator(2, Typing.COMPARE, "{0} > {1}"),
    "ge": _operator(2, Typing.COMPARE, "{0} >= {1}"),
    "eq": _operator(2, Typing.COMPARE, "{0} == {1}"),
    "ne": _operator(2, Typing.COMPARE, "{0} != {1}"),
    "and": _operator(2, Typing.LOGIC, "{0} && {1}"),
    "or": _operator(2, Typing.LOGIC, "{0} || {1}"),
    "not": _operator(1, Typing.LOGIC, "!{0}"),
    "where": Primitive(3, Typing.SELECT, "{0} ? {1} : {2}"),
    "maximum": Primitive(2, Typing.EXACT, "ng::maximum({0}, {1})"),
    "minimum": Primitive(2, Typing.EXACT, "ng::minimum({0}, {1})"),
    "clamp": Primitive(3, Typing.REAL, "ng::clamp({0}, {1}, {2})"),
    **{
        name: Primitive(1, Typing.REAL, f"ng::{name}({{0}})")
        for name in "rsqrt sqrt exp log tanh erf abs round floor ceil exp2 log2 sigmoid relu silu gelu "
        "gelu_tanh softplus".split()
    },
    "detach": Primitive(1, Typing.REAL, "{0}"),
    # `a * b`, but 0 wherever `a` is 0, even if `b` is infinite or NaN: how gradients cross a singularity.
    "mul_or_zero": _operator(2, Typing.REAL, "ng::mul_or_zero({0}, {1})"),
    # Dropout's mask: a key from (seed, which dropout), then a real in [0, 1) from (key, position).
    "random_key": _operator(2, Typing.INT, "ng::random_key({0}, {1})"),
    "uniform": _operator(2, Typing.INT, "ng::uniform({0}, {1})"),
}


def operand_kinds(function: str, operands: tuple[Node, ...]) -> tuple[Kind, ...]:
    """The kind that each operand is converted to before the function sees it."""
    typing = PRIMITIVES[function].typing
    values = operands[1:] if typing is Typing.SELECT else operands
    if typing is Typing.LOGIC:
        common = Kind.BOOL
    elif typing is Typing.REAL or any(value.kind is Kind.REAL for value in values):
        common = Kind.REAL
    else:
        common = Kind.INT
    return (Kind.BOOL,) * (len(operands) - len(values)) + (common,) * len(values)


def apply(function: str, *operands: Node | float) -> Node:
    nodes = tuple(operand if isinstance(operand, Node) else Const(operand) for operand in operands)
    if PRIMITIVES[function].typing is Typing.COMPARE:
        return Map(function, nodes, Kind.BOOL)
    return Map(function, nodes, Kind.REAL if function == "uniform" else operand_kinds(function, nodes)[-1])
