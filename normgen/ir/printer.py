"""A program as text, close to the language: one line for each value that is named, shared or reduced."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from normgen.ir.graph import Labels, walk
from normgen.ir.nodes import (
    Cast,
    Const,
    Gather,
    Index,
    Load,
    Map,
    Node,
    Param,
    Placing,
    Put,
    Reduce,
    Scan,
    Scatter,
    Size,
    Top,
    unknown_kind,
)
from normgen.ir.program import Program

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "and", "or": "or",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "exact_mul": "*", "exact_div": "/",
    "shift": "-", "floor_div": "//", "remainder": "%", "shift_left": "<<", "shift_right": ">>",
    "bit_and": "&", "bit_or": "|", "bit_xor": "^",
}  # fmt: skip
_PREFIX = {"neg": "-", "not": "not "}
_LONGEST_INLINE = 60
# Those of each pair bind alike, and the second pair more tightly.
_LEVELS = {"+": 1, "-": 1, "*": 2, "/": 2}

Speller = Callable[[Node, list[str]], str]  # takes a node and the texts of its operands


def show(program: Program) -> str:
    lines = [f"program {program.name} in {program.real}"]
    for tensor in program.tensors.values():
        role = "store" if tensor.name in program.stores else "load"
        lines.append(f"  {role} {tensor.name}: {tensor.dtype}[{', '.join(tensor.axes)}]")
    body = statements(program.stores, program.labels, program.tensors, partial(spell, order=program.axes))
    return "\n".join([*lines, *(f"  {line}" for line in body)]) + "\n"


def statements(
    stores: Mapping[str, Node], labels: Labels, names: Iterable[str], speller: Speller
) -> list[str]:
    """Assignments that end in the stores, and give no value one of `names`."""
    nodes = walk(stores.values())
    uses = Counter([*stores.values(), *(operand for node in nodes for operand in node.operands)])
    stored_as = {node: name for name, node in reversed(list(stores.items()))}
    taken = {*names, *(node.name for node in nodes if isinstance(node, Param))}
    numbers: Counter[str] = Counter()
    texts: dict[Node, str] = {}
    bare: set[Node] = set()  # operators that were left inline, and so may need brackets as operands
    lines = []
    for node in nodes:
        operands = [
            f"({texts[operand]})" if operand in bare and _binds_tighter(node, place) else texts[operand]
            for place, operand in enumerate(node.operands)
        ]
        text = texts[node] = speller(node, operands)
        label = labels[node].name if node in labels else ""
        alone = (
            uses[node] > 1 or isinstance(node, Reduce | Scatter | Scan | Top) or len(text) > _LONGEST_INLINE
        )
        if node.operands and (node in stored_as or label or alone):
            texts[node] = stored_as.get(node) or _fresh(label, taken, numbers)
            lines.append(f"{texts[node]} = {text}")
        elif _operator(node) or text.startswith("-"):
            bare.add(node)
    return lines + [f"{name} = {texts[node]}" for name, node in stores.items() if texts[node] != name]


def _operator(node: Node) -> str:
    return _INFIX.get(node.function) or _PREFIX.get(node.function, "") if isinstance(node, Map) else ""


def _binds_tighter(node: Node, place: int) -> bool:
    """Than its operand in that place, which is an operator or a negative number."""
    operand = node.operands[place]
    if isinstance(node, Gather):
        return place == 0
    if not _operator(node) or isinstance(operand, Const):
        return _operator(node) == "**" and place == 0
    outer, inner = (
        _LEVELS.get(_operator(each)) if len(each.operands) == 2 else None for each in (node, operand)
    )
    return not (outer and inner) or inner < outer + place


def _fresh(label: str, taken: set[str], numbers: Counter[str]) -> str:
    name = label
    while not name or name in taken:
        numbers[label] += 1
        name = f"{label or 't'}{numbers[label]}"
    taken.add(name)
    return name


def spell(node: Node, operands: list[str], order: Sequence[str]) -> str:
    def listed(axes: Iterable[str]) -> list[str]:
        return sorted(axes, key=order.index)

    def call(function: object, *arguments: str) -> str:
        return f"{function}({', '.join(arguments)})"

    def places(node: Placing) -> str:
        return ", ".join(f"{axis} = {at}" for axis, at in zip(node.picked, operands[1:], strict=True))

    def skips(node: Scatter | Put) -> str:
        return "" if node.reported else " else skip"

    match node:
        case Load(tensor=name) | Param(name=name):
            return name
        case Const():
            return repr(node.value)
        case Size():
            return call("size", *listed(node.of))
        case Index():
            return call("index", node.axis)
        case Map() if node.function in _INFIX:
            return f" {_INFIX[node.function]} ".join(operands)
        case Map() if node.function in _PREFIX:
            return _PREFIX[node.function] + operands[0]
        case Map():
            return call(node.function, *operands)
        case Cast():
            return call(node.to, *operands)
        case Reduce():
            return call(node.function, *operands, *listed(node.over))
        case Scan():
            return call("cumsum_from_the_end" if node.from_the_end else "cumsum", *operands, node.axis)
        case Top():
            return call("argtop" if node.into else "argmax", *operands, node.axis, *filter(None, [node.into]))
        case Gather():
            otherwise = "" if node.fill is None else f" else {node.fill.value!r}"
            return f"{operands[0]}[{places(node)}{otherwise}]"
        case Scatter():
            return call(node.function, operands[0], *listed(node.over), places(node) + skips(node))
        case Put():
            return f"{operands[0]} at [{places(node)}{skips(node)}]"
    raise unknown_kind(node)
