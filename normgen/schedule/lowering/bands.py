"""Keeps the kernels of a very deep or wide formula in step with its size.

A kernel recomputes what a value needs in every phase that reads it, and under every gather of it. That is
fastest for any real norm, but grows with the square of a chain of reductions, and exponentially with a chain
of gathers. So a deep formula is cut into bands, and what passes from one to a later one goes through memory.
So is one with very many gathers and the like, since NVRTC's time grows with the square of a kernel.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate

from normgen.ir.graph import depths, reduction_rounds, walk
from normgen.ir.nodes import NO_AXES, Axes, Gather, Node, Reduce, Scan, Scatter, Top
from normgen.schedule.loop_ir.positions import is_regular

_ROUNDS_PER_BAND = 4
# Up to here a formula stays whole: rounds of reduction, and nodes that gathers and scatters copy.
_MOST_ROUNDS = 12
_MOST_COPIED = 2000
_COPIES_PER_SCATTER = 3  # at most, when it goes through buckets
# Of nodes that each become much code, side by side or not. `work.py` bounds a kernel's reductions.
_WEIGHTS: dict[type, int] = {Gather: 1, Scatter: 1, Scan: 2, Top: 8}
_MOST_WEIGHT = 128
_WEIGHT_PER_BAND = 32


def bands(roots: Iterable[Node], on_chip: Callable[[Axes], bool] = lambda axes: False) -> dict[Node, int]:
    """The band of every node, operands first. All are 0 unless the formula is deep or wide.

    Rounds do not count if they are all within axes that are `on_chip`, where values wait in registers.
    """
    nodes = walk(roots)
    by_depth, by_width = _by_depth(nodes, on_chip), _by_width(nodes)
    return {node: by_depth[node] + by_width[node] for node in nodes}


def _by_width(nodes: list[Node]) -> dict[Node, int]:
    weights = [_WEIGHTS.get(type(node), 0) for node in nodes]
    if sum(weights) <= _MOST_WEIGHT:
        return dict.fromkeys(nodes, 0)
    before = accumulate(weights[:-1], initial=0)  # so that a node stays with the operands that only it needs
    return {node: total // _WEIGHT_PER_BAND for node, total in zip(nodes, before, strict=True)}


def _by_depth(nodes: list[Node], on_chip: Callable[[Axes], bool]) -> dict[Node, int]:
    rounds = reduction_rounds(nodes)
    reduced = NO_AXES.union(*(node.over for node in nodes if isinstance(node, Reduce)))
    if (max(rounds.values(), default=0) <= _MOST_ROUNDS or on_chip(reduced)) and not _copies_too_much(nodes):
        return dict.fromkeys(nodes, 0)
    rounds = depths(
        nodes, lambda n: _ROUNDS_PER_BAND if isinstance(n, Gather | Scatter) else isinstance(n, Reduce)
    )
    return {node: count // _ROUNDS_PER_BAND for node, count in rounds.items()}


def _ends_copying(node: Node) -> bool:
    return isinstance(node, Reduce) or (isinstance(node, Scatter) and node.in_runs)


def _copies_too_much(nodes: list[Node]) -> bool:
    copied: dict[Node, int] = {}
    total = 0
    for node in nodes:
        if isinstance(node, Gather | Scatter):
            beneath = walk(node.operands, stop=_ends_copying)
            by_ids = (
                isinstance(node, Scatter) and not node.in_runs and not all(map(is_regular, node.positions))
            )
            copies = _COPIES_PER_SCATTER if by_ids else 1
            copied[node] = copies * sum(
                1 if _ends_copying(inner) else copied.get(inner, 1) for inner in beneath
            )
            total += copied[node]
            if total > _MOST_COPIED:
                return True
    return False
