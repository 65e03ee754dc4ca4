"""How much of a value the compiler has found already, for a neighbour in the same vector."""

from collections import defaultdict
from collections.abc import Hashable

from normgen.ir.nodes import Index, Load, Map, Node
from normgen.schedule.loop_ir.effects import InRange, Lookup
from normgen.schedule.loop_ir.positions import start_and_shift
from normgen.schedule.loop_ir.tiling import Tiling


def new_shares(tiling: Tiling) -> dict[Node, float]:
    """Of values that differ only by a shift along the vector, the share of the elements that is distinct."""
    dims, width = tiling.vector_dims(tiling.runs[0]), tiling.vector_width
    if len(dims) != 1 or not any(isinstance(r, Lookup) and dims[0] in r.indexed for r in tiling.stage.reads):
        return {}
    numbers: dict[Hashable, int] = {}  # of each formula, whatever its shift
    shifted: dict[Node, tuple[int, int]] = {}
    alike: dict[int, list[Node]] = defaultdict(list)
    for node in (node for node in tiling.stage.nodes if dims[0] in node.axes):
        formula, shift = _formula(node, dims[0], shifted)
        shifted[node] = numbers.setdefault(formula, len(numbers)), shift
        alike[shifted[node][0]].append(node)
    shares: dict[Node, float] = {}
    for nodes in alike.values():
        elements = {shifted[node][1] + place for node in nodes for place in range(width)}
        shares |= dict.fromkeys(nodes, len(elements) / (width * len(nodes)))
    return shares


def _formula(node: Node, dim: str, shifted: dict[Node, tuple[int, int]]) -> tuple[Hashable, int]:
    start, shift = start_and_shift(node)
    if start is Index(dim):
        return dim, shift
    if isinstance(node, Load):
        return node.tensor, 0
    if isinstance(node, Lookup) and node.indexed == (dim,):
        start, shift = start_and_shift(node.positions[0])
        return (node.tensor, shift) if start is Index(dim) else (node, 0)
    if not isinstance(node, Map | InRange):
        return node, 0
    least = min(shifted[operand][1] for operand in node.operands if operand in shifted)
    operands = ((shifted[o][0], shifted[o][1] - least) if o in shifted else o for o in node.operands)
    return (node.function if isinstance(node, Map) else InRange, *operands), least
