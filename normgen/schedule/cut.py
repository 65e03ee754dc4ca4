"""Cuts the writes of a program into kernels, fusing as much into each as some family can tile."""

from collections.abc import Iterator
from dataclasses import replace

from normgen.ir.graph import Label, walk
from normgen.ir.graph import replace as substitute
from normgen.ir.nodes import Axes, Load, Node, Reduce
from normgen.schedule.effects import Lookup, Write
from normgen.schedule.formula import product
from normgen.schedule.gather import tile_table
from normgen.schedule.general import tile_elementwise
from normgen.schedule.read_back import read_back
from normgen.schedule.row import tile_rows
from normgen.schedule.space import Space
from normgen.schedule.stage import Sink, Stage, domain_of
from normgen.schedule.target import Target
from normgen.schedule.team import tile_team
from normgen.schedule.tiling import Knobs, Tiling

_MERGEABLE_LATER = ("sum", "max", "min")


def cut(space: Space, writes: list[Write], target: Target, knobs: Knobs) -> list[tuple[Tiling, list[Write]]]:
    """Each kernel's tiling, with the writes of its side reductions' partial results."""
    pending, kernels = _needed(space, writes), []
    largest = max((space.typical(domain_of(sink)) for sink in _Work(space, pending).sinks), default=0)
    while pending:
        work = _Work(space, pending)
        domain = work.next_domain()
        own_knobs = knobs if space.typical(domain) == largest and not _finishes(domain) else {}
        tiling = next(filter(None, (_tile(stage, target, own_knobs) for stage in work.stages(domain))))
        pending = [write for write in pending if write not in tiling.stage.writes]
        reads_twice = tiling.family == "team" and tiling.main.dims and (tiling.pinned or not tiling.held)
        if reads_twice and (leaner := read_back(tiling.stage)):
            tiling = tile_team(leaner, target, own_knobs) or tiling
        tiling, pending = _write_table_directly(tiling, pending)
        tiling, partials, pending = _hand_over(tiling, pending, target)
        kernels.append((tiling, partials))
    return kernels


def _finishes(domain: Axes) -> bool:
    return any(dim.startswith("$") for dim in domain)


def _tile(stage: Stage, target: Target, knobs: Knobs) -> Tiling | None:
    if stage.inner:
        return tile_rows(stage, target, knobs) or tile_team(stage, target, knobs)
    return tile_table(stage, target, knobs) or tile_elementwise(stage, target, knobs)


def _tensors_read(roots: list[Node]) -> set[str]:
    return {node.tensor for node in walk(roots) if isinstance(node, Load | Lookup)}


def _needed(space: Space, writes: list[Write]) -> list[Write]:
    """Leaves out the temporaries that no output needs."""
    wanted: set[str] = set()
    kept = []
    for write in reversed(writes):
        if not space.buffers[write.tensor].temporary or write.tensor in wanted:
            wanted |= _tensors_read(list(write.operands))
            kept.append(write)
    return kept[::-1]


