"""A program as text, close to the language: one line for each value that is named, shared or reduced."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from normgen.ir import notation
from normgen.ir.graph import Labels, walk
from normgen.ir.nodes import (
    Cast,
    Concat,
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
    Split,
    Top,
    unknown_kind,
)
from normgen.ir.notation import Printed, call
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.program import Program

_LONGEST_INLINE = 60

Speller = Callable[[Node, list[Printed]], Printed]  # takes a node and its operands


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
    printed: dict[Node, Printed] = {}
    lines = []

    def named(node: Node) -> Printed:
        label = labels[node].name if node in labels else ""
        return Printed(stored_as.get(node) or _fresh(label, taken, numbers))

    for node in nodes:
        if node in printed:
            continue
        printed[node] = speller(node, [printed[operand] for operand in node.operands])
        if isinstance(node, Split):  # one statement gives all the parts
            text, parts = (
                printed[node].text,
                [Split(node.value, node.sum, n) for n in range(len(node.sum.terms))],
            )
            printed |= {part: named(part) for part in parts}
            lines.append(f"{', '.join(printed[part].text for part in parts)} = {text}")
            continue
        text, label = printed[node].text, labels[node].name if node in labels else ""
        alone = (
            uses[node] > 1 or isinstance(node, Reduce | Scatter | Scan | Top) or len(text) > _LONGEST_INLINE
        )
        if node.operands and (node in stored_as or label or alone):
            printed[node] = named(node)
            lines.append(f"{printed[node]} = {text}")
    return lines + [
        f"{name} = {printed[node]}" for name, node in stores.items() if printed[node].text != name
    ]


def _fresh(label: str, taken: set[str], numbers: Counter[str]) -> str:
    name = label
    while not name or name in taken:
        numbers[label] += 1
        name = f"{label or 't'}{numbers[label]}"
    taken.add(name)
    return name


def spell(node: Node, operands: list[Printed], order: Sequence[str]) -> Printed:
    def listed(axes: Iterable[str]) -> list[str]:
        return sorted(axes, key=order.index)

    def places(node: Placing) -> str:
        return ", ".join(f"{axis} = {at}" for axis, at in zip(node.indexed, operands[1:], strict=True))

    def skips(node: Scatter | Put) -> str:
        return "" if node.reported else " else skip"

    match node:
        case Load(tensor=name) | Param(name=name):
            return Printed(name)
        case Const():
            return notation.number(node.value)
        case Size():
            return call("size", *listed(node.of))
        case Index():
            return call("index", node.axis)
        case Map() if symbol := PRIMITIVES[node.function].symbol:
            return notation.operation(symbol, *operands)
        case Map():
            return call(node.function, *operands)
        case Cast():
            return call(node.to, *operands)
        case Reduce():
            return call(node.function, *operands, *listed(node.over))
        case Scan():
            return call(node.function + "_from_the_end" * node.from_the_end, *operands[::-1], node.axis)
        case Split() | Concat():
            return call(type(node).__name__.lower(), *operands, node.sum)
        case Top():
            return call("argtop" if node.into else "argmax", *operands, node.axis, *filter(None, [node.into]))
        case Gather():
            otherwise = "" if node.fill is None else f" else {node.fill.value!r}"
            return notation.subscript(operands[0], [places(node) + otherwise])
        case Scatter():
            return call(node.function, operands[0], *listed(node.over), places(node) + skips(node))
        case Put():
            return Printed(f"{operands[0]} at [{places(node)}{skips(node)}]")
    raise unknown_kind(node)
