"""Names for the values that the spec gives none, from what they are made of."""

from collections.abc import Mapping
from itertools import groupby

from normgen.codegen.text import identifier
from normgen.ir.graph import Label
from normgen.ir.nodes import Cast, Const, Index, Load, Map, Node, Param, Reduce, Scan, Size, unknown_kind
from normgen.schedule.loop_ir.effects import InRange, Lookup

_LONGEST = 32
_PRODUCTS = ("mul", "mul_or_zero", "exact_mul", "scale")
_JOINTS = {"add": "plus", "sub": "minus", "shift": "minus", "div": "over", "exact_div": "over"}


def name_for(node: Node, labels: Mapping[Node, Label]) -> str:
    """Such as `dy_weight` for a product, or `sum_dy_weight` for its sum."""
    words = [word for word, _ in groupby(_words(node, labels, depth=3))]
    while len(words) > 2 and len("_".join(words)) > _LONGEST:
        words.pop()
    is_plain = len(words) < 2 and isinstance(node, Map | Cast) and not labels.get(node, Label()).name
    return "_".join(["scaled", *words] if is_plain else words) if words else "factor"


def _words(node: Node, labels: Mapping[Node, Label], depth: int) -> list[str]:
    if name := labels.get(node, Label()).name:
        return [name]
    match node:
        case Load(name) | Lookup(name) | Param(name):
            return [identifier(name.removeprefix("saved."))]
        case Index(dim):
            return [dim.lower()]
        case Size():
            return ["count"]
        case Const():
            return []
    operands = [_words(operand, labels, depth - 1) for operand in node.operands] if depth else []
    inner = [word for words in operands for word in words]
    match node:
        case Map(function) if function in _JOINTS and all(operands) and operands:
            return [*operands[0], _JOINTS[function], *operands[1]]
        case Map("div", (Const(), _)):
            return ["per", *inner]
        case Map(function) if function in (*_PRODUCTS, *_JOINTS, "neg"):
            return inner
        case Map(function) | Reduce(function):
            return [function, *inner]
        case Scan():
            return ["running", *inner]
        case InRange():
            return ["valid", *inner[:1]]
        case Cast():
            return ["rounded", *inner]
    raise unknown_kind(node)