class _Work:
    """The reductions and writes that are left, and what each waits for."""

    def __init__(self, space: Space, pending: list[Write]) -> None:
        self.space = space
        unwritten = {write.tensor for write in pending}
        self.sinks: list[Sink] = []
        self.needs: dict[Sink, set[Reduce]] = {}  # the nearest reductions under each
        self.blocked: set[Sink] = set()  # by a temporary that is not complete yet
        under: dict[Node, set[Reduce]] = {}
        waits: dict[Node, bool] = {}
        for node in walk(node for write in pending for node in write.operands):
            waits[node] = any(waits[operand] for operand in node.operands) or (
                isinstance(node, Load | Lookup) and node.tensor in unwritten
            )
            if isinstance(node, Reduce):
                self.sinks.append(node)
            under[node] = (
                {node} if isinstance(node, Reduce) else set().union(*map(under.__getitem__, node.operands))
            )
        self.sinks += pending
        for sink in self.sinks:
            self.needs[sink] = set().union(*(under[operand] for operand in sink.operands))
            if any(waits[operand] for operand in sink.operands):
                self.blocked.add(sink)
        for number, write in enumerate(pending):
            if any(earlier.tensor == write.tensor for earlier in pending[:number]):
                self.blocked.add(write)

    def next_domain(self) -> Axes:
        """The largest that can start, after any small reduction that a larger sweep would wait for."""
        ready = [sink for sink in self.sinks if sink not in self.blocked and not self.needs[sink]]
        for sink in ready:
            if any(sink in self.needs[user] and domain_of(sink) < domain_of(user) for user in self.sinks):
                return domain_of(sink)
        return max(map(domain_of, ready), key=lambda domain: (self.space.typical(domain), len(domain)))

    def stages(self, domain: Axes) -> Iterator[Stage]:
        """Stages over the domain, from the most ambitious to one that the team family always takes."""
        ready = [
            s for s in self.sinks if s not in self.blocked and not self.needs[s] and domain_of(s) == domain
        ]
        apart = tuple(sink for sink in ready if isinstance(sink, Write) and sink.apart)
        if apart:
            yield Stage(self.space, domain, (), (), apart)
        first = [sink for sink in ready if isinstance(sink, Reduce)]
        for nested, with_side in ((True, True), (False, True), (True, False), (False, False)):
            yield self._stage(domain, first, nested, with_side)

    def _stage(self, domain: Axes, first: list[Reduce], nested: bool, with_side: bool) -> Stage:
        inside = [sink for sink in self.sinks if sink not in self.blocked and domain_of(sink) <= domain]

        def spreads_back(reduce: Reduce) -> bool:
            return any(reduce in self.needs[user] and domain_of(user) & reduce.over for user in inside)

        # The slab is set by a reduction whose result goes back to its elements, if there is one.
        overs = [reduce.over for reduce in sorted(first, key=spreads_back, reverse=True)[:1]]
        inner: list[Reduce] = []
        side: list[Reduce] = []
        writes: list[Write] = []
        for sink in inside:
            if not self.needs[sink].issubset(inner):
                continue
            if isinstance(sink, Write):
                if sink.is_plain or (sink.domain == domain and not sink.apart):
                    writes.append(sink)
            elif sink.over in overs:
                inner.append(sink)
            elif overs and spreads_back(sink):
                if (
                    nested
                    and sink.over
                    and all(over and (sink.over < over or over < sink.over) for over in overs)
                ):
                    overs.append(sink.over)
                    inner.append(sink)
            elif overs and with_side and sink.function in _MERGEABLE_LATER:
                side.append(sink)
        return Stage(self.space, domain, tuple(inner), tuple(side), tuple(writes))


def _write_table_directly(tiling: Tiling, pending: list[Write]) -> tuple[Tiling, list[Write]]:
    """A scatter that is summed in shared memory needs no temporary, if that would only be copied."""
    scatter, space = tiling.tabled, tiling.space
    if not isinstance(scatter, Write):
        return tiling, pending
    total = space.buffers[scatter.tensor]
    users = [write for write in pending if scatter.tensor in _tensors_read(list(write.operands))]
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
    return replace(tiling, stage=stage, tabled=direct), [write for write in pending if write is not users[0]]


def _hand_over(
    tiling: Tiling, pending: list[Write], target: Target
) -> tuple[Tiling, list[Write], list[Write]]:
    """Stores the reductions that later kernels need, and makes those kernels load them."""
    stage, space = tiling.stage, tiling.space
    roots = [node for write in pending for node in write.operands]
    done = {*stage.inner, *stage.side}
    used = set(walk(roots, stop=done.__contains__))
    loads: dict[Node, Node] = {}
    results, partials = [], []
    part_dims: dict[object, str] = {}
    for reduce in (*stage.inner, *stage.side):
        name = space.labels.get(reduce, Label()).name or reduce.function
        dims = [dim for dim in stage.order if dim in reduce.axes]
        if reduce in stage.side:
            count = product(count for _, count in tiling.partial_runs(reduce))
            if count != 1 and count not in part_dims:
                part_dims[count] = space.add_dim("part", count, space.estimate(count, target.sms))
            parts = [part_dims[count]] if count != 1 else []
            buffer = space.add_temporary(f"{name}_parts", space.real, dims + parts)
            partials.append(Write(buffer.name, reduce, reduce.axes))
            loads[reduce] = (
                Reduce(reduce.function, buffer.load(), frozenset(parts)) if parts else buffer.load()
            )
        elif reduce in used:
            buffer = space.add_temporary(name, space.real, dims)
            results.append(Write(buffer.name, reduce, reduce.axes))
            loads[reduce] = buffer.load()
    new = substitute(roots, loads, space.labels)
    pending = [replace(w, value=new[w.value], positions=tuple(new[p] for p in w.positions)) for w in pending]
    return replace(tiling, stage=replace(stage, writes=(*stage.writes, *results))), partials, pending
