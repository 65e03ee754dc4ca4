"""Chooses what a backward pass reads from the forward pass, in place of computing it again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import prod

from normgen.ir.dtypes import DType, Kind, holder_of
from normgen.ir.graph import depths, walk
from normgen.ir.nodes import (
    NO_AXES,
    Axes,
    Cast,
    Concat,
    Const,
    Gather,
    Load,
    Map,
    Node,
    Param,
    Reduce,
    Scan,
    Scatter,
    Size,
    Split,
    Top,
    is_map,
)
from normgen.ir.op import is_group
from normgen.ir.primitives import apply
from normgen.ir.program import Program, Role, Tensor
from normgen.ir.reductions import selects
from normgen.ir.segments import sibling
from normgen.passes.simplify import stored_dtype, ungathered

_BURDEN = 0.03  # of the bytes that a forward pass moves
_DIGIT = 2.0**-23  # the last of an f32
_SHORT_BATCH = 32  # a longer axis that is not compiled in is taken for a batch, which a block cannot hold


def statistics(
    forward: Iterable[Node], backward: Collection[Node], recomputed: Axes, tensors: Iterable[Tensor]
) -> list[Node]:
    """For each forward reduction that backward needs, the last value of its size that all uses go through.

    Reductions within the axes `recomputed` are left to backward, and so are those with axes that no one of
    `tensors` has together. The positions of an `argtop` never are, since backward might find others.
    """
    available = set(walk(forward))
    for node in list(available):
        if isinstance(node, Reduce) and node.function == "var":  # its state holds the mean too
            available |= {Reduce("pivot", node.value, node.over), Reduce("offset", node.value, node.over)}
        elif isinstance(node, Scatter) and node.function in ("mean", "var"):
            available |= {sibling("count", node), sibling("mean", node)}
    homes = {frozenset(tensor.axes) for tensor in tensors}
    homes |= {node.axes for node in available if isinstance(node, Gather | Scatter | Split | Concat)}

    def is_saved(node: Node) -> bool:
        if node not in available:
            return False
        if isinstance(node, Scan):  # unless it is as large as an input
            return not any(isinstance(n, Load) and n.axes == node.axes for n in walk([node]))
        if isinstance(node, Gather):  # the few values at those positions lie far apart
            return node.kind is Kind.REAL and any(
                isinstance(p, Top) and p.axes == node.axes for p in node.positions
            )
        if _narrows(node):  # it takes fewer bytes than the statistics that it comes from
            behind = walk(node.operands, stop=lambda n: not isinstance(n, Map))
            return any(not isinstance(n, Map) and n.axes == node.axes and is_saved(n) for n in behind)
        if not isinstance(node, Reduce | Scatter):
            return isinstance(node, Top)
        if isinstance(node, Reduce) and (node.over <= recomputed or not any(map(node.axes.issubset, homes))):
            return False
        return not (node in compared and may_drift(node))

    compared = {ungathered(each) for node in walk(backward) if is_map(node, "eq") for each in node.operands}
    nodes = walk(backward, stop=is_saved)
    users: dict[Node, dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        for operand in () if is_saved(node) else node.operands:
            users[operand][node] = None

    def furthest(node: Node) -> Node:
        is_ranking = isinstance(node, Top)
        while len(users[node]) == 1 and node not in backward and not _narrows(node):
            (user,) = users[node]
            widens = node.kind is Kind.INT and user.kind is not Kind.BOOL and not is_ranking
            is_number = widens or user.kind is node.kind is Kind.REAL
            elementwise = isinstance(user, Map | Cast) and is_number and user.axes == node.axes
            computed = (o for o in user.operands if not isinstance(o, Const | Param | Size))
            if not elementwise or not available.issuperset(computed):
                break
            node = user
        return node

    chosen = {furthest(node) for node in nodes if is_saved(node)}
    return [node for node in walk(backward, stop=chosen.__contains__) if node in chosen]


def _narrows(node: Node) -> bool:
    return isinstance(node, Cast) and node.kind is Kind.INT and node.to is not DType.I64


def dtype_of(statistic: Node, real: DType) -> DType:
    return (_narrows(statistic) and stored_dtype(statistic, {})) or holder_of(statistic.kind, real)


def axis_order(
    axes: Sequence[str], tensors: Iterable[Tensor], forward: Iterable[Node]
) -> Callable[[Axes], tuple[str, ...]]:
    """Orders a statistic's axes, outermost first, like the values that it is used with."""
    nodes, declared = walk(forward), [tensor.axes for tensor in tensors]
    # Segments are gathered from by the row, so each one's statistics lie together.
    segments = {axis for node in nodes if isinstance(node, Scatter) for axis in node.indexed}
    places: dict[str, tuple[int, ...]] = {axis: (place,) for place, axis in enumerate(axes)}
    for node in nodes:
        if isinstance(node, Gather):  # the positions' axes stand where the indexed ones did
            for axis, at in zip(node.indexed, node.positions, strict=True):
                places |= {new: (places[axis][0], axes.index(new)) for new in at.axes - node.source.axes}
    gathered = sorted(axes, key=places.__getitem__)

    def in_order(wanted: Axes) -> tuple[str, ...]:
        model = next(order for order in (*declared, gathered) if wanted.issubset(order))
        return tuple(sorted(filter(wanted.__contains__, model), key=lambda axis: axis not in segments))

    return in_order


