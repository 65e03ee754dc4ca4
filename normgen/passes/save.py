"""Chooses what a backward pass reads from the forward pass, in place of computing it again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from math import prod

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Cast, Const, Gather, Load, Map, Node, Param, Reduce, Size
from normgen.ir.program import Program, Tensor
from normgen.passes.simplify import is_map, stored_dtype

_BURDEN = 0.03  # of the bytes that a forward pass moves


def statistics(forward: Iterable[Node], backward: Collection[Node]) -> list[Node]:
    """For each forward reduction that backward needs, the last value of its size that all uses go through."""
    available = set(walk(forward))
    for node in list(available):
        if isinstance(node, Reduce) and node.function == "var":  # its state holds the mean too
            available |= {Reduce("pivot", node.value, node.over), Reduce("offset", node.value, node.over)}

    def is_saved(node: Node) -> bool:
        return isinstance(node, Reduce) and node in available and not (node in compared and may_drift(node))

    compared = {operand for node in walk(backward) if is_map(node, "eq") for operand in node.operands}
    nodes = walk(backward, stop=is_saved)
    users: dict[Node, dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        for operand in () if is_saved(node) else node.operands:
            users[operand][node] = None

    def furthest(node: Node) -> Node:
        while len(users[node]) == 1 and node not in backward:
            (user,) = users[node]
            elementwise = isinstance(user, Map | Cast) and user.kind is Kind.REAL and user.axes == node.axes
            computed = (o for o in user.operands if not isinstance(o, Const | Param | Size))
            if not elementwise or not available.issuperset(computed):
                break
            node = user
        return node

    chosen = {furthest(node) for node in nodes if is_saved(node)}
    return [node for node in walk(backward, stop=chosen.__contains__) if node in chosen]


def is_burdened(forward: Program, size_of: Callable[[str], int]) -> bool:
    """Whether a pass normalizes rows so short that the statistics it saves are a real part of its bytes."""
    slabs = {node.over for node in walk(forward.stores.values()) if isinstance(node, Reduce)}
    if len(slabs) != 1 or not (slab := slabs.pop()) <= forward.model_axes:
        return False
    tensors = forward.tensors.values()
    saved = sum(tensor.dtype.size for tensor in tensors if tensor.name.startswith("saved."))
    streamed = sum(tensor.dtype.size for tensor in tensors if len(tensor.axes) == len(forward.axes))
    return saved > 0 and streamed > 0 and prod(map(size_of, slab)) <= int(saved / streamed / _BURDEN)


def may_drift(extreme: Reduce) -> bool:
    """Whether another kernel could round the operand differently, and so find no element equal to it."""
    value = extreme.value
    while isinstance(value, Cast | Gather) or is_map(value, "abs", "neg"):
        value = value.operands[0]
    return extreme.function in ("max", "min") and not isinstance(value, Load)


def outputs_to_read(
    outputs: Mapping[str, Node],
    backward: Collection[Node],
    saved: Collection[Node],
    tensors: Mapping[str, Tensor],
    real: DType,
) -> dict[Node, Node]:
    """Loads of the outputs that hold a value exactly and spare more bytes than they cost."""
    reads: dict[Node, Node] = {}
    for name, value in outputs.items():
        output = tensors[name]
        holds_value = stored_dtype(value, {}) is output.dtype or (
            output.dtype is real and value.kind is Kind.REAL
        )
        if holds_value and value.axes == set(output.axes) and value not in saved:
            known = {*saved, *reads}
            spared = _loaded(backward, known) - _loaded(backward, {*known, value})
            if (
                sum(tensors[load.tensor].dtype.size for load in spared if not load.axes < value.axes)
                > output.dtype.size
            ):
                reads[value] = output.load()
    return reads


def _loaded(roots: Iterable[Node], known: set[Node]) -> set[Load]:
    nodes = walk(roots, stop=known.__contains__)
    return {node for node in nodes if isinstance(node, Load) and node not in known}
