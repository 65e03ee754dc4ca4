"""Stores a result as if a sparse scatter under it added nothing, and then again where it does add."""

from collections import defaultdict
from dataclasses import replace

from normgen.ir.graph import rewrite, walk
from normgen.ir.nodes import Axes, Cast, Load, Map, Node, is_map
from normgen.passes.simplify import constant, simplify
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.space import Buffer, Space
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at

_SPARSE = 32  # places for each term; a lone element costs a sector, several times over


def patch_sparse_sums(lowering: Lowering) -> None:
    space = lowering.space
    alike: dict[Axes, list[Buffer]] = defaultdict(list)
    for name in dict.fromkeys(write.tensor for write in lowering.writes if write.zeroed):
        if _is_sparse(space, space.buffers[name], lowering.writes):
            alike[space.buffers[name].dims].append(space.buffers[name])
    for dims, totals in alike.items():
        names = {total.name for total in totals}
        users = [write for write in lowering.writes if _depending(write, names)]
        is_patchable = users and all(w.domain == dims and _is_elementwise(lowering, w, names) for w in users)
        if is_patchable and lowering.options.take(LoweringOption.PATCHED):
            _patch(lowering, totals, users)


def _is_sparse(space: Space, total: Buffer, writes: list[Write]) -> bool:
    adds = [write for write in writes if write.tensor == total.name]
    is_plain = all(add.combine == "add" and add.indexed and not add.in_runs for add in adds)
    return is_plain and _SPARSE * sum(space.typical(add.domain) for add in adds) <= space.typical(total.dims)


def _depending(write: Write, tensors: set[str]) -> set[Node]:
    """Its nodes that read one of the tensors, or follow from one that does."""
    found: set[Node] = set()
    for node in walk(write.operands):
        if (isinstance(node, Load | Lookup) and node.tensor in tensors) or not found.isdisjoint(
            node.operands
        ):
            found.add(node)
    return found


def _is_elementwise(lowering: Lowering, user: Write, totals: set[str]) -> bool:
    """Whether it is all of an output whose elements each depend on the totals only at their own place."""
    output = lowering.space.buffers[user.tensor]
    is_all = user.is_plain and not any(w.tensor == user.tensor for w in lowering.writes if w is not user)
    if not is_all or user.scans or output.temporary or output.dtype.is_packed:
        return False
    return all(isinstance(node, Load | Map | Cast) for node in _depending(user, totals))


def _patch(lowering: Lowering, totals: list[Buffer], users: list[Write]) -> None:
    """The totals are zeroed, added into and read only at the places where one of them has terms."""
    space = lowering.space
    zeros: dict[Node, Node] = {total.load(): constant(0, total.dtype.kind) for total in totals}
    adds = [write for write in lowering.writes if any(write.tensor == total.name for total in totals)]
    places = dict.fromkeys((add.domain, add.indexed, add.positions) for add in adds)
    space.buffers |= {total.name: replace(total, rarely_touched=True) for total in totals}

    def without_totals(node: Node) -> Node:
        return simplify(node) if is_map(node, "add", "sub") else zeros.get(node, node)

    elsewhere = rewrite([user.value for user in users], without_totals, space.labels)
    patches = [
        Write(
            user.tensor, gather_at(lowering, user.value, dict(zip(dims, at, strict=True))), domain, dims, at
        )
        for user in users
        for domain, dims, at in places
    ]
    writes = []
    for write in lowering.writes:
        if write is adds[0]:
            writes += [Write(total.name, zeros[total.load()], *each) for total in totals for each in places]
        if write in adds:
            write = replace(write, zeroed=False)
        writes.append(replace(write, value=elsewhere[write.value]) if write in users else write)
    lowering.writes = writes + patches