def burdened_axes(forward: Program, size_of: Callable[[str], int]) -> Axes:
    """Those of reductions so short that the statistics which a pass saves are a real part of its bytes."""
    nodes, tensors = walk(forward.stores.values()), forward.tensors.values()
    widest = max((tensor.dtype.size for tensor in tensors if tensor.dtype.kind is Kind.REAL), default=1)
    burdened = NO_AXES
    for kept, over in {(node.axes, node.over) for node in nodes if isinstance(node, Reduce)}:
        saved = sum(t.dtype.size for t in tensors if t.role is Role.SAVED and set(t.axes) == kept)
        streamed = sum(tensor.dtype.size for tensor in tensors if set(tensor.axes) >= kept | over) or widest
        longest = int(saved / streamed / _BURDEN)
        if not over <= forward.model_axes:
            # A power of two, so that the sizes of one class choose alike.
            longest = 0 if any(map(is_group, over)) else min(1 << longest.bit_length() >> 1, _SHORT_BATCH)
        if longest and prod(map(size_of, over)) <= longest:
            burdened |= over
    return burdened.difference(*(node.over for node in _between_longer_ones(nodes, burdened)))


def _between_longer_ones(nodes: list[Node], short: Axes) -> list[Reduce]:
    """Short reductions that follow and lead to longer ones. To find them again would take another pass."""
    longer = [node for node in nodes if isinstance(node, Reduce) and not node.over <= short]
    follows = depths(nodes, set(longer).__contains__)
    leading = walk(node.value for node in longer)
    return [node for node in leading if isinstance(node, Reduce) and node.over <= short and follows[node]]


def may_drift(extreme: Reduce | Scatter) -> bool:
    """Whether another kernel could round the operand differently, and so find no element equal to it."""
    value = extreme.value
    while isinstance(value, Cast | Gather) or is_map(value, "abs", "neg"):
        value = value.operands[0]
    return selects(extreme) and not isinstance(value, Load)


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
        if not holds_value or value.axes != set(output.axes):
            continue
        if value in saved:
            if value.kind is Kind.REAL and output.dtype.size < real.size:
                reads[value] = output.load()
        else:
            known = {*saved, *reads}
            spared = _loaded(backward, known) - _loaded(backward, {*known, value})
            size = sum(tensors[load.tensor].dtype.size for load in spared if not load.axes < value.axes)
            spares_a_scan = isinstance(value, Scan) and value in walk(backward, stop=known.__contains__)
            if size > output.dtype.size or spares_a_scan:
                reads[value] = output.load()
    return reads


def lost_digits(value: Node, output: Tensor, real: DType) -> Node | None:
    """What a scan loses in a bf16 output, as an i16 share of it. With that, backward need not scan again."""
    is_rounded = (real, output.dtype) == (DType.F32, DType.BF16)  # which have the same range
    if not (
        is_rounded and isinstance(value, Scan) and value.kind is Kind.REAL and value.axes == set(output.axes)
    ):
        return None
    rounded = Cast(value, output.dtype, Kind.REAL)
    share = apply("div", apply("sub", value, rounded), rounded)
    return Cast(apply("mul", share, 1 / _DIGIT), DType.I16, Kind.INT)


def with_digits(output: Tensor, lost: Tensor) -> Node:
    return apply("mul", output.load(), apply("add", apply("mul", lost.load(), _DIGIT), 1.0))


def _loaded(roots: Iterable[Node], known: set[Node]) -> set[Load]:
    nodes = walk(roots, stop=known.__contains__)
    return {node for node in nodes if isinstance(node, Load) and node not in known}
