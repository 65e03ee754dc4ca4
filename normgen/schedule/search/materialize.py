"""Stores what later kernels need of a stage, and makes those kernels load it."""

from dataclasses import replace
from typing import TypeGuard

from normgen.ir.dtypes import Kind, holder_of
from normgen.ir.graph import Label, walk
from normgen.ir.graph import replace as substitute
from normgen.ir.nodes import Cast, Const, Map, Node, Param, Reduce, Size
from normgen.ir.parts import Parts
from normgen.ir.reductions import REDUCTIONS, inside_reducers
from normgen.schedule.int_expr import IntExpr, product
from normgen.schedule.loop_ir.effects import InRange, Write, operands_of, rewritten
from normgen.schedule.loop_ir.space import PART
from normgen.schedule.loop_ir.stage import Read, Stage
from normgen.schedule.loop_ir.tiling import Tiling
from normgen.schedule.target import Target


def materialize_results(
    stage: Stage, pending: list[Write], recomputes: bool
) -> tuple[Stage, dict[Node, Node]]:
    """Adds a write for each finished value that the pending writes need, and gives the loads of those.

    With `recomputes`, they find a thread's own reductions again instead.
    """
    space, finished = stage.space, {*stage.block_reductions, *(() if recomputes else stage.thread_reductions)}
    loads: dict[Node, Node] = {}
    results = []
    for value in _worth_storing(stage, pending, finished):
        name = space.labels.get(value, Label()).name or getattr(value, "function", "value")
        buffer = space.add_temporary(
            name, holder_of(value.kind, space.real), space.memory_order(value.axes, stage.streams)
        )
        results.append(Write(buffer.name, value, value.axes))
        loads[value] = buffer.load()
    return replace(stage, writes=(*stage.writes, *results), finished_alone=()), loads


def _worth_storing(stage: Stage, pending: list[Write], finished: set[Reduce]) -> list[Node]:
    """The last values of their size that come from the reductions, so that no element redoes them."""
    ends, roots = {*finished, *stage.partial_reductions}, operands_of(pending)
    unwritten = {write.tensor for write in (*stage.writes, *pending)}  # such as a saved statistic
    nodes = walk(roots, stop=ends.__contains__)
    known: dict[Node, int] = {}  # with the elements of the largest reduction behind it
    left_to_reducers = inside_reducers(nodes)

    def is_at_hand(load: Read) -> bool:
        given = not (stage.space.buffers[load.tensor].temporary or load.tensor in unwritten)
        return (given and any(load.axes <= r.axes for r in finished)) or load in stage.reads

    for node in nodes:
        if node in finished:
            known[node] = stage.space.typical(node.axes)
        elif isinstance(node, Const | Param | Size) or (_is_fixed_read(node) and is_at_hand(node)):
            known[node] = 0
        elif isinstance(node, Map | Cast | InRange) and all(o in known for o in node.operands):
            behind = max(known[operand] for operand in node.operands)
            if not behind or (stage.space.typical(node.axes) <= behind and node not in left_to_reducers):
                known[node] = behind
    storable = {n for n, behind in known.items() if behind and (n in finished or n.kind is Kind.REAL)}
    last = [node for node in walk(roots, stop=lambda n: n in ends or n in storable) if node in storable]
    reductions: list[Node] = [node for node in nodes if node in finished]
    return last if len(last) <= len(reductions) else reductions


def _is_fixed_read(node: Node) -> TypeGuard[Read]:
    """A load, or that of a slice such as one row of stacked weights."""
    return isinstance(node, Read) and all(isinstance(at, Const) for at in node.operands)


class _Shares(Parts):
    """The partial results that blocks leave of one partial reduction."""

    def __init__(self, tiling: Tiling, reduce: Reduce, parts: list[str], partials: dict[Node, Write]) -> None:
        self._tiling, self._parts, self._partials = tiling, parts, partials
        self._over = tiling.share_of(reduce).over
        self.axes, self.real = (reduce.over - self._over).union(parts), tiling.space.real

    def of(self, reduce: Reduce) -> Node:
        space, share = self._tiling.space, Reduce(reduce.function, reduce.value, self._over)
        if share not in self._partials:
            name = space.labels.get(reduce, Label()).name or reduce.function
            dims = space.memory_order(share.axes, self._tiling.stage.streams)
            buffer = space.add_temporary(
                f"{name}_parts", holder_of(reduce.kind, space.real), [*dims, *self._parts]
            )
            self._partials[share] = Write(buffer.name, share, share.axes)
            if reduce in space.labels:
                space.labels.setdefault(share, space.labels[reduce])
        return space.buffers[self._partials[share].tensor].load()

    def counts(self, moments: Reduce) -> Node:
        return self.of(Reduce("count", moments.value, moments.over))

    def count(self, reduce: Reduce) -> Node:
        return self._tiling.space.size_node(reduce.over)


def materialize_partials(
    tiling: Tiling, loads: dict[Node, Node], pending: list[Write], target: Target
) -> tuple[Tiling, list[Write]]:
    """Gives the tiling its partial results, and the pending writes as later kernels compute them."""
    space, loads = tiling.space, dict(loads)
    part_dims: dict[IntExpr, str] = {}
    partials: dict[Node, Write] = {}
    needed = set(walk(operands_of(pending), stop={*loads, *tiling.stage.partial_reductions}.__contains__))
    for reduce in filter(needed.__contains__, tiling.stage.partial_reductions):
        count = product(count for _, count in tiling.partial_runs(reduce))
        if count != 1 and count not in part_dims:
            part_dims[count] = space.add_dim(PART, count, space.estimate(count, target.sms))
        shares = _Shares(tiling, reduce, [] if count == 1 else [part_dims[count]], partials)
        loads[reduce] = (
            REDUCTIONS[reduce.function].merge(reduce, shares) if shares.axes else shares.of(reduce)
        )
    pending = rewritten(pending, substitute(operands_of(pending), loads, space.labels))
    return _write_table_directly(replace(tiling, partials=tuple(partials.values())), pending)


def _write_table_directly(tiling: Tiling, pending: list[Write]) -> tuple[Tiling, list[Write]]:
    """A scatter that is summed in shared memory needs no temporary, if that would only be copied."""
    scatter, space = tiling.shared_table, tiling.space
    if not isinstance(scatter, Write):
        return tiling, pending
    total = space.buffers[scatter.tensor]
    users = [
        w for w in pending if any(isinstance(n, Read) and n.tensor == total.name for n in walk(w.operands))
    ]
    copied = len(users) == 1 and users[0].value is total.load() and users[0].is_plain
    if not copied or users[0].domain != total.dims:
        return tiling, pending
    if any(
        space.buffers[users[0].tensor].strides[dim] != 1 for dim, step in total.strides.items() if step == 1
    ):
        return tiling, pending
    direct = replace(scatter, tensor=users[0].tensor)
    writes = tuple(direct if write is scatter else write for write in tiling.stage.writes)
    stage = replace(tiling.stage, writes=writes)
    return replace(tiling, stage=stage, shared_table=direct), [
        write for write in pending if write is not users[0]
    ]
