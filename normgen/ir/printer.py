"""A program as text, close to the language: one line for each value that is named, shared or reduced."""

from collections import Counter
from collections.abc import Iterable

from normgen.ir.graph import walk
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
)
from normgen.ir.program import Program

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "and", "or": "or",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "exact_mul": "*", "exact_div": "/",
    "shift": "-", "floor_div": "//", "remainder": "%", "shift_left": "<<", "shift_right": ">>",
    "bit_and": "&", "bit_or": "|", "bit_xor": "^",
}  # fmt: skip
_LONGEST_INLINE = 60


def show(program: Program) -> str:
    nodes = walk(program.stores.values())
    uses = Counter([*program.stores.values(), *(operand for node in nodes for operand in node.operands)])
    lines = [f"program {program.name} in {program.real}"]
    for tensor in program.tensors.values():
        role = "store" if tensor.name in program.stores else "load"
        lines.append(f"  {role} {tensor.name}: {tensor.dtype}[{', '.join(tensor.axes)}]")

    stored_as = {node: name for name, node in reversed(program.stores.items())}
    taken = {*program.tensors, *(node.name for node in nodes if isinstance(node, Param))}
    numbers: Counter[str] = Counter()
    texts: dict[Node, str] = {}
    bare: set[Node] = set()  # operators that were left inline, and so need brackets as operands
    for node in nodes:
        infix = isinstance(node, Map) and node.function in _INFIX
        operands = [f"({texts[o]})" if o in bare and infix else texts[o] for o in node.operands]
        if isinstance(node, Gather) and node.source in bare:
            operands[0] = f"({operands[0]})"
        text = texts[node] = _spell(node, operands, program)
        if not node.operands:
            continue
        label = program.labels[node].name if node in program.labels else ""
        alone = (
            uses[node] > 1 or isinstance(node, Reduce | Scatter | Scan | Top) or len(text) > _LONGEST_INLINE
        )
        if node in stored_as or label or alone:
            texts[node] = stored_as.get(node) or _fresh(label, taken, numbers)
            lines.append(f"  {texts[node]} = {text}")
        elif infix:
            bare.add(node)
    lines += [f"  {name} = {texts[node]}" for name, node in program.stores.items() if texts[node] != name]
    return "\n".join(lines) + "\n"


def _fresh(label: str, taken: set[str], numbers: Counter[str]) -> str:
    name = label
    while not name or name in taken:
        numbers[label] += 1
        name = f"{label or 't'}{numbers[label]}"
    taken.add(name)
    return name


def _spell(node: Node, operands: list[str], program: Program) -> str:
    def listed(axes: Iterable[str]) -> list[str]:
        return sorted(axes, key=program.axes.index)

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
    raise TypeError(f"cannot print {node!r}")
